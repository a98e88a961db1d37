// Running the steps of one node. Tensors that never leave it are in scratch memory.
#pragma once
#include "method.h"
#include "moves.h"

// What a session holds for a node: a kernel for each step, of which moves use none. As many again
// follow, which are in float and serve the runs that the guard keeps from rounding.
typedef struct { const Sequence *sequence; Kernel kernels[]; } Node;

// A step's result. It has `scratch` unless it is an output, or lies in another tensor.
typedef struct { Tensor tensor; float *scratch; } Result;

// One run of a node, in which the steps before `done` have their results. `status` is the runtime's
// own error, if it had one.
typedef struct { Node *node; void *context; Result *results; bool in_float; Index done; Status status; } Call;

static Kernel *next_kernel(const Call *call) {
  Kernel *own = &call->node->kernels[call->done];
  Kernel *exact = own + call->node->sequence->count;
  const Schedule *a = &own->schedule, *b = &exact->schedule;
  return call->in_float && (a->format != b->format || a->transform != b->transform || a->paired != b->paired) ? exact : own;
}

static Error read_tensor(const void *value, Tensor *tensor) {
  int type;
  const int64_t *shape;
  size_t rank;
  void *data;
  if (!value || failed(CALL(GetTensorElementTypeAndShapeDataReference, value, &type, &shape, &rank)) ||
      type != ELEMENT_FLOAT || rank > MAX_RANK || failed(CALL(GetTensorMutableData, value, &data)))
    return "a native kernel takes float tensors of at most 8 axes";
  tensor->data = data;
  tensor->rank = (Index)rank;
  NO_UNROLL FOR(axis, tensor->rank) tensor->shape[axis] = shape[axis];
  return NULL;
}

static Error read_node_input(const void *context, size_t place, Tensor *tensor) {
  const void *value;
  return read_tensor(failed(CALL(KernelContext_GetInput, context, place, &value)) ? NULL : value, tensor);
}

static Error read_input(const Call *call, const Step *step, Index place, Tensor *tensor) {
  Index read = step->reads.at[place];
  if (read >= 0) return *tensor = call->results[read].tensor, NULL;
  return read_node_input(call->context, (size_t)~read, tensor);
}

// Give the next step's result its shape and its memory.
static Error add_result(Call *call, const Step *step, const Tensor *shape, float **data) {
  Result *result = &call->results[call->done++];
  *result = (Result){*shape, NULL};
  if (step->output >= 0) {
    void *value;
    call->status = CALL(KernelContext_GetOutput, call->context, (size_t)step->output, shape->shape, (size_t)shape->rank, &value);
    if (call->status || (call->status = CALL(GetTensorMutableData, value, (void **)data))) return NO_MEMORY;
  } else {
    Index bytes = 4;
    NO_UNROLL FOR(axis, shape->rank) if (__builtin_mul_overflow(bytes, shape->shape[axis], &bytes)) return NO_MEMORY;
    if (!(*data = result->scratch = take_scratch(bytes))) return NO_MEMORY;
  }
  result->tensor.data = *data;
  return NULL;
}

static Error compute_layer(Call *call, const Step *step, const Job *before) {
  Job job;
  Tensor output;
  Error error = NULL;
  job.context = call->context;
  job.before = before;
  FOR(i, step->reads.count) if ((error = read_input(call, step, i, &job.inputs[i]))) return error;
  if ((error = prepare_job(&job, next_kernel(call), &output))) return error;
  if (step->fused && size_of(&output) == size_of(&job.result) && is_worth_fusing(&job)) {
    float *copies[MAX_OPERANDS] = {0};
    call->results[call->done++] = (Result){output, NULL};
    if (!(error = bind_operands(&job, &output, 1, copies))) error = compute_layer(call, step + 1, &job);
    FOR(i, job.layer->operands) return_scratch(copies[i]);
    return error;
  }
  if ((error = add_result(call, step, &output, &job.output.data))) return error;
  return size_of(&output) ? fill_output(&job, &output) : NULL;
}

static Error move(Call *call, const Step *step) {
  Tensor x;
  View view;
  float *to;
  Error error = read_input(call, step, 0, &x);
  if (error || (error = step->action == VIEW ? view_of(step, &x, &view) : reshaped(step, &x, &view))) return error;
  if (step->output < 0 && !contiguous_from(&view)) call->results[call->done++] = (Result){view.tensor, NULL};
  else if (!(error = add_result(call, step, &view.tensor, &to))) copy_view(&view, to);
  return error;
}

static Error concatenate(Call *call, const Step *step) {
  const Index axis = step->axis;
  Tensor whole, part;
  float *to;
  Error error = read_input(call, step, 0, &whole);
  if (!error && whole.rank != step->rank) return BAD_SHAPE;
  for (Index i = 1; !error && i < step->reads.count; i++)
    if (!(error = read_input(call, step, i, &part))) error = lengthen(&whole, &part, axis);
  if (error || (error = add_result(call, step, &whole, &to))) return error;
  for (Index i = 0, start = 0; i < step->reads.count; i++, start += part.shape[axis]) {
    if ((error = read_input(call, step, i, &part))) return error;
    copy_part(&part, &whole, axis, start, to);
  }
  return NULL;
}

static void free_result(Result *result) {
  return_scratch(result->scratch);
  result->scratch = NULL;
}

static Error run_steps(Call *call) {
  const Sequence *sequence = call->node->sequence;
  Error error = NULL;
  for (Index index = 0; index < sequence->count && !error; index++) {
    const Step *step = &sequence->steps[index];
    // A layer that was fused with the one before it is done already.
    if (index == call->done)
      error = step->action == COMPUTE  ? compute_layer(call, step, NULL)
              : step->action == CONCAT ? concatenate(call, step)
                                       : move(call, step);
    if (!error) FOR(i, step->frees.count) free_result(&call->results[step->frees.at[i]]);
  }
  if (error) FOR(index, call->done) free_result(&call->results[index]);
  return error;
}
