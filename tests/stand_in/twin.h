// Lets a C++ compiler build a CUDA kernel for the CPU, to be run by the stand-in driver.
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
unsigned stand_in_thread();
void stand_in_yield();  // until the rest of the warp has come too
void stand_in_meet(unsigned mask);  // only those of `mask`
void stand_in_barrier(unsigned number, unsigned count);
void stand_in_pointer(const void *);
unsigned char *stand_in_dynamic_shared();
}
typedef __SIZE_TYPE__ size_t;

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define DYNAMIC_SHARED(name) unsigned char *name = stand_in_dynamic_shared()
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __syncthreads() stand_in_barrier(0, 0)
#define __barrier_sync_count stand_in_barrier

#define OVERLOAD(name) \
  template <class... T> inline float name(float x, T... more) { return __builtin_##name##f(x, more...); } \
  template <class... T> inline double name(double x, T... more) { return __builtin_##name(x, more...); }
namespace maths {
OVERLOAD(sqrt) OVERLOAD(exp) OVERLOAD(log) OVERLOAD(log1p) OVERLOAD(tanh) OVERLOAD(sin)
OVERLOAD(cos) OVERLOAD(erf) OVERLOAD(fabs) OVERLOAD(pow) OVERLOAD(fma) OVERLOAD(tan)
OVERLOAD(asin) OVERLOAD(acos) OVERLOAD(atan) OVERLOAD(atan2) OVERLOAD(sinh) OVERLOAD(cosh)
OVERLOAD(asinh) OVERLOAD(acosh) OVERLOAD(atanh) OVERLOAD(exp2) OVERLOAD(expm1) OVERLOAD(log2)
OVERLOAD(log10) OVERLOAD(cbrt) OVERLOAD(hypot) OVERLOAD(erfc) OVERLOAD(copysign) OVERLOAD(fmod)
OVERLOAD(floor) OVERLOAD(ceil) OVERLOAD(trunc) OVERLOAD(rint) OVERLOAD(fmax) OVERLOAD(fmin)
template <class T> inline T rsqrt(T x) { return 1 / sqrt(x); }
}
using namespace maths;

inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// Threads take turns here, so plain code is atomic.
inline unsigned atomicAdd(unsigned *p, unsigned x) { unsigned old = *p; *p = old + x; return old; }
inline unsigned atomicMax(unsigned *p, unsigned x) { unsigned old = *p; *p = old > x ? old : x; return old; }
inline unsigned atomicExch(unsigned *p, unsigned x) { unsigned old = *p; *p = x; return old; }
inline unsigned atomicInc(unsigned *p, unsigned most) { unsigned old = *p; *p = old >= most ? 0 : old + 1; return old; }
inline void __threadfence() {}
inline void __syncwarp(unsigned mask = ~0u) { ~mask ? stand_in_meet(mask) : stand_in_yield(); }

// Shuffles of a whole warp. A thread that asks for one beyond it gets its own value.
template <class T> inline T from_lane(unsigned mask, T value, unsigned lane) {
  static T values[1024];
  unsigned me = stand_in_thread();
  if (~mask) __builtin_trap();
  values[me] = value;
  stand_in_yield();
  if (lane < 32) value = values[me / 32 * 32 + lane];
  stand_in_yield();
  return value;
}
template <class T> inline T __shfl_sync(unsigned mask, T x, int lane) { return from_lane(mask, x, lane % 32); }
template <class T> inline T __shfl_down_sync(unsigned mask, T x, unsigned by) { return from_lane(mask, x, stand_in_thread() % 32 + by); }
template <class T> inline T __shfl_xor_sync(unsigned mask, T x, int bits) { return from_lane(mask, x, stand_in_thread() % 32 ^ bits); }

// The tensor-core instructions, as NVIDIA's PTX manual lays their operands out over a warp.
inline unsigned pack_bf16(float low, float high) {
  auto rounded = [](float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline float fast_exp(float x) {
  float power = exp2(x * 1.44269504f);
  return power < __FLT_MIN__ ? 0 : power;
}

template <bool transposed> inline void ldmatrix_x4(unsigned *r, const unsigned short *row) {
  static const unsigned short *rows[1024];
  if ((size_t)row % 16) __builtin_trap();
  unsigned me = threadIdx.x, group = me % 32 / 4, pair = me % 4 * 2;
  rows[me] = row;
  stand_in_yield();
  for (unsigned matrix = 0; matrix < 4; matrix++) {
    auto *lines = rows + me / 32 * 32 + 8 * matrix;
    r[matrix] = transposed ? lines[pair][group] | unsigned(lines[pair + 1][group]) << 16
                           : lines[group][pair] | unsigned(lines[group][pair + 1]) << 16;
  }
  stand_in_yield();
}
#define load_fragment ldmatrix_x4<false>
#define load_fragment_transposed ldmatrix_x4<true>

inline void mma_16x8x16(float *c, const unsigned *a, unsigned b0, unsigned b1) {
  static float left[32][16][16], right[32][16][8];
  unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  auto half = [](unsigned both, unsigned which) { return __int_as_float(both >> 16 * which << 16); };
  for (unsigned i = 0; i < 8; i++)
    left[warp][group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = half(a[i / 2], i % 2);
  for (unsigned i = 0; i < 4; i++)
    right[warp][pair + i % 2 + i / 2 * 8][group] = half(i < 2 ? b0 : b1, i % 2);
  stand_in_yield();
  for (unsigned i = 0; i < 4; i++)
    for (unsigned k = 0; k < 16; k++)
      c[i] += left[warp][group + i / 2 * 8][k] * right[warp][k][pair + i % 2];
  stand_in_yield();
}

inline unsigned to_tf32(float x) {  // to nearest, and ties away from zero
  return x != x ? 0x7FFFFFFF : (__builtin_bit_cast(unsigned, x) + 0x1000) & ~0x1FFFu;
}

inline void mma_16x8x8(float *c, const unsigned *a, unsigned b0, unsigned b1) {
  static float left[32][16][8], right[32][8][8];
  unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  auto value = [](unsigned bits) { return __int_as_float(bits & ~0x1FFFu); };
  for (unsigned i = 0; i < 4; i++) left[warp][group + i % 2 * 8][member + i / 2 * 4] = value(a[i]);
  right[warp][member][group] = value(b0), right[warp][member + 4][group] = value(b1);
  stand_in_yield();
  for (unsigned i = 0; i < 4; i++)
    for (unsigned k = 0; k < 8; k++)
      c[i] += left[warp][group + i / 2 * 8][k] * right[warp][k][2 * member + i % 2];
  stand_in_yield();
}

// cp.async at its worst: the target is spoilt at once, and filled only when its thread waits.
struct Copy { void *to; const void *from; unsigned bytes, batch; };
struct Copies { Copy pending[256]; unsigned started, done, batches; };
static Copies copies[256];
template <int bytes> static void start_copy(void *to, const void *from, bool present) {
  static_assert(bytes == 4 || bytes == 8 || bytes == 16);
  Copies &mine = copies[threadIdx.x];
  if ((size_t)to % bytes || (size_t)from % bytes || mine.started - mine.done == 256) __builtin_trap();
  stand_in_pointer(from);
  __builtin_memset(to, 0xFF, bytes);
  mine.pending[mine.started++ % 256] = {to, present ? from : nullptr, bytes, mine.batches};
}
static void commit_copies() { copies[threadIdx.x].batches++; }
template <int left> static void wait_for_copies() {
  for (Copies &mine = copies[threadIdx.x]; mine.done != mine.started; mine.done++) {
    Copy copy = mine.pending[mine.done % 256];
    if (copy.batch + left >= mine.batches) break;
    copy.from ? __builtin_memcpy(copy.to, copy.from, copy.bytes) : __builtin_memset(copy.to, 0, copy.bytes);
  }
}

// Calls a kernel with the arguments that were packed for the driver.
template <class T> inline void check(T *pointer) { stand_in_pointer(pointer); }
template <class T> inline void check(T) {}
template <class T> inline T unpack(const char *packed, size_t &at) {
  T value;
  at = (at + sizeof value - 1) / sizeof value * sizeof value + sizeof value;
  __builtin_memcpy(&value, packed + at - sizeof value, sizeof value);
  if (!threadIdx.x && !blockIdx.x) check(value);
  return value;
}
template <class... T> struct Caller {
  Caller(void (*kernel)(T...), T... args) { kernel(args...); }
};
template <class... T> inline void call(void (*kernel)(T...), const char *packed) {
  size_t at = 0;
  Caller<T...>{kernel, unpack<T>(packed, at)...};  // braces evaluate from left to right
}
