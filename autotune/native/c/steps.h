// What generated code says of an operator: a sequence of steps, each of which makes one tensor.
// autotune/native/steps.py describes the fields.
#pragma once
#include "layer.h"

typedef enum { COMPUTE, VIEW, RESHAPE, CONCAT } Action;

typedef struct { Index count; const Index *at; } List;

typedef struct {
  Action action;
  List reads, frees, numbers;
  int rank, axis, output;
  Index size;
  bool fused;
  // For COMPUTE: the layer, and the names of its attributes.
  const Layer *layer;
  const char *schedule, *centering;
} Step;

typedef struct { const char *name; int inputs, count; const Step *steps; } Sequence;

// The generated file defines these.
extern const Sequence sequences[];
extern const int sequence_count;
