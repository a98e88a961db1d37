// Matrix products and direct convolutions, transposed and grouped ones too.
// Each group and each phase is a product of its own, called a part.
// A pointwise layer can compute the depthwise one before it, for the rows of one task at a time.
#pragma once
#include "depthwise.h"
#include "tile.h"

// With fewer channels a tap is too short for a tile, so each pixel's window is copied into a row.
enum { FEW_CHANNELS = 16, SUMS_IN_CACHE = 4096 };

typedef struct {
  Packing packing;
  bool gathers;
  Index channels, filters, phases, taps, panels, part_bytes;
} Direct;

static Direct direct_of(const Kernel *kernel) {
  const Layer *layer = kernel->layer;
  Direct d = {.channels = layer->channels / layer->groups, .filters = layer->filters / layer->groups};
  d.phases = phases_of(layer);
  d.taps = 1;
  FOR(i, AXES) {
    Window w = layer->windows[i];
    d.taps *= layer->kind == CONV_TRANSPOSE ? divide_up(w.kernel, w.stride) : w.kernel;
  }
  d.gathers = layer->kind == CONV && d.taps > 1 && d.channels < FEW_CHANNELS;
  d.packing = layer_packing(kernel, d.gathers ? d.taps * d.channels : d.channels);
  d.taps = d.gathers ? 1 : d.taps;
  d.panels = divide_up(d.filters, d.packing.width);
  d.part_bytes = d.panels * d.taps * d.packing.panel_bytes;
  return d;
}

// Copy one panel's weights from ONNX's order, as [tap of the whole window][channel][column].
static void read_filters(const Layer *layer, const float *w, Index group, Index first, Index width, float *to) {
  Index channels = layer->channels / layer->groups, filters = layer->filters / layer->groups;
  Index taps = window_size(layer), columns = MIN(width, filters - first);
  bool by_channel = layer->kind == CONV_TRANSPOSE || (layer->kind == MATMUL && !layer->transposed);
  Index channel_step = by_channel ? filters * taps : taps, filter_step = by_channel ? taps : channels * taps;
  w += group * channels * filters * taps + first * filter_step;
  if (taps == 1 && !by_channel && columns == width) {
    transpose(w, channels, width, channels, to, width);
    return;
  }
  if (columns < width) fill_floats(to, 0, taps * channels * width);
  FOR(c, channels) FOR(n, columns) NO_UNROLL FOR(tap, taps)
    to[(tap * channels + c) * width + n] = w[c * channel_step + n * filter_step + tap];
}

// The place in the whole window of a phase's tap.
static Index tap_of_phase(const Layer *layer, const Geometry *geometry, Index tap) {
  if (layer->kind != CONV_TRANSPOSE) return tap;
  Index place = 0, inner = geometry->taps;
  FOR(i, AXES) {
    const Axis *axis = &geometry->axes[i];
    Window w = layer->windows[i];
    inner /= axis->kernel;
    place = place * w.kernel + (axis->start + w.before) % w.stride + tap / inner % axis->kernel * w.stride;
  }
  return place;
}

static char *pack_direct(const Kernel *kernel, const float *w) {
  const Layer *layer = kernel->layer;
  const Direct d = direct_of(kernel);
  const Tensor any = {NULL, AXES + 2, {1, 1, 1, 1, 1}};
  Index width = d.packing.width, tap_bytes = d.packing.panel_bytes;
  char *packed = allocate(layer->groups * d.phases * d.part_bytes);
  if (packed && layer->kind == MATMUL && !layer->transposed) {
    pack_panels(&d.packing, w, d.filters, d.filters, packed);
    return packed;
  }
  float *panel = packed ? allocate(4 * window_size(layer) * d.channels * width) : NULL;
  if (!panel) return release(packed), NULL;
  FOR(group, layer->groups) FOR(index, d.panels) {
    read_filters(layer, w, group, index * width, width, panel);
    FOR(phase, d.phases) {
      Geometry geometry = geometry_of(layer, &any, phase);
      char *to = packed + (group * d.phases + phase) * d.part_bytes + index * d.taps * tap_bytes;
      FOR(tap, d.gathers ? 1 : geometry.taps) {
        const float *from = panel + tap_of_phase(layer, &geometry, tap) * d.channels * width;
        pack_panels(&d.packing, from, width, width, to + tap * tap_bytes);
      }
    }
  }
  release(panel);
  return packed;
}

