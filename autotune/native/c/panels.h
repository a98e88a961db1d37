// Packing weights into panels.
//
// A panel holds some vectors of weight columns. For each block it has their scales, for INT8 the
// sums to start from or, if it is paired, the terms of pairs.h, and then the values: each lane has
// those of one column at several depths.
// A centered panel ends with a line for each block: the product of its direction and its weights.
#pragma once
#include "rounding.h"

// One block of some columns. Where rows are multiplied by `factors`, weights are divided by them.
typedef struct { const float *data, *factors; Index stride, depth, columns; } Weights;

INLINE Floats weights_at(const Weights *w, Index k) {
  Floats line = load(w->data + k * w->stride, w->columns);
  return w->factors ? line * (1 / w->factors[k]) : line;
}

INLINE Floats column_scales(Format format, bool paired, const Weights *w) {
  Floats peaks = 0, squares = 0;
  FOR(k, w->depth) peaks = larger_magnitude(peaks, absolute(weights_at(w, k)));
  Floats largest = paired           ? (float)LARGEST_PAIRED
                   : format == INT8 ? (float)LARGEST_BYTE_WEIGHT
                                    : (float)((1u << (32 / per_lane(format) - 1)) - 1);
  Floats scales = peaks / largest;
  // Under a power of two, most weights that were published in 16 bits stay exact.
  if (format == W16) scales = (Floats)(((Words)scales + 0x007FFFFFu) & 0x7F800000u);
  if (format == W12) scales = (Floats)((Words)peaks & 0x7F800000u);
  if (format == INT16 || format == SCALED) {
    Floats inverse = 1 / at_least(peaks, NEGLIGIBLE);
    FOR(k, w->depth) {
      Floats each = weights_at(w, k) * inverse;
      squares += each * each;
    }
    scales = at_least(scales, __builtin_elementwise_sqrt(squares) * (peaks / NORM));
  }
  return choose(peaks < NEGLIGIBLE, 0.f, choose(peaks < INFINITY, scales, NAN));
}

// Pack one block of one vector of columns. `to` has a row of `vectors` for each line.
INLINE void pack_block(Format format, bool paired, const Weights *w, Words *to, Index vectors) {
  Floats scales = column_scales(format, paired, w);
  Floats inverse = choose(scales > 0, 1 / scales, 0.f);
  Index together = per_lane(format), count = w->depth;
  uint32_t bits = 32 / (uint32_t)together;
  Words *const values = to + (header_rows(format) + paired) * vectors, *line = values, sums = 0;
  for (Index k = 0; k < count; k += together, line += line_words(format) * vectors) {
    if (format == W12) {
      Floats weights[W12_WEIGHTS];
      UNROLL FOR(i, W12_WEIGHTS) weights[i] = weights_at(w, k + i) * inverse;
      pack_w12(weights, line, vectors);
      continue;
    }
    Words lane = 0;
    if (format == SCALED) lane = (Words)(weights_at(w, k) * inverse);
    else NO_UNROLL FOR(i, MIN(together, count - k)) {
      Words steps = nearest_integer(weights_at(w, k + i) * inverse);
      lane |= (steps & ((1u << bits) - 1)) << (bits * (uint32_t)i);
      sums += steps;
    }
    *line = lane;
  }
  to[0] = (Words)scales;
  if (format == INT8) to[vectors] = -sums * BYTE_OFFSET;
  if (CAN_PAIR && paired) to[vectors] = column_terms(format, values, divide_up(count, together), vectors);
}

// Pack a matrix of the packing's depth, whose rows are `stride` apart, into panels.
static void pack_panels(const Packing *packing, const float *w, Index stride, Index columns, char *to) {
  Index vectors = packing->vectors, count = round_up(columns, packing->width) / LANES;
  Index lines = packing->header + packing->block / per_lane(packing->format) * line_words(packing->format);
  for (Index first = 0, line = 0; first < packing->depth; first += packing->block, line += lines) {
    Index depth = MIN(packing->block, packing->depth - first);
    const float *factors = packing->factors ? packing->factors + first : NULL;
    FOR(v, count) {
      Words *panel = (Words *)(to + v / vectors * packing->panel_bytes) + v % vectors, *into = panel + line * vectors;
      Index left = MAX(columns - v * LANES, 0);
      const Weights block = {w + first * stride + (left ? v * LANES : 0), factors, stride, depth, left};
      if (packing->format == INT16) pack_block(INT16, packing->paired, &block, into, vectors);
      else if (packing->format == W16) pack_block(W16, false, &block, into, vectors);
      else if (packing->format == W12) pack_block(W12, false, &block, into, vectors);
      else if (packing->format == SCALED) pack_block(SCALED, true, &block, into, vectors);
      else if (packing->format == INT8) pack_block(INT8, false, &block, into, vectors);
      else if (packing->format == W8) pack_block(W8, false, &block, into, vectors);
      else if (packing->format == W4) pack_block(W4, false, &block, into, vectors);
      else FOR(k, depth) into[k * vectors] = (Words)load(block.data + k * stride, left);
      if (!factors) continue;
      Floats along = 0;
      NO_UNROLL FOR(k, depth) along += packing->direction[first + k] * weights_at(&block, k);
      panel[(packing->lines + first / packing->block) * vectors] = (Words)along;
    }
  }
}
