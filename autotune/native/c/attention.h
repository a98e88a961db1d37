// Attention, a strip of queries at a time: only that strip's scores exist, and only in the cache.
// Keys at the end that the mask hides from a whole strip are skipped.
#pragma once
#include "rows.h"
#include "tile.h"

// A mask below HIDDEN leaves a weight of exactly 0, while no score is larger than BOUNDED.
#define HIDDEN (-1e30f)
#define BOUNDED 1e25f
// For fewer queries than this, packing the keys and values costs more than it saves.
enum { FEW_QUERIES = 4 };

// A tensor as [sample][head][position][feature], with steps in floats.
typedef struct { const float *data; Index length, features, sample, head, position; } Heads;

typedef struct {
  const Job *job;
  Heads queries, keys, values, mask;
  Packing key_packing, value_packing;
  Index key_bytes, head_bytes, strip, strips, score_stride, sum_stride;
  // For each head: the sum of the squares of its keys and values, and then both packed.
  char *packed;
} Attention;

static bool heads_of(const Tensor *x, Index count, Heads *heads) {
  if (x->rank == 4) {
    Index length = x->shape[2], features = x->shape[3];
    *heads = (Heads){x->data, length, features, count * length * features, length * features, features};
    return x->shape[1] == count;
  }
  Index length = from_end(x, 2), all = from_end(x, 1);
  *heads = (Heads){x->data, length, all / count, length * all, all / count, all};
  return x->rank == 3 && all % count == 0;
}

static const float *row_of(const Heads *heads, Index sample, Index head, Index position) {
  return heads->data + sample * heads->sample + head * heads->head + position * heads->position;
}

static bool describe_attention(const Job *job, Attention *a) {
  const Layer *layer = job->layer;
  const Tensor *q = &job->inputs[0], *k = q + 1, *v = q + 2, *mask = q + 3;
  if (!heads_of(q, layer->heads, &a->queries) || !heads_of(k, layer->shared_heads, &a->keys) ||
      !heads_of(v, layer->shared_heads, &a->values))
    return false;
  if (k->shape[0] != q->shape[0] || v->shape[0] != q->shape[0] || a->keys.length != a->values.length ||
      a->keys.features != a->queries.features || !a->keys.features)
    return false;
  if (layer->inputs < 4) return true;
  const Index wanted[] = {a->keys.length, a->queries.length, layer->heads, q->shape[0]};
  Index steps[4], step = 1;
  FOR(i, 4) {
    Index size = from_end(mask, i + 1);
    if (size != wanted[i] && (size != 1 || i == 0)) return false;
    steps[i] = size == 1 ? 0 : step;
    step *= size;
  }
  a->mask = (Heads){mask->data, wanted[1], wanted[0], steps[3], steps[2], steps[1]};
  return mask->rank <= 4;
}

static Error attention_shape(Job *job) {
  Attention a;
  if (!describe_attention(job, &a)) return BAD_SHAPE;
  job->result = job->inputs[0];
  job->result.shape[job->result.rank - 1] = a.values.features * (job->result.rank == 3 ? job->layer->heads : 1);
  return NULL;
}

static float sum_squares(const float *x, Index step, Index rows, Index columns) {
  Floats sums = 0;
  FOR(row, rows) {
    Floats own = 0;
    for (Index c = 0; c < columns; c += LANES) {
      Floats each = load(x + row * step + c, columns - c);
      own += each * each;
    }
    sums += own;
  }
  return sum_lanes(sums);
}

static void pack_head(const void *shared, Index index, void *scratch) {
  const Attention *a = shared;
  Index count = a->job->layer->shared_heads, length = a->keys.length, features = a->keys.features;
  const float *keys = row_of(&a->keys, index / count, index % count, 0);
  const float *values = row_of(&a->values, index / count, index % count, 0);
  char *to = a->packed + index * a->head_bytes;
  *(float *)to = !a->mask.data ? 0 : sum_squares(keys, a->keys.position, length, features) +
                                     sum_squares(values, a->values.position, length, a->values.features);
  Index width = a->key_packing.width;
  for (Index first = 0; first < length; first += width) {
    Index columns = MIN(width, length - first);
    transpose(keys + first * a->keys.position, a->keys.position, columns, features, scratch, width);
    pack_panels(&a->key_packing, scratch, width, columns, to + LINE + first / width * a->key_packing.panel_bytes);
  }
  pack_panels(&a->value_packing, values, a->values.position, a->values.features, to + LINE + a->key_bytes);
}

