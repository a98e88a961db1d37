// Rounding a product's rows to integers, in blocks that its weights share.
//
// The depth is cut into blocks, each with its own scale. For 16-bit products a block is scaled to a
// Euclidean norm of at most NORM, so by the Cauchy-Schwarz inequality its sum fits 32 bits.
// A NaN or an infinity makes its block's scale NaN, and so every result that reads it.
//
// A rounded row is its scales, then if it is paired the terms of pairs.h, then its values.
//
// Rounding errors grow with the norms of both sides. A centered layer lessens those in two ways that
// leave the product as it is. It multiplies each channel by a factor, by which it divides that
// channel's weights. And it takes out of each block its projection on a direction, the usual row's.
// The projections' lengths end the row, and their part of the product is computed in float.
#pragma once
#include "pairs.h"
#include "w12.h"

#define NORM 46000.f
// Below this the inverse of a scale would overflow.
#define NEGLIGIBLE 1e-30f
// Between these the squares of a block neither overflow nor vanish.
#define SMALL_PEAK 1e-15f
#define LARGE_PEAK 1e15f

// A panel has `lines`, and then one for each of the `projections`. These and the two pointers are
// 0 unless the layer is centered. `header` counts the lines before each block's values, and
// `row_header` the words before a row's.
typedef struct {
  Format format;
  bool paired;
  Index vectors, width, depth, block, blocks, header, row_header, lines, projections, row_bytes, panel_bytes;
  const float *factors, *direction;
} Packing;

// The depths in a line of weights, and the words that those take in each lane.
INLINE Index per_lane(Format format) {
  if (format == W12 || format == W4) return 8;
  return format == FLOAT || format == SCALED ? 1 : format == W8 || format == INT8 ? 4 : 2;
}
INLINE Index line_words(Format format) { return format == W12 ? W12_WORDS : 1; }
INLINE Index header_rows(Format format) { return format == FLOAT ? 0 : format == INT8 ? 2 : 1; }
INLINE bool rounds_rows(Format format) { return format == INT16 || format == INT8 || format == SCALED; }

// Describe the first `depth` of each row and panel, in blocks that stay as they are.
static Packing with_depth(Packing packing, Index depth) {
  Format format = packing.format;
  Index blocks = divide_up(depth, packing.block);
  packing.depth = depth;
  packing.blocks = blocks;
  packing.header = header_rows(format) + packing.paired;
  packing.row_header = rounds_rows(format) ? blocks * (1 + packing.paired) : 0;
  packing.lines = divide_up(depth, per_lane(format)) * line_words(format) + blocks * packing.header;
  packing.projections = packing.factors ? blocks : 0;
  packing.row_bytes = 4 * depth;
  if (rounds_rows(format))
    packing.row_bytes = 4 * (packing.row_header + packing.projections) + round_up(depth, LANES) * 4 / per_lane(format);
  packing.panel_bytes = 4 * (packing.lines + packing.projections) * packing.width;
  return packing;
}

static bool is_paired(const Schedule *schedule) {
  return CAN_PAIR && schedule->paired && (schedule->format == FLOAT || schedule->format == INT16);
}

static Packing packing_of(const Schedule *schedule, Index depth) {
  bool paired = is_paired(schedule);
  Format format = paired && schedule->format == FLOAT ? SCALED : (Format)schedule->format;
  // Float rows are read in place, so they cannot be padded to whole lanes.
  if (!rounds_rows(format) && depth % per_lane(format)) format = FLOAT;
  Index block = round_up(divide_up(depth, divide_up(depth, schedule->block)), 16);
  Packing packing = {format, paired, schedule->vectors, schedule->vectors * LANES, .block = block};
  if (format == FLOAT) packing.block = depth;
  return with_depth(packing, depth);
}

// The packing of a layer's own weights.
static Packing layer_packing(const Kernel *kernel, Index depth) {
  Packing packing = packing_of(&kernel->schedule, depth);
  if (!(packing.factors = kernel->centering)) return packing;
  packing.direction = packing.factors + depth;
  return with_depth(packing, depth);
}

// Give each block of a direction the length 1, or 0 if it has none.
static void normalize_blocks(const Packing *packing, float *direction) {
  for (Index first = 0; first < packing->depth; first += packing->block) {
    Index end = MIN(first + packing->block, packing->depth);
    float square = 0;
    NO_UNROLL for (Index k = first; k < end; k++) square += direction[k] * direction[k];
    float inverse = square > NEGLIGIBLE ? 1 / __builtin_sqrtf(square) : 0;
    NO_UNROLL for (Index k = first; k < end; k++) direction[k] *= inverse;
  }
}

// The scales of blocks of `count` numbers with these peaks and sums of squares.
INLINE Floats row_scales(Format format, bool paired, Floats peaks, Floats squares, Index count) {
  Floats scales = peaks * (format == INT8 ? 1.f / 127 : paired ? 1.f / LARGEST_PAIRED : 1.f / 32767);
  if (format != INT8) {
    Floats most = at_least(scales, peaks * (__builtin_sqrtf((float)count + 1) / NORM));
    Floats norms = __builtin_elementwise_sqrt(squares) * (1 / NORM);
    scales = choose((peaks > SMALL_PEAK) & (peaks < LARGE_PEAK), at_least(scales, norms), most);
  }
  return choose(peaks < NEGLIGIBLE, 0.f, choose(peaks < INFINITY, scales, NAN));
}

