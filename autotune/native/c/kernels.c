// Layers as custom operators of ONNX Runtime. This file and its headers are the same for every model.
#include "attention.h"
#include "broadcast.h"
#include "depthwise.h"
#include "toom_cook.h"
#include "transpose.h"
#include "window.h"

// `shape` checks the inputs and sets the shape of the result. `pack` is for layers with weights.
typedef struct {
  Error (*shape)(Job *);
  Error (*run)(const Job *);
  char *(*pack)(const Kernel *, const float *);
} Method;

static Method method_of(const Kernel *kernel) {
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
         (!s->transform || takes_toom_cook(layer, s->transform)) &&
         (layer->kind != ATTENTION || s->format == FLOAT || s->format == INT16);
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

// A node need not have this attribute. Only rounded rows that hold all channels can use it.
static Error read_centering(Kernel *kernel, const void *info) {
  const Layer *layer = kernel->layer;
  size_t count = 0;
  if (failed(CALL(KernelInfoGetAttributeArray_float, info, "centering", NULL, &count))) return NULL;
  if (count != 2 * (size_t)layer->channels || layer->groups != 1 || layer->channels < FEW_CHANNELS ||
      !method_of(kernel).pack || !rounds_rows((Format)kernel->schedule.format))
    return "a native kernel was given a centering that does not fit it";
  if (!(kernel->centering = allocate(4 * (Index)count)) ||
      failed(CALL(KernelInfoGetAttributeArray_float, info, "centering", kernel->centering, &count)))
    return NO_MEMORY;
  Packing packing = layer_packing(kernel, layer->channels);
  normalize_blocks(&packing, kernel->centering + layer->channels);
  return NULL;
}

static Index kernel_count;

static void destroy(void *kernel) {
  if (!kernel) return;
  release(((Kernel *)kernel)->packed);
  release(((Kernel *)kernel)->centering);
  release(kernel);
  if (!__atomic_sub_fetch(&kernel_count, 1, __ATOMIC_ACQ_REL)) release_scratch();
}

static Status status_of(Error error) { return error ? CALL(CreateStatus, STATUS_FAIL, error) : NULL; }

static Status create(const Operator *operator, Api *unused UNUSED, const void *info, void **created) {
  Kernel described = {.layer = operator->layer}, *kernel;
  size_t fields = sizeof(Schedule) / sizeof(Index), found = fields;
  if (failed(CALL(KernelInfoGetAttributeArray_int64, info, "schedule", (Index *)&described.schedule, &found)) ||
      found != fields || !is_valid(described.layer, &described.schedule))
    return status_of("a native kernel was given a schedule that it does not have");
  if (!(kernel = allocate(sizeof(Kernel)))) return status_of(NO_MEMORY);
  *kernel = described;
  __atomic_add_fetch(&kernel_count, 1, __ATOMIC_ACQ_REL);
  int constant = 0;
  const void *value;
  Tensor weights;
  Error error = read_centering(kernel, info);
  if (!error && method_of(kernel).pack && !failed(CALL(KernelInfoGetConstantInput_tensor, info, 1, &constant, &value)) && constant)
    if (!(error = read_tensor(value, &weights))) error = pack_once(kernel, &weights);
  if (error) destroy(kernel);
  else *created = kernel;
  return status_of(error);
}

static Error read_inputs(Job *job) {
  const Layer *layer = job->layer;
  size_t count;
  if (failed(CALL(KernelContext_GetInputCount, job->context, &count)) || count != (size_t)(layer->inputs + layer->operands))
    return "a native kernel was given the wrong number of inputs";
  for (size_t i = 0; i < count; i++) {
    const void *value;
    Error error = read_tensor(failed(CALL(KernelContext_GetInput, job->context, i, &value)) ? NULL : value, &job->inputs[i]);
    if (error) return error;
  }
  FOR(i, layer->operands)
    if (layer->scalars >> i & 1 && from_end(&job->inputs[layer->inputs + i], 1) != 1) return BAD_SHAPE;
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

static Status compute(void *given, void *context) {
  Kernel *kernel = given;
  Job job;
  job.kernel = kernel;
  job.layer = kernel->layer;
  job.context = context;
  job.finish = kernel->layer->finish;
  Method method = method_of(kernel);
  Error error = read_inputs(&job);
  if (!error && method.pack) error = pack_once(kernel, &job.inputs[1]);
  if (error || (error = method.shape(&job))) return status_of(error);
  Tensor output = job.result;
  FOR(i, job.layer->operands)
    if (!broadcast_with(&output, &job.inputs[job.layer->inputs + i]))
      return status_of("the inputs of a native kernel cannot be broadcast together");
  void *value, *data;
  Status status = CALL(KernelContext_GetOutput, context, 0, output.shape, (size_t)output.rank, &value);
  if (status || !size_of(&output) || (status = CALL(GetTensorMutableData, value, &data))) return status;
  job.output.data = data;
  return status_of(fill_output(&job, &output));
}

static const char *name_of(const Operator *operator) { return ((const Layer *)operator->layer)->name; }
static const char *on_the_cpu(const Operator *operator UNUSED) { return NULL; }
static size_t one_port(const Operator *operator UNUSED) { return 1; }
static int is_float(const Operator *operator UNUSED, size_t index UNUSED) { return ELEMENT_FLOAT; }
static int is_variadic(const Operator *operator UNUSED, size_t index UNUSED) { return VARIADIC; }
static int as_usual(const Operator *operator UNUSED, size_t index UNUSED) { return 0; }
static int one(const Operator *operator UNUSED) { return 1; }

Status add_operators(void *options, const ApiBase *base) {
  // Every session shares one domain, which has to outlive them all.
  static void *domain;
  static bool locked;
  Status status = NULL;
  lock(&locked);
  if (!api && (api = base->GetApi(API_VERSION))) {
    status = CALL(CreateCustomOpDomain, "autotune.native", &domain);
    for (int i = 0; i < layer_count && !status; i++) {
      operators[i] = (Operator){
          .version = 16, .layer = &layers[i], .GetName = name_of, .GetExecutionProviderType = on_the_cpu,
          .GetInputType = is_float, .GetInputTypeCount = one_port, .GetInputCharacteristic = is_variadic,
          .GetOutputType = is_float, .GetOutputTypeCount = one_port, .GetOutputCharacteristic = as_usual,
          .GetInputMemoryType = as_usual, .GetVariadicInputMinArity = one, .GetVariadicInputHomogeneity = one,
          .GetVariadicOutputMinArity = one, .GetVariadicOutputHomogeneity = one,
          .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = destroy};
      status = CALL(CustomOpDomain_Add, domain, &operators[i]);
    }
  }
  unlock(&locked);
  // A runtime that is too old for the library runs the standard operators.
  return status || !domain ? status : CALL(AddCustomOpDomain, options, domain);
}