// The queries of one task.
typedef struct { Index sample, head, shared_head, first, rows; } Strip;

static Strip strip_at(const Attention *a, Index index) {
  const Layer *layer = a->job->layer;
  Index head = index / a->strips % layer->heads, first = index % a->strips * a->strip;
  return (Strip){index / a->strips / layer->heads, head, head / (layer->heads / layer->shared_heads),
                 first, MIN(a->strip, a->queries.length - first)};
}

// The keys up to the last one that any of the strip's queries clearly sees or may see.
static Index unmasked_keys(const Attention *a, const Strip *s, float squares) {
  Index length = a->keys.length, seen = 0;
  if (!a->mask.data) return length;
  squares += sum_squares(row_of(&a->queries, s->sample, s->head, s->first), a->queries.position, s->rows, a->queries.features);
  if (!(squares * __builtin_fabsf(a->job->layer->constant) < BOUNDED)) return length;
  FOR(row, a->mask.position ? s->rows : 1) {
    const float *mask = row_of(&a->mask, s->sample, s->head, s->first + row);
    Index end = length;
    while (end && mask[end - 1] < HIDDEN) end--;
    if (!end || !(mask[end - 1] > -BOUNDED)) return length;
    seen = MAX(seen, end);
  }
  return seen;
}

// Turn a row of scores into weights, and give the factor that makes them sum to 1.
static float softmax_row(const Attention *a, const Strip *s, Index row, float *scores, Index count) {
  const float *mask = a->mask.data ? row_of(&a->mask, s->sample, s->head, s->first + row) : NULL;
  if (mask)
    for (Index c = 0; c < count; c += LANES)
      store(scores + c, load(scores + c, count - c) + load(mask + c, count - c), LANES);
  float peak = largest_in(scores, count);
  if (!count || (peak <= LOWEST && a->job->layer->zeroes_masked_rows && sum_row(scores, count, 0, false) < 0)) {
    fill_floats(scores, 0, count);
    return 0;
  }
  return 1 / exponentiate(scores, count, peak, scores);
}

static void finish_strip(const Attention *a, const Strip *s, const float *sums) {
  const Job *job = a->job;
  Index features = a->values.features, length = a->queries.length;
  Block block = {sums, a->sum_stride, s->sample * length + s->first, 1, s->rows, s->head * features, features};
  if (job->result.rank == 4) {
    block.row = (s->sample * job->layer->heads + s->head) * length + s->first;
    block.column = 0;
  }
  job->finish(&job->output, &block);
}

// Multiply rows of floats by panels, rounding them into `spare` if the format asks for that.
static void multiply_rows(const Packing *packing, const float *x, Index stride, Index rows, const char *panels,
                          Index panel_step, Index columns, float *sums, Index sum_stride, void *spare) {
  const char **table = spare, *from = (const char *)x;
  Index step = 4 * stride;
  if (rounds_rows(packing->format)) {
    from = (const char *)(table + rows);
    step = packing->row_bytes;
    round_rows(packing, x, stride, rows, (char *)(table + rows), step);
  }
  FOR(m, rows) table[m] = from + m * step;
  Product product = {packing, table, 0, 1, rows, panels, panels, divide_up(columns, packing->width), panel_step, 0};
  multiply(&product, sums, sum_stride);
}

