// A kernel, which a session holds for each node, and a job, which is one run of it.
#pragma once
#include "formats.h"
#include "layer.h"
#include "memory.h"

// The node's attribute `schedule`. autotune/native/schedule.py describes each field.
typedef struct {
  Index format, transform, vectors, rows, block, prefetch, parts, paired, minimum_elements, minimum_tasks;
} Schedule;

typedef struct { const float *data; Index rank, shape[MAX_RANK]; } Tensor;

// Only `packed` is ever written after the kernel is created, and only once.
// `centering` is NULL, or a factor for each channel and then a direction, as rounding.h explains.
typedef struct {
  const Layer *layer;
  Schedule schedule;
  float *centering;
  char *packed;
  bool packing;
} Kernel;

typedef struct Job {
  const Kernel *kernel;
  const Layer *layer;
  const void *context;
  Tensor inputs[MAX_INPUTS];
  // NULL, or a depthwise layer that makes the first input, which then has a shape but no data.
  const struct Job *before;
  // The shape of the operator's own result, and where its blocks go.
  Tensor result;
  Finish *finish;
  Output output;
} Job;

// A message, or NULL for success.
typedef const char *Error;
static const char NO_MEMORY[] = "a native kernel could not allocate memory";
static const char BAD_SHAPE[] = "a native kernel was given an input of the wrong shape";

static Index size_between(const Tensor *tensor, Index first, Index end) {
  Index size = 1;
  for (Index axis = first; axis < end; axis++) size *= tensor->shape[axis];
  return size;
}

static Index size_of(const Tensor *tensor) { return size_between(tensor, 0, tensor->rank); }

// The size of an axis counted from the end, where 1 is the last. Missing axes have size 1.
static Index from_end(const Tensor *tensor, Index place) {
  return place <= tensor->rank ? tensor->shape[tensor->rank - place] : 1;
}

typedef void Task(const void *shared, Index index, void *scratch);
typedef struct { Task *task; const void *shared; Index scratch; bool failed; } Tasks;

static void run_task(void *argument, size_t index) {
  Tasks *tasks = argument;
  if (!tasks->scratch) return tasks->task(tasks->shared, (Index)index, NULL);
  Buffer **slot = own_slot();
  void *scratch = take_own_scratch(slot, tasks->scratch);
  if (!scratch) return __atomic_store_n(&tasks->failed, true, __ATOMIC_RELAXED);
  tasks->task(tasks->shared, (Index)index, scratch);
  keep_own_scratch(slot, scratch);
}

// Run independent tasks, on the runtime's threads if they have enough `elements` to work on.
static Error run_tasks(const Job *job, Task *task, const void *shared, Index count, Index scratch,
                       Index elements) {
  const Schedule *schedule = &job->kernel->schedule;
  Tasks tasks = {task, shared, scratch, false};
  if (count < schedule->minimum_tasks || elements < schedule->minimum_elements)
    FOR(index, count) run_task(&tasks, (size_t)index);
  else if (failed(CALL(KernelContext_ParallelFor, job->context, run_task, (size_t)count, 0, &tasks)))
    return "the runtime could not run a native kernel on its threads";
  return tasks.failed ? NO_MEMORY : NULL;
}

// The rows for each task of a kernel that only passes over memory.
static Index rows_per_task(Index columns) { return divide_up(8192, MAX(columns, 1)); }
