"""The emulator must run MLX's own kernels correctly, and catch planted faults."""

import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from tools import emulator
from tools.emulator import CompileError, DialectError, LaunchError, MissingToolError, cuda
from tools.emulator.launch import Output, as_words, launch
from tools.emulator.metal import metal_program
from tools.emulator.runtime import Buffer, Grid

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The emulator runs on Linux.")

THREADS = 64
METAL_TYPES = {mx.float32: "float", mx.float16: "half", mx.bfloat16: "bfloat16_t"}
TOLERANCES = {mx.float32: 1e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}
QUANTIZED_HEADERS = ["steel/gemm/gemm.h", "quantized_utils.h", "quantized.h"]


def normal(*shape, dtype=mx.float32, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    error = mx.abs(actual.astype(mx.float32) - expected).max() / mx.abs(expected).max()
    assert error.item() < TOLERANCES[actual.dtype]


# MLX's own kernels, from the installed wheel


def ints(*values):
    return mx.array(values, mx.int32)


def longs(*values):
    return mx.array(values, mx.int64)


def run_mlx_kernel(headers, function, arguments, grid, constants=None):
    """`arguments` has an array or an Output for each of the kernel's parameters, by name and in order."""
    source = "".join(f'#include "mlx/backend/metal/kernels/{header}"\n' for header in headers)
    buffers = [
        value if isinstance(value, Output) else Buffer(name, as_words(value)) for name, value in arguments.items()
    ]
    (result,) = launch(metal_program(source, function, constants), buffers, grid)
    return result


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [*((bits, mx.float32) for bits in (2, 3, 4, 5, 6, 8)), (4, mx.float16), (5, mx.bfloat16)],
    ids=str,
)
def test_mlx_quantized_gather(bits, dtype):
    experts, rows, width, group_size = 4, 64, 1024, 128
    x = normal(1, 1, width, dtype=dtype)
    w, scales, biases = mx.quantize(normal(experts, rows, width, dtype=dtype, seed=1), group_size, bits)
    chosen = mx.array([3, 0, 2], mx.uint32)
    arguments = {
        "w": w,
        "scales": scales,
        "biases": biases,
        "x": x,
        "lhs_indices": mx.array([0, 0, 0], mx.uint32),
        "rhs_indices": chosen,
        "y": Output("y", (len(chosen), 1, rows), dtype),
        "in_vec_size": ints(width),
        "out_vec_size": ints(rows),
        "x_batch_ndims": ints(1),
        "x_shape": ints(*x.shape),
        "x_strides": longs(width, width, 1),
        "w_batch_ndims": ints(1),
        "w_shape": ints(experts),
        "w_strides": longs(w[0].size),
        "s_strides": longs(scales[0].size),
        "b_strides": longs(biases[0].size),
        "batch_ndims": ints(1),
        "batch_shape": ints(len(chosen)),
        "lhs_strides": longs(1),
        "rhs_strides": longs(1),
    }
    function = f"affine_gather_qmv_fast<{METAL_TYPES[dtype]}, {group_size}, {bits}>"
    y = run_mlx_kernel(QUANTIZED_HEADERS, function, arguments, Grid((1, rows // 8, len(chosen)), (32, 2, 1)))

    x, scales, biases = (array.astype(mx.float32) for array in (x, scales, biases))
    assert_close(y, mx.gather_qmm(x, w, scales, biases, rhs_indices=chosen, group_size=group_size, bits=bits))


def test_mlx_qmv_wide():
    vectors, rows, width, group_size, bits = 3, 64, 1024, 64, 6
    x = normal(vectors, width)
    w, scales, biases = mx.quantize(normal(rows, width, seed=1), group_size, bits)
    for_batches = ["x_ndims", "x_shape", "x_strides", "w_ndims", "w_shape", "w_strides", "s_strides", "b_strides"]
    arguments = {
        "w": w,
        "scales": scales,
        "biases": biases,
        "x": x,
        "y": Output("y", (vectors, rows), mx.float32),
        "in_vec_size": ints(width),
        "out_vec_size": ints(rows),
        "M": ints(vectors),
        **dict.fromkeys(for_batches, longs(0)),
    }
    function = f"affine_qmv_wide<float, {group_size}, {bits}, {vectors}, 8, false>"
    y = run_mlx_kernel(QUANTIZED_HEADERS, function, arguments, Grid((1, rows // 8, 1), (32, 2, 1)))
    assert_close(y, mx.quantized_matmul(x, w, scales, biases, group_size=group_size, bits=bits))


def test_mlx_windowed_attention():
    heads, new_tokens, length, width, window = 8, 3, 140, 128, 128
    queries = normal(1, heads, new_tokens, width)
    keys = normal(1, 1, length, width, seed=1)
    values = normal(1, 1, length, width, seed=2)
    scale = width**-0.5
    for_masks_and_sinks = ["bmask", "fmask", "kv_stride", "q_stride", "head_stride", "sinks", "num_q_heads"]
    arguments = {
        "queries": queries,
        "keys": keys,
        "values": values,
        "out": Output("out", queries.shape, mx.float32),
        "gqa_factor": ints(heads),
        "N": ints(length),
        "k_head_stride": longs(length * width),
        "k_seq_stride": longs(width),
        "v_head_stride": longs(length * width),
        "v_seq_stride": longs(width),
        "scale": mx.array(scale),
        **dict.fromkeys(for_masks_and_sinks, ints(0)),
    }
    grid = Grid((heads, new_tokens, 1), (1024, 1, 1))
    constants = {"do_causal": 1, "window_size": window}
    out = run_mlx_kernel(["sdpa_vector.h"], f"sdpa_vector<float, {width}>", arguments, grid, constants)
    expected = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask="causal", window_size=window
    )
    assert_close(out, expected)


def test_mlx_softmax_through_threadgroup_memory():
    rows, width = 3, 500  # four values to a thread, which leaves the last threads without any
    x = normal(rows, width)
    arguments = {"in": x, "out": Output("out", x.shape, mx.float32), "axis_size": ints(width)}
    out = run_mlx_kernel(["softmax.h"], "softmax_single_row<float>", arguments, Grid((rows, 1, 1), (128, 1, 1)))
    assert_close(out, mx.softmax(x, axis=-1))


# Custom kernels


def call(kernel, x, **options):
    """Launches on `x` and on an input small enough for Metal's constant address space."""
    defaults = {
        "template": [("T", x.dtype)],
        "grid": (THREADS, 1, 1),
        "threadgroup": (THREADS, 1, 1),
        "output_shapes": [(THREADS,)],
        "output_dtypes": [x.dtype],
    }
    (y,) = kernel(inputs=[x, mx.ones(4, x.dtype)], **(defaults | options))
    return y


def metal(body, header="", **options):
    source = f"uint i = thread_position_in_grid.x;\n{body}"
    return emulator.metal_kernel("test", ["x", "small"], ["y"], source, header, **options)


def ramp(size=THREADS, dtype=mx.bfloat16):
    return mx.arange(size).astype(dtype)


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


def test_a_correct_kernel_passes_every_check():
    header = """
    constant constexpr int WIDTH = 64;
    template <typename T> struct Loader { const device T* data; float at(uint i) const { return float(data[i]); } };
    inline void mirror(const threadgroup float* from, uint i, thread float& to) { to = from[WIDTH - 1 - i]; }
    """
    body = f"""
    threadgroup float shared[WIDTH], spare[2][2];
    Loader<T> loader = {{x}};
    const constant T* one = small;
    shared[i] = loader.at(i) + float(one[0]);
    {BARRIER}
    float local;
    mirror(shared, i, local);
    y[i] = T(local);
    """
    assert call(metal(body, header), ramp()).tolist() == list(range(THREADS, 0, -1))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        # g++
        ("y[i] = float(x[i]) * 2;", CompileError, "no match for .operator=."),
        # clang
        ("y[i] = x[min(3, i)];", DialectError, "no matching function for call to 'min'"),
        ("const T* p = x; y[i] = p[i];", DialectError, "cannot initialize.*__global"),
        ("const device T* p = small; y[i] = p[0];", DialectError, "cannot initialize.*__constant"),
        ("y[i] = T(*(const thread ushort*)x);", DialectError, "mismatching address spaces"),
        ("threadgroup T s[64]; thread T* p = s; y[i] = p[i];", DialectError, "cannot initialize.*__local"),
        ("T own[1] = {x[i]}; T* p = own; y[i] = *p;", DialectError, "explicit address space"),
        ("T own = x[i]; const T& r = own; y[i] = r;", DialectError, "explicit address space"),
        ("float own = 1; y[i] = T(*(uint*)&own);", DialectError, "explicit address space"),
        ("double d = x[i]; y[i] = T(float(d));", DialectError, "'double' requires"),
        ("y[i] = T(std::erf(float(x[i])));", DialectError, "undeclared identifier 'std'"),
        ("if constexpr (sizeof(T) == 2) y[i] = x[i];", DialectError, "before C\\+\\+17"),
        ("auto at = [&](uint k) { return x[k]; }; y[i] = at(i);", DialectError, "lambdas"),
        ("uint vertex = i; y[vertex] = x[i];", DialectError, "vertex|__kernel"),
        # The runtime
        ("threadgroup float s[64]; s[i] = i + 1; y[i] = T(s[63 - i]);", LaunchError, "thread order"),
        ("threadgroup float s[64]; s[i] = i + 1; y[i] = T(s[63 - i]); s[i] = 0;", LaunchError, "thread order"),
        ("threadgroup float s[64]; y[i] = T(s[i]);", LaunchError, "unwritten memory"),
        ("y[i] = x[i]; y[0] = x[i];", LaunchError, "1 of 64 elements.*thread order"),
        (f"if (i < 32) {BARRIER} y[i] = x[i];", LaunchError, "miss a barrier"),
        (f"if (i < 32) {BARRIER}\n else {BARRIER} y[i] = x[i];", LaunchError, "different barriers"),
        ("if (i % 2) y[i] = T(simd_sum(1));\n else y[i] = T(simd_max(1));", LaunchError, "different.*SIMD"),
        ("y[i] = x[i + 1];", LaunchError, "byte 128 is out of bounds of `x`"),
        ("y[i] = x[int(i) - 1];", LaunchError, "byte -2 is out of bounds of `x`"),
        ("y[i + 1] = x[i];", LaunchError, "out of bounds of `y`"),
        ("threadgroup float s[32]; s[i] = 1; y[i] = T(s[i]);", LaunchError, "out of bounds of a thread"),
        ("threadgroup float s[8193]; y[i] = x[i];", LaunchError, "32 KB"),
        ("if (i) y[i] = x[i];", LaunchError, r"`y`, from \[0\], were never written"),
    ],
)
def test_a_planted_fault_is_caught(body, error, message):
    kernel = metal(body)
    for _ in range(2):  # neither the cache nor what the first launch left behind may hide it
        with pytest.raises(error, match=message):
            call(kernel, ramp())


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("constexpr int WIDTH = 64;", "constant address space"),
        ("inline void helper() { threadgroup float s[4]; }", "kernel's own body"),
        ("template <typename T> T first(const T (&values)[2]) { return values[0]; }", "explicit address space"),
        ("inline float first(const float* values) { return values[0]; }", "explicit address space"),
    ],
)
def test_a_fault_in_the_header_is_caught(header, message):
    with pytest.raises(DialectError, match=message):
        call(metal("y[i] = x[i];", header), ramp())


def test_a_missing_clang_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("CLANG", str(tmp_path / "clang"))
    with pytest.raises(MissingToolError, match="apt-get install"):
        call(metal("y[i] = x[i];"), ramp())


def test_a_launch_works_after_a_crash_and_on_another_thread():
    kernel = metal("y[i] = T(simd_sum(float(x[i])));")
    with pytest.raises(LaunchError, match="out of bounds"):
        call(kernel, ramp(THREADS - 1, mx.float32))

    def sums():
        return call(kernel, ramp(dtype=mx.float32)).tolist()

    expected = [sum(range(32))] * 32 + [sum(range(32, 64))] * 32
    assert sums() == expected
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(sums).result() == expected


def test_a_large_input_is_guarded_and_never_stale():
    stride = 50_000
    kernel = metal(f"y[i] = x[(i + 1) * {stride} - 1];")
    x = ramp(THREADS * stride, mx.uint32)
    assert call(kernel, x).tolist() == x[stride - 1 :: stride].tolist()
    np.asarray(x)[-1] = 7  # in place
    assert call(kernel, x)[-1].item() == 7
    with pytest.raises(LaunchError, match="out of bounds of `x`"):
        call(kernel, x[:-1])


def test_positions_in_three_dimensions():
    body = """
    uint3 at = threadgroup_position_in_grid;
    uint group = (at.z * threadgroups_per_grid.y + at.y) * threadgroups_per_grid.x + at.x;
    y[(thread_position_in_grid.z * 6 + thread_position_in_grid.y) * 8 + i] = group * 100 + thread_index_in_threadgroup;
    """
    y = call(metal(body), ramp(dtype=mx.uint32), grid=(8, 6, 4), threadgroup=(4, 2, 2), output_shapes=[(4, 6, 8)])
    groups = np.arange(12).reshape(2, 1, 3, 1, 2, 1)
    threads = np.arange(16).reshape(1, 2, 1, 2, 1, 4)
    assert y.tolist() == (groups * 100 + threads).reshape(4, 6, 8).tolist()


def test_partial_threadgroups_are_refused():
    with pytest.raises(ValueError, match="must divide"):
        call(metal("y[i] = x[i];"), ramp(), threadgroup=(48, 1, 1))


@pytest.mark.parametrize("ensure_row_contiguous", [True, False])
def test_strided_inputs(ensure_row_contiguous):
    body = "y[i] = x[i / x_shape[1] * x_strides[0] + i % x_shape[1] * x_strides[x_ndim - 1]];"
    x = ramp(2 * THREADS).reshape(16, 8).T[:4]
    y = call(metal(body, ensure_row_contiguous=ensure_row_contiguous), x)
    assert y.tolist() == x.flatten().tolist()


def test_poison_is_not_mistaken_for_a_result():
    x = mx.array([0xFFFFFFFF, 0x7F7F7F7F] * (THREADS // 2), mx.uint32)
    assert call(metal("y[i] = x[i];"), x).tolist() == x.tolist()


def test_an_initial_value_may_be_left():
    y = call(metal("if (i) y[i] = x[i];"), ramp(), init_value=9)
    assert y.tolist() == [9, *range(1, THREADS)]


# Counting reads


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        ("y[i] = x[i];", THREADS),
        ("y[i] = x[0];", THREADS),
        ("T a = x[i]; T b = x[i]; y[i] = a + b;", 2 * THREADS),
        ("y[i] = x[i] * x[i];", 2 * THREADS),
        ("y[i] = metal::max(x[i], T(0));", THREADS),
        ("float s = 0; for (int k = 0; k < 10; k++) s += float(x[0]); y[i] = T(s);", 10 * THREADS),
        ("y[i] = T(((const device uint8_t*)x)[i] + ((const device uint8_t*)x)[i + 1]);", THREADS),
        (f"threadgroup T s; if (i == 0) s = x[0]; {BARRIER} y[i] = s;", 1),
    ],
)
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.uint16], ids=str)
def test_reads_are_counted_exactly(body, elements, dtype):
    with emulator.counting_reads() as reads:
        call(metal(body), ramp(dtype=dtype))
    assert reads == {"x": elements * dtype.size, "small": 0, "y": 0}


