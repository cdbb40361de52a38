// The words that kernels are written in, as CUDA spells them. metal.h defines the same ones.

#define FUNCTION __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define SHARED_ARRAY __shared__

// Where a pointer points.
#define IN_DEVICE
#define IN_GROUP
#define IN_THREAD

FUNCTION void sync_group() { __syncthreads(); }
FUNCTION float sum_of_lanes(float value) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}
FUNCTION int from_lane(int value, int lane) { return __shfl_sync(0xffffffff, value, lane); }
FUNCTION uint32_t lanes_where(bool condition, int) { return __ballot_sync(0xffffffff, condition); }
FUNCTION int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

FUNCTION float float_from_bits(uint32_t bits) { return __uint_as_float(bits); }
FUNCTION float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
FUNCTION float exponential(float x) { return expf(x); }
FUNCTION float inverse_root(float x) { return rsqrtf(x); }
FUNCTION float cosine(float x) { return cosf(x); }
FUNCTION float sine(float x) { return sinf(x); }