// Copy the windows of some outputs into rows. A row may be written a vector beyond its end.
static void gather_windows(const Geometry *geometry, const float *x, Index channels, Index step,
                           Index first, Index count, float *rows, Index stride) {
  const Axis last = geometry->axes[2];
  Index length = last.kernel * channels;
  bool contiguous = last.dilation == 1 && step == channels;
  for (Index done = 0; done < count;) {
    Run run = run_at(geometry, first + done, count - done);
    float *start = rows + done * stride;
    FOR(i, geometry->axes[0].kernel) FOR(j, geometry->axes[1].kernel) {
      Index line = line_of(geometry, &run, i, j);
      FOR(m, run.length) {
        Index at = position(&last, run.at[2] + m, 0);
        float *to = start + m * stride;
        if (contiguous && line >= 0 && at >= 0 && at + last.kernel <= last.size) {
          const float *from = x + (line + at) * step;
          NO_UNROLL for (Index c = 0; c < length; c += LANES) store(to + c, load(from + c, length - c), LANES);
          continue;
        }
        for (Index tap = 0; tap < last.kernel; tap++, at += last.dilation, to += channels) {
          bool there = line >= 0 && inside(&last, at);
          NO_UNROLL for (Index c = 0; c < channels; c += LANES)
            store(to + c, there ? load(x + (line + at) * step + c, channels - c) : 0, LANES);
        }
      }
      start += length;
    }
    done += run.length;
  }
}

typedef struct {
  const Job *job;
  Direct direct;
  Split split;
  // The input, rounded group by group if the format asks for that.
  Pixels pixels;
  Index group_bytes, pixel_count, chunk, gathered_stride;
  // The lines of a window if they are read in place, and else 0.
  Index lines;
  // For the job before this one, if it has one.
  StripJob strips;
} DirectJob;

static void round_pixels(const void *shared, Index index, void *scratch UNUSED) {
  const DirectJob *d = shared;
  const Layer *layer = d->job->layer;
  Index rows = rows_per_task(layer->channels), first = index * rows;
  FOR(group, layer->groups) {
    const float *x = d->job->inputs[0].data + first * layer->channels + group * d->direct.channels;
    char *to = (char *)d->pixels.data + first * d->pixels.step + group * d->group_bytes;
    round_rows(&d->direct.packing, x, layer->channels, MIN(rows, d->pixel_count - first), to, d->pixels.step);
  }
}

static void compute_rows(const DirectJob *d, Index first, Index count, float *to, void *scratch) {
  Output output = d->job->before->output;
  output.data = to;
  output.columns = d->gathered_stride;
  output.first_row = first;
  slide_rows(&d->strips, &output, first, first + count, scratch);
}

// Point the table to copies of the outputs' windows, in `memory`. A job before this one has made them.
static void point_to_windows(const DirectJob *d, const Geometry *geometry, const float *x, Index first,
                             Index count, float *memory, const char **table) {
  const Packing *packing = &d->direct.packing;
  Index stride = d->gathered_stride, step = 4 * stride;
  char *rows = (char *)memory;
  if (!d->job->before) gather_windows(geometry, x, d->direct.channels, d->job->layer->channels, first, count, memory, stride);
  if (rounds_rows(packing->format)) {
    rows += count * step;
    step = packing->row_bytes;
    round_rows(packing, memory, stride, count, rows, step);
  }
  FOR(m, count) table[m] = rows + m * step;
}

// In float, each line of a window is read where it lies, as one long tap. Only those that reach into
// the padding are copied, to `memory`.
static void point_to_lines(const DirectJob *d, const Geometry *geometry, Index first, Index count,
                           float *memory, const char **table) {
  const Axis last = geometry->axes[2];
  const Index channels = d->direct.channels;
  const float *x = (const float *)d->pixels.data;
  for (Index done = 0; done < count;) {
    Run run = run_at(geometry, first + done, count - done);
    const char **to = table + done;
    float *copies = memory + done * d->gathered_stride;
    FOR(i, geometry->axes[0].kernel) FOR(j, geometry->axes[1].kernel) {
      Index line = line_of(geometry, &run, i, j), at = position(&last, run.at[2], 0);
      NO_UNROLL for (Index m = 0; m < run.length; m++, at += last.stride) {
        if (line < 0) to[m] = d->pixels.padding;
        else if (at >= 0 && at + last.kernel <= last.size) to[m] = (const char *)(x + (line + at) * channels);
        else {
          float *copy = copies + m * d->gathered_stride;
          NO_UNROLL FOR(tap, last.kernel) NO_UNROLL FOR(c, channels)
            copy[tap * channels + c] = inside(&last, at + tap) ? x[(line + at + tap) * channels + c] : 0;
          to[m] = (const char *)copy;
        }
      }
      to += count;
      copies += last.kernel * channels;
    }
    done += run.length;
  }
}

// In a short line, whole taps lie in the padding.
static bool is_padding(const char *const *table, Index rows, const char *padding) {
  NO_UNROLL FOR(m, rows) if (table[m] != padding) return false;
  return true;
}

