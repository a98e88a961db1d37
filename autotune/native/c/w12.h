// Weights in 12 bits, for those that were published as bfloat16.
//
// All but a few of a block are within 2^15 of its largest. So under a scale that is a power of two,
// 4 bits of exponent hold them exactly, beside the sign and 7 bits of fraction. A smaller weight,
// 0 too, becomes 2^-15 of the scale, which is as far off as any weight can be in W16.
//
// Three words hold eight weights. Six are halves of the words, with their bits where a float has
// them. Two more are spread over the top bits of those exponents, which never vary.
#pragma once
#include "job.h"

enum { W12_WORDS = 3, W12_WEIGHTS = 8 };
#define W12_BITS 0x87FF0000u
#define W12_SPARE 0x78007800u
#define W12_SMALLEST 0x38000000u
#define W12_LARGEST 0x3FFF0000u

INLINE Words rotated_right(Words x, uint32_t bits) { return x >> bits | x << (32 - bits); }

// The compiler would merge these masks with later ones, and then need more instructions.
INLINE Words choose_bits(uint32_t mask, Words yes, Words no) {
#ifdef __AVX512F__
  __asm__("vpternlogd $0xE4, %2, %1, %0" : "+v"(yes) : "v"(no), "v"((Words)mask));
  return yes;
#else
  return (yes & mask) | (no & ~mask);
#endif
}

// Give the 12 bits of numbers below 2, in the upper half of a word.
INLINE Words to_w12(Floats x) {
  Words size = (Words)absolute(x) + 0x8000u;
  size = __builtin_elementwise_min(__builtin_elementwise_max(size, (Words)W12_SMALLEST), (Words)W12_LARGEST);
  return (size | ((Words)x & 0x80000000u)) & W12_BITS;
}

// Store a line of weights that were divided by their scale. Its words are `step` apart.
INLINE void pack_w12(const Floats *weights, Words *to, Index step) {
  Words pairs[W12_WORDS + 1];
  UNROLL FOR(i, W12_WORDS + 1) pairs[i] = to_w12(weights[2 * i]) | to_w12(weights[2 * i + 1]) >> 16;
  UNROLL for (uint32_t i = 0; i < W12_WORDS; i++)
    to[i * step] = pairs[i] | (rotated_right(pairs[W12_WORDS], 28 - 4 * i) & W12_SPARE);
}

INLINE void unpack_w12(const Words *line, Index step, Floats *weights) {
  Words a = line[0], b = line[step], c = line[2 * step];
  Words last = choose_bits(W12_SPARE >> 4, a >> 4, choose_bits(W12_SPARE >> 8, b >> 8, rotated_right(c, 12)));
  const Words pairs[] = {a, b, c, last};
  UNROLL FOR(i, W12_WEIGHTS)
    weights[i] = (Floats)choose_bits(W12_BITS, i % 2 ? pairs[i / 2] << 16 : pairs[i / 2], W12_SMALLEST);
}
