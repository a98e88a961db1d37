// The product of rows and packed weights, a tile of sums at a time, in registers.
//
// Rows are reached through a table of pointers with one line for each tap of a convolution. So a
// convolution copies nothing, and its padding is a pointer to zeros.
#pragma once
#include "panels.h"

enum { MAX_ROWS = 8, MAX_VECTORS = REGISTERS == 32 ? 4 : 3, STEPS = 4, LINE = 64 };

// The rows of the largest tile that fits the registers.
INLINE Index tile_rows(Index vectors, bool paired) {
  if (paired) return vectors == 4 ? 5 : vectors == 3 ? 6 : 8;
  return REGISTERS == 32 ? (vectors == 4 ? 6 : 8) : vectors == 1 ? 8 : 12 / vectors;
}

// One panel's product. While it runs, the memory from `ahead` on is fetched into the cache.
typedef struct {
  const Packing *packing;
  const char *const *table;
  Index table_stride, taps, panel_step;
  const char *weights;
  float *sums;
  Index stride;
  uintptr_t ahead, ahead_step;
} Panel;

// Add one line of a panel, and the matching values at `at` in each row, to the sums.
INLINE void multiply_line(Format format, int rows, int vectors, const char *const *x, Index at,
                          const Words *w, Words *sums) {
  if (format == FLOAT || rounds_rows(format)) {
    // Volatile keeps the loads in this order. Moved earlier, they would push sums out of registers.
    Words line[MAX_VECTORS];
    UNROLL FOR(n, vectors) line[n] = ((const volatile Words *)w)[n];
    UNROLL FOR(m, rows) {
      Words a = ((const volatile Word *)x[m])[at];
      if (format == INT16 && vectors == 2) add_pairs_twice(sums + 2 * m, a, line);
      else UNROLL FOR(n, vectors) {
        Words *sum = &sums[m * vectors + n];
        if (format == FLOAT || format == SCALED) *sum = (Words)add_product((Floats)*sum, (Floats)a, (Floats)line[n]);
        else *sum = format == INT16 ? add_pairs(*sum, a, line[n]) : add_quads(*sum, a, line[n]);
      }
    }
    return;
  }
  if (format == W12) {
    UNROLL FOR(n, vectors) {
      Floats weights[W12_WEIGHTS];
      unpack_w12(w + n, vectors, weights);
      UNROLL FOR(i, W12_WEIGHTS) UNROLL FOR(m, rows) {
        float a = ((const volatile float *)x[m])[at * W12_WEIGHTS + i];
        sums[m * vectors + n] = (Words)add_product((Floats)sums[m * vectors + n], a, weights[i]);
      }
    }
    return;
  }
  uint32_t bits = 32 / (uint32_t)per_lane(format);
  UNROLL FOR(i, per_lane(format)) {
    Floats weights[MAX_VECTORS];
    UNROLL FOR(n, vectors) {
      Ints raised = (Ints)(w[n] << (32 - bits * ((uint32_t)i + 1)));
      weights[n] = __builtin_convertvector(raised >> (int32_t)(32 - bits), Floats);
    }
    UNROLL FOR(m, rows) UNROLL FOR(n, vectors) {
      float a = ((const float *)x[m])[at * per_lane(format) + i];
      sums[m * vectors + n] = (Words)(a * weights[n] + (Floats)sums[m * vectors + n]);
    }
  }
}

// The same for two lines, less the terms that the sums start from.
INLINE void multiply_pair(Format format, int rows, int vectors, const char *const *x, Index at,
                          const Words *w, Words *sums) {
  Words lines[2 * MAX_VECTORS];
  UNROLL FOR(n, 2 * vectors) lines[n] = ((const volatile Words *)w)[n];
  UNROLL FOR(m, rows) {
    Words a = ((const volatile Word *)x[m])[at], b = ((const volatile Word *)x[m])[at + 1];
    UNROLL FOR(n, vectors)
      sums[m * vectors + n] = add_paired(format, sums[m * vectors + n], a, b, lines[n], lines[vectors + n]);
  }
}