def test_reads_are_summed_over_the_launches_in_the_block():
    kernel = metal("y[i] = x[i];")

    def copy():
        call(kernel, ramp(dtype=mx.uint32))

    with emulator.counting_reads() as reads, ThreadPoolExecutor(1) as pool:
        copy()
        pool.submit(copy).result()
    copy()
    assert reads["x"] == 2 * THREADS * mx.uint32.size


# Functions, in Metal and in CUDA

LANES = np.arange(THREADS)
VALUES = (LANES * 37 % THREADS + 1).astype(np.float32)  # 1 to 64, shuffled
SIMD_GROUPS = VALUES.reshape(-1, 32)
WORDS = VALUES.astype(np.uint32)

# Each row is Metal, CUDA, and what both must give for v = VALUES[i].
FUNCTIONS = [
    ("precise::exp(v)", "expf(v)", np.exp(VALUES)),
    ("precise::exp2(v)", "exp2f(v)", np.exp2(VALUES)),
    ("precise::sqrt(v)", "sqrtf(v)", np.sqrt(VALUES)),
    ("precise::rsqrt(v)", "rsqrtf(v)", VALUES**-0.5),
    ("precise::cos(v)", "cosf(v)", np.cos(VALUES)),
    ("precise::sin(v)", "sinf(v)", np.sin(VALUES)),
    ("fma(v, 2.0f, 3.0f)", "fmaf(v, 2.0f, 3.0f)", VALUES * 2 + 3),
    ("min(v, 9.0f)", "fminf(v, 9.0f)", np.minimum(VALUES, 9)),
    ("max(-INFINITY, v)", "fmaxf(-INFINITY, v)", VALUES),
    ("max(NAN, v)", "fmaxf(__uint_as_float(~0u), v)", VALUES),
    ("isnan(sqrt(v - 9))", "isnan(sqrtf(v - 9))", VALUES < 9),
    ("popcount(uint(v))", "__popc(unsigned(v))", np.bitwise_count(WORDS)),
    ("ctz(uint(v))", "__ffs(int(v)) - 1", np.log2(WORDS & -WORDS)),
    ("as_type<uint>(v) >> 16", "__float_as_uint(v) >> 16", VALUES.view(np.uint32) >> 16),
    ("half(v + 2048)", "__half(v + 2048)", (VALUES + 2048).astype(np.float16)),
    ("bfloat16_t(v + 256)", "__nv_bfloat16(v + 256)", np.round((VALUES + 256) / 2) * 2),  # ties go to even
    ("simd_shuffle(v, 5)", "__shfl_sync(~0u, v, 5)", SIMD_GROUPS[:, 5].repeat(32)),
    ("simd_shuffle(v, i % 32 / 8 * 8 + 1)", "__shfl_sync(~0u, v, 9, 8)", VALUES[1::8].repeat(8)),
    ("simd_shuffle_xor(v, 3)", "__shfl_xor_sync(~0u, v, 3)", VALUES[LANES ^ 3]),
    ("simd_min(v)", "warp_min(v)", SIMD_GROUPS.min(axis=1).repeat(32)),
]
WARP_MIN = """
__device__ float warp_min(float v) {
  for (int flip = 16; flip > 0; flip /= 2) v = fminf(v, __shfl_xor_sync(0xffffffff, v, flip));
  return v;
}
"""


