// Shuffles and reductions among the lanes of a SIMD group.
#pragma once

#include "emulator.h"

namespace emulator {

inline unsigned lane() { return here.index % simd_width; }

template <class T>
uint64_t pack(T value) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  return word;
}

template <class T>
T unpack(uint64_t word) {
  T value;
  __builtin_memcpy(&value, &word, sizeof(T));
  return value;
}

// A GPU gives an undefined value for a lane that takes no part. This gives all ones, which is NaN in every float type.
template <class T>
T shuffle(T value, unsigned source, int site) {
  const Exchange& lanes = exchange(pack(value), site);
  bool is_defined = source < simd_width && lanes.is_active[source];
  return unpack<T>(is_defined ? lanes.values[source] : UINT64_MAX);
}

// For shifts up and down: a lane whose source is beyond the edge keeps its own value.
template <class T>
T shuffle_or_keep(T value, unsigned source, int site) {
  return shuffle(value, source < simd_width ? source : lane(), site);
}

template <class T, class Combine>
T reduce(T value, Combine combine, int site) {
  Exchange& lanes = exchange(pack(value), site);
  // The first lane to wake does the work for all of them.
  if (!lanes.is_reduced) {
    unsigned first = 0;
    while (!lanes.is_active[first]) first++;
    T total = unpack<T>(lanes.values[first]);
    for (unsigned other = first + 1; other < simd_width; other++) {
      if (lanes.is_active[other]) total = combine(total, unpack<T>(lanes.values[other]));
    }
    lanes.reduced = pack(total);
    lanes.is_reduced = true;
  }
  return unpack<T>(lanes.reduced);
}

}  // namespace emulator
