// What a compiled kernel asks of the runtime. Metal's and CUDA's built-in functions are written with these.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace emulator {

constexpr unsigned simd_width = 32;

struct Size3 {
  unsigned x, y, z;
};

struct Position {
  Size3 groups;      // threadgroups in the grid
  Size3 group_size;  // threads in a threadgroup
  Size3 group;       // this threadgroup, within the grid
  Size3 local;       // this thread, within its threadgroup
  unsigned index;    // `local`, flattened
};

// The position of the thread that is running.
extern Position here;

// What the lanes of a SIMD group brought to the SIMD function at which they met.
struct Exchange {
  uint64_t values[simd_width];
  bool is_active[simd_width];
  bool is_reduced;
  uint64_t reduced;
};

// Both wait for the other threads. `site` is the caller's line, which tells whether they all came to the same call.
Exchange& exchange(uint64_t value, int site);
void barrier(int site);

// Called where threadgroup memory is declared. The threadgroup's first thread to get there poisons it.
void declare_shared(void* data, size_t size);

// Ends the launch, which raises in Python.
[[noreturn]] void fail(const char* reason);

}  // namespace emulator
#pragma GCC visibility pop
