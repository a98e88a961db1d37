// The runtime's threads, held for all the loops of one run of a node.
//
// Handing a loop to the runtime's pool takes microseconds, as long as a small layer does. So a node
// with many loops enters the pool once. The first thread to arrive runs the node, and the others
// spin until it posts a loop. Nothing waits for a thread that has not arrived.
#pragma once
#include "vector.h"

enum { MAX_MEMBERS = 64, APART = 128 };
typedef void Iteration(void *argument, size_t index);

// These fit one word each, so a thread that is late never sees parts of two loops.
typedef struct __attribute__((aligned(8))) { uint32_t count, members : 8, number : 24; } Loop;
typedef struct __attribute__((aligned(8))) { uint32_t taken, number; } Progress;

// Each member begins with a share of its own, so that rows stay in one core from layer to layer.
typedef struct {
  _Alignas(APART) Loop loop;
  Iteration *iteration;
  void *argument;
  bool ended;
  _Alignas(APART) Index members;
  _Alignas(APART) Index finished;
  struct { _Alignas(APART) Progress progress; } shares[MAX_MEMBERS];
} Team;

INLINE void spin(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __builtin_arm_yield();
#endif
}

static void start_team(Team *team) {
  team->loop = (Loop){0};
  team->ended = false;
  team->members = team->finished = 0;
  NO_UNROLL FOR(i, MAX_MEMBERS) team->shares[i].progress = (Progress){0};
}

// Give the place of the next iteration in a share of this length, or -1 if none is left.
static Index claim(Progress *progress, uint32_t number, Index length) {
  Progress seen, next;
  __atomic_load(progress, &seen, __ATOMIC_RELAXED);
  do {
    next = (Progress){seen.number == number ? seen.taken + 1 : 1, number};
    if (seen.number > number || next.taken > length) return -1;
  } while (!__atomic_compare_exchange(progress, &seen, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return next.taken - 1;
}

// Run a member's own share, and then what is left of the others'.
static void take_part(Team *team, Loop loop, Index member) {
  const Index count = loop.count, shares = loop.members;
  FOR(i, shares) {
    Index share = (member + i) % shares, done = 0, place;
    Index first = divide_up(share * count, shares), end = divide_up((share + 1) * count, shares);
    for (; first < end && (place = claim(&team->shares[share].progress, loop.number, end - first)) >= 0; done++)
      team->iteration(team->argument, (size_t)(first + place));
    if (done) __atomic_add_fetch(&team->finished, done, __ATOMIC_RELEASE);
  }
}

// Only the first member calls this. The count has to fit 31 bits.
static void run_loop(Team *team, Iteration *iteration, void *argument, Index count) {
  Index goal = __atomic_load_n(&team->finished, __ATOMIC_RELAXED) + count;
  Loop loop = {(uint32_t)count, (uint32_t)__atomic_load_n(&team->members, __ATOMIC_RELAXED), team->loop.number + 1};
  team->iteration = iteration;
  team->argument = argument;
  __atomic_store(&team->loop, &loop, __ATOMIC_RELEASE);
  take_part(team, loop, 0);
  while (__atomic_load_n(&team->finished, __ATOMIC_ACQUIRE) != goal) spin();
}

// The first thread to call this gets true, and has to end the team. The others work until then.
static bool leads_team(Team *team) {
  if (__atomic_load_n(&team->ended, __ATOMIC_RELAXED)) return false;
  Index member = __atomic_fetch_add(&team->members, 1, __ATOMIC_RELAXED);
  for (Loop last = {0}, loop; member && !__atomic_load_n(&team->ended, __ATOMIC_RELAXED); last = loop) {
    __atomic_load(&team->loop, &loop, __ATOMIC_ACQUIRE);
    if (loop.number == last.number) spin();
    else take_part(team, loop, member);
  }
  return !member;
}

static void end_team(Team *team) { __atomic_store_n(&team->ended, true, __ATOMIC_RELAXED); }
