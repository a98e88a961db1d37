// Rounding both sides of a product to integers, and laying them out for the tiles.
//
// The depth is cut into blocks, each with its own scale. For 16-bit products a block is scaled to a
// Euclidean norm of at most NORM, so by the Cauchy-Schwarz inequality its sum fits 32 bits.
// A NaN or an infinity makes its block's scale NaN, and so every result that reads it.
//
// A rounded row is its scales, then its values. A panel holds some vectors of weight columns. For
// each block it has their scales, for INT8 the sums to start from, and then the values: each lane
// has those of one column at several depths.
#pragma once
#include "job.h"

#define NORM 46000.f
// Below this the inverse of a scale would overflow.
#define NEGLIGIBLE 1e-30f
// Between these the squares of a block neither overflow nor vanish.
#define SMALL_PEAK 1e-15f
#define LARGE_PEAK 1e15f

typedef struct {
  Format format;
  Index vectors, width, depth, block, blocks, row_bytes, panel_bytes;
} Packing;

INLINE Index per_lane(Format format) {
  return format == FLOAT ? 1 : format == W4 ? 8 : format == W8 || format == INT8 ? 4 : 2;
}
INLINE Index header_rows(Format format) { return format == FLOAT ? 0 : format == INT8 ? 2 : 1; }
INLINE bool rounds_rows(Format format) { return format == INT16 || format == INT8; }

// Describe the first `depth` of each row and panel, in blocks that stay as they are.
static Packing with_depth(Packing packing, Index depth) {
  Format format = packing.format;
  Index blocks = divide_up(depth, packing.block);
  Index lines = divide_up(depth, per_lane(format)) + blocks * header_rows(format);
  packing.depth = depth;
  packing.blocks = blocks;
  packing.row_bytes = rounds_rows(format) ? 4 * blocks + round_up(depth, LANES) * 4 / per_lane(format)
                                          : 4 * depth;
  packing.panel_bytes = 4 * lines * packing.width;
  return packing;
}

static Packing packing_of(const Schedule *schedule, Index depth) {
  Format format = (Format)schedule->format;
  // Float rows are read in place, so they cannot be padded to whole lanes.
  if (!rounds_rows(format) && depth % per_lane(format)) format = FLOAT;
  Index block = round_up(divide_up(depth, divide_up(depth, schedule->block)), 16);
  Packing packing = {format, schedule->vectors, schedule->vectors * LANES, .block = block};
  if (format == FLOAT) packing.block = depth;
  return with_depth(packing, depth);
}

// The scales of blocks of `count` numbers with these peaks and sums of squares.
INLINE Floats row_scales(Format format, Floats peaks, Floats squares, Index count) {
  Floats scales = peaks * (format == INT8 ? 1.f / 127 : 1.f / 32767);
  if (format == INT16) {
    Floats most = peaks * (__builtin_sqrtf((float)count + 1) / NORM);
    Floats norms = __builtin_elementwise_sqrt(squares) * (1 / NORM);
    scales = choose((peaks > SMALL_PEAK) & (peaks < LARGE_PEAK), at_least(scales, norms), most);
  }
  return choose(peaks < NEGLIGIBLE, 0.f, choose(peaks < INFINITY, scales, NAN));
}

INLINE void round_vector(Format format, Floats x, char *to, Index at) {
  Words steps = (Words)(x + ROUNDER);
  if (format == INT8) *(Bytes *)(to + at) = __builtin_convertvector(steps + BYTE_OFFSET, Bytes);
  else *(Shorts *)(to + 2 * at) = __builtin_convertvector(steps, Shorts);
}

// Round one block of up to LANES rows, whose scales are then found in one vector.
INLINE void round_blocks(Format format, const float *x, Index stride, Index rows, Index count,
                         char *scale, char *to, Index to_stride) {
  Floats squares[LANES], peaks[LANES];
  Index pairs = count & -(2 * LANES);
  NO_UNROLL FOR(row, LANES) {
    Floats sum = 0, other = 0, peak = 0;
    if (row < rows) {
      const float *from = x + row * stride;
      NO_UNROLL for (Index i = 0; i < pairs; i += 2 * LANES) {
        Floats a = load(from + i, LANES), b = load(from + i + LANES, LANES);
        sum += a * a;
        other += b * b;
        peak = larger_magnitude(peak, larger_magnitude(absolute(a), absolute(b)));
      }
      NO_UNROLL for (Index i = pairs; i < count; i += LANES) {
        Floats a = load(from + i, count - i);
        sum += a * a;
        peak = larger_magnitude(peak, absolute(a));
      }
    }
    squares[row] = sum + other;
    peaks[row] = peak;
  }
  float scales[LANES], inverses[LANES];
  Floats found = row_scales(format, reduce_each(peaks, true), reduce_each(squares, false), count);
  store(scales, found, LANES);
  store(inverses, choose(found > 0, 1 / found, 0.f), LANES);
  NO_UNROLL for (Index row = 0; row < rows; row++, x += stride, to += to_stride) {
    Floats inverse = inverses[row];
    *(float *)(scale + row * to_stride) = scales[row];
    NO_UNROLL for (Index i = 0; i < pairs; i += 2 * LANES) {
      Floats a = load(x + i, LANES) * inverse, b = load(x + i + LANES, LANES) * inverse;
#if defined(__AVX2__) && LANES == 8
      if (format == INT16) {
        Floats both = (Floats)__builtin_ia32_packssdw256(__builtin_ia32_cvtps2dq256(a), __builtin_ia32_cvtps2dq256(b));
        *(Floats *)(to + 2 * i) = __builtin_shufflevector(both, both, 0, 1, 4, 5, 2, 3, 6, 7);
        continue;
      }
#endif
      round_vector(format, a, to, i);
      round_vector(format, b, to, i + LANES);
    }
    NO_UNROLL for (Index i = pairs; i < count; i += LANES) round_vector(format, load(x + i, count - i) * inverse, to, i);
  }
}

