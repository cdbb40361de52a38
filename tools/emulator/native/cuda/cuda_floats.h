// CUDA's 16-bit floats. They only convert: arithmetic on them is done in float.
#pragma once

#include "bfloat.h"

using __half = _Float16;

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  constexpr __nv_bfloat16(float value) : bits(emulator::to_bfloat_bits(value)) {}
  constexpr operator float() const { return emulator::from_bfloat_bits(bits); }
};

inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return __half(value); }
inline float __bfloat162float(__nv_bfloat16 value) { return value; }
inline __nv_bfloat16 __float2bfloat16(float value) { return value; }
