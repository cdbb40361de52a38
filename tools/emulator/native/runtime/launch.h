// What the runtime's own files share. runtime.py declares `Buffer` and `Launch` too, field for field.
#pragma once

#include "emulator.h"

namespace emulator {

struct Buffer {
  const char* name;
  char* data;
  size_t size;
  bool is_output;
  size_t bytes_read;  // counted only by a kernel that was built to count
};

struct Launch {
  void (*kernel)(void** buffers);
  Buffer* buffers;
  unsigned buffer_count;
  Size3 groups;
  Size3 group_size;
  bool reverse;    // runs threadgroups, SIMD groups and lanes from last to first
  uint8_t poison;  // the byte that fills new threadgroup memory
};

// scheduler.cpp. Runs every thread, and returns the reason for a failure, or null.
const char* run_grid(const Launch& launch, void** buffers);

}  // namespace emulator
