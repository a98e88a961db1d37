// Winograd's inner product, for processors whose adders are idle while they multiply.
//
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
//
// The last two terms belong to a row and to a column alone, so a pair of lines costs one
// multiplication and two additions. Each pair is followed by a plain line, which keeps both kinds of
// unit busy, and such triples begin anew every LANES lines.
//
// In 16 bits the result is exact: each side has 15 bits, so that their sum fits, and a sum of
// products may wrap around on its way. In float both sides are first scaled to the same norm, or
// the smaller would be lost in the sum.
#pragma once
#include "job.h"

enum { TRIPLE = 3, CAN_PAIR = LANES == 16, LARGEST_PAIRED = 16383 };

typedef uint16_t Halves __attribute__((ext_vector_type(2 * LANES), aligned(4), may_alias));

INLINE Words plus(Format format, Words a, Words b) {
  return format == SCALED ? (Words)((Floats)a + (Floats)b) : a + b;
}

INLINE Words negated(Format format, Words a) { return format == SCALED ? (Words)(-(Floats)a) : -a; }

INLINE Words add_line(Format format, Words sum, Words a, Words b) {
  return format == SCALED ? (Words)add_product((Floats)sum, (Floats)a, (Floats)b) : add_pairs(sum, a, b);
}

// sum + (x0 + w1) (x1 + w0). As assembly it takes two spare registers, and no more.
INLINE Words add_paired(Format format, Words sum, Words x0, Words x1, Words w0, Words w1) {
#if defined(__AVX512VNNI__)
  Words a, b;
#define PAIRED_STEP(add, multiply) \
  __asm__ volatile(add " %6, %3, %1\n\t" add " %5, %4, %2\n\t" multiply " %2, %1, %0" \
                   : "+v"(sum), "=&v"(a), "=&v"(b) : "v"(x0), "v"(x1), "v"(w0), "v"(w1))
  if (format == SCALED) PAIRED_STEP("vaddps", "vfmadd231ps");
  else PAIRED_STEP("vpaddw", "vpdpwssd");
  return sum;
#else
  if (format == SCALED) return add_line(format, sum, plus(format, x0, w1), plus(format, x1, w0));
  return add_line(format, sum, (Words)((Halves)x0 + (Halves)w1), (Words)((Halves)x1 + (Halves)w0));
#endif
}

#define NEXT_LANE(i) ((i + 1) % LANES)

INLINE Words add_neighbours(Format format, Words sum, Floats x, Words lanes) {
  return add_line(format, sum, (Words)x & lanes, (Words)__builtin_shufflevector(x, x, EACH_LANE(NEXT_LANE)));
}

// Store the negated sum of x0 x1 over the first `lines` of up to LANES rows, as a word in each.
INLINE void store_row_terms(Format format, const char *values, Index lines, Index rows, Index stride, char *to) {
  Words terms[LANES], starts = 0;
  UNROLL FOR(i, LANES) starts[i] = i % TRIPLE || i + TRIPLE > LANES ? 0 : ~0u;
  const Index whole = lines & -LANES;
  const Words last = starts & (Words)first_lanes(lines - whole - (TRIPLE - 1));
  NO_UNROLL FOR(row, LANES) {
    Words sum = 0;
    const float *from = (const float *)(values + MIN(row, rows - 1) * stride);
    NO_UNROLL for (Index i = 0; i < whole; i += LANES) sum = add_neighbours(format, sum, load(from + i, LANES), starts);
    terms[row] = whole < lines ? add_neighbours(format, sum, load(from + whole, lines - whole), last) : sum;
  }
  UNROLL for (int count = LANES / 2; count; count /= 2) UNROLL FOR(i, LANES / 2) if (i < count) {
    Floats a = (Floats)terms[2 * i], b = (Floats)terms[2 * i + 1];
    terms[i] = plus(format, (Words)even_lanes(a, b), (Words)odd_lanes(a, b));
  }
  Word found[LANES];
  *(Words *)found = negated(format, terms[0]);
  NO_UNROLL FOR(row, rows) *(Word *)(to + row * stride) = found[row];
}

// The negated sum of w0 w1 over the `count` lines of a vector of columns, which are `step` apart.
INLINE Words column_terms(Format format, const Words *lines, Index count, Index step) {
  Words sum = 0;
  NO_UNROLL for (Index first = 0; first < count; first += LANES)
    NO_UNROLL for (Index i = first; i + TRIPLE <= MIN(first + LANES, count); i += TRIPLE)
      sum = add_line(format, sum, lines[i * step], lines[(i + 1) * step]);
  return negated(format, sum);
}
