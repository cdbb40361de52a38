// The upper half of a float.
#pragma once

#include <stdint.h>

namespace emulator {

// Rounds to nearest, ties to even.
constexpr uint16_t to_bfloat_bits(float value) {
  constexpr uint16_t quiet_nan = 0x7fc0;
  constexpr uint32_t just_under_half = 0x7fff;
  if (value != value) return quiet_nan;
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  uint32_t last_kept_bit = (bits >> 16) & 1;
  return (bits + just_under_half + last_kept_bit) >> 16;
}

constexpr float from_bfloat_bits(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

}  // namespace emulator
