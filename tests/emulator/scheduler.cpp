// Runs a grid on one host thread, with a fiber for each thread of a block.
//
// The schedule is as lopsided as CUDA allows: a thread runs until it must wait, and a warp until the next
// barrier, before any other gets a turn. Code that lacks a barrier then reads poison in one of the two
// orders.
#include <sys/mman.h>
#include <ucontext.h>

#include "block.h"

namespace emulator {

Position position;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
// Not a power of two, or the tops of all stacks would compete for one set of the cache.
constexpr unsigned long kStackBytes = 256 * 1024 + 320;

using Context = void* [5];

struct Thread {
  enum { kReady, kAtShuffle, kAtBarrier, kDone } state;
  Context start, paused;
  void** resume;
  int barrier_line;
  unsigned mask, source_lane;
  unsigned long long sent, received;
};

Thread threads[kMostThreads];
Thread* running;
Context scheduler;
struct {
  const Kernel* kernel;
  const void* argument;
  bool reverse;
} launch;

// swapcontext makes a system call at each switch, which would be nine tenths of the emulator's time.
[[noreturn, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_context(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(decltype(Thread::state) state) {
  running->state = state;
  running->resume = running->paused;
  switch_context(running->paused, scheduler);
}

// Each block jumps back to `start`, so this frame serves for ever.
void fiber() {
  if (__builtin_setjmp(running->start) == 0) jump(scheduler);
  launch.kernel->run(launch.argument);
  wait(Thread::kDone);
}

[[gnu::noipa]] void create_fiber(Thread& thread, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fiber, 0);
  running = &thread;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

bool create_fibers() {
  void* stacks = mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return false;
  for (unsigned t = 0; t < kMostThreads; ++t)
    create_fiber(threads[t], static_cast<char*>(stacks) + t * kStackBytes);
  return true;
}

unsigned in_order(unsigned turn, unsigned count) { return launch.reverse ? count - 1 - turn : turn; }

// These return what the kernel did wrong, or null.

const char* run_warp(Thread* warp, unsigned lanes) {
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned turn = 0; turn < lanes; ++turn) {
      const unsigned lane = in_order(turn, lanes);
      running = warp + lane;
      position.thread.x = running - threads;
      if (running->state == Thread::kReady) switch_context(scheduler, running->resume);
      if (running->state == Thread::kAtShuffle) shuffling |= 1u << lane;
    }
    if (shuffling == 0) return nullptr;
    for (Thread* thread = warp; thread < warp + lanes; ++thread) {
      if (thread->state != Thread::kAtShuffle) continue;
      if (thread->mask != shuffling) return "the lanes that reached a shuffle are not those of its mask";
      if (!(shuffling >> thread->source_lane & 1)) return "a shuffle reads a lane that takes no part";
      thread->received = warp[thread->source_lane].sent;
      thread->state = Thread::kReady;
    }
  }
}

const char* run_block(unsigned size) {
  launch.kernel->poison_shared_memory();
  for (unsigned t = 0; t < size; ++t) threads[t].resume = threads[t].start;
  const unsigned warps = (size + kWarp - 1) / kWarp;
  do {
    for (unsigned t = 0; t < size; ++t) threads[t].state = Thread::kReady, threads[t].barrier_line = 0;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = in_order(turn, warps) * kWarp;
      if (const char* fault = run_warp(threads + first, size - first < kWarp ? size - first : kWarp))
        return fault;
    }
    for (unsigned t = 1; t < size; ++t) {
      if (threads[t].barrier_line != threads[0].barrier_line) return "only some threads reached a barrier";
    }
  } while (threads[0].state != Thread::kDone);
  return nullptr;
}

}  // namespace

void barrier(int line) {
  running->barrier_line = line;
  wait(Thread::kAtBarrier);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane) {
  running->mask = mask, running->sent = value, running->source_lane = source_lane % kWarp;
  wait(Thread::kAtShuffle);
  return running->received;
}

extern "C" const char* run_grid(const Kernel* kernel, unsigned blocks, unsigned size, const void* argument,
                                bool reverse) {
  static const bool created = create_fibers();
  if (!created) return "no memory for the fibers' stacks";
  launch = {kernel, argument, reverse};
  for (unsigned turn = 0; turn < blocks; ++turn) {
    position = {{0, 0, 0}, {in_order(turn, blocks), 0, 0}, {size, 1, 1}, {blocks, 1, 1}};
    if (const char* fault = run_block(size)) return fault;
  }
  return nullptr;
}

}  // namespace emulator
