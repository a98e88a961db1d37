// The transposes that swap two ranges of axes, as changes between channels first and last do.
#pragma once
#include "job.h"

// One task turns a band of this many columns into rows of the output, or so many pixels.
enum { BAND = 16, PIXELS = 1024 };

typedef struct { const Job *job; Index rows, columns, bands; } Transposition;

static Error transpose_shape(Job *job) {
  const Layer *layer = job->layer;
  const Tensor *x = &job->inputs[0];
  if (x->rank != layer->rank) return BAD_SHAPE;
  job->result = *x;
  FOR(axis, x->rank) job->result.shape[axis] = x->shape[layer->order[axis]];
  Index columns = from_end(&job->result, 1);
  return columns && size_between(x, layer->first_axis, layer->split_axis) % columns ? BAD_SHAPE : NULL;
}

static void transpose_task(const void *shared, Index index, void *scratch) {
  const Transposition *t = shared;
  const Output *output = &t->job->output;
  Index matrix = index / t->bands, first = index % t->bands * BAND, count = MIN(BAND, t->columns - first);
  Index stride = round_up(t->rows, LANES) + LANES, pieces = t->rows / output->columns;
  transpose(t->job->inputs[0].data + matrix * t->rows * t->columns + first, t->columns, t->rows, count, scratch, stride);
  // A row of the transposed matrix is several of the output's, if several axes were moved.
  Index row = (matrix * t->columns + first) * pieces;
  if (pieces == 1) t->job->finish(output, &(Block){scratch, stride, row, 1, count, 0, t->rows});
  else FOR(i, count)
    t->job->finish(output, &(Block){(float *)scratch + i * stride, output->columns, row + i * pieces, 1, pieces, 0, output->columns});
}

INLINE void interleave(const float *restrict from, Index stride, int rows, Index count, float *restrict to) {
  FOR(i, count) UNROLL FOR(row, rows) to[i * rows + row] = from[row * stride + i];
}

// An image's few channels would leave a square nearly empty. Without operands, the formula can take
// many pixels as one row.
static void interleave_task(const void *shared, Index index, void *scratch) {
  const Transposition *t = shared;
  Index matrix = index / t->bands, first = index % t->bands * PIXELS, count = MIN(PIXELS, t->columns - first);
  const float *from = t->job->inputs[0].data + matrix * t->rows * t->columns + first;
  if (t->rows == 2) interleave(from, t->columns, 2, count, scratch);
  else if (t->rows == 3) interleave(from, t->columns, 3, count, scratch);
  else interleave(from, t->columns, 4, count, scratch);
  t->job->finish(&t->job->output, &(Block){scratch, 0, matrix * t->columns + first, 1, 1, 0, count * t->rows});
}

static Error run_transpose(const Job *job) {
  const Tensor *x = &job->inputs[0];
  Index first = job->layer->first_axis, split = job->layer->split_axis;
  Transposition t = {job, size_between(x, first, split), size_between(x, split, x->rank), 0};
  bool few = t.rows >= 2 && t.rows <= 4 && t.rows == job->output.columns && !job->layer->operands;
  t.bands = divide_up(t.columns, few ? PIXELS : BAND);
  Index tasks = size_between(x, 0, first) * t.bands;
  if (few) return run_tasks(job, interleave_task, &t, tasks, 4 * PIXELS * t.rows, size_of(x));
  Index bytes = 4 * BAND * (round_up(t.rows, LANES) + LANES);
  return run_tasks(job, transpose_task, &t, tasks, bytes, size_of(x));
}
