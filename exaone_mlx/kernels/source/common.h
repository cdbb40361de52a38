// Helpers for every kernel. Arithmetic is in float whatever the model's type T, and is rounded once, on the way out.

#define LANES 32

FUNCTION float logistic(float x) { return 1.0f / (1.0f + exponential(-x)); }

// Every thread of the group must call this. `partial` has room for one value from each SIMD group.
template <int THREADS>
FUNCTION float sum_of_threads(float value, IN_GROUP float* partial, int lane, int simd_id) {
  value = sum_of_lanes(value);
  if (lane == 0) partial[simd_id] = value;
  sync_group();
  return sum_of_lanes(lane < THREADS / LANES ? partial[lane] : 0.0f);
}
