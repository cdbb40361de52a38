// The words that kernels are written in, as Metal spells them. cuda.h defines the same ones.

#define FUNCTION METAL_FUNC
#define UNROLL _Pragma("clang loop unroll(full)")
#define SHARED_ARRAY threadgroup

// Where a pointer points.
#define IN_DEVICE device
#define IN_GROUP threadgroup
#define IN_THREAD thread

FUNCTION void sync_group() { threadgroup_barrier(mem_flags::mem_threadgroup); }
FUNCTION float sum_of_lanes(float value) { return simd_sum(value); }
FUNCTION int from_lane(int value, int lane) { return simd_shuffle(value, ushort(lane)); }
FUNCTION uint32_t lanes_where(bool condition, int lane) { return simd_sum(uint32_t(condition) << lane); }
FUNCTION int lowest_bit(uint32_t bits) { return int(metal::ctz(bits)); }

FUNCTION float float_from_bits(uint32_t bits) { return as_type<float>(bits); }
FUNCTION float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }
FUNCTION float exponential(float x) { return metal::precise::exp(x); }
FUNCTION float inverse_root(float x) { return metal::precise::rsqrt(x); }
// The fast ones, as in MLX's RoPE: keys that it rotated meet queries that we did.
FUNCTION float cosine(float x) { return metal::fast::cos(x); }
FUNCTION float sine(float x) { return metal::fast::sin(x); }
