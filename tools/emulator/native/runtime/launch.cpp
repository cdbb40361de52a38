// The runtime's entry point. It gives the kernel guarded buffers, and turns the kernel's crashes into failures.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

#include <vector>

#include "guarded_copy.h"

namespace emulator {

std::deque<GuardedCopy> copies;

namespace {

// An index beyond a fixed-size array traps, which is SIGILL on x86 and SIGTRAP on ARM.
constexpr int crash_signals[] = {SIGSEGV, SIGFPE, SIGILL, SIGTRAP};

pthread_t launching_thread;
struct sigaction previous_actions[NSIG];
char signal_stack[256 * 1024];  // a fiber that overflows its stack has no room left for the handler
char message[256];

void on_signal(int signal, siginfo_t* info, void*) {
  if (!pthread_equal(pthread_self(), launching_thread)) {
    // This crash is not the kernel's. On return it happens again, and goes where it would have gone.
    sigaction(signal, &previous_actions[signal], nullptr);
    return;
  }
  if (signal == SIGFPE) fail("an integer is divided by zero");
  if (signal != SIGSEGV) fail("an index is out of bounds of a thread or threadgroup array");

  const char* address = static_cast<const char*>(info->si_addr);
  for (GuardedCopy& copy : copies) {
    if (copy.contains(address)) {
      if (!copy.fill_chunk_at(address)) fail("no memory for a copy of a buffer");
      return;
    }
    if (copy.is_near(address)) {
      snprintf(message, sizeof message, "byte %td is out of bounds of `%s`, which has %zu bytes", address - copy.data,
               copy.buffer.name, copy.buffer.size);
      fail(message);
    }
  }
  fail("an address is out of bounds of every buffer, or the stack overflowed");
}

const char* run_catching_crashes(const Launch& launch, void** buffers) {
  launching_thread = pthread_self();
  stack_t stack = {.ss_sp = signal_stack, .ss_flags = 0, .ss_size = sizeof signal_stack};
  stack_t previous_stack;
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // fail() jumps out, which would leave the signal blocked
  for (int signal : crash_signals) sigaction(signal, &action, &previous_actions[signal]);

  const char* failure = run_grid(launch, buffers);

  for (int signal : crash_signals) sigaction(signal, &previous_actions[signal], nullptr);
  sigaltstack(&previous_stack, nullptr);
  return failure;
}

const char* run_on_copies(const Launch& launch) {
  std::vector<void*> buffers;
  for (unsigned index = 0; index < launch.buffer_count; index++) {
    // One order catches overruns to the byte, and the other underruns.
    GuardedCopy& copy = copies.emplace_back(launch.buffers[index], /* guard_start = */ launch.reverse);
    if (!copy.is_mapped()) return "no memory for a copy of a buffer";
    buffers.push_back(copy.data);
  }
  return run_catching_crashes(launch, buffers.data());
}

}  // namespace

// Returns the reason for a failure, or null. Only one launch may run at a time.
extern "C" const char* emulator_run(const Launch* launch) {
  const char* failure = run_on_copies(*launch);
  copies.clear();
  return failure;
}

}  // namespace emulator
