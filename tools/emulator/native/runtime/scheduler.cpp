// Runs one threadgroup at a time. Each of its threads is a fiber, which runs until it has to wait for the others.
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "launch.h"

namespace emulator {

Position here;

namespace {

constexpr unsigned max_threads = 1024;
constexpr size_t max_shared_bytes = 32 * 1024;  // on every Apple GPU
constexpr size_t stack_bytes = 256 * 1024;
constexpr size_t stack_guard_bytes = 64 * 1024;
constexpr size_t cache_line_bytes = 64;

enum class State { ready, at_simd_function, at_barrier, finished };

struct Fiber {
  jmp_buf context;
  char* stack;
  bool is_started;
  Size3 local;
  State state;
  int site;
  uint64_t value;
};

Fiber fibers[max_threads];
jmp_buf scheduler_context;
jmp_buf failure_context;
const char* failure;

const Launch* launch;
void** arguments;
Exchange last_exchange;
std::vector<void*> shared_variables;
size_t shared_bytes;

unsigned volume(Size3 size) { return size.x * size.y * size.z; }

Size3 unflatten(unsigned index, Size3 size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

unsigned in_order(unsigned step, unsigned count) { return launch->reverse ? count - 1 - step : step; }

// Fibers switch with _setjmp and _longjmp, since swapcontext makes a system call each time.
void suspend(State state, int site) {
  Fiber& fiber = fibers[here.index];
  fiber.state = state;
  fiber.site = site;
  if (_setjmp(fiber.context) == 0) _longjmp(scheduler_context, 1);
}

// A fiber is used again for the same thread of every later threadgroup and launch.
void fiber_main() {
  while (true) {
    launch->kernel(arguments);
    suspend(State::finished, 0);
  }
}

char* allocate_stack() {
  void* area = mmap(nullptr, stack_guard_bytes + stack_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) fail("no memory for a thread's stack");
  char* stack = static_cast<char*>(area) + stack_guard_bytes;
  mprotect(stack, stack_bytes, PROT_READ | PROT_WRITE);
  return stack;
}

void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = allocate_stack();
  fiber.is_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_link = nullptr;
  context.uc_stack.ss_sp = fiber.stack;
  // Stacks that all began at the same offset in a page would compete for the same lines of the CPU's cache.
  context.uc_stack.ss_size = stack_bytes - (here.index % simd_width) * 2 * cache_line_bytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void resume(unsigned index) {
  Fiber& fiber = fibers[index];
  here.index = index;
  here.local = fiber.local;
  if (_setjmp(scheduler_context) != 0) return;
  if (fiber.is_started) _longjmp(fiber.context, 1);
  start(fiber);
}

// Makes the fibers that wait in `state` ready, and returns how many there were.
unsigned release(Fiber* first, unsigned count, State state) {
  unsigned released = 0;
  int site = 0;
  for (Fiber* fiber = first; fiber < first + count; fiber++) {
    if (fiber->state != state) continue;
    if (released > 0 && fiber->site != site) fail("threads wait at different barriers or SIMD functions");
    site = fiber->site;
    fiber->state = State::ready;
    released++;
  }
  return released;
}

// Runs until every lane has finished or is at a barrier.
void run_simd_group(unsigned first, unsigned lanes) {
  do {
    for (unsigned step = 0; step < lanes; step++) {
      unsigned index = first + in_order(step, lanes);
      if (fibers[index].state == State::ready) resume(index);
    }
    last_exchange = {};
    for (unsigned lane = 0; lane < lanes; lane++) {
      last_exchange.values[lane] = fibers[first + lane].value;
      last_exchange.is_active[lane] = fibers[first + lane].state == State::at_simd_function;
    }
  } while (release(fibers + first, lanes, State::at_simd_function) > 0);
}

void run_threadgroup(unsigned threads) {
  shared_variables.clear();
  shared_bytes = 0;
  for (unsigned index = 0; index < threads; index++) fibers[index].state = State::ready;

  unsigned simd_groups = (threads + simd_width - 1) / simd_width;
  while (true) {
    for (unsigned step = 0; step < simd_groups; step++) {
      unsigned first = in_order(step, simd_groups) * simd_width;
      run_simd_group(first, std::min(simd_width, threads - first));
    }
    unsigned at_barrier = release(fibers, threads, State::at_barrier);
    if (at_barrier == 0) return;
    if (at_barrier < threads) fail("some threads miss a barrier");
  }
}

}  // namespace

const char* run_grid(const Launch& next, void** buffers) {
  launch = &next;
  arguments = buffers;
  here = {.groups = next.groups, .group_size = next.group_size};
  unsigned threads = volume(next.group_size);
  if (threads > max_threads) return "a threadgroup has more than 1024 threads";

  if (_setjmp(failure_context) != 0) {
    // The fibers stopped in the middle of the kernel, so they cannot be used again.
    for (Fiber& fiber : fibers) fiber.is_started = false;
    return failure;
  }
  for (unsigned index = 0; index < threads; index++) fibers[index].local = unflatten(index, next.group_size);
  unsigned groups = volume(next.groups);
  for (unsigned step = 0; step < groups; step++) {
    here.group = unflatten(in_order(step, groups), next.groups);
    run_threadgroup(threads);
  }
  return nullptr;
}

Exchange& exchange(uint64_t value, int site) {
  fibers[here.index].value = value;
  suspend(State::at_simd_function, site);
  return last_exchange;
}

void barrier(int site) { suspend(State::at_barrier, site); }

void declare_shared(void* data, size_t size) {
  if (std::find(shared_variables.begin(), shared_variables.end(), data) != shared_variables.end()) return;
  shared_variables.push_back(data);
  shared_bytes += size;
  if (shared_bytes > max_shared_bytes) fail("more than 32 KB of threadgroup memory");
  memset(data, launch->poison, size);
}

void fail(const char* reason) {
  failure = reason;
  _longjmp(failure_context, 1);
}

}  // namespace emulator
