// Which kernel computes a layer, and the work that all kernels share before and after it.
#pragma once
#include "attention.h"
#include "broadcast.h"
#include "polyphase.h"
#include "transpose.h"

// `shape` checks the inputs and sets the shape of the result. `pack` is for layers with weights.
typedef struct {
  Error (*shape)(Job *);
  Error (*run)(const Job *);
  char *(*pack)(const Kernel *, const float *);
} Method;

static Method method_of(const Kernel *kernel) {
  if (kernel->schedule.transform && has_strides(kernel->layer)) return (Method){window_shape, run_polyphase, pack_polyphase};
  if (kernel->schedule.transform) return (Method){window_shape, run_toom_cook, pack_toom_cook};
  switch (kernel->layer->kind) {
    case MATMUL: return (Method){matmul_shape, run_direct, pack_direct};
    case CONV: case CONV_TRANSPOSE: return (Method){window_shape, run_direct, pack_direct};
    case DEPTHWISE: return (Method){window_shape, run_depthwise, pack_depthwise};
    case MAX_POOL: case AVERAGE_POOL: return (Method){window_shape, run_window, NULL};
    case UPSAMPLE: return (Method){window_shape, run_upsample, NULL};
    case REDUCE_SUM: case REDUCE_MEAN: case REDUCE_MAX: case REDUCE_MIN:
      return (Method){reduce_shape, run_reduce, NULL};
    case LAYER_NORM: case RMS_NORM: case SOFTMAX: return (Method){rows_shape, run_rows, NULL};
    case ATTENTION: return (Method){attention_shape, run_attention, NULL};
    case TRANSPOSE: return (Method){transpose_shape, run_transpose, NULL};
    default: return (Method){formula_shape, run_formula, NULL};
  }
}

static bool between(Index value, Index low, Index high) { return low <= value && value <= high; }

static bool is_valid(const Layer *layer, const Schedule *s) {
  return between(s->format, 0, SCALED - 1) && between(s->vectors, 1, MAX_VECTORS) &&
         between(s->rows, 1, 4096) && between(s->block, 16, 512) && s->block % 16 == 0 &&
         between(s->prefetch, 0, 1 << 20) && between(s->parts, 1, 4096) && between(s->paired, 0, 1) &&
         (!s->transform || (has_strides(layer) ? takes_polyphase : takes_toom_cook)(layer, s->transform)) &&
         (layer->kind != ATTENTION || s->format == FLOAT || s->format == INT16) &&
         tile_tables[packing_of(s, s->block).format][s->vectors - 1];
}

// Weights are packed when the session is created or, where the runtime does not offer them then,
// as in a branch, by the first run.
static Error pack_once(Kernel *kernel, const Tensor *weights) {
  const Layer *layer = kernel->layer;
  if (__atomic_load_n(&kernel->packed, __ATOMIC_ACQUIRE)) return NULL;
  if (size_of(weights) != window_size(layer) * layer->channels / layer->groups * layer->filters) return BAD_SHAPE;
  lock(&kernel->packing);
  char *packed = kernel->packed ? kernel->packed : method_of(kernel).pack(kernel, weights->data);
  __atomic_store_n(&kernel->packed, packed, __ATOMIC_RELEASE);
  unlock(&kernel->packing);
  return packed ? NULL : NO_MEMORY;
}

// Check a job's inputs, and give the shape of its output.
static Error prepare_job(Job *job, Kernel *kernel, Tensor *output) {
  const Layer *layer = kernel->layer;
  const Tensor *operands = job->inputs + layer->inputs;
  Method method = method_of(kernel);
  job->kernel = kernel;
  job->layer = layer;
  job->finish = layer->finish;
  job->output.first_row = 0;
  FOR(i, layer->operands) if (layer->scalars >> i & 1 && from_end(&operands[i], 1) != 1) return BAD_SHAPE;
  Error error = method.pack ? pack_once(kernel, &job->inputs[1]) : NULL;
  if (error || (error = method.shape(job))) return error;
  *output = job->result;
  FOR(i, layer->operands)
    if (!broadcast_with(output, &operands[i])) return "the inputs of a native kernel cannot be broadcast together";
  return NULL;
}

static void copy_block(const Output *output, const Block *block) {
  FOR(r, block->rows) {
    float *to = output->data + (block->row + r * block->row_step) * output->columns + block->column;
    copy_floats(to, block->values + r * block->stride, block->columns);
  }
}

// Where the operands make the output larger than the operator's result, that is computed first.
static float *expanded_result(const Job *given, const Tensor *output, Error *error) {
  Job job = *given;
  float *result = take_scratch(4 * size_of(&job.result)), *whole = NULL;
  job.finish = copy_block;
  job.output.data = result;
  job.output.columns = from_end(&job.result, 1);
  *error = result ? method_of(job.kernel).run(&job) : NO_MEMORY;
  job.result.data = result;
  if (!*error && !(whole = expanded(&job.result, output))) *error = NO_MEMORY;
  return_scratch(result);
  return whole;
}

static Error fill_output(Job *job, const Tensor *output) {
  float *copies[MAX_OPERANDS] = {0}, *result = NULL;
  bool formula = job->layer->kind == ELEMENTWISE, apart = !formula && size_of(output) != size_of(&job->result);
  Error error = NULL;
  if (apart) result = expanded_result(job, output, &error);
  Index axes = formula ? longest_rows(job, output) : 1;
  if (formula || apart) job->result = *output;
  job->result.data = result;
  job->output.columns = size_between(output, MAX(output->rank - axes, 0), output->rank);
  if (!error) error = bind_operands(job, output, axes, copies);
  if (!error) error = apart ? run_formula(job) : method_of(job->kernel).run(job);
  FOR(i, job->layer->operands) return_scratch(copies[i]);
  return_scratch(result);
  return error;
}