// A tile's size. One of a single row spans several panels: it then has enough sums not to wait for
// each, and memory is faster when it is read in several places at once.
typedef struct { int rows, vectors, panels; bool paired; } Size;
enum { STREAMS = 4 };

INLINE void multiply_lines(Format format, Size size, const char *const *x, Index at, Index lines,
                           const Words *w, Index gap, Words *sums, uintptr_t *ahead, uintptr_t ahead_step) {
  const int rows = size.rows, vectors = size.vectors;
  const int steps = size.panels > 1 || (!rounds_rows(format) && format != FLOAT) ? 1 : STEPS;
  const int words = steps * (int)line_words(format);
  const int fetches = rows <= 3 ? words * vectors * LANES * 4 / LINE : words * LANES / 16;
  Index end = at + lines;
  NO_UNROLL for (; at + steps <= end; at += steps, w += words * vectors) {
    UNROLL FOR(p, size.panels) {
      UNROLL FOR(i, MAX(fetches, 1))
        __builtin_prefetch((const void *)(*ahead + (uintptr_t)(i * LINE + p * gap * LANES * 4)), 0, 2);
      UNROLL FOR(i, steps) multiply_line(format, rows, vectors, x, at + i, w + p * gap + i * vectors, sums + p * vectors);
    }
    *ahead += ahead_step * (uintptr_t)words;
  }
  if (steps > 1)
    NO_UNROLL for (; at < end; at++, w += vectors) multiply_line(format, rows, vectors, x, at, w, sums);
}

INLINE void multiply_triples(Format format, int rows, int vectors, const char *const *x, Index at, Index lines,
                             const Words *w, Words *sums, uintptr_t *ahead, uintptr_t ahead_step) {
  NO_UNROLL for (const Index last = at + lines; at < last;) {
    const Index end = MIN(at + LANES, last);
    NO_UNROLL for (; at + TRIPLE <= end; at += TRIPLE, w += TRIPLE * vectors, *ahead += TRIPLE * ahead_step) {
      UNROLL FOR(i, TRIPLE) __builtin_prefetch((const void *)(*ahead + (uintptr_t)(i * LINE)), 0, 2);
      multiply_pair(format, rows, vectors, x, at, w, sums);
      multiply_line(format, rows, vectors, x, at + 2, w + 2 * vectors, sums);
    }
    NO_UNROLL for (; at < end; at++, w += vectors, *ahead += ahead_step) multiply_line(format, rows, vectors, x, at, w, sums);
  }
}

// Scale the sums of one block, and add them to those of the blocks before it.
INLINE void add_block(Format format, int rows, int vectors, const char *const *x, Index block,
                      const Floats *scales, const Words *sums, float *totals, Index stride, bool first) {
  UNROLL FOR(m, rows) {
    float scale = rounds_rows(format) ? ((const float *)x[m])[block] : 1;
    UNROLL FOR(n, vectors) {
      Floats *total = (Floats *)(totals + m * stride) + n, sum = (Floats)sums[m * vectors + n];
      if (format == INT16 || format == INT8) sum = __builtin_convertvector((Ints)sum, Floats);
      if (rounds_rows(format)) sum *= scale;
      *total = first ? sum * scales[n] : *total + sum * scales[n];
    }
  }
}

