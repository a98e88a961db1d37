// Memory, from the runtime's allocator. Every function gives NULL if there is none.
#pragma once
#include "runtime.h"
#include "vector.h"

static Api *api;

// The header before each allocation.
typedef struct Buffer {
  _Alignas(64) struct Buffer *next;
  Index bytes;
} Buffer;

static void lock(bool *flag) {
  while (__atomic_test_and_set(flag, __ATOMIC_ACQUIRE))
    while (__atomic_load_n(flag, __ATOMIC_RELAXED)) {}
}

static void unlock(bool *flag) { __atomic_clear(flag, __ATOMIC_RELEASE); }

static bool failed(Status status) {
  if (status) CALL(ReleaseStatus, status);
  return status != NULL;
}

// Weights are read from end to end in each run, which is faster in huge pages.
static void ask_for_huge_pages(void *memory UNUSED,
                               Index bytes UNUSED) {
#ifdef __linux__
  extern int madvise(void *, size_t, int) __attribute__((weak));
  enum { HUGE_PAGE = 1 << 21, MADV_HUGEPAGE = 14 };
  Index skipped = (Index)(-(uintptr_t)memory % HUGE_PAGE);
  if (madvise && bytes >= skipped + HUGE_PAGE)
    madvise((char *)memory + skipped, (size_t)((bytes - skipped) & -HUGE_PAGE), MADV_HUGEPAGE);
#endif
}

static void *allocate(Index bytes) {
  void *allocator, *memory = NULL;
  if (bytes < 0 || failed(CALL(GetAllocatorWithDefaultOptions, &allocator)) ||
      failed(CALL(AllocatorAlloc, allocator, (size_t)bytes + sizeof(Buffer), &memory)) || !memory)
    return NULL;
  ask_for_huge_pages(memory, bytes);
  ((Buffer *)memory)->bytes = bytes;
  return (Buffer *)memory + 1;
}

static void release(void *memory) {
  void *allocator;
  if (memory && !failed(CALL(GetAllocatorWithDefaultOptions, &allocator)))
    failed(CALL(AllocatorFree, allocator, (Buffer *)memory - 1));
}

// Scratch memory is shared by all layers, so that it is still in the cache when the next needs it.
static struct { Buffer *unused; bool locked; } scratch_pool;

static void *take_scratch(Index bytes) {
  lock(&scratch_pool.locked);
  Buffer **best = NULL;
  for (Buffer **each = &scratch_pool.unused; *each; each = &(*each)->next)
    if ((*each)->bytes >= bytes && (!best || (*each)->bytes < (*best)->bytes)) best = each;
  // One that is too small is replaced, so there are never more than were in use at once.
  if (!best && scratch_pool.unused) best = &scratch_pool.unused;
  Buffer *found = best ? *best : NULL;
  if (found) *best = found->next;
  unlock(&scratch_pool.locked);
  if (found && bytes >= 0 && found->bytes >= bytes) return found + 1;
  if (found) release(found + 1);
  return allocate(bytes);
}

static void return_scratch(void *memory) {
  if (!memory) return;
#if __has_feature(address_sanitizer)
  release(memory);  // In a larger buffer an overrun would go unseen.
#else
  Buffer *buffer = (Buffer *)memory - 1;
  lock(&scratch_pool.locked);
  buffer->next = scratch_pool.unused;
  scratch_pool.unused = buffer;
  unlock(&scratch_pool.locked);
#endif
}

// Each thread keeps its last task's scratch, which is in its own core's cache and needs no lock.
// Threads are told apart by their stacks. Two that get the same slot only lose time.
enum { SLOT_BITS = 8 };
static struct { _Alignas(128) Buffer *kept; } thread_slots[1 << SLOT_BITS];

INLINE Buffer **own_slot(void) {
  uint64_t stack = (uintptr_t)__builtin_frame_address(0) >> 18;
  return &thread_slots[stack * 0x9E3779B97F4A7C15 >> (64 - SLOT_BITS)].kept;
}

static void *take_own_scratch(Buffer **slot, Index bytes) {
  Buffer *kept = __atomic_exchange_n(slot, NULL, __ATOMIC_ACQUIRE);
  // Threads that share a slot leave their second buffer in the pool, so it has to come from there.
  if (!kept) return take_scratch(bytes);
  if (bytes >= 0 && kept->bytes >= bytes) return kept + 1;
  release(kept + 1);
  return allocate(bytes);
}

static void keep_own_scratch(Buffer **slot UNUSED, void *memory) {
#if !__has_feature(address_sanitizer)
  Buffer *other = __atomic_exchange_n(slot, (Buffer *)memory - 1, __ATOMIC_ACQ_REL);
  memory = other ? other + 1 : NULL;
#endif
  return_scratch(memory);
}

static void release_scratch(void) {
  FOR(i, 1 << SLOT_BITS) {
    Buffer *kept = __atomic_exchange_n(&thread_slots[i].kept, NULL, __ATOMIC_ACQUIRE);
    if (kept) release(kept + 1);
  }
  lock(&scratch_pool.locked);
  Buffer *each = scratch_pool.unused, *next;
  scratch_pool.unused = NULL;
  unlock(&scratch_pool.locked);
  for (; each; each = next) {
    next = each->next;
    release(each + 1);
  }
}

static void copy_floats(float *to, const float *from, Index count) {
  for (Index i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

static void fill_floats(float *to, float value, Index count) {
  for (Index i = 0; i < count; i += LANES) store(to + i, value, count - i);
}

// Transpose a matrix. The result's rows must have room for whole vectors.
static void transpose(const float *from, Index stride, Index rows, Index columns, float *to, Index to_stride) {
  for (Index row = 0; row < rows; row += LANES)
    for (Index column = 0; column < columns; column += LANES) {
      Floats square[LANES];
      UNROLL FOR(i, LANES) square[i] = load(from + MIN(row + i, rows - 1) * stride + column, columns - column);
      transpose_square(square);
      UNROLL FOR(i, LANES) if (column + i < columns) store(to + (column + i) * to_stride + row, square[i], LANES);
    }
}
