// Toom-Cook for a convolution with strides.
//
// The pixels that one step of the window passes over become the channels of one pixel. That leaves
// a convolution at stride 1 with a shorter window: 7x7 on 3 channels at stride 2 is 4x4 on 12.
#pragma once
#include "toom_cook.h"

static bool has_strides(const Layer *layer) { return layer->windows[1].stride > 1 || layer->windows[2].stride > 1; }

// The layer on the rearranged input, which holds its padding.
static Layer without_strides(const Layer *layer) {
  Layer own = *layer;
  own.padding = GIVEN_PADS;
  for (int i = 1; i < AXES; i++) {
    Window w = layer->windows[i];
    own.channels *= w.stride;
    own.windows[i] = (Window){(int)divide_up(w.kernel, w.stride), 1, 1};
  }
  return own;
}

static bool takes_polyphase(const Layer *layer, Index points) {
  const Layer own = without_strides(layer);
  return layer->windows[1].dilation == 1 && layer->windows[2].dilation == 1 && takes_toom_cook(&own, points);
}

static char *pack_polyphase(const Kernel *kernel, const float *w) {
  const Layer *layer = kernel->layer, own = without_strides(layer);
  const Window high = layer->windows[1], wide = layer->windows[2];
  const Index taps = window_size(&own), count = taps * own.channels * own.filters;
  float *moved = allocate(4 * count);
  if (!moved) return NULL;
  fill_floats(moved, 0, count);
  FOR(filter, own.filters) FOR(c, layer->channels) FOR(i, high.kernel) NO_UNROLL FOR(j, wide.kernel) {
    Index channel = (i % high.stride * wide.stride + j % wide.stride) * layer->channels + c;
    moved[(filter * own.channels + channel) * taps + i / high.stride * own.windows[2].kernel + j / wide.stride] = *w++;
  }
  char *packed = pack_toom_cook(&(Kernel){&own, kernel->schedule}, moved);
  release(moved);
  return packed;
}

// Each task writes `each` of the `lines`, which have `wide` pixels and come in planes of `high`.
typedef struct {
  const Job *job;
  Geometry geometry;
  float *to;
  Index high, wide, lines, each;
} PhaseJob;

static void rearrange_lines(const void *shared, Index index, void *scratch UNUSED) {
  const PhaseJob *p = shared;
  const Axis rows = p->geometry.axes[1], last = p->geometry.axes[2];
  const Index channels = p->job->layer->channels, length = last.stride * channels, step = rows.stride * length;
  for (Index line = index * p->each; line < MIN((index + 1) * p->each, p->lines); line++) FOR(i, rows.stride) {
    Index y = position(&rows, line % p->high, i), start = (line / p->high * rows.size + y) * last.size;
    Index size = inside(&rows, y) ? last.size : 0, at = last.origin;
    float *to = p->to + line * p->wide * step + i * length;
    const float *x = p->job->inputs[0].data;
    NO_UNROLL for (Index left = p->wide; left; left--, at += last.stride, to += step) {
      if (at >= 0 && at + last.stride <= size) copy_floats(to, x + (start + at) * channels, length);
      else NO_UNROLL FOR(j, last.stride) {
        if (at + j >= 0 && at + j < size) copy_floats(to + j * channels, x + (start + at + j) * channels, channels);
        else fill_floats(to + j * channels, 0, channels);
      }
    }
  }
}

static Error run_polyphase(const Job *given) {
  const Layer own = without_strides(given->layer);
  const Kernel kernel = {&own, given->kernel->schedule, .packed = given->kernel->packed};
  Job job = *given;
  Tensor *x = &job.inputs[0];
  PhaseJob p = {given, geometry_of(given->layer, x, 0)};
  p.high = p.geometry.axes[1].count + own.windows[1].kernel - 1;
  p.wide = p.geometry.axes[2].count + own.windows[2].kernel - 1;
  p.lines = x->shape[0] * p.geometry.axes[0].size * p.high;
  p.each = rows_per_task(p.wide * own.channels);
  x->shape[x->rank - 1] = own.channels;
  x->shape[x->rank - 2] = p.wide;
  if (own.spatial > 1) x->shape[x->rank - 3] = p.high;
  if (!(x->data = p.to = take_scratch(4 * size_of(x)))) return NO_MEMORY;
  job.kernel = &kernel;
  job.layer = &own;
  Error error = run_tasks(given, rearrange_lines, &p, divide_up(p.lines, p.each), 0, size_of(x));
  if (!error) error = run_toom_cook(&job);
  return_scratch(p.to);
  return error;
}
