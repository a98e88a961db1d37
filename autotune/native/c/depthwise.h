// Depthwise convolutions with the usual windows, a strip of neighbouring outputs at a time.
//
// A line of the window's weights stays in registers while it slides along the strip, so each input
// is loaded once for all the outputs that it belongs to. window.h takes the other windows.
#pragma once
#include "window.h"

// Images are mostly a multiple of 7 or of 8 wide, so a strip is either.
enum { LONGEST_STRIP = 8, WIDEST_WINDOW = 7 };
// Tasks have whole lines of up to so many pixels, so that no strip is cut short.
enum { LONGEST_LINE = 256, FUSED_ELEMENTS = 1 << 16 };

// `table` has the input pixels of a strip, for each of `lines` lines of the window.
typedef struct {
  const float *const *table;
  const float *const *weights;
  Index lines, channels, stride;
  float *sums;
} Sliding;

INLINE void slide_channels(int kernel, int stride, int length, const Sliding *s, Index column) {
  const int span = (length - 1) * stride + kernel;
  Floats sums[LONGEST_STRIP], weights[WIDEST_WINDOW];
  UNROLL FOR(m, length) sums[m] = 0;
  NO_UNROLL FOR(line, s->lines) {
    UNROLL FOR(tap, kernel) weights[tap] = load(s->weights[line] + tap * s->stride + column, LANES);
    UNROLL FOR(at, span) {
      Floats x = load(s->table[line * span + at] + column, LANES);
      UNROLL FOR(m, length) {
        Index tap = at - m * stride;
        if (0 <= tap && tap < kernel) sums[m] = add_product(sums[m], x, weights[tap]);
      }
    }
  }
  UNROLL FOR(m, length) store(s->sums + m * s->stride + column, sums[m], LANES);
}

INLINE void slide(int kernel, int stride, int length, const Sliding *given) {
  const Sliding s = *given;
  // The last vector overlaps the one before it, so that it is whole too.
  NO_UNROLL for (Index c = 0; c < s.channels; c += LANES)
    slide_channels(kernel, stride, length, &s, MIN(c, s.channels - LANES));
}

typedef void Slide(const Sliding *);
#define DEFINE_SLIDE(kernel, stride, length) \
  static void slide_##kernel##_##stride##_##length(const Sliding *s) { slide(kernel, stride, length, s); }
#define NAME_SLIDE(kernel, stride, length) [kernel][stride - 1][length - 7] = slide_##kernel##_##stride##_##length,
#define EACH_STRIP(F, kernel) F(kernel, 1, 7) F(kernel, 1, 8) F(kernel, 2, 7) F(kernel, 2, 8)
#define EACH_SLIDE(F) EACH_STRIP(F, 3) EACH_STRIP(F, 5) EACH_STRIP(F, 7)
EACH_SLIDE(DEFINE_SLIDE)
static Slide *const slides[WIDEST_WINDOW + 1][2][2] = {EACH_SLIDE(NAME_SLIDE)};

static bool can_slide(const Layer *layer) {
  Window w = layer->windows[AXES - 1];
  bool usual = w.kernel <= WIDEST_WINDOW && w.stride <= 2 && w.dilation == 1;
  return usual && slides[w.kernel][0][0] && layer->channels >= LANES;
}

// A task has `each` consecutive pixels of the output, and takes `bytes` of scratch memory.
typedef struct {
  const Job *job;
  Geometry geometry;
  const float *padding;
  Index length, span, each, stride, bytes;
} StripJob;

// It still lacks its `padding`, which is a pixel of zeros.
static StripJob strips_of(const Job *job) {
  const Layer *layer = job->layer;
  StripJob d = {job, geometry_of(layer, &job->inputs[0], 0), .stride = round_up(layer->channels, WINDOW_WIDTH)};
  const Axis last = d.geometry.axes[AXES - 1];
  const Index rows = rows_per_task(layer->channels);
  d.length = round_up(last.count, 7) < round_up(last.count, 8) ? 7 : 8;
  d.span = (d.length - 1) * last.stride + last.kernel;
  d.each = round_up(rows, last.count <= LONGEST_LINE ? last.count : d.length);
  d.bytes = round_up(4 * d.length * d.stride + 8 * d.geometry.taps / last.kernel * (d.span + 1), 64);
  return d;
}

static bool has_strips(const Job *job) { return can_slide(job->layer) && from_end(&job->result, 2) > LONGEST_STRIP / 2; }

// A smaller result stays in the cache for the next layer anyway.
static bool is_worth_fusing(const Job *job) { return has_strips(job) && size_of(&job->result) >= FUSED_ELEMENTS; }

static void slide_rows(const StripJob *d, const Output *output, Index row, Index end, void *scratch) {
  const Job *job = d->job;
  const Axis *axes = d->geometry.axes, last = axes[AXES - 1];
  const Index channels = job->layer->channels, lines = axes[0].kernel * axes[1].kernel;
  const float **weights = (const float **)((float *)scratch + d->length * d->stride), **table = weights + lines;
  Sliding strip = {table, weights, lines, channels, d->stride, scratch};
  Slide *const run_strip = slides[last.kernel][last.stride - 1][d->length - 7];
  FOR(line, lines) weights[line] = (const float *)job->kernel->packed + line * last.kernel * d->stride;
  while (row < end) {
    const Run run = run_at(&d->geometry, row, end - row);
    for (Index done = 0; done < run.length; done += d->length) {
      const Index start = position(&last, run.at[AXES - 1] + done, 0);
      const float **to = table;
      FOR(i, axes[0].kernel) FOR(j, axes[1].kernel) {
        Index line = line_of(&d->geometry, &run, i, j);
        NO_UNROLL for (Index x = start; x < start + d->span; x++)
          *to++ = line >= 0 && inside(&last, x) ? job->inputs[0].data + (line + x) * channels : d->padding;
      }
      run_strip(&strip);
      job->finish(output, &(Block){strip.sums, d->stride, row + done, 1, MIN(d->length, run.length - done), 0, channels});
    }
    row += run.length;
  }
}

static void strips_task(const void *shared, Index index, void *scratch) {
  const StripJob *d = shared;
  slide_rows(d, &d->job->output, index * d->each, MIN((index + 1) * d->each, d->geometry.rows), scratch);
}

static Error run_depthwise(const Job *job) {
  if (!has_strips(job)) return run_window(job);
  StripJob d = strips_of(job);
  float *padding = take_scratch(4 * job->layer->channels);
  if (!padding) return NO_MEMORY;
  fill_floats(padding, 0, job->layer->channels);
  d.padding = padding;
  Index work = size_of(&job->result) * divide_up(d.geometry.taps, 8);
  Error error = run_tasks(job, strips_task, &d, divide_up(d.geometry.rows, d.each), d.bytes, work);
  return_scratch(padding);
  return error;
}
