"""The macros through which one kernel source serves both OpenCL C and CUDA C++."""

OPENCL = """\
#define KERNEL __kernel
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define LOCAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define LOCAL_ID(axis) get_local_id(axis)
#define GROUP_ID(axis) get_group_id(axis)
#define GLOBAL_ID(axis) get_global_id(axis)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""

CUDA = """\
#define KERNEL extern "C" __global__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define BARRIER __syncthreads()
#define LOCAL_BARRIER __syncthreads()
#define ON_AXIS(axis, v) ((axis) == 0 ? v.x : (axis) == 1 ? v.y : v.z)
#define LOCAL_ID(axis) ON_AXIS(axis, threadIdx)
#define GROUP_ID(axis) ON_AXIS(axis, blockIdx)
#define GLOBAL_ID(axis) ((size_t)GROUP_ID(axis) * ON_AXIS(axis, blockDim) + LOCAL_ID(axis))
"""

# The rest is for built-in kernels alone: its short names would collide with users' own.

_FUNCTIONS = """\
#define LIKE(x, number) (1 ? (number) : (x))
FUNCTION u64 integer_power(u64 base, u64 exponent) {
  u64 value = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) value *= base;
  return value;
}
"""

_OPENCL_TYPES = """\
#define FUNCTION
#define ATOMIC_ADD atomic_add
#define ATOMIC_MAX atomic_max
#define ATOMIC_EXCHANGE atomic_xchg
#pragma OPENCL FP_CONTRACT OFF
#define THREADS(n) __attribute__((reqd_work_group_size(n, 1, 1)))
#define RESTRICT restrict
#define ALIGNED __attribute__((aligned(32)))
#define INF INFINITY
#define NOT_A_NUMBER NAN
#define TYPE(T, name) typedef T name; typedef T##2 name##x2; typedef T##4 name##x4;
TYPE(char, i8) TYPE(short, i16) TYPE(int, i32) TYPE(long, i64)
TYPE(uchar, u8) TYPE(ushort, u16) TYPE(uint, u32) TYPE(ulong, u64) TYPE(float, f32)
#ifdef cl_khr_fp64
TYPE(double, f64)
#endif
"""

_CUDA_TYPES = """\
#define FUNCTION __device__ inline
#define ATOMIC_ADD atomicAdd
#define ATOMIC_MAX atomicMax
#define ATOMIC_EXCHANGE atomicExch
#define THREADS(n) __launch_bounds__(n)
#define LEAVE_UNLESS_LAST(groups) { \\
  static __device__ unsigned ended;  /* the last group's count wraps to 0, for the next launch */ \\
  __shared__ bool last; \\
  __syncthreads(); \\
  if (threadIdx.x == 0) { \\
    __threadfence(); \\
    last = atomicInc(&ended, groups - 1) == groups - 1; \\
    __threadfence(); \\
  } \\
  __syncthreads(); \\
  if (!last) return; }
#define RESTRICT __restrict__
#define ALIGNED __align__(16)
#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define TYPE(T, name, two, four) typedef T name; \\
  struct __align__(two) name##x2 { T x, y; }; struct __align__(four) name##x4 { T x, y, z, w; };
TYPE(signed char, i8, 2, 4) TYPE(short, i16, 4, 8) TYPE(int, i32, 8, 16)
TYPE(unsigned char, u8, 2, 4) TYPE(unsigned short, u16, 4, 8) TYPE(unsigned, u32, 8, 16)
TYPE(long long, i64, 16, 16) TYPE(unsigned long long, u64, 16, 16)
TYPE(float, f32, 8, 16) TYPE(double, f64, 16, 16)
"""

OPENCL_BUILT_IN, CUDA_BUILT_IN = _OPENCL_TYPES + _FUNCTIONS, _CUDA_TYPES + _FUNCTIONS

UNROLL = '#define UNROLL _Pragma("unroll")\n'

TENSOR_CORES = r"""#if __CUDA_ARCH__ >= 800
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) u8 name[]
__device__ __forceinline__ u32 pack_bf16(f32 low, f32 high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
// Far nearer than a bfloat16 can tell. A result too small to be normal is 0.
__device__ __forceinline__ f32 fast_exp(f32 x) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}
#define LOAD_FRAGMENT(name, layout) \
  __device__ __forceinline__ void name(u32 *r, const u16 *row) { \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
      : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) \
      : "r"((u32)__cvta_generic_to_shared(row)) : "memory"); \
  }
LOAD_FRAGMENT(load_fragment, "")
LOAD_FRAGMENT(load_fragment_transposed, ".trans")
__device__ __forceinline__ void mma_16x8x16(f32 *c, const u32 *a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
__device__ __forceinline__ u32 to_tf32(f32 x) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}
__device__ __forceinline__ void mma_16x8x8(f32 *c, const u32 *a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
// Writes zeros, and reads nothing, unless `present`.
template <int bytes>
__device__ __forceinline__ void start_copy(void *to, const void *from, bool present) {
  const u32 local = (u32)__cvta_generic_to_shared(to), count = present ? bytes : 0;
  const u64 global = __cvta_generic_to_global(from);
  if (bytes == 16)  // only these can go past the first cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      :: "r"(local), "l"(global), "r"(count) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
      :: "r"(local), "l"(global), "n"(bytes), "r"(count) : "memory");
}
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int left> __device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(left) : "memory");
}
#endif
"""
