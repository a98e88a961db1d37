// The transposes that swap two ranges of axes, as changes between channels first and last do.
#pragma once
#include "job.h"

// One task turns a band of this many columns into rows of the output.
enum { BAND = 16 };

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

static Error run_transpose(const Job *job) {
  const Tensor *x = &job->inputs[0];
  Index first = job->layer->first_axis, split = job->layer->split_axis;
  Transposition t = {job, size_between(x, first, split), size_between(x, split, x->rank), 0};
  t.bands = divide_up(t.columns, BAND);
  Index bytes = 4 * BAND * (round_up(t.rows, LANES) + LANES);
  return run_tasks(job, transpose_task, &t, size_between(x, 0, first) * t.bands, bytes, size_of(x));
}
