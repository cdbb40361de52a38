// Metal's names in clang's C++ for OpenCL, which has the same address spaces. Nothing runs, so nothing has a body.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#include "../metal/metal_constants"

#define device __global
#define constant __constant
#define thread __private
#define threadgroup EMULATOR_SHARED

// OpenCL reserves these words, and Metal does not.
#define global global_
#define local local_
#define generic generic_

// Metal reserves these, as both do `kernel`.
#define vertex __kernel
#define fragment __kernel

#define METAL_FUNC inline

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t, uchar;
typedef unsigned short uint16_t, ushort;
typedef unsigned int uint32_t, uint;
typedef unsigned long uint64_t, ulong, size_t;
typedef half float16_t;
typedef __bf16 bfloat, bfloat16_t;

struct uint3 {
  uint x, y, z;
  uint3(uint x, uint y, uint z);
};

template <class To, class From> To as_type(From);

namespace metal {

template <class T> T exp(T);
template <class T> T exp2(T);
template <class T> T log(T);
template <class T> T log2(T);
template <class T> T sqrt(T);
template <class T> T rsqrt(T);
template <class T> T sin(T);
template <class T> T cos(T);
template <class T> T fabs(T);
template <class T> T abs(T);
template <class T> T round(T);
template <class T> T fma(T, T, T);
template <class T> bool isnan(T);
template <class T> bool isinf(T);
template <class T> T min(T, T);
template <class T> T max(T, T);
template <class T> T fmin(T, T);
template <class T> T fmax(T, T);
template <class T> T clamp(T, T, T);
template <class T> T select(T, T, bool);
template <class T> T popcount(T);
template <class T> T ctz(T);

namespace precise {
using metal::abs;
using metal::cos;
using metal::exp;
using metal::exp2;
using metal::fabs;
using metal::fma;
using metal::log;
using metal::log2;
using metal::max;
using metal::min;
using metal::rsqrt;
using metal::sin;
using metal::sqrt;
}  // namespace precise
namespace fast = precise;

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

template <class T> T simd_sum(T);
template <class T> T simd_max(T);
template <class T> T simd_min(T);
template <class T> T simd_shuffle(T, ushort);
template <class T> T simd_broadcast(T, ushort);
template <class T> T simd_shuffle_xor(T, ushort);
template <class T> T simd_shuffle_down(T, ushort);
template <class T> T simd_shuffle_up(T, ushort);

}  // namespace metal

// MLX's utils.h does the same.
using namespace metal;
