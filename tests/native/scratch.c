// Two tasks that share a slot, many times over. `allocations` gives the number that they made.
#include "memory.h"

static _Alignas(64) char heap[1 << 20];
static size_t used, count;

static Status get_allocator(void **allocator) { return *allocator = NULL; }

static Status take(void *allocator UNUSED, size_t bytes, void **memory) {
  *memory = heap + used;
  used += bytes;
  count++;
  return NULL;
}

static void (*table[GetAllocatorWithDefaultOptions_PLACE + 1])(void);

__attribute__((visibility("default"))) size_t allocations(void) {
  table[GetAllocatorWithDefaultOptions_PLACE] = (void (*)(void))get_allocator;
  table[AllocatorAlloc_PLACE] = (void (*)(void))take;
  api = table;
  Buffer **slot = own_slot();
  FOR(round, 1000) {
    void *first = take_own_scratch(slot, 64), *second = take_own_scratch(slot, 64);
    keep_own_scratch(slot, first);
    keep_own_scratch(slot, second);
  }
  return count;
}
