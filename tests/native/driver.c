// Runs a library's kernels where ONNX Runtime cannot: under sanitizers, and under an emulator.
//
// Standard input has cases of 64-bit integers and floats: the operator's index, the allocations that
// may succeed (-1 for all), the schedule, the number of inputs, the centering, and the inputs. The
// last two are tensors, each with its rank, shape and data.
// Standard output has the number of operators, and then for each case the first output, or -1 for an error.
#include "runtime.h"

#ifdef BARE
static long call_system(long number, long a, const void *b, long c) {
#ifdef __aarch64__
  register long x0 __asm__("x0") = a, x1 __asm__("x1") = (long)b, x2 __asm__("x2") = c, x8 __asm__("x8") = number;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x8) : "memory");
  return x0;
}
enum { READ = 63, WRITE = 64, EXIT = 93 };
unsigned long getauxval(unsigned long type) { return type ? ~0ul : 0; }
#else
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
  return number;
}
enum { READ = 0, WRITE = 1, EXIT = 60 };
#endif
static long read(int file, void *to, size_t bytes) { return call_system(READ, file, to, (long)bytes); }
static long write(int file, const void *from, size_t bytes) { return call_system(WRITE, file, from, (long)bytes); }
static _Alignas(64) char heap[1 << 30];
static size_t used;
static void *malloc(size_t bytes) { return heap + (used += (bytes + 63) / 64 * 64) - (bytes + 63) / 64 * 64; }
static int posix_memalign(void **memory, size_t alignment, size_t bytes) { return *memory = malloc(bytes), !alignment; }
static void free(void *memory) { (void)memory; }
int main(void);
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) { call_system(EXIT, main(), 0, 0); }
Status RegisterCustomOps(void *, const ApiBase *);
#else
long read(int, void *, size_t), write(int, const void *, size_t);
int posix_memalign(void **, size_t, size_t);
void *malloc(size_t), free(void *);
#define RegisterCustomOps add_operators
#endif

typedef struct { int64_t rank, shape[8], size; float *data; } Value;
static struct { int64_t layer, allocations, schedule[10], count; } header;
static Value centering, inputs[64], outputs[64];
static int64_t operator_count;

static int take(void *to, int64_t bytes) {
  for (long got; bytes > 0; bytes -= got, to = (char *)to + got)
    if ((got = read(0, to, (size_t)bytes)) <= 0) return 0;
  return 1;
}

static void put(const void *from, int64_t bytes) {
  for (long done; bytes > 0; bytes -= done, from = (const char *)from + done)
    if ((done = write(1, from, (size_t)bytes)) <= 0) return;
}

static void give_room(Value *value) {
  value->size = 4;
  for (int64_t axis = 0; axis < value->rank; axis++) value->size *= value->shape[axis];
  value->data = malloc((size_t)value->size);
}

static void take_value(Value *x) { take(&x->rank, 8), take(x->shape, 8 * x->rank), give_room(x), take(x->data, x->size); }

#pragma clang diagnostic ignored "-Wunused-parameter"
#define DECLARE(place, name, ...) static name##_Type name;
RUNTIME_FUNCTIONS(DECLARE)
static Status CreateStatus(int code, const char *message) { return (Status)message; }
static Status ReleaseStatus(Status status) { return 0; }
static Status CreateCustomOpDomain(const char *name, void **domain) { return *domain = &header, (Status)0; }
static Status CustomOpDomain_Add(void *domain, const void *operator) { return operator_count++, (Status)0; }
static Status AddCustomOpDomain(void *options, void *domain) { return 0; }
static Status GetTensorMutableData(const void *value, void **data) { return *data = ((const Value *)value)->data, (Status)0; }
static Status GetAllocatorWithDefaultOptions(void **allocator) { return *allocator = 0; }
static Status AllocatorFree(void *allocator, void *memory) { return free(memory), (Status)0; }
static Status AllocatorAlloc(void *allocator, size_t bytes, void **memory) {
  if (!header.allocations) return "no memory";
  header.allocations--;
  return posix_memalign(memory, 64, bytes) ? "no memory" : 0;
}
static Status KernelContext_GetInputCount(const void *context, size_t *count) { return *count = (size_t)header.count, (Status)0; }
static Status KernelContext_GetInput(const void *context, size_t index, const void **value) { return *value = &inputs[index], (Status)0; }
static Status KernelContext_GetOutput(void *context, size_t index, const int64_t *shape, size_t rank, void **value) {
  outputs[index].rank = (int64_t)rank;
  for (size_t axis = 0; axis < rank; axis++) outputs[index].shape[axis] = shape[axis];
  give_room(*value = &outputs[index]);
  return 0;
}
static Status KernelInfoGetAttributeArray_int64(const void *info, const char *name, int64_t *values, size_t *count) {
  for (size_t i = 0; i < *count; i++) values[i] = header.schedule[i];
  return 0;
}
static Status KernelInfoGetAttributeArray_float(const void *info, const char *name, float *values, size_t *count) {
  *count = (size_t)centering.size / 4;
  for (size_t i = 0; values && i < *count; i++) values[i] = centering.data[i];
  return *count ? 0 : "no such attribute";
}
static Status KernelInfoGetConstantInput_tensor(const void *info, size_t index, int *is_constant, const void **value) {
  *is_constant = header.schedule[3] % 2;
  return *value = &inputs[index], (Status)0;
}
static Status KernelContext_ParallelFor(const void *context, void (*task)(void *, size_t), size_t count, size_t batches, void *argument) {
  while (count) task(argument, --count);
  return 0;
}
static Status GetTensorElementTypeAndShapeDataReference(const void *given, int *type, const int64_t **shape, size_t *rank) {
  const Value *value = given;
  *type = ELEMENT_FLOAT, *shape = value->shape, *rank = (size_t)value->rank;
  return 0;
}

#define ENTRY(place, name, ...) [place] = (void (*)(void))name,
static Api table[] = {RUNTIME_FUNCTIONS(ENTRY)};
static Api *get_api(uint32_t version) { return table; }

int main(void) {
  if (RegisterCustomOps(0, &(ApiBase){get_api})) return 1;
  put(&operator_count, 8);
  while (operator_count && take(&header, sizeof header)) {
    take_value(&centering);
    for (int64_t i = 0; i < header.count; i++) take_value(&inputs[i]);
    const Operator *operator = &operators[header.layer];
    void *kernel = 0;
    if (operator->CreateKernelV2(operator, table, 0, &kernel) || operator->KernelComputeV2(kernel, 0)) outputs->rank = -1;
    put(&outputs->rank, 8);
    if (outputs->rank >= 0) put(outputs->shape, 8 * outputs->rank), put(outputs->data, outputs->size);
    operator->KernelDestroy(kernel);
    for (int i = 0; i < 64; i++) free(outputs[i].data), outputs[i].data = 0;
    free(centering.data);
    for (int64_t i = 0; i < header.count; i++) free(inputs[i].data);
  }
  return 0;
}
