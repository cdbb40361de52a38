// CUDA's qualifiers, thread positions, barriers and warp functions.
#pragma once

#include "simd.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
// This one declares storage, so shared_memory.py rewrites it.
#define __shared__ EMULATOR_SHARED

using uint3 = emulator::Size3;
using dim3 = emulator::Size3;

inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

#define threadIdx (::uint3(::emulator::here.local))
#define blockIdx (::uint3(::emulator::here.group))
#define blockDim (::uint3(::emulator::here.group_size))
#define gridDim (::uint3(::emulator::here.groups))

namespace emulator {

constexpr unsigned all_lanes = 0xffffffff;

inline void require_all_lanes(unsigned mask) {
  if (mask != all_lanes) fail("a warp function's mask is not 0xffffffff, the only one that the emulator has");
}

}  // namespace emulator

inline void __syncthreads(int site = __builtin_LINE()) { emulator::barrier(site); }

inline void __syncwarp(unsigned mask = emulator::all_lanes, int site = __builtin_LINE()) {
  emulator::require_all_lanes(mask);
  emulator::exchange(0, site);
}

inline unsigned __ballot_sync(unsigned mask, bool condition, int site = __builtin_LINE()) {
  emulator::require_all_lanes(mask);
  return emulator::reduce(unsigned(condition) << emulator::lane(), [](unsigned a, unsigned b) { return a | b; }, site);
}

// `width` splits the warp into parts that shuffle separately.
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::simd_width, int site = __builtin_LINE()) {
  emulator::require_all_lanes(mask);
  unsigned first = emulator::lane() / width * width;
  return emulator::shuffle(value, first + unsigned(source) % width, site);
}

// A lane may read from an earlier part, but keeps its own value rather than read from a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = emulator::simd_width, int site = __builtin_LINE()) {
  emulator::require_all_lanes(mask);
  unsigned lane = emulator::lane();
  unsigned source = lane ^ flip;
  return emulator::shuffle(value, source / width > lane / width ? lane : source, site);
}
