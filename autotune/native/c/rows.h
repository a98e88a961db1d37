// Operators on whole rows or whole columns: normalizations, softmax, and reductions over pixels.
#pragma once
#include "functions.h"
#include "job.h"

// The sum of (x - center), or of its square.
INLINE float sum_row(const float *x, Index count, float center, bool squared) {
  Floats sums[2] = {0};
  Index c = 0;
  for (; c + 2 * LANES <= count; c += 2 * LANES) UNROLL FOR(i, 2) {
    Floats each = load(x + c + i * LANES, LANES) - center;
    sums[i] += squared ? each * each : each;
  }
  for (; c < count; c += LANES) {
    Floats each = choose(first_lanes(count - c), load(x + c, count - c) - center, 0.f);
    sums[0] += squared ? each * each : each;
  }
  return sum_lanes(sums[0] + sums[1]);
}

// The largest number of a row. A NaN is left for the arithmetic after it to pass on.
static float largest_in(const float *x, Index count) {
  Floats peaks[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  Index c = 0;
  for (; c + 4 * LANES <= count; c += 4 * LANES)
    UNROLL FOR(i, 4) peaks[i] = at_least(peaks[i], load(x + c + i * LANES, LANES));
  for (; c < count; c += LANES)
    peaks[0] = at_least(peaks[0], choose(first_lanes(count - c), load(x + c, count - c), -INFINITY));
  return __builtin_reduce_max(at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3])));
}

// Write e^(x - peak) to a row of whole vectors, and give the sum.
static float exponentiate(const float *x, Index count, float peak, float *to) {
  Floats sums = 0;
  Index c = 0;
  for (; c + 2 * LANES <= count; c += 2 * LANES) {
    Floats a = exp_of_negative(load(x + c, LANES) - peak), b = exp_of_negative(load(x + c + LANES, LANES) - peak);
    store(to + c, a, LANES);
    store(to + c + LANES, b, LANES);
    sums += a + b;
  }
  for (; c < count; c += LANES) {
    Floats each = choose(first_lanes(count - c), exp_of_negative(load(x + c, count - c) - peak), 0.f);
    store(to + c, each, LANES);
    sums += each;
  }
  return sum_lanes(sums);
}

static void shift_and_scale(const float *x, Index count, float center, float factor, float *to) {
  for (Index c = 0; c < count; c += LANES) store(to + c, (load(x + c, count - c) - center) * factor, LANES);
}

static void rows_task(const void *shared, Index index, void *scratch) {
  const Job *job = shared;
  Index columns = from_end(&job->result, 1), first = index * rows_per_task(columns);
  Index end = MIN(first + rows_per_task(columns), size_of(&job->result) / columns);
  for (Index row = first; row < end; row++) {
    const float *x = job->inputs[0].data + row * columns;
    if (job->layer->kind == SOFTMAX) {
      float sum = exponentiate(x, columns, largest_in(x, columns), scratch);
      shift_and_scale(scratch, columns, 0, 1 / sum, scratch);
    } else {
      float mean = job->layer->kind == LAYER_NORM ? sum_row(x, columns, 0, false) / (float)columns : 0;
      float variance = sum_row(x, columns, mean, true) / (float)columns;
      shift_and_scale(x, columns, mean, 1 / __builtin_sqrtf(variance + job->layer->constant), scratch);
    }
    job->finish(&job->output, &(Block){scratch, 0, row, 1, 1, 0, columns});
  }
}

static Error rows_shape(Job *job) {
  job->result = job->inputs[0];
  return job->result.rank ? NULL : BAD_SHAPE;
}

static Error run_rows(const Job *job) {
  Index columns = from_end(&job->result, 1), size = size_of(&job->result);
  Index tasks = divide_up(size / columns, rows_per_task(columns));
  return run_tasks(job, rows_task, job, tasks, 4 * round_up(columns, LANES), size);
}

INLINE void reduce_pixels(Kind kind, const float *x, Index pixels, Index channels, float *to) {
  // Sums are taken in two levels, so that a long one loses no more than a short one.
  enum { GROUP = 8 };
  fill_floats(to, kind == REDUCE_MAX ? -INFINITY : kind == REDUCE_MIN ? INFINITY : 0, round_up(channels, LANES));
  for (Index first = 0; first < pixels; first += GROUP)
    for (Index c = 0; c < channels; c += LANES) {
      Floats sum = kind == REDUCE_SUM ? 0 : load(to + c, LANES);
      NO_UNROLL for (Index p = first; p < MIN(first + GROUP, pixels); p++) {
        Floats each = load(x + p * channels + c, channels - c);
        sum = kind == REDUCE_MAX ? maximum(sum, each) : kind == REDUCE_MIN ? minimum(sum, each) : sum + each;
      }
      store(to + c, kind == REDUCE_SUM ? load(to + c, LANES) + sum : sum, LANES);
    }
}

static void reduce_task(const void *shared, Index sample, void *scratch) {
  const Job *job = shared;
  const Tensor *input = &job->inputs[0];
  Index channels = from_end(input, 1), pixels = size_between(input, 1, input->rank - 1);
  const float *x = input->data + sample * pixels * channels;
  Kind kind = job->layer->kind;
  if (kind == REDUCE_MAX) reduce_pixels(REDUCE_MAX, x, pixels, channels, scratch);
  else if (kind == REDUCE_MIN) reduce_pixels(REDUCE_MIN, x, pixels, channels, scratch);
  else reduce_pixels(REDUCE_SUM, x, pixels, channels, scratch);
  if (kind == REDUCE_MEAN && pixels) shift_and_scale(scratch, channels, 0, 1 / (float)pixels, scratch);
  job->finish(&job->output, &(Block){scratch, 0, sample, 1, 1, 0, channels});
}

static Error reduce_shape(Job *job) {
  job->result = job->inputs[0];
  for (Index axis = 1; axis < job->result.rank - 1; axis++) job->result.shape[axis] = 1;
  return job->result.rank == job->layer->spatial + 2 ? NULL : BAD_SHAPE;
}

static Error run_reduce(const Job *job) {
  Index bytes = 4 * round_up(from_end(&job->result, 1), LANES);
  return run_tasks(job, reduce_task, job, job->result.shape[0], bytes, size_of(&job->inputs[0]));
}
