// The operators that treat each channel apart: depthwise convolutions, pools and upsampling.
#pragma once
#include "geometry.h"

enum { WINDOW_ROWS = 4, WINDOW_VECTORS = 2, WINDOW_WIDTH = WINDOW_VECTORS * LANES };

// Weights are [tap][channel], with the channels padded.
static char *pack_depthwise(const Kernel *kernel, const float *w) {
  Index taps = window_size(kernel->layer), stride = round_up(kernel->layer->channels, WINDOW_WIDTH);
  float *packed = allocate(4 * taps * stride);
  if (!packed) return NULL;
  FOR(tap, taps) FOR(c, stride) packed[tap * stride + c] = c < kernel->layer->channels ? w[c * taps + tap] : 0;
  return (char *)packed;
}

typedef struct {
  const Job *job;
  Geometry geometry;
  Pixels pixels;
  Index rows, stride;
} WindowJob;

// Combine the taps of a few pixels, for `count` channels from `column` on.
INLINE void window_tile(Kind kind, const WindowJob *w, const char *const *table, Index lines, Index rows,
                        Index column, Index count, float *to) {
  const float *weights = (const float *)w->job->kernel->packed;
  Floats sums[WINDOW_ROWS][WINDOW_VECTORS];
  UNROLL FOR(m, WINDOW_ROWS) UNROLL FOR(n, WINDOW_VECTORS) sums[m][n] = kind == MAX_POOL ? -INFINITY : 0;
  NO_UNROLL FOR(tap, w->geometry.taps) UNROLL FOR(m, WINDOW_ROWS) {
    const float *pixel = (const float *)table[tap * lines + (m < rows ? m : 0)] + column;
    UNROLL FOR(n, WINDOW_VECTORS) if (n * LANES < count) {
      Floats x = load(pixel + n * LANES, count - n * LANES);
      if (kind == DEPTHWISE) sums[m][n] += x * load(weights + tap * w->stride + column + n * LANES, LANES);
      else sums[m][n] = kind == MAX_POOL ? maximum(sums[m][n], x) : sums[m][n] + x;
    }
  }
  UNROLL FOR(m, WINDOW_ROWS) UNROLL FOR(n, WINDOW_VECTORS) store(to + m * w->stride + column + n * LANES, sums[m][n], LANES);
}

INLINE void window_rows(Kind kind, const WindowJob *given, const char *const *table, Index lines, Index rows, float *to) {
  const WindowJob w = *given;
  Index channels = w.job->layer->channels, c = 0;
  if (rows == WINDOW_ROWS)
    NO_UNROLL for (; c + WINDOW_WIDTH <= channels; c += WINDOW_WIDTH)
      window_tile(kind, &w, table, lines, WINDOW_ROWS, c, WINDOW_WIDTH, to);
  NO_UNROLL for (; c < channels; c += WINDOW_WIDTH) window_tile(kind, &w, table, lines, rows, c, channels - c, to);
}

static void divide_by_taps(const WindowJob *w, const char *const *table, Index lines, float *sums) {
  Index count = 0;
  FOR(tap, w->geometry.taps) count += w->job->layer->counts_padding || table[tap * lines] != w->pixels.padding;
  FOR(c, w->stride) sums[c] /= (float)count;
}

static void window_task(const void *shared, Index index, void *scratch) {
  const WindowJob *w = shared;
  const Layer *layer = w->job->layer;
  Index first = index * w->rows, count = MIN(w->rows, w->geometry.rows - first);
  float *sums = scratch;
  const char **table = (const char **)(sums + WINDOW_ROWS * w->stride);
  point_to_pixels(&w->geometry, w->pixels, first, count, table);
  for (Index row = 0; row < count; row += WINDOW_ROWS) {
    Index rows = MIN(WINDOW_ROWS, count - row);
    if (layer->kind == DEPTHWISE) window_rows(DEPTHWISE, w, table + row, count, rows, sums);
    else if (layer->kind == MAX_POOL) window_rows(MAX_POOL, w, table + row, count, rows, sums);
    else window_rows(AVERAGE_POOL, w, table + row, count, rows, sums);
    if (layer->kind == AVERAGE_POOL) FOR(m, rows) divide_by_taps(w, table + row + m, count, sums + m * w->stride);
    w->job->finish(&w->job->output, &(Block){sums, w->stride, first + row, 1, rows, 0, layer->channels});
  }
}

static Error run_window(const Job *job) {
  const Layer *layer = job->layer;
  WindowJob w = {job, .geometry = geometry_of(layer, &job->inputs[0], 0)};
  w.stride = round_up(layer->channels, WINDOW_WIDTH);
  w.rows = round_up(MIN(2 * rows_per_task(layer->channels), 128), WINDOW_ROWS);
  float *padding = take_scratch(4 * layer->channels);
  if (!padding) return NO_MEMORY;
  fill_floats(padding, layer->kind == MAX_POOL ? LOWEST : 0, layer->channels);
  w.pixels = (Pixels){(const char *)job->inputs[0].data, (const char *)padding, 4 * layer->channels};
  Index bytes = 4 * WINDOW_ROWS * w.stride + 8 * w.geometry.taps * w.rows;
  Index work = size_of(&job->result) * divide_up(w.geometry.taps, 4);
  Error error = run_tasks(job, window_task, &w, divide_up(w.geometry.rows, w.rows), bytes, work);
  return_scratch(padding);
  return error;
}

// One task is one line of the output, for which each copy of the input's line is a block.
static void upsample_task(const void *shared, Index index, void *scratch UNUSED) {
  const WindowJob *w = shared;
  const Axis *axes = w->geometry.axes;
  Index channels = w->job->layer->channels, row = index * axes[2].count;
  Run run = run_at(&w->geometry, row, 1);
  Index line = (run.sample * axes[0].size + run.at[0] / axes[0].stride) * axes[1].size + run.at[1] / axes[1].stride;
  const float *x = w->job->inputs[0].data + line * axes[2].size * channels;
  FOR(copy, axes[2].stride)
    w->job->finish(&w->job->output, &(Block){x, channels, row + copy, axes[2].stride, axes[2].size, 0, channels});
}

static Error run_upsample(const Job *job) {
  WindowJob w = {job, .geometry = geometry_of(job->layer, &job->inputs[0], 0)};
  return run_tasks(job, upsample_task, &w, w.geometry.rows / w.geometry.axes[2].count, 0, size_of(&job->result));
}
