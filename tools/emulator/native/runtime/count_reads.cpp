// The hooks that g++'s address sanitizer calls before each load. Here they count the bytes read from each buffer.
#include "guarded_copy.h"

namespace {

void count(const void* address, size_t bytes) {
  for (emulator::GuardedCopy& copy : emulator::copies) {
    if (copy.contains(static_cast<const char*>(address))) {
      copy.buffer.bytes_read += bytes;
      return;
    }
  }
}

}  // namespace

extern "C" {

void __asan_load1_noabort(const void* address) { count(address, 1); }
void __asan_load2_noabort(const void* address) { count(address, 2); }
void __asan_load4_noabort(const void* address) { count(address, 4); }
void __asan_load8_noabort(const void* address) { count(address, 8); }
void __asan_load16_noabort(const void* address) { count(address, 16); }
void __asan_loadN_noabort(const void* address, size_t bytes) { count(address, bytes); }

// The instrumentation calls these too.
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
}
