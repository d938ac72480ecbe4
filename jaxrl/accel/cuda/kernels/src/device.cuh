// The GPU instructions that the kernels use beyond plain C++, for compute capability 8.0 or later.
// emulator.h defines the same names for a CPU.
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_A_LITTLE _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)

using Word = unsigned;        // any value of up to 32 bits
using Half = unsigned short;  // a float16
using Pair = unsigned;        // two of them, the first in the low bits

extern __shared__ __align__(16) char shared_memory[];

INLINE Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE float unpack(Pair pair, int which) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(Half(pair >> 16 * which)));
  return x;
}

// flow * (1 - h * h) for both numbers of a pair.
INLINE Pair times_tanh_slope(Pair flow, Pair h) {
  asm("{ .reg .b32 x; neg.f16x2 x, %1; fma.rn.f16x2 x, x, %1, %2; mul.rn.f16x2 %0, %0, x; }"
      : "+r"(flow) : "r"(h), "r"(0x3c003c00));
  return flow;
}

// The value, with its origin hidden. The compiler then adds constants to it as offsets within the
// loads and stores, and does not work out each address beforehand and hold it in a register.
INLINE int opaque(int x) { asm("" : "+r"(x)); return x; }
template <class T> INLINE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// One instruction each. tanh has the relative error of a float16, and the others that of a float32.
INLINE float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float fast_sqrt(float x) { asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float fast_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

// The value of the lane whose number differs from this one's in the bits of `mask`.
INLINE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
INLINE unsigned warp_max(unsigned x) { return __reduce_max_sync(~0u, x); }

// A block of 8 x 8 whose rows each lie in four lanes, transposed.
INLINE Pair transposed(Pair x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

INLINE unsigned shared_address(const void* at) { return unsigned(__cvta_generic_to_shared(at)); }

// Copies 16 bytes from device memory to shared memory. They are there after `await_copies`.
INLINE void copy_later(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts to bring a line of device memory into the cache.
INLINE void cache(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(at))); }

// sum[16 x 8] += a[16 x 16] b[16 x 8] on a tensor core, with each matrix spread over the warp.
INLINE void mma(float (&sum)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Four blocks of 8 x 8 from shared memory. Lanes 8 i to 8 i + 7 each name a row of block i.
template <bool TRANSPOSE> INLINE void ldmatrix(Pair (&blocks)[4], const Half* row) {
  if (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row)) : "memory");
}