INLINE void round_vector(Format format, Floats x, char *to, Index at) {
  Words steps = (Words)(x + ROUNDER);
  if (format == SCALED) *(Floats *)(to + 4 * at) = x;
  else if (format == INT8) *(Bytes *)(to + at) = __builtin_convertvector(steps + BYTE_OFFSET, Bytes);
  else *(Shorts *)(to + 2 * at) = __builtin_convertvector(steps, Shorts);
}

// One block of up to LANES rows. The last two pointers are read only if it is centered.
typedef struct { const float *data; Index stride, rows, count; const float *factors, *direction; } Rows;

// The part of a row that is rounded, from `at` on.
INLINE Floats remainder_at(bool centered, const Rows *x, const float *row, float projection, Index at, Index count) {
  Floats values = load(row + at, count);
  if (!centered) return values;
  return values * load(x->factors + at, count) - projection * load(x->direction + at, count);
}

INLINE Floats project_rows(const Rows *x) {
  Floats sums[LANES];
  NO_UNROLL for (Index row = 0; row < LANES; row += 4) {
    Floats own[4] = {0};
    if (row < x->rows) NO_UNROLL for (Index i = 0; i < x->count; i += LANES) {
      Floats along = load(x->factors + i, x->count - i) * load(x->direction + i, x->count - i);
      UNROLL FOR(m, 4) own[m] += along * load(x->data + MIN(row + m, x->rows - 1) * x->stride + i, x->count - i);
    }
    UNROLL FOR(m, 4) sums[row + m] = own[m];
  }
  return reduce_each(sums, false);
}

// Round one block of the rows, whose scales are found in one vector. Their places are those of the
// first rounded row.
INLINE void round_blocks(Format format, bool centered, bool paired, const Rows *x, char *scale, char *projection,
                         char *to, Index to_stride) {
  Floats squares[LANES], peaks[LANES];
  float projections[LANES];
  Index count = x->count, pairs = count & -(2 * LANES);
  store(projections, centered ? project_rows(x) : 0, LANES);
  NO_UNROLL FOR(row, LANES) {
    Floats sum = 0, other = 0, peak = 0;
    if (row < x->rows) {
      const float *from = x->data + row * x->stride, along = projections[row];
      NO_UNROLL for (Index i = 0; i < pairs; i += 2 * LANES) {
        Floats a = remainder_at(centered, x, from, along, i, LANES);
        Floats b = remainder_at(centered, x, from, along, i + LANES, LANES);
        sum += a * a;
        other += b * b;
        peak = larger_magnitude(peak, larger_magnitude(absolute(a), absolute(b)));
      }
      NO_UNROLL for (Index i = pairs; i < count; i += LANES) {
        Floats a = remainder_at(centered, x, from, along, i, count - i);
        sum += a * a;
        peak = larger_magnitude(peak, absolute(a));
      }
    }
    squares[row] = sum + other;
    peaks[row] = peak;
  }
  float scales[LANES], inverses[LANES];
  Floats found = row_scales(format, paired, reduce_each(peaks, true), reduce_each(squares, false), count);
  store(scales, found, LANES);
  store(inverses, choose(found > 0, 1 / found, 0.f), LANES);
  NO_UNROLL for (Index row = 0; row < x->rows; row++, to += to_stride) {
    const float *from = x->data + row * x->stride, along = projections[row];
    Floats inverse = inverses[row];
    *(float *)(scale + row * to_stride) = scales[row];
    if (centered) *(float *)(projection + row * to_stride) = along;
    NO_UNROLL for (Index i = 0; i < pairs; i += 2 * LANES) {
      Floats a = remainder_at(centered, x, from, along, i, LANES) * inverse;
      Floats b = remainder_at(centered, x, from, along, i + LANES, LANES) * inverse;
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
    NO_UNROLL for (Index i = pairs; i < count; i += LANES)
      round_vector(format, remainder_at(centered, x, from, along, i, count - i) * inverse, to, i);
  }
}

INLINE void round_rows_as(Format format, bool centered, const Packing packing, const float *x, Index stride,
                          Index rows, char *to, Index to_stride) {
  for (Index row = 0; row < rows; row += LANES, to += (row < rows) * LANES * to_stride) FOR(block, packing.blocks) {
    Index first = block * packing.block;
    const Rows some = {x + row * stride + first, stride, MIN(LANES, rows - row), MIN(packing.block, packing.depth - first),
                       centered ? packing.factors + first : NULL, centered ? packing.direction + first : NULL};
    char *scale = to + 4 * block, *values = to + 4 * packing.row_header + first * 4 / per_lane(format);
    char *projection = centered ? scale + packing.row_bytes - 4 * packing.projections : NULL;
    bool paired = CAN_PAIR && format != INT8 && packing.paired;
    round_blocks(format, centered, paired, &some, scale, projection, values, to_stride);
    Index lines = divide_up(some.count, per_lane(format));
    if (paired) store_row_terms(format, values, lines, some.rows, to_stride, scale + 4 * packing.blocks);
  }
}

static void round_rows(const Packing *packing, const float *x, Index stride, Index rows, char *to, Index to_stride) {
#define ROUND_AS(own, centered) \
  if (packing->format == own && (packing->factors != NULL) == centered) round_rows_as(own, centered, *packing, x, stride, rows, to, to_stride);
  ROUND_AS(INT8, false) ROUND_AS(INT8, true) ROUND_AS(INT16, false) ROUND_AS(INT16, true)
  if (CAN_PAIR) ROUND_AS(SCALED, false)
}