static void attend_packed(const void *shared, Index index, void *scratch) {
  const Attention *a = shared;
  const Strip s = strip_at(a, index);
  const char *packed = a->packed + (s.sample * a->job->layer->shared_heads + s.shared_head) * a->head_bytes;
  Index count = unmasked_keys(a, &s, *(const float *)packed), features = a->queries.features;
  float *scores = scratch, *sums = scores + s.rows * a->score_stride, *factors = sums + s.rows * a->sum_stride;
  float *spare = factors + round_up(s.rows, LINE / 4);
  // Until the second product, the sums' room holds the scaled queries.
  FOR(m, s.rows)
    shift_and_scale(row_of(&a->queries, s.sample, s.head, s.first + m), features, 0, a->job->layer->constant, sums + m * a->sum_stride);
  multiply_rows(&a->key_packing, sums, a->sum_stride, s.rows, packed + LINE, a->key_packing.panel_bytes, count,
                scores, a->score_stride, spare);
  FOR(m, s.rows) factors[m] = softmax_row(a, &s, m, scores + m * a->score_stride, count);
  // The terms of paired values are those of whole blocks.
  Index depth = a->value_packing.paired ? MIN(round_up(count, a->value_packing.block), a->keys.length) : count;
  if (depth > count) FOR(m, s.rows) fill_floats(scores + m * a->score_stride + count, 0, depth - count);
  Packing in_view = with_depth(a->value_packing, depth);
  multiply_rows(&in_view, scores, a->score_stride, s.rows, packed + LINE + a->key_bytes,
                a->value_packing.panel_bytes, a->values.features, sums, a->sum_stride, spare);
  FOR(m, s.rows) shift_and_scale(sums + m * a->sum_stride, a->values.features, 0, factors[m], sums + m * a->sum_stride);
  finish_strip(a, &s, sums);
}

// One query, on the keys and values where they lie.
static void attend_in_place(const void *shared, Index index, void *scratch) {
  enum { TOGETHER = 4 };
  const Attention *a = shared;
  const Strip s = strip_at(a, index);
  const Heads keys = a->keys, values = a->values;
  const float *query = row_of(&a->queries, s.sample, s.head, s.first);
  float *scores = scratch, *sums = scores + a->score_stride;
  FOR(t, keys.length) {
    const float *key = row_of(&keys, s.sample, s.shared_head, t);
    Floats sum = 0;
    for (Index c = 0; c < keys.features; c += LANES)
      sum += load(query + c, keys.features - c) * load(key + c, keys.features - c);
    scores[t] = sum_lanes(sum) * a->job->layer->constant;
  }
  float factor = softmax_row(a, &s, 0, scores, keys.length);
  for (Index c = 0; c < values.features; c += TOGETHER * LANES) {
    Floats sum[TOGETHER] = {0};
    Index left = values.features - c;
    FOR(t, keys.length) UNROLL FOR(n, TOGETHER) if (n * LANES < left)
      sum[n] += scores[t] * load(row_of(&values, s.sample, s.shared_head, t) + c + n * LANES, left - n * LANES);
    UNROLL FOR(n, TOGETHER) if (n * LANES < left) store(sums + c + n * LANES, sum[n] * factor, LANES);
  }
  finish_strip(a, &s, sums);
}

static Error run_attention(const Job *job) {
  Attention a = {.job = job};
  describe_attention(job, &a);
  const Schedule *schedule = &job->kernel->schedule;
  Index samples = job->result.shape[0], width = schedule->vectors * LANES, length = a.keys.length;
  bool in_place = a.queries.length < FEW_QUERIES || !length;
  a.strip = in_place ? 1 : MIN(round_up(schedule->rows, tile_rows(schedule->vectors, is_paired(schedule))), a.queries.length);
  a.strips = divide_up(a.queries.length, a.strip);
  a.score_stride = round_up(length, width) + LINE / 4;
  a.sum_stride = round_up(MAX(a.keys.features, a.values.features), width);
  Index tasks = samples * job->layer->heads * a.strips, bytes = 4 * a.strip * (a.score_stride + a.sum_stride);
  Index work = size_of(&job->result) * divide_up(length, 8);
  if (in_place) return run_tasks(job, attend_in_place, &a, tasks, bytes, work);

  a.key_packing = packing_of(schedule, a.keys.features);
  a.value_packing = packing_of(schedule, length);
  a.key_bytes = round_up(divide_up(length, width) * a.key_packing.panel_bytes, LINE);
  a.head_bytes = round_up(LINE + a.key_bytes + divide_up(a.values.features, width) * a.value_packing.panel_bytes, LINE);
  Index heads = samples * job->layer->shared_heads;
  if (!(a.packed = take_scratch(heads * a.head_bytes))) return NO_MEMORY;
  Error error = run_tasks(job, pack_head, &a, heads, 4 * a.keys.features * width, 4 * size_of(&job->inputs[1]));
  bytes += round_up(4 * a.strip, LINE) + a.strip * (8 + MAX(a.key_packing.row_bytes, a.value_packing.row_bytes));
  if (!error) error = run_tasks(job, attend_packed, &a, tasks, bytes, work);
  return_scratch(a.packed);
  return error;
}