static void direct_task(const void *shared, Index index, void *scratch) {
  const DirectJob *d = shared;
  const Job *job = d->job;
  const Direct *direct = &d->direct;
  Index parts = job->layer->groups * direct->phases, width = direct->packing.width;
  Index part = index % parts, range = index / parts % d->split.ranges, group = part / direct->phases;
  Geometry geometry = geometry_of(job->layer, &job->inputs[0], part % direct->phases);
  Index first = index / parts / d->split.ranges * d->split.rows;
  Index rows = MIN(d->split.rows, geometry.rows - first), stride = d->chunk * width;
  if (rows <= 0) return;

  float *sums = (float *)((char *)scratch + d->strips.bytes);
  const char **table = (const char **)(sums + d->split.rows * stride);
  Pixels pixels = d->pixels;
  Index skipped = 0, taps = direct->gathers ? MAX(d->lines, 1) : geometry.taps;
  if (group) pixels.data += group * d->group_bytes;
  float *copies = (float *)(table + round_up(taps * rows, LINE / 8));
  if (job->before) compute_rows(d, first, rows, copies, scratch);
  if (d->lines) point_to_lines(d, &geometry, first, rows, copies, table);
  else if (d->gathered_stride) point_to_windows(d, &geometry, (const float *)pixels.data, first, rows, copies, table);
  else {
    point_to_pixels(&geometry, pixels, first, rows, table);
    while (taps > 1 && is_padding(table + (taps - 1) * rows, rows, pixels.padding)) taps--;
    while (skipped + 1 < taps && is_padding(table + skipped * rows, rows, pixels.padding)) skipped++;
  }

  Index step = direct->taps * direct->packing.panel_bytes;
  Packing packing = direct->packing;
  if (d->lines) packing.depth /= d->lines;
  Product product = {&packing, table + skipped * rows, rows, taps - skipped, rows,
                     .panel_step = step, .prefetch = job->kernel->schedule.prefetch};
  const char *weights = job->kernel->packed + part * direct->part_bytes + skipped * packing.panel_bytes;
  Index start = range * d->split.panels, end = MIN(start + d->split.panels, direct->panels);
  for (Index panel = start; panel < end; panel += d->chunk) {
    product.panels = MIN(d->chunk, end - panel);
    product.weights = weights + panel * step;
    product.next = weights + (panel + d->chunk < end ? panel + d->chunk : start) * step;
    multiply(&product, sums, stride);
    Index column = panel * width, columns = MIN(product.panels * width, direct->filters - column);
    deliver(job, &geometry, (Block){sums, stride, first, 1, rows, group * direct->filters + column, columns});
  }
}

static Error run_direct(const Job *job) {
  const Layer *layer = job->layer;
  const Tensor *x = &job->inputs[0];
  DirectJob d = {job, direct_of(job->kernel), .pixel_count = size_between(x, 0, x->rank - 1)};
  const Packing *packing = &d.direct.packing;
  bool copies = d.direct.gathers || job->before, rounds = rounds_rows(packing->format) && !copies;
  // The first phase has the most rows.
  d.split = split_of(&job->kernel->schedule, geometry_of(layer, x, 0).rows, d.direct.panels);
  d.chunk = MIN(d.split.panels, divide_up(MAX(SUMS_IN_CACHE / d.split.rows, 64), packing->width));
  d.group_bytes = rounds ? packing->row_bytes : 4 * d.direct.channels;
  d.gathered_stride = copies ? round_up(packing->depth + LANES, LANES) : 0;
  const Window last = layer->windows[AXES - 1];
  if (d.direct.gathers && packing->format == FLOAT && layer->groups == 1 && last.dilation == 1)
    d.lines = window_size(layer) / last.kernel;

  Index zeros = round_up(MAX(packing->row_bytes, 4 * d.direct.channels), LINE), step = layer->groups * d.group_bytes;
  char *memory = take_scratch(zeros + (rounds ? d.pixel_count * step : 0));
  if (!memory) return NO_MEMORY;
  fill_floats((float *)memory, 0, zeros / 4);
  d.pixels = (Pixels){rounds ? memory + zeros : (const char *)x->data, memory, step};
  if (job->before) d.strips = strips_of(job->before);
  d.strips.padding = (const float *)memory;
  Index tasks = divide_up(d.pixel_count, rows_per_task(layer->channels));
  Error error = rounds ? run_tasks(job, round_pixels, &d, tasks, 0, size_of(x)) : NULL;

  Index row_scratch = 4 * d.chunk * packing->width + 8 * MAX(d.direct.taps, d.lines);
  if (copies) row_scratch += 4 * d.gathered_stride + packing->row_bytes;
  tasks = layer->groups * d.direct.phases * d.split.blocks * d.split.ranges;
  Index work = size_of(&job->result) * divide_up(d.direct.taps * packing->depth, 32);
  work += d.direct.part_bytes / 4;
  if (!error) error = run_tasks(job, direct_task, &d, tasks, d.strips.bytes + LINE + d.split.rows * row_scratch, work);
  return_scratch(memory);
  return error;
}

static Error matmul_shape(Job *job) {
  job->result = job->inputs[0];
  if (!job->result.rank || from_end(&job->result, 1) != job->layer->channels) return BAD_SHAPE;
  job->result.shape[job->result.rank - 1] = job->layer->filters;
  return NULL;
}
