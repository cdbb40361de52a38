// A copy of a buffer between two unreadable margins, so that an access out of bounds faults.
//
// The copy starts unreadable too, and each chunk is filled when the kernel first faults on it. So a launch pays only
// for the experts that it touches, and nothing is kept between launches that could go stale.
#pragma once

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "launch.h"

namespace emulator {

class GuardedCopy {
 public:
  // Protection goes by pages, so only one end of the copy can touch a margin: its start, or else its end.
  GuardedCopy(Buffer& original, bool guard_start) : buffer(original) {
    size_t page_bytes = getpagesize();
    pages_bytes = (buffer.size + page_bytes - 1) / page_bytes * page_bytes;
    area = static_cast<char*>(mmap(nullptr, area_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (!is_mapped()) return;
    pages = area + margin_bytes;
    data = guard_start ? pages : pages + pages_bytes - buffer.size;
    // A fault costs more than copying a small buffer, and all of an output is going to be written.
    if (buffer.is_output || pages_bytes <= chunk_bytes) fill(pages, pages + pages_bytes);
  }

  GuardedCopy(const GuardedCopy&) = delete;

  ~GuardedCopy() {
    if (!is_mapped()) return;
    if (buffer.is_output) memcpy(buffer.data, data, buffer.size);
    munmap(area, area_bytes());
  }

  bool is_mapped() const { return area != MAP_FAILED; }
  bool contains(const char* address) const { return pages <= address && address < pages + pages_bytes; }
  bool is_near(const char* address) const { return area <= address && address < area + area_bytes(); }

  bool fill_chunk_at(const char* address) {
    char* begin = pages + (address - pages) / chunk_bytes * chunk_bytes;
    return fill(begin, std::min(begin + chunk_bytes, pages + pages_bytes));
  }

  Buffer& buffer;
  char* data = nullptr;

 private:
  static constexpr size_t margin_bytes = 64 << 20;
  static constexpr size_t chunk_bytes = 128 << 10;

  size_t area_bytes() const { return pages_bytes + 2 * margin_bytes; }

  bool fill(char* begin, char* end) {
    // Populating all the pages in one call is quicker than letting each of them fault.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE;
    if (mmap(begin, end - begin, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return false;
    begin = std::max(begin, data);
    end = std::min(end, data + buffer.size);
    memcpy(begin, buffer.data + (begin - data), end - begin);
    return true;
  }

  char* area;
  char* pages = nullptr;
  size_t pages_bytes;
};

// The buffers of the launch that is running.
extern std::deque<GuardedCopy> copies;

}  // namespace emulator