INLINE void multiply_tiles(Format format, Size size, Panel *panel, Index first, Index count) {
  const int rows = size.rows, vectors = size.vectors, wide = size.panels * vectors;
  const Index gap = panel->panel_step / (LANES * 4);
  const Packing *packing = panel->packing;
  const Index all_lines = divide_up(packing->depth, per_lane(format));
  const Index header = format == FLOAT ? 0 : packing->header, row_header = rounds_rows(format) ? packing->row_header : 0;
  const Index block_lines = packing->block / per_lane(format), stride = panel->stride;
  const Index blocks = format == FLOAT ? 1 : packing->blocks;
  const Index projections = rounds_rows(format) ? packing->projections : 0;
  uintptr_t ahead = panel->ahead, ahead_step = panel->ahead_step;
  NO_UNROLL for (Index row = first; row < first + count * rows; row += rows) {
    const Words *w = (const Words *)panel->weights;
    float *totals = panel->sums + row * stride;
    Words sums[32];
    UNROLL FOR(i, rows * wide) sums[i] = 0;
    NO_UNROLL FOR(tap, panel->taps) {
      const char *x[MAX_ROWS];
      UNROLL FOR(m, rows) x[m] = panel->table[tap * panel->table_stride + row + m];
      NO_UNROLL FOR(block, blocks) {
        const Floats *scales = (const Floats *)w;
        Index done = block * block_lines, lines = MIN(block_lines, all_lines - done);
        if (size.paired) UNROLL FOR(m, rows) {
          Words terms = ((const Word *)x[m])[blocks + block];
          UNROLL FOR(n, vectors) sums[m * vectors + n] = plus(format, terms, w[vectors + n]);
        }
        else if (format != FLOAT)
          UNROLL FOR(i, rows * wide) sums[i] = format == INT8 ? w[i % wide / vectors * gap + vectors + i % vectors] : 0;
        w += header * vectors;
        Index at = done + row_header;
        if (size.paired) multiply_triples(format, rows, vectors, x, at, lines, w, sums, &ahead, ahead_step);
        else multiply_lines(format, size, x, at, lines, w, gap, sums, &ahead, ahead_step);
        w += lines * line_words(format) * vectors;
        if (format != FLOAT) UNROLL FOR(p, size.panels) {
          const Words *own = sums + p * vectors;
          float *to = totals + p * vectors * LANES;
          if (tap | block | projections) add_block(format, rows, vectors, x, block, scales + p * gap, own, to, stride, false);
          else add_block(format, rows, vectors, x, block, scales + p * gap, own, to, stride, true);
        }
      }
      w += projections * vectors;
    }
    if (format == FLOAT)
      UNROLL FOR(m, rows) UNROLL FOR(n, wide) ((Words *)(totals + m * stride))[n] = sums[m * wide + n];
  }
  panel->ahead = ahead;
}

// Each format and width has its largest tile, those of 1, 2 and 3 rows for what is left, and one
// for a single row. Two formats also have one that pairs lines, beside which the others do not.
enum { LARGEST = 0, SINGLE_ROW = 4, PAIRED = 5, PLACES };
INLINE bool has_tile(Format format, int vectors, int place) {
  bool pairs = CAN_PAIR && (format == INT16 || format == SCALED);
  return vectors <= MAX_VECTORS && (place == PAIRED ? pairs : format != SCALED || (pairs && place != LARGEST));
}
INLINE Size size_at(int vectors, int place) {
  if (place == SINGLE_ROW) return (Size){1, vectors, STREAMS};
  bool paired = place == PAIRED;
  return (Size){place == LARGEST || paired ? (int)tile_rows(vectors, paired) : place, vectors, 1, paired};
}

typedef void Tiles(Panel *, Index first, Index count);
#define DEFINE_TILE(format, vectors, place) \
  static void tiles_##format##_##vectors##_##place(Panel *p, Index first, Index count) { \
    if (has_tile(format, vectors, place)) multiply_tiles(format, size_at(vectors, place), p, first, count); \
  }
#define NAME_TILE(format, vectors, place) [place] = tiles_##format##_##vectors##_##place,
#define EACH_SIZE(F, format, n) F(format, n, 0) F(format, n, 1) F(format, n, 2) F(format, n, 3) F(format, n, 4) F(format, n, 5)
#define DEFINE_TABLE(format, n) \
  EACH_SIZE(DEFINE_TILE, format, n) const TileTable format##_##n##_TILES = {{EACH_SIZE(NAME_TILE, format, n)}};
_Static_assert(MAX_VECTORS <= (int)WIDTHS, "each width needs a table");
struct TileTable { Tiles *sizes[PLACES]; };
EACH_TABLE(DEFINE_TABLE)

