// Sequences as custom operators of ONNX Runtime. This file and its headers are the same for every model.
#include "sequence.h"

// A node need not have this attribute. Only rounded rows that hold all channels can use it.
static Error read_centering(Kernel *kernel, const void *info, const char *name) {
  const Layer *layer = kernel->layer;
  size_t count = 0;
  if (failed(CALL(KernelInfoGetAttributeArray_float, info, name, NULL, &count))) return NULL;
  if (count != 2 * (size_t)layer->channels || layer->groups != 1 || layer->channels < FEW_CHANNELS ||
      !method_of(kernel).pack || !rounds_rows((Format)kernel->schedule.format))
    return "a native kernel was given a centering that does not fit it";
  if (!(kernel->centering = allocate(4 * (Index)count)) ||
      failed(CALL(KernelInfoGetAttributeArray_float, info, name, kernel->centering, &count)))
    return NO_MEMORY;
  Packing packing = layer_packing(kernel, layer->channels);
  normalize_blocks(&packing, kernel->centering + layer->channels);
  return NULL;
}

static Error create_kernel(Kernel *kernel, const Step *step, const void *info) {
  size_t fields = sizeof(Schedule) / sizeof(Index), found = fields;
  kernel->layer = step->layer;
  if (failed(CALL(KernelInfoGetAttributeArray_int64, info, step->schedule, (Index *)&kernel->schedule, &found)) ||
      found != fields || !is_valid(kernel->layer, &kernel->schedule))
    return "a native kernel was given a schedule that it does not have; use the library that was built with this model";
  int constant = 0;
  const void *value;
  Tensor weights;
  Error error = read_centering(kernel, info, step->centering);
  if (error || !method_of(kernel).pack) return error;
  if (failed(CALL(KernelInfoGetConstantInput_tensor, info, (size_t)~step->reads.at[1], &constant, &value)) || !constant) return NULL;
  return (error = read_tensor(value, &weights)) ? error : pack_once(kernel, &weights);
}

// The shortest transform is as exact as none. The weights are packed by the first run that needs them.
static Kernel in_float(const Kernel *kernel) {
  Kernel exact = {kernel->layer, kernel->schedule};
  exact.schedule.format = FLOAT;
  exact.schedule.transform = exact.schedule.transform && takes_toom_cook(exact.layer, 4) ? 4 : 0;
  exact.schedule.paired = 0;
  return exact;
}

static Index node_count;

static void destroy(void *given) {
  Node *node = given;
  if (!node) return;
  FOR(i, 2 * node->sequence->count) {
    release(node->kernels[i].packed);
    release(node->kernels[i].centering);
  }
  release(node);
  if (!__atomic_sub_fetch(&node_count, 1, __ATOMIC_ACQ_REL)) release_scratch();
}

static Status status_of(Error error) { return error ? CALL(CreateStatus, STATUS_FAIL, error) : NULL; }

static Status create(const Operator *operator, Api *unused UNUSED, const void *info, void **created) {
  const Sequence *sequence = operator->sequence;
  Node *node = allocate((Index)sizeof(Node) + 2 * sequence->count * (Index)sizeof(Kernel));
  if (!node) return status_of(NO_MEMORY);
  __atomic_add_fetch(&node_count, 1, __ATOMIC_ACQ_REL);
  node->sequence = sequence;
  FOR(i, 2 * sequence->count) node->kernels[i] = (Kernel){0};
  Error error = NULL;
  for (Index i = 0; i < sequence->count && !error; i++)
    if (sequence->steps[i].action == COMPUTE) error = create_kernel(&node->kernels[i], &sequence->steps[i], info);
  FOR(i, sequence->count) node->kernels[sequence->count + i] = in_float(&node->kernels[i]);
  if (error) destroy(node);
  else *created = node;
  return status_of(error);
}

// A node may have one more input than its steps read: a number that is over 1 if none may round.
static Error read_guard(const void *context, size_t place, bool *exact) {
  Tensor guard;
  Error error = read_node_input(context, place, &guard);
  if (error || size_of(&guard) != 1) return error ? error : BAD_SHAPE;
  *exact = !(*guard.data <= 1);
  return NULL;
}

static Status compute(void *node, void *context) {
  const Sequence *sequence = ((Node *)node)->sequence;
  size_t count, read = (size_t)sequence->inputs;
  bool exact = false;
  if (failed(CALL(KernelContext_GetInputCount, context, &count)) || (count != read && count != read + 1))
    return status_of("a native kernel was given the wrong number of inputs");
  Error error = count > read ? read_guard(context, read, &exact) : NULL;
  if (error) return status_of(error);
  Result only, *results = sequence->count > 1 ? take_scratch(sequence->count * (Index)sizeof(Result)) : &only;
  Call call = {node, context, results, exact};
  error = results ? run_steps(&call) : NO_MEMORY;
  if (results != &only) return_scratch(results);
  return call.status ? call.status : status_of(error);
}

static const char *name_of(const Operator *operator) { return ((const Sequence *)operator->sequence)->name; }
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
    for (int i = 0; i < sequence_count && !status; i++) {
      operators[i] = (Operator){
          .version = 16, .sequence = &sequences[i], .GetName = name_of, .GetExecutionProviderType = on_the_cpu,
          .GetInputType = is_float, .GetInputTypeCount = one_port, .GetInputCharacteristic = is_variadic,
          .GetOutputType = is_float, .GetOutputTypeCount = one_port, .GetOutputCharacteristic = is_variadic,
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
