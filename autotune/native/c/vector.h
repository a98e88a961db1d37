// Vectors of LANES numbers, and the few operations whose best form depends on the processor.
// The library is freestanding: it needs no C library, so one compiler builds it for any system.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define UNUSED __attribute__((unused))
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable)")
#define FOR(i, count) for (Index i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define LOWEST (-__FLT_MAX__)

typedef int64_t Index;
typedef float Floats __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef uint32_t __attribute__((may_alias)) Word;
typedef int16_t Shorts __attribute__((ext_vector_type(LANES), aligned(2), may_alias));
typedef uint8_t Bytes __attribute__((ext_vector_type(LANES), aligned(1), may_alias));

INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index step) { return divide_up(a, step) * step; }

// All bits set in the first `count` lanes.
INLINE Ints first_lanes(Index count) {
  Ints lanes = 0;
  UNROLL FOR(i, LANES) lanes[i] = (int32_t)i;
  return lanes < (int32_t)count;
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Read up to `count` numbers, and no memory beyond them. Other lanes are 0.
INLINE Floats load(const float *from, Index count) {
  if (__builtin_expect(count >= LANES, 1)) return *(const Floats *)from;
#if defined(__AVX512F__)
  return __builtin_ia32_loadups512_mask(from, (Floats)0, (uint16_t)((1u << count) - 1));
#elif defined(__AVX2__) && LANES == 8
  return __builtin_ia32_maskloadps256((const void *)from, first_lanes(count));
#else
  Floats x = 0;
  NO_UNROLL FOR(i, count) x[i] = from[i];
  return x;
#endif
}

INLINE void store(float *to, Floats x, Index count) {
  if (__builtin_expect(count >= LANES, 1)) {
    *(Floats *)to = x;
    return;
  }
#if defined(__AVX512F__)
  __builtin_ia32_storeups512_mask(to, x, (uint16_t)((1u << count) - 1));
#else
  NO_UNROLL FOR(i, count) to[i] = x[i];
#endif
}

// These two give `x` if it is NaN, and ignore a `bound` that is.
INLINE Floats at_least(Floats x, Floats bound) { return choose(bound > x, bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return choose(bound < x, bound, x); }
// These two give NaN if either side is.
INLINE Floats maximum(Floats a, Floats b) { return (Floats)((Ints)at_least(a, b) | (b != b)); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)((Ints)at_most(a, b) | (b != b)); }
INLINE Floats absolute(Floats x) { return __builtin_elementwise_abs(x); }

INLINE float sum_lanes(Floats x) {
#pragma clang fp reassociate(on)
  float sum = -0.f;
  UNROLL FOR(i, LANES) sum += x[i];
  return sum;
}

#if LANES == 4
#define EACH_LANE(F) F(0), F(1), F(2), F(3)
#elif LANES == 8
#define EACH_LANE(F) F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7)
#else
#define EACH_LANE(F) \
  F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7), F(8), F(9), F(10), F(11), F(12), F(13), F(14), F(15)
#endif
#define EVEN_LANE(i) (2 * i)
#define ODD_LANE(i) (2 * i + 1)
// Every other lane of `a` and then of `b`.
INLINE Floats even_lanes(Floats a, Floats b) { return __builtin_shufflevector(a, b, EACH_LANE(EVEN_LANE)); }
INLINE Floats odd_lanes(Floats a, Floats b) { return __builtin_shufflevector(a, b, EACH_LANE(ODD_LANE)); }

// Transpose a square of LANES vectors.
INLINE void transpose_square(Floats *rows) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
    UNROLL FOR(i, LANES / 2) {
      next[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
      next[i + LANES / 2] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL FOR(i, LANES) rows[i] = next[i];
  }
}

// The larger of numbers that are not negative, whose bits are ordered as integers are, NaN last.
INLINE Floats larger_magnitude(Floats a, Floats b) {
  return (Floats)__builtin_elementwise_max((Ints)a, (Ints)b);
}

// Lane i of the result is the sum, or the largest magnitude, of rows[i]. This overwrites the rows.
INLINE Floats reduce_each(Floats *rows, bool largest) {
  UNROLL for (int count = LANES / 2; count; count /= 2) UNROLL FOR(i, LANES / 2) if (i < count) {
    Floats even = even_lanes(rows[2 * i], rows[2 * i + 1]), odd = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    rows[i] = largest ? larger_magnitude(even, odd) : even + odd;
  }
  return rows[0];
}

// Adding this rounds a float below 2^22 to an integer, which is then in its low bits.
#define ROUNDER 12582912.f
INLINE Words nearest_integer(Floats x) { return (Words)(x + ROUNDER) - 0x4B400000u; }

// The three steps of a product are assembly, because the compiler would split or reorder them and
// then run out of registers.
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__) || (defined(__AVX2__) && LANES == 8)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
  sum += a * b;
#endif
  return sum;
}

// sum + a[0] b[0] + a[1] b[1] for the two signed 16-bit numbers in each lane.
INLINE Words add_pairs(Words sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8)
  Words product;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
#else
  sum += (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16));
  sum += (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
  return sum;
}

// The same for two vectors. Without VNNI, both products first let the processor issue more at once.
INLINE void add_pairs_twice(Words *sums, Words a, const Words *b) {
#if defined(__AVX2__) && LANES == 8 && !defined(__AVXVNNI__)
  Words product;
  __asm__ volatile("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                   : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+&x"(a)
                   : "x"(b[0]), "x"(b[1]));
#else
  UNROLL FOR(n, 2) sums[n] = add_pairs(sums[n], a, b[n]);
#endif
}

// x86 multiplies unsigned by signed bytes, so activations are stored with this offset.
// Without VNNI a pair of products must fit 16 bits, which leaves the weights 7.
#if defined(__ARM_FEATURE_DOTPROD)
enum { BYTE_OFFSET = 0, LARGEST_BYTE_WEIGHT = 127 };
#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { BYTE_OFFSET = 128, LARGEST_BYTE_WEIGHT = 127 };
#else
enum { BYTE_OFFSET = 128, LARGEST_BYTE_WEIGHT = 64 };
#endif

// The same for the four bytes in each lane: `a` has activations, and `b` weights.
INLINE Words add_quads(Words sum, Words a, Words b) {
#if defined(__ARM_FEATURE_DOTPROD)
  __asm__ volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#elif defined(__AVX512VNNI__)
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8)
  static const Words ones = 0x00010001u;
  Words product;
  __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(product)
          : "v"(a), "v"(b), "m"(ones));
#else
  UNROLL FOR(i, 4) {
    uint32_t shift = 24 - 8 * (uint32_t)i;
    sum += (Words)((Ints)((a << shift) >> 24) * ((Ints)(b << shift) >> 24));
  }
#endif
  return sum;
}