// Rows times consecutive panels, `panel_step` bytes apart. `next` is the panel to be used after these.
typedef struct {
  const Packing *packing;
  const char *const *table;
  Index table_stride, taps, rows;
  const char *weights, *next;
  Index panels, panel_step, prefetch;
} Product;

INLINE void multiply_projections_of(int vectors, const Product *product, const char *weights, float *sums, Index stride) {
  const Packing packing = *product->packing;
  const Index offset = packing.row_bytes - 4 * packing.projections;
  NO_UNROLL FOR(row, product->rows) {
    Floats own[MAX_VECTORS] = {0};
    NO_UNROLL FOR(tap, product->taps) {
      const float *x = (const float *)(product->table[tap * product->table_stride + row] + offset);
      const Floats *w = (const Floats *)(weights + tap * packing.panel_bytes) + packing.lines * vectors;
      NO_UNROLL FOR(block, packing.projections) UNROLL FOR(n, vectors) own[n] += x[block] * w[block * vectors + n];
    }
    UNROLL FOR(n, vectors) ((Floats *)(sums + row * stride))[n] = own[n];
  }
}

// Start a centered panel's sums from the part of the rows that was not rounded.
static void multiply_projections(const Product *product, Index index, float *sums, Index stride) {
  const char *weights = product->weights + index * product->panel_step;
  UNROLL FOR(n, MAX_VECTORS) if (product->packing->vectors == n + 1)
    multiply_projections_of((int)n + 1, product, weights, sums + index * product->packing->width, stride);
}

// Write the product to `sums`, whose rows have room for whole panels.
static void multiply(const Product *product, float *sums, Index stride) {
  const Packing *packing = product->packing;
  Tiles *const *sizes = tile_tables[packing->format][packing->vectors - 1]->sizes;
  Index largest = tile_rows(packing->vectors, packing->paired), whole = product->rows / largest;
  Index passes = whole + divide_up(product->rows - whole * largest, 3);
  Panel panel = {packing, product->table, product->table_stride, product->taps, product->panel_step, .stride = stride};
  // Over several passes the next panel arrives bit by bit. A single pass fetches just ahead.
  panel.ahead_step = product->prefetch ? (uintptr_t)divide_up(4 * packing->width, passes) : 0;
  FOR(index, product->panels) {
    panel.weights = product->weights + index * product->panel_step;
    panel.sums = sums + index * packing->width;
    const char *next = index + 1 < product->panels ? panel.weights + product->panel_step : product->next;
    panel.ahead = passes > 1 ? (uintptr_t)next : (uintptr_t)panel.weights + (uintptr_t)product->prefetch;
    bool streams = product->rows == 1 && index + STREAMS <= product->panels;
    if (packing->projections) FOR(i, streams ? STREAMS : 1) multiply_projections(product, index + i, sums, stride);
    if (streams) {
      sizes[SINGLE_ROW](&panel, 0, 1);
      index += STREAMS - 1;
      continue;
    }
    if (whole) sizes[packing->paired ? PAIRED : LARGEST](&panel, 0, whole);
    for (Index row = whole * largest, rows; row < product->rows; row += rows) {
      rows = product->rows - row == 4 ? 2 : MIN(product->rows - row, 3);
      sizes[rows](&panel, row, 1);
    }
  }
}

// How a product is shared among tasks: in blocks of rows, and then in ranges of panels.
typedef struct { Index rows, blocks, panels, ranges; } Split;

static Split split_of(const Schedule *schedule, Index rows, Index panels) {
  Index step = tile_rows(schedule->vectors, is_paired(schedule)), parts = schedule->parts;
  Index blocks = divide_up(rows, schedule->rows), ranges = 1;
  if (blocks >= 2 * parts || panels < parts) blocks = round_up(blocks, parts);
  else if (blocks % parts) ranges = parts;
  Index each = MIN(round_up(divide_up(rows, blocks), step), rows), range = divide_up(panels, ranges);
  return (Split){each, divide_up(rows, each), range, divide_up(panels, range)};
}