def cuda_source(body):
    return f"uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;\n{body}"


def compile_cuda(source, x, header="", template=None):
    inputs = [x, mx.ones(4, x.dtype)]
    cuda.compile_kernel("test", ["x", "small"], ["y"], source, header, inputs, template, [x.dtype])


@pytest.mark.parametrize("language", ["metal", "cuda"])
def test_functions(language):
    in_metal, in_cuda, expected = zip(*FUNCTIONS)
    x = mx.array(VALUES)

    def body(expressions):
        lines = (f"y[{row} * {THREADS} + i] = float({expression});" for row, expression in enumerate(expressions))
        return "float v = x[i];\n" + "\n".join(lines)

    if language == "metal":
        kernel = metal(body(in_metal))
    else:
        source = cuda_source(body(in_cuda))
        compile_cuda(source, x, WARP_MIN)
        kernel = emulator.cuda_kernel("test", ["x", "small"], ["y"], source, WARP_MIN)
    y = call(kernel, x, output_shapes=[(len(FUNCTIONS), THREADS)])
    np.testing.assert_allclose(np.array(y), np.array(expected), rtol=1e-6)


# CUDA

CUDA_MIRROR = cuda_source("""
__shared__ float shared[WIDTH];
shared[threadIdx.x] = float(x[i * x_strides[0]]) + x_shape[x_ndim - 1];
if (SYNC) __syncthreads();
y[i] = T(shared[WIDTH - 1 - threadIdx.x]);
""")


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_cuda_shared_memory_and_template_arguments(dtype):
    x = ramp(dtype=dtype)
    template = [("T", dtype), ("WIDTH", 32)]
    compile_cuda(CUDA_MIRROR, x, template=[*template, ("SYNC", True)])

    kernel = emulator.cuda_kernel("test", ["x", "small"], ["y"], CUDA_MIRROR)
    y = call(kernel, x, threadgroup=(32, 1, 1), template=[*template, ("SYNC", True)])
    assert y.tolist() == (x.reshape(2, 32)[:, ::-1].flatten() + THREADS).tolist()
    with pytest.raises(LaunchError, match="thread order"):
        call(kernel, x, threadgroup=(32, 1, 1), template=[*template, ("SYNC", False)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = simd_sum(x[i]);", '"simd_sum" is undefined'),
        # Only the last stage, which writes machine code, finds this.
        ("__shared__ float s[99999]; s[i] = x[i]; __syncthreads(); y[i] = s[i ^ 1];", "too much shared data"),
    ],
)
def test_nvrtc_reports_its_log(body, message):
    with pytest.raises(CompileError, match=message):
        compile_cuda(cuda_source(body), ramp(dtype=mx.float32))
