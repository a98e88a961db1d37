// Broadcasting a layer's operands. The graph seldom proves that two free axes are equal, so this is
// decided on each run. An operand that no `Operand` can describe is first copied at its full size.
#pragma once
#include "job.h"

static bool broadcast_with(Tensor *shape, const Tensor *other) {
  Tensor joined = {NULL, MAX(shape->rank, other->rank), {0}};
  for (Index place = 1; place <= joined.rank; place++) {
    Index a = from_end(shape, place), b = from_end(other, place);
    if (a != b && a != 1 && b != 1) return false;
    joined.shape[joined.rank - place] = a == 1 ? b : a;
  }
  *shape = joined;
  return true;
}

// Tell whether an operand is whole along the last `axes` of the output, or a scalar there.
static bool fills_rows(const Tensor *x, const Tensor *output, Index axes, bool scalar) {
  for (Index place = 1; place <= axes; place++)
    if (from_end(x, place) != (scalar ? 1 : from_end(output, place))) return false;
  return true;
}

// Describe an operand whose axes before the rows' own are one range of the output's.
static bool describe_operand(const Tensor *x, const Tensor *output, Index axes, bool scalar, Operand *operand) {
  if (!fills_rows(x, output, axes, scalar)) return false;
  Index repeats = 1, count = 1, outer = 1;
  for (Index place = axes + 1; place <= output->rank; place++) {
    Index own = from_end(x, place), whole = from_end(output, place);
    if (own > 1 && outer > 1) return false;
    if (own > 1) count *= own;
    else if (count > 1) outer *= whole;
    else repeats *= whole;
  }
  bool divides = count > 1 && repeats * outer > 1;
  *operand = (Operand){x->data, count > 1 ? size_of(x) / count : 0, repeats, divides ? count : 0};
  return true;
}

static float *expanded(const Tensor *x, const Tensor *to) {
  Index columns = from_end(to, 1);
  float *copy = take_scratch(4 * size_of(to));
  if (copy) FOR(row, size_of(to) / columns) {
    Index at = 0, step = from_end(x, 1), rest = row;
    for (Index place = 2; place <= to->rank; place++) {
      at += (from_end(x, place) > 1) * (rest % from_end(to, place)) * step;
      rest /= from_end(to, place);
      step *= from_end(x, place);
    }
    if (from_end(x, 1) == 1) fill_floats(copy + row * columns, x->data[at], columns);
    else copy_floats(copy + row * columns, x->data + at, columns);
  }
  return copy;
}

// Fill in the job's operands for an output whose rows are its last `axes`.
// `copies` get what has to be returned afterwards.
static Error bind_operands(Job *job, const Tensor *output, Index axes, float **copies) {
  FOR(i, job->layer->operands) {
    const Tensor *x = &job->inputs[job->layer->inputs + i];
    bool scalar = job->layer->scalars >> i & 1;
    if (describe_operand(x, output, axes, scalar, &job->output.operands[i])) continue;
    Tensor whole = *output;
    if (scalar) FOR(place, MIN(axes, whole.rank)) whole.shape[whole.rank - 1 - place] = 1;
    if (!(whole.data = copies[i] = expanded(x, &whole))) return NO_MEMORY;
    describe_operand(&whole, output, axes, scalar, &job->output.operands[i]);
  }
  return NULL;
}

// A formula alone works on rows that are as long as all operands allow.
static Index longest_rows(const Job *job, const Tensor *output) {
  Index axes = MAX(output->rank, 1);
  FOR(i, job->layer->operands)
    while (axes > 1 && !fills_rows(&job->inputs[job->layer->inputs + i], output, axes, job->layer->scalars >> i & 1))
      axes--;
  return axes;
}

enum { COLUMNS_PER_TASK = 16384 };

static void formula_task(const void *shared, Index index, void *scratch UNUSED) {
  const Job *job = shared;
  Index columns = job->output.columns, pieces = divide_up(columns, COLUMNS_PER_TASK);
  Index each = rows_per_task(columns), row = index / pieces * each, column = index % pieces * COLUMNS_PER_TASK;
  const float *values = job->result.data ? job->result.data + row * columns + column : NULL;
  Index rows = MIN(each, size_of(&job->result) / columns - row);
  job->finish(&job->output, &(Block){values, columns, row, 1, rows, column, MIN(COLUMNS_PER_TASK, columns - column)});
}

// Apply the formula to the job's operands, and to its result if that has data.
static Error run_formula(const Job *job) {
  Index columns = job->output.columns, size = size_of(&job->result);
  Index tasks = divide_up(size / columns, rows_per_task(columns)) * divide_up(columns, COLUMNS_PER_TASK);
  return run_tasks(job, formula_task, job, tasks, 0, size);
}

static Error formula_shape(Job *job) {
  job->result.rank = 0;
  return NULL;
}
