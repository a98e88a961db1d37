// Toom-Cook (Winograd) convolution along one or two axes, at stride 1 and any dilation.
//
// Along an axis, n inputs give n - kernel + 1 outputs in n multiplications: inputs and filter are
// polynomials, which are multiplied at n points. The points are 0, pairs +p and -p, and infinity.
// The pairs below make rounding errors grow the least. A task transforms some tiles, multiplies
// them point by point, and transforms back, all within the cache.
#pragma once
#include "direct.h"

enum { MAX_POINTS = 14, MAX_PAIRS = MAX_POINTS / 2 - 1, PRODUCTS_IN_CACHE = 32768 };

INLINE float pair_point(Index points, Index pair) {
  static const float table[][MAX_PAIRS] = {
      {1}, {0.65625f, 1.53125f}, {0.5f, 1, 2}, {0.40625f, 0.8125f, 1.25f, 2.375f},
      {0.375f, 0.6875f, 1, 1.4375f, 2.8125f}, {0.3125f, 0.625f, 0.875f, 1.125f, 1.625f, 3.1875f}};
  return table[points / 2 - 2][pair];
}

#define EACH_POINT_COUNT(F) F(4) F(6) F(8) F(10) F(12) F(14)

// The coefficients in z of the product of z - p^2 over all pairs but one, or over all for -1.
INLINE void pair_product(Index points, Index skipped, float *coefficients) {
  UNROLL FOR(i, MAX_PAIRS + 1) coefficients[i] = i == 0;
  UNROLL FOR(pair, MAX_PAIRS) if (pair < points / 2 - 1 && pair != skipped) {
    float square = pair_point(points, pair) * pair_point(points, pair);
    UNROLL for (int i = MAX_PAIRS; i >= 0; i--)
      coefficients[i] = (i ? coefficients[i - 1] : 0) - square * coefficients[i];
  }
}

// The sum of coefficients[i] * d[2i], whose last coefficient is 1.
INLINE Floats combine(const float *coefficients, const Floats *d, int count) {
  Floats sum = d[2 * (count - 1)];
  UNROLL FOR(i, count - 1) sum += coefficients[i] * d[2 * i];
  return sum;
}

INLINE void transform_vector(int points, const float *const *from, Index at, Index count, float *to, Index step) {
  Floats d[MAX_POINTS];
  float coefficients[MAX_PAIRS + 1];
  UNROLL FOR(i, points) d[i] = load(from[i] + at, count);
  pair_product(points, -1, coefficients);
  store(to, combine(coefficients, d, points / 2), LANES);
  store(to + (points - 1) * step, combine(coefficients, d + 1, points / 2), LANES);
  UNROLL FOR(pair, points / 2 - 1) {
    pair_product(points, pair, coefficients);
    Floats even = combine(coefficients, d + 2, points / 2 - 1);
    Floats odd = combine(coefficients, d + 1, points / 2 - 1);
    store(to + (2 * pair + 1) * step, even + pair_point(points, pair) * odd, LANES);
    store(to + (2 * pair + 2) * step, even - pair_point(points, pair) * odd, LANES);
  }
}

INLINE void transform_inputs_of(int points, const float *const *given, Index channels, float *to, Index step) {
  const float *from[MAX_POINTS];
  UNROLL FOR(i, points) from[i] = given[i];
  Index c = 0;
  NO_UNROLL for (; c + LANES <= channels; c += LANES) transform_vector(points, from, c, LANES, to + c, step);
  if (c < channels) transform_vector(points, from, c, channels - c, to + c, step);
}

// Transform rows of channels into rows that are `step` apart and padded to whole vectors.
static void transform_inputs(Index points, const float *const *from, Index channels, float *to, Index step) {
#define INPUTS_OF(count) if (points == count) transform_inputs_of(count, from, channels, to, step);
  EACH_POINT_COUNT(INPUTS_OF)
}

