// Which input pixels each output pixel reads, for convolutions and pools of up to three axes.
#pragma once
#include "job.h"

// Output i reads the inputs at origin + i * stride + tap * dilation, of `size`. It is stored at
// start + i * step, of `extent`.
typedef struct { Index size, count, kernel, stride, dilation, origin, extent, start, step; } Axis;

// A transposed convolution has a geometry for each phase of its strides. All else has one.
typedef struct { Axis axes[AXES]; Index rows, taps; } Geometry;

// Consecutive outputs along the last axis, which begin at these positions.
typedef struct { Index sample, at[AXES], length; } Run;

static Index window_size(const Layer *layer) {
  return (Index)layer->windows[0].kernel * layer->windows[1].kernel * layer->windows[2].kernel;
}

static Index phases_of(const Layer *layer) {
  const Window *w = layer->windows;
  return layer->kind == CONV_TRANSPOSE ? (Index)w[0].stride * w[1].stride * w[2].stride : 1;
}

static Index phase_along(const Layer *layer, Index phase, int axis) {
  for (int later = AXES - 1; later > axis; later--) phase /= layer->windows[later].stride;
  return phase % layer->windows[axis].stride;
}

static Axis axis_of(const Layer *layer, int index, Index size, Index phase) {
  Window w = layer->windows[index];
  if (layer->kind == UPSAMPLE) return (Axis){size, size * w.stride, 1, w.stride, 1, 0, size * w.stride, 0, 1};
  if (layer->kind == CONV_TRANSPOSE) {
    Index extent = (size - 1) * w.stride + w.kernel + w.extra - w.before - w.after;
    Index start = phase_along(layer, phase, index), shifted = start + w.before;
    Index taps = divide_up(w.kernel - shifted % w.stride, w.stride);
    Index count = divide_up(MAX(extent - start, 0), w.stride);
    return (Axis){size, count, taps, 1, -1, shifted / w.stride, extent, start, w.stride};
  }
  Index span = (Index)(w.kernel - 1) * w.dilation + 1, before = w.before;
  Index room = size + w.before + w.after - span;
  Index count = (layer->ceil_mode ? divide_up(room, w.stride) : room / w.stride) + 1;
  if (layer->ceil_mode && (count - 1) * w.stride >= size + before) count--;
  if (layer->padding != GIVEN_PADS) {
    count = divide_up(size, w.stride);
    before = ((count - 1) * w.stride + span - size + (layer->padding == SAME_LOWER)) / 2;
  }
  return (Axis){size, count, w.kernel, w.stride, w.dilation, -before, count, 0, 1};
}

// A matrix product is a convolution of one tap along its rows.
static Geometry geometry_of(const Layer *layer, const Tensor *x, Index phase) {
  bool image = layer->kind != MATMUL;
  Geometry geometry = {.rows = image ? x->shape[0] : 1, .taps = 1};
  for (int index = 0; index < AXES; index++) {
    Index size = image && index >= AXES - layer->spatial ? from_end(x, AXES + 1 - index) : 1;
    if (!image && index == AXES - 1) size = size_between(x, 0, x->rank - 1);
    geometry.axes[index] = axis_of(layer, index, size, phase);
    geometry.rows *= geometry.axes[index].count;
    geometry.taps *= geometry.axes[index].kernel;
  }
  return geometry;
}

static Error window_shape(Job *job) {
  const Layer *layer = job->layer;
  const Tensor *x = &job->inputs[0];
  if (x->rank != layer->spatial + 2 || from_end(x, 1) != layer->channels) return BAD_SHAPE;
  Geometry geometry = geometry_of(layer, x, 0);
  job->result = *x;
  job->result.shape[x->rank - 1] = layer->filters;
  FOR(i, layer->spatial) {
    const Axis *axis = &geometry.axes[AXES - layer->spatial + i];
    if (axis->extent < 0 || (!axis->extent && layer->kind != UPSAMPLE && layer->padding == GIVEN_PADS))
      return "an input of a native kernel is smaller than its window";
    job->result.shape[1 + i] = axis->extent;
  }
  return NULL;
}

// The run that begins at a row and has at most `most` outputs.
INLINE Run run_at(const Geometry *geometry, Index row, Index most) {
  Run run;
  UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
    Index count = geometry->axes[axis].count;
    run.at[axis] = count > 1 ? row % count : 0;
    row = count > 1 ? row / count : row;
  }
  run.sample = row;
  run.length = MIN(most, geometry->axes[AXES - 1].count - run.at[AXES - 1]);
  return run;
}

INLINE Index position(const Axis *axis, Index output, Index tap) {
  return axis->origin + output * axis->stride + tap * axis->dilation;
}

INLINE bool inside(const Axis *axis, Index position) { return (uint64_t)position < (uint64_t)axis->size; }

// The first pixel of the input line that a run reads at these taps, or -1 for one in the padding.
INLINE Index line_of(const Geometry *geometry, const Run *run, Index first_tap, Index second_tap) {
  const Axis *axes = geometry->axes;
  Index z = position(&axes[0], run->at[0], first_tap), y = position(&axes[1], run->at[1], second_tap);
  if (!inside(&axes[0], z) || !inside(&axes[1], y)) return -1;
  return ((run->sample * axes[0].size + z) * axes[1].size + y) * axes[2].size;
}

// The input's pixels, `step` bytes apart, and what stands for one in the padding.
typedef struct { const char *data, *padding; Index step; } Pixels;

// Fill a table with a line of `count` pointers for each tap.
static void point_to_pixels(const Geometry *geometry, Pixels pixels, Index first, Index count,
                            const char **table) {
  const Axis last = geometry->axes[2];
  for (Index done = 0; done < count;) {
    Run run = run_at(geometry, first + done, count - done);
    const char **to = table + done;
    FOR(i, geometry->axes[0].kernel) FOR(j, geometry->axes[1].kernel) {
      Index line = line_of(geometry, &run, i, j);
      for (Index tap = 0; tap < last.kernel; tap++, to += count) {
        Index at = position(&last, run.at[2], tap), low = 0, high = line < 0 ? 0 : run.length;
        NO_UNROLL for (; low < high && at + low * last.stride < 0; low++) {}
        NO_UNROLL for (; high > low && at + (high - 1) * last.stride >= last.size; high--) {}
        NO_UNROLL FOR(m, low) to[m] = pixels.padding;
        for (Index m = low; m < high; m++) to[m] = pixels.data + (line + at + m * last.stride) * pixels.step;
        NO_UNROLL for (Index m = high; m < run.length; m++) to[m] = pixels.padding;
      }
    }
    done += run.length;
  }
}

// Finish a block whose rows are counted in the geometry.
static void deliver(const Job *job, const Geometry *geometry, Block block) {
  if (job->layer->kind != CONV_TRANSPOSE) {
    job->finish(&job->output, &block);
    return;
  }
  for (Index row = block.row, end = row + block.rows; row < end; row += block.rows) {
    Run run = run_at(geometry, row, end - row);
    block.row = run.sample;
    FOR(i, AXES) {
      const Axis *axis = &geometry->axes[i];
      block.row = block.row * axis->extent + axis->start + run.at[i] * axis->step;
    }
    block.row_step = geometry->axes[2].step;
    block.rows = run.length;
    job->finish(&job->output, &block);
    if (row + block.rows < end) block.values += block.rows * block.stride;
  }
}
