// What generated code shares with the kernels: the description of a layer, and its last step.
//
// A layer is one operator and the elementwise operators after it. The operator's kernel hands
// blocks of results to the layer's `Finish` while they are in the cache. That applies the generated
// formula to them and to the layer's operands, and writes the output.
#pragma once
#include "vector.h"

enum { MAX_RANK = 8, MAX_OPERANDS = 12, MAX_INPUTS = MAX_OPERANDS + 4, AXES = 3 };

typedef enum {
  ELEMENTWISE, MATMUL, CONV, CONV_TRANSPOSE, DEPTHWISE, MAX_POOL, AVERAGE_POOL, UPSAMPLE,
  REDUCE_SUM, REDUCE_MEAN, REDUCE_MAX, REDUCE_MIN, LAYER_NORM, RMS_NORM, SOFTMAX, ATTENTION,
  TRANSPOSE,
} Kind;

typedef enum { GIVEN_PADS, SAME_UPPER, SAME_LOWER } Padding;

// One spatial axis. `extra` is a transposed convolution's output padding.
typedef struct { int kernel, stride, dilation, before, after, extra; } Window;

// Tensors are seen as rows. Row r of the output reads row r / `repeats` % `count` of an operand,
// or row r if `count` is 0. The output's data begins with its `first_row`.
typedef struct { const float *data; Index step, repeats, count; } Operand;
typedef struct { float *data; Index columns, first_row; Operand operands[MAX_OPERANDS]; } Output;

// Results for `rows` rows of the output, `row_step` apart, from `row` and `column` on.
typedef struct {
  const float *values;
  Index stride, row, row_step, rows, column, columns;
} Block;

typedef void Finish(const Output *, const Block *);

typedef struct {
  Kind kind;
  // The operator's own inputs come first, and then the formula's operands.
  int inputs, operands;
  // A bit for each operand whose last axis is 1.
  unsigned scalars;
  Finish *finish;
  // Images are channels last. Their `spatial` axes are the last ones of `windows`.
  int spatial, channels, filters, groups;
  Window windows[AXES];
  Padding padding;
  bool ceil_mode, counts_padding, transposed, zeroes_masked_rows;
  // Its weights were published as bfloat16, and are not pruned.
  bool bfloat16;
  int heads, shared_heads;
  // A transpose puts its `rank` axes in this order. Apart from axes of size 1, that moves those
  // from `first_axis` to before `split_axis` to the end.
  int rank, order[MAX_RANK], first_axis, split_axis;
  // A normalization's epsilon, or the factor of attention's scores.
  float constant;
} Layer;

typedef Floats Formula(Floats x, const Floats *in);

INLINE const float *operand_row(const Operand *operand, Index row) {
  if (operand->count) row = row / operand->repeats % operand->count;
  return operand->data + row * operand->step;
}

// Generated code inlines this with constants for all but the first two arguments.
INLINE void apply(const Output *output, const Block *given, Formula *formula, bool reads_block,
                  int operands, unsigned scalars) {
  const Block block = *given;
  NO_UNROLL FOR(r, block.rows) {
    Index row = block.row + r * block.row_step;
    const float *x = reads_block ? block.values + r * block.stride : NULL, *from[MAX_OPERANDS];
    float *y = output->data + (row - output->first_row) * output->columns + block.column;
    Floats in[MAX_OPERANDS];
    UNROLL FOR(i, operands) {
      from[i] = operand_row(&output->operands[i], row);
      if (scalars >> i & 1) in[i] = *from[i];
      else from[i] += block.column;
    }
    Index c = 0;
    NO_UNROLL for (; c + LANES <= block.columns; c += LANES) {
      UNROLL FOR(i, operands) if (!(scalars >> i & 1)) in[i] = load(from[i] + c, LANES);
      store(y + c, formula(reads_block ? load(x + c, LANES) : 0, in), LANES);
    }
    Index rest = block.columns - c;
    if (!rest) continue;
    UNROLL FOR(i, operands) if (!(scalars >> i & 1)) in[i] = load(from[i] + c, rest);
    store(y + c, formula(reads_block ? load(x + c, rest) : 0, in), rest);
  }
}
