// The steps that only move data: slices, reshapes, transposes of whole rows, and concatenations.
#pragma once
#include "job.h"
#include "steps.h"

// A tensor whose axes have these strides.
typedef struct { Tensor tensor; Index strides[MAX_RANK]; } View;

static Index clamped(Index position, Index size) {
  return position < 0 ? MAX(position + size, 0) : MIN(position, size);
}

// The numbers are a start and an end for each axis of `x`, and then the axis of `x` that each of the
// view's is, or -1 for a new one. An axis that is left out must have size 1.
static Error view_of(const Step *step, const Tensor *x, View *view) {
  if (x->rank != step->rank || (step->size && x->shape[step->axis] != step->size)) return BAD_SHAPE;
  const Index *ends = step->numbers.at, *order = ends + 2 * x->rank;
  Index sizes[MAX_RANK], strides[MAX_RANK], stride = 1, offset = 0;
  for (Index axis = x->rank - 1; axis >= 0; stride *= x->shape[axis--]) {
    Index start = clamped(ends[2 * axis], x->shape[axis]);
    sizes[axis] = MAX(clamped(ends[2 * axis + 1], x->shape[axis]) - start, 0);
    strides[axis] = stride;
    offset += start * stride;
  }
  view->tensor.rank = step->numbers.count - 2 * x->rank;
  NO_UNROLL FOR(axis, view->tensor.rank) {
    view->tensor.shape[axis] = order[axis] < 0 ? 1 : sizes[order[axis]];
    view->strides[axis] = order[axis] < 0 ? 0 : strides[order[axis]];
    if (order[axis] >= 0) sizes[order[axis]] = 1;
  }
  NO_UNROLL FOR(axis, x->rank) if (sizes[axis] != 1) return BAD_SHAPE;
  view->tensor.data = size_of(&view->tensor) ? x->data + offset : x->data;
  return NULL;
}

// The numbers are the new shape, in which 0 keeps a size and -1 takes what is left.
static Error reshaped(const Step *step, const Tensor *x, View *view) {
  Tensor *y = &view->tensor;
  Index open = -1;
  y->data = x->data;
  y->rank = step->numbers.count;
  NO_UNROLL FOR(axis, y->rank) {
    Index size = step->numbers.at[axis];
    if (!size && axis >= x->rank) return BAD_SHAPE;
    if (size < 0) open = axis;
    y->shape[axis] = size < 0 ? 1 : size ? size : x->shape[axis];
  }
  if (open >= 0 && size_of(y)) y->shape[open] = size_of(x) / size_of(y);
  else if (open >= 0) {
    // For an empty tensor, the empty axes are left out of both sizes.
    Index known = 1, whole = 1;
    NO_UNROLL FOR(axis, y->rank) known *= MAX(y->shape[axis], 1);
    NO_UNROLL FOR(axis, x->rank) whole *= MAX(x->shape[axis], 1);
    y->shape[open] = whole / known;
  }
  for (Index axis = y->rank - 1, stride = 1; axis >= 0; stride *= y->shape[axis--]) view->strides[axis] = stride;
  return size_of(y) == size_of(x) ? NULL : BAD_SHAPE;
}

// The first of the last axes that lie in memory as a tensor's do.
static Index contiguous_from(const View *view) {
  const Index *shape = view->tensor.shape;
  Index axis = view->tensor.rank, size = 1;
  for (; axis > 0 && (shape[axis - 1] == 1 || view->strides[axis - 1] == size); axis--) size *= shape[axis - 1];
  return axis;
}

static void copy_view(const View *view, float *to) {
  const Tensor *x = &view->tensor;
  Index outer = contiguous_from(view), length = size_between(x, outer, x->rank), at[MAX_RANK] = {0}, offset = 0;
  for (Index done = 0, size = size_of(x); done < size; done += length) {
    copy_floats(to + done, x->data + offset, length);
    for (Index axis = outer - 1; axis >= 0; axis--) {
      offset += view->strides[axis];
      if (++at[axis] < x->shape[axis]) break;
      offset -= at[axis] * view->strides[axis];
      at[axis] = 0;
    }
  }
}

// Add a part to the shape of a concatenation. As in the runtime, one of no length fits any other.
static Error lengthen(Tensor *whole, const Tensor *part, Index axis) {
  if (part->rank != whole->rank) return BAD_SHAPE;
  if (!part->shape[axis]) return NULL;
  Index before = whole->shape[axis];
  NO_UNROLL FOR(other, part->rank)
    if (before && other != axis && part->shape[other] != whole->shape[other]) return BAD_SHAPE;
  *whole = *part;
  whole->shape[axis] += before;
  return NULL;
}

// Copy a part to its place, which begins at `start` along the axis.
static void copy_part(const Tensor *part, const Tensor *whole, Index axis, Index start, float *to) {
  Index inner = size_between(whole, axis + 1, whole->rank), length = part->shape[axis] * inner;
  if (length) FOR(row, size_between(whole, 0, axis))
    copy_floats(to + (row * whole->shape[axis] + start) * inner, part->data + row * length, length);
}
