// The part of ONNX Runtime's C API that the library uses.
// The API is a table of functions that only ever grows, so each is declared by its place there.
// tests/native/test_abi.py holds these declarations against the runtime's own header.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 24, STATUS_FAIL = 1, ELEMENT_FLOAT = 1, VARIADIC = 2 };

// A null status means success.
typedef void *Status;

#define RUNTIME_FUNCTIONS(F)                                                                   \
  F(0, CreateStatus, int code, const char *message)                                            \
  F(26, CreateCustomOpDomain, const char *name, void **domain)                                 \
  F(27, CustomOpDomain_Add, void *domain, const void *operator)                                \
  F(28, AddCustomOpDomain, void *options, void *domain)                                        \
  F(51, GetTensorMutableData, const void *value, void **data)                                  \
  F(75, AllocatorAlloc, void *allocator, size_t bytes, void **memory)                          \
  F(76, AllocatorFree, void *allocator, void *memory)                                          \
  F(78, GetAllocatorWithDefaultOptions, void **allocator)                                      \
  F(88, KernelContext_GetInputCount, const void *context, size_t *count)                       \
  F(90, KernelContext_GetInput, const void *context, size_t index, const void **value)         \
  F(91, KernelContext_GetOutput, void *context, size_t index, const int64_t *shape,            \
    size_t rank, void **value)                                                                 \
  F(93, ReleaseStatus, Status status)                                                          \
  F(162, KernelInfoGetAttributeArray_float, const void *info, const char *name,                \
    float *values, size_t *count)                                                              \
  F(163, KernelInfoGetAttributeArray_int64, const void *info, const char *name,                \
    int64_t *values, size_t *count)                                                            \
  F(249, KernelInfoGetConstantInput_tensor, const void *info, size_t index, int *is_constant,  \
    const void **value)                                                                        \
  F(274, KernelContext_ParallelFor, const void *context, void (*task)(void *, size_t),         \
    size_t count, size_t batches, void *argument)                                              \
  F(414, GetTensorElementTypeAndShapeDataReference, const void *value, int *type,              \
    const int64_t **shape, size_t *rank)

#define DECLARE(place, name, ...) \
  enum { name##_PLACE = place };  \
  typedef Status name##_Type(__VA_ARGS__);
RUNTIME_FUNCTIONS(DECLARE)
#undef DECLARE

typedef void (*const Api)(void);
typedef struct { Api *(*GetApi)(uint32_t version); } ApiBase;
#define CALL(name, ...) ((name##_Type *)api[name##_PLACE])(__VA_ARGS__)

// The runtime's OrtCustomOp as of version 16, and then the sequence that it computes.
typedef struct Operator Operator;
struct Operator {
  uint32_t version;
  void *CreateKernel;
  const char *(*GetName)(const Operator *);
  const char *(*GetExecutionProviderType)(const Operator *);
  int (*GetInputType)(const Operator *, size_t);
  size_t (*GetInputTypeCount)(const Operator *);
  int (*GetOutputType)(const Operator *, size_t);
  size_t (*GetOutputTypeCount)(const Operator *);
  void *KernelCompute;
  void (*KernelDestroy)(void *);
  int (*GetInputCharacteristic)(const Operator *, size_t);
  int (*GetOutputCharacteristic)(const Operator *, size_t);
  int (*GetInputMemoryType)(const Operator *, size_t);
  int (*GetVariadicInputMinArity)(const Operator *);
  int (*GetVariadicInputHomogeneity)(const Operator *);
  int (*GetVariadicOutputMinArity)(const Operator *);
  int (*GetVariadicOutputHomogeneity)(const Operator *);
  Status (*CreateKernelV2)(const Operator *, Api *, const void *info, void **kernel);
  Status (*KernelComputeV2)(void *kernel, void *context);
  void *later_versions[7];
  const void *sequence;
};

// The generated file has room for an operator for each sequence.
extern Operator operators[];
Status add_operators(void *options, const ApiBase *base);