INLINE void transform_outputs_of(int points, Index outputs, const float *from, Index step, Index count,
                                 float *to, Index to_step) {
  NO_UNROLL for (Index c = 0; c < count; c += LANES) {
    Floats even[MAX_PAIRS], odd[MAX_PAIRS], last = load(from + (points - 1) * step + c, LANES);
    UNROLL FOR(pair, points / 2 - 1) {
      Floats plus = load(from + (2 * pair + 1) * step + c, LANES);
      Floats minus = load(from + (2 * pair + 2) * step + c, LANES);
      even[pair] = plus + minus;
      odd[pair] = plus - minus;
    }
    float powers[MAX_PAIRS] = {1, 1, 1, 1, 1, 1};
    UNROLL FOR(i, points - 1) if (i < outputs) {
      Floats sum = i == 0 ? load(from + c, LANES) : i == outputs - 1 ? last : 0;
      UNROLL FOR(pair, points / 2 - 1) {
        sum += powers[pair] * (i % 2 ? odd[pair] : even[pair]);
        powers[pair] *= pair_point(points, pair);
      }
      store(to + i * to_step + c, sum, LANES);
    }
  }
}

// Transform `points` rows of products, of whole vectors, into two or more rows of outputs.
static void transform_outputs(Index points, Index outputs, const float *from, Index step, Index count,
                              float *to, Index to_step) {
#define OUTPUTS_OF(n) if (points == n) transform_outputs_of(n, outputs, from, step, count, to, to_step);
  EACH_POINT_COUNT(OUTPUTS_OF)
}

// What a filter's tap adds to its value at a point.
static double filter_factor(Index points, Index kernel, Index point, Index tap) {
  if (points == 1 || point == points - 1) return tap == kernel - 1;
  double p = point ? pair_point(points, (point - 1) / 2) * (point % 2 ? 1 : -1) : 0;
  double factor = point ? 1 / (2 * p * p) : 1;
  FOR(pair, points / 2 - 1) {
    double other = pair_point(points, pair);
    if (!point || pair != (point - 1) / 2) factor /= p * p - other * other;
  }
  FOR(i, tap) factor *= p;
  return factor;
}

// `points` and `outputs` are those of a tile along the last two axes.
typedef struct {
  Packing packing;
  Index points[2], outputs[2], all_points, panels;
} Toom;

static bool takes_toom_cook(const Layer *layer, Index points) {
  bool fits = layer->kind == CONV && layer->groups == 1 && window_size(layer) > 1;
  FOR(i, AXES) fits &= layer->windows[i].stride == 1 && layer->windows[i].kernel < (i ? points : 2);
  return fits && points % 2 == 0 && points >= 4 && points <= MAX_POINTS;
}

static Toom toom_of(const Kernel *kernel) {
  Toom t = {.packing = layer_packing(kernel, kernel->layer->channels)};
  FOR(i, 2) {
    Index taps = kernel->layer->windows[i + 1].kernel;
    t.points[i] = taps > 1 ? kernel->schedule.transform : 1;
    t.outputs[i] = t.points[i] - taps + 1;
  }
  t.all_points = t.points[0] * t.points[1];
  t.panels = divide_up(kernel->layer->filters, t.packing.width);
  return t;
}

static char *pack_toom_cook(const Kernel *kernel, const float *w) {
  const Layer *layer = kernel->layer;
  const Toom t = toom_of(kernel);
  Index width = t.packing.width, size = layer->channels * width;
  Index high = layer->windows[1].kernel, wide = layer->windows[2].kernel;
  char *packed = allocate(t.all_points * t.panels * t.packing.panel_bytes);
  float *sum = packed ? allocate(4 * (high * wide + 1) * size) : NULL;
  if (!sum) return release(packed), NULL;
  FOR(index, t.panels) {
    read_filters(layer, w, 0, index * width, width, sum + size);
    FOR(point, t.all_points) {
      fill_floats(sum, 0, size);
      FOR(tap, high * wide) {
        float factor = (float)(filter_factor(t.points[0], high, point / t.points[1], tap / wide) *
                               filter_factor(t.points[1], wide, point % t.points[1], tap % wide));
        if (factor != 0) FOR(i, size) sum[i] += factor * sum[(tap + 1) * size + i];
      }
      pack_panels(&t.packing, sum, width, width, packed + (point * t.panels + index) * t.packing.panel_bytes);
    }
  }
  release(sum);
  return packed;
}