static void round_rows(const Packing *given, const float *x, Index stride, Index rows, char *to,
                       Index to_stride) {
  const Packing packing = *given;
  for (Index row = 0; row < rows; row += LANES, to += (row < rows) * LANES * to_stride) FOR(block, packing.blocks) {
    Index first = block * packing.block, count = MIN(packing.block, packing.depth - first);
    const float *from = x + row * stride + first;
    char *scale = to + 4 * block, *values = to + 4 * packing.blocks;
    Index some = MIN(LANES, rows - row);
    if (packing.format == INT8) round_blocks(INT8, from, stride, some, count, scale, values + first, to_stride);
    else round_blocks(INT16, from, stride, some, count, scale, values + 2 * first, to_stride);
  }
}

// The scale of each of some columns, for one block.
INLINE Floats column_scales(Format format, const float *w, Index stride, Index count, Index columns) {
  Floats peaks = 0, squares = 0;
  FOR(k, count) peaks = larger_magnitude(peaks, absolute(load(w + k * stride, columns)));
  Floats largest = format == INT8 ? (float)LARGEST_BYTE_WEIGHT
                                  : (float)((1 << (32 / per_lane(format) - 1)) - 1);
  Floats scales = peaks / largest;
  // Under a power of two, most weights that were published in 16 bits stay exact.
  if (format == W16) scales = (Floats)(((Words)scales + 0x007FFFFFu) & 0x7F800000u);
  if (format == INT16) {
    Floats inverse = 1 / at_least(peaks, NEGLIGIBLE);
    FOR(k, count) {
      Floats each = load(w + k * stride, columns) * inverse;
      squares += each * each;
    }
    scales = at_least(scales, __builtin_elementwise_sqrt(squares) * (peaks / NORM));
  }
  return choose(peaks < NEGLIGIBLE, 0.f, choose(peaks < INFINITY, scales, NAN));
}

// Pack one block of one vector of columns. `to` has a row of `vectors` for each line.
INLINE void pack_block(Format format, const float *w, Index stride, Index count, Index columns,
                       Words *to, Index vectors) {
  Floats scales = column_scales(format, w, stride, count, columns);
  Floats inverse = choose(scales > 0, 1 / scales, 0.f);
  Index together = per_lane(format);
  uint32_t bits = 32 / (uint32_t)together;
  Words *line = to + header_rows(format) * vectors, sums = 0;
  for (Index k = 0; k < count; k += together, line += vectors) {
    Words lane = 0;
    NO_UNROLL FOR(i, MIN(together, count - k)) {
      Words steps = nearest_integer(load(w + (k + i) * stride, columns) * inverse);
      lane |= (steps & ((1u << bits) - 1)) << (bits * (uint32_t)i);
      sums += steps;
    }
    *line = lane;
  }
  to[0] = (Words)scales;
  if (format == INT8) to[vectors] = -sums * BYTE_OFFSET;
}

// Pack a matrix of the packing's depth, whose rows are `stride` apart, into panels.
static void pack_panels(const Packing *packing, const float *w, Index stride, Index columns, char *to) {
  Index vectors = packing->vectors, count = round_up(columns, packing->width) / LANES;
  Index lines = header_rows(packing->format) + packing->block / per_lane(packing->format);
  for (Index first = 0, line = 0; first < packing->depth; first += packing->block, line += lines) {
    Index depth = MIN(packing->block, packing->depth - first);
    FOR(v, count) {
      Words *into = (Words *)(to + v / vectors * packing->panel_bytes) + line * vectors + v % vectors;
      Index left = MAX(columns - v * LANES, 0);
      const float *from = w + first * stride + (left ? v * LANES : 0);
      if (packing->format == INT16) pack_block(INT16, from, stride, depth, left, into, vectors);
      else if (packing->format == W16) pack_block(W16, from, stride, depth, left, into, vectors);
      else if (packing->format != FLOAT) pack_block(packing->format, from, stride, depth, left, into, vectors);
      else FOR(k, depth) into[k * vectors] = (Words)load(from + k * stride, left);
    }
  }
}