// `tiles` counts tiles as `geometry` counts outputs. Strides of rows are in floats.
typedef struct {
  const Job *job;
  Toom toom;
  Geometry geometry, tiles;
  Split split;
  const float *zeros;
  Index padded, row_stride, input_plane, chunk, product_plane;
} ToomJob;

// The first output of a tile. Under dilation a tile's outputs lie that far apart.
static Run tile_at(const ToomJob *t, Index tile) {
  Run run = run_at(&t->tiles, tile, 1);
  FOR(i, 2) {
    Index apart = t->geometry.axes[i + 1].dilation, at = run.at[i + 1];
    run.at[i + 1] = apart == 1 ? at * t->toom.outputs[i] : at / apart * apart * t->toom.outputs[i] + at % apart;
  }
  return run;
}

// Transform one tile. `spare` has room for two tiles in float.
static void transform_tile(const ToomJob *t, Index tile, float *to, float *spare) {
  const Index high = t->toom.points[0], wide = t->toom.points[1], padded = t->padded;
  const Index channels = t->job->layer->channels;
  const Axis *last = &t->geometry.axes[2];
  const float *pixels[MAX_POINTS * MAX_POINTS];
  Run run = tile_at(t, tile);
  FOR(i, high) {
    Index line = line_of(&t->geometry, &run, 0, i);
    NO_UNROLL FOR(j, wide) {
      Index at = position(last, run.at[2], j);
      bool there = line >= 0 && inside(last, at);
      pixels[i * wide + j] = there ? t->job->inputs[0].data + (line + at) * channels : t->zeros;
    }
  }
  bool rounds = rounds_rows(t->toom.packing.format);
  float *done = rounds ? spare + high * wide * padded : to;
  Index step = rounds ? padded : t->input_plane;
  if (high == 1 || wide == 1) {
    transform_inputs(high * wide, pixels, channels, done, step);
  } else {
    FOR(i, high) transform_inputs(wide, pixels + i * wide, channels, spare + i * padded, high * padded);
    FOR(j, wide) {
      NO_UNROLL FOR(i, high) pixels[i] = spare + (j * high + i) * padded;
      transform_inputs(high, pixels, padded, done + j * step, wide * step);
    }
  }
  if (rounds) round_rows(&t->toom.packing, done, padded, high * wide, (char *)to, 4 * t->input_plane);
}

// Transform one tile's products back, and finish those of its outputs that exist.
static void finish_tile(const ToomJob *t, Index tile, const float *products, Index column, Index columns, float *spare) {
  const Index *points = t->toom.points, *outputs = t->toom.outputs, plane = t->product_plane;
  const Axis *axes = t->geometry.axes;
  Index padded = round_up(columns, LANES), rows[2];
  Run run = tile_at(t, tile);
  FOR(i, 2) {
    Index left = axes[i + 1].count - run.at[i + 1], apart = axes[i + 1].dilation;
    if (left <= 0) return;
    rows[i] = MIN(outputs[i], apart == 1 ? left : divide_up(left, apart));
  }
  Index row = ((run.sample * axes[0].count + run.at[0]) * axes[1].count + run.at[1]) * axes[2].count + run.at[2];
  Index line_step = axes[1].dilation * axes[2].count;
  Block block = {spare, padded, row, axes[2].dilation, rows[1], column, columns};
  if (points[0] == 1 || points[1] == 1) {
    transform_outputs(points[0] * points[1], outputs[0] * outputs[1], products, plane, padded, spare, padded);
    if (points[1] == 1) block.row_step = line_step, block.rows = rows[0];
    t->job->finish(&t->job->output, &block);
    return;
  }
  float *halfway = spare + outputs[1] * padded;
  FOR(j, points[1])
    transform_outputs(points[0], outputs[0], products + j * plane, points[1] * plane, padded,
                      halfway + j * padded, points[1] * padded);
  for (Index i = 0; i < rows[0]; i++, block.row += line_step) {
    transform_outputs(points[1], outputs[1], halfway + i * points[1] * padded, padded, padded, spare, padded);
    t->job->finish(&t->job->output, &block);
  }
}

static void toom_task(const void *shared, Index index, void *scratch) {
  const ToomJob *t = shared;
  const Toom *toom = &t->toom;
  Index first = index / t->split.ranges * t->split.rows, rows = MIN(t->split.rows, t->tiles.rows - first);
  Index width = toom->packing.width, stride = t->chunk * width, step = toom->packing.panel_bytes;
  float *products = scratch, *inputs = products + toom->all_points * t->product_plane;
  const char **table = (const char **)(inputs + toom->all_points * t->input_plane);
  float *spare = (float *)(table + round_up(rows, LINE / 8));
  FOR(m, rows) transform_tile(t, first + m, inputs + m * t->row_stride, spare);

  const char *weights = t->job->kernel->packed;
  Product product = {&toom->packing, table, 0, 1, rows, .panel_step = step, .prefetch = t->job->kernel->schedule.prefetch};
  Index start = index % t->split.ranges * t->split.panels, end = MIN(start + t->split.panels, toom->panels);
  for (Index panel = start; panel < end; panel += t->chunk) {
    product.panels = MIN(t->chunk, end - panel);
    FOR(point, toom->all_points) {
      FOR(m, rows) table[m] = (const char *)(inputs + point * t->input_plane + m * t->row_stride);
      Index next = point + 1 < toom->all_points ? (point + 1) * toom->panels + panel
                   : panel + t->chunk < end    ? panel + t->chunk : start;
      product.weights = weights + (point * toom->panels + panel) * step;
      product.next = weights + next * step;
      multiply(&product, products + point * t->product_plane, stride);
    }
    Index column = panel * width, columns = MIN(product.panels * width, t->job->layer->filters - column);
    FOR(m, rows) finish_tile(t, first + m, products + m * stride, column, columns, spare);
  }
}

// An odd number of cache lines, so that the planes of all points do not share the cache's sets.
static Index plane_of(Index floats) { return (divide_up(floats, LINE / 4) | 1) * (LINE / 4); }

static Error run_toom_cook(const Job *job) {
  ToomJob t = {job, toom_of(job->kernel), .geometry = geometry_of(job->layer, &job->inputs[0], 0)};
  const Packing *packing = &t.toom.packing;
  t.tiles = t.geometry;
  FOR(i, 2) {
    Axis *axis = &t.tiles.axes[i + 1];
    t.tiles.rows /= axis->count;
    axis->count = divide_up(axis->count, t.toom.outputs[i] * axis->dilation) * axis->dilation;
    t.tiles.rows *= axis->count;
  }
  t.split = split_of(&job->kernel->schedule, t.tiles.rows, t.toom.panels);
  t.padded = round_up(packing->depth, LANES);
  t.row_stride = rounds_rows(packing->format) ? packing->row_bytes / 4 : t.padded;
  t.input_plane = plane_of(t.split.rows * t.row_stride);
  t.chunk = MIN(t.split.panels, divide_up(MAX(PRODUCTS_IN_CACHE / t.toom.all_points / t.split.rows, 32), packing->width));
  t.product_plane = plane_of(t.split.rows * t.chunk * packing->width);

  float *zeros = take_scratch(4 * t.padded);
  if (!zeros) return NO_MEMORY;
  fill_floats(zeros, 0, t.padded);
  t.zeros = zeros;
  Index spare = 2 * MAX(t.padded, t.chunk * packing->width);
  Index bytes = 4 * t.toom.all_points * (t.input_plane + t.product_plane + spare) + round_up(8 * t.split.rows, LINE);
  Index work = size_of(&job->result) * divide_up(packing->depth, 8);
  Error error = run_tasks(job, toom_task, &t, t.split.blocks * t.split.ranges, bytes, work);
  return_scratch(zeros);
  return error;
}
