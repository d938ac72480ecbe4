// device.cuh for a CPU, so that a kernel's own source runs without a GPU, as an XLA custom call.
//
// Each thread is a fiber. A warp runs alone up to its next block barrier, and its lanes run one by
// one up to their next warp instruction. Shared memory and results start as NaNs, and the order of
// warps and lanes is reversed in every other block, so a missing barrier shows as a wrong result.
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "xla/ffi/api/c_api.h"

#define INLINE inline
#define UNROLL
#define UNROLL_A_LITTLE
#define NO_UNROLL
#define KERNEL static void

using Word = unsigned;
using Half = unsigned short;
using Pair = unsigned;

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
alignas(16) static char shared_memory[SHARED_BYTES + 1];
static void enter(void** buffers);  // calls the kernel

namespace emulator {
namespace {

using Instruction = void (*)();  // does the work of all of a warp's lanes
enum Wait { WARP, BLOCK, DONE };
constexpr int STACK_BYTES = (1 << 18) + 320, MOST_COPIES = 256;  // stacks start on unlike cache lines

struct Fiber {
  jmp_buf context;
  Wait waits;
  Instruction instruction;
  int copies;
  struct { void* to; const void* from; } copy[MOST_COPIES];
};

Fiber fibers[THREADS];
struct { Word words[6]; float* sum; const Half* row; Word results[4]; } lanes[32];
jmp_buf scheduler;
void** buffers;
const char* failure;
unsigned reversed;  // 31 where lanes and warps take turns from the last, otherwise 0

[[noreturn]] void fail(const char* message) { failure = message, _longjmp(scheduler, 1); }

// Passes control to the warp's next lane, or from its last to the scheduler.
__attribute__((noinline)) void wait(Wait why, Instruction instruction = nullptr) {
  Fiber& own = fibers[threadIdx.x];
  own.waits = why, own.instruction = instruction;
  if (_setjmp(own.context)) return;
  if ((threadIdx.x ^ reversed) % 32 == 31) _longjmp(scheduler, 1);
  threadIdx.x = ((threadIdx.x ^ reversed) + 1) ^ reversed;
  _longjmp(fibers[threadIdx.x].context, 1);
}

void live() {
  if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
  for (;;) enter(buffers), wait(DONE);
}

__attribute__((noinline)) void start_fiber(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
  makecontext(&context, live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x = thread].context, 1);
}

Wait run_warp(unsigned first) {
  for (const Fiber* warp = fibers + first; !failure;) {
    resume(first ^ reversed);
    for (int lane = 1; lane < 32 && !failure; lane++)
      if (warp[lane].waits != warp->waits || warp[lane].instruction != warp->instruction)
        failure = "the lanes of a warp wait at different instructions";
    if (failure || warp->waits != WARP) return warp->waits;
    if (warp->instruction) warp->instruction();
  }
  return DONE;
}

void run_block() {
  memset(shared_memory, 0xff, SHARED_BYTES);
  reversed = (blockIdx.x + blockIdx.y) % 2 * 31;
  for (int ended = 0; !ended && !failure;) {
    for (unsigned i = 0; i < THREADS; i += 32)
      ended += run_warp(reversed ? THREADS - 32 - i : i) == DONE;
    if (ended % (THREADS / 32) && !failure) failure = "only some warps reach a barrier";
  }
}

void run_grid(int members) {
  char* stacks = (char*)malloc(size_t(THREADS) * STACK_BYTES);
  for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
    fibers[threadIdx.x].copies = 0, start_fiber(stacks + size_t(threadIdx.x) * STACK_BYTES);
  failure = nullptr, gridDim = {unsigned(members), BLOCKS};
  for (blockIdx.x = 0; int(blockIdx.x) < members; blockIdx.x++)
    for (blockIdx.y = 0; blockIdx.y < BLOCKS && !failure; blockIdx.y++) run_block();
  free(stacks);
}

void poison(const XLA_FFI_Buffer& buffer) {
  const XLA_FFI_DataType type = buffer.dtype;
  size_t bytes = type == XLA_FFI_DataType_F32 || type == XLA_FFI_DataType_U32 ? 4 : 0;
  for (int axis = 0; axis < buffer.rank; axis++) bytes *= buffer.dims[axis];
  memset(buffer.data, 0xff, bytes);
}

template <class To, class From> inline To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
inline auto& own_lane() { return lanes[threadIdx.x % 32]; }

}  // namespace
}  // namespace emulator

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* handler(XLA_FFI_CallFrame* call) {
  if (call->extension_start && call->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* about = ((XLA_FFI_Metadata_Extension*)call->extension_start)->metadata;
    about->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    about->traits = 0;
    return nullptr;
  }
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  const int inputs = call->args.size, outputs = call->rets.size;
  void** buffers = emulator::buffers = (void**)malloc((inputs + outputs) * sizeof(void*));
  for (int i = 0; i < inputs; i++) buffers[i] = ((XLA_FFI_Buffer*)call->args.args[i])->data;
  for (int i = 0; i < outputs; i++) {
    const XLA_FFI_Buffer& result = *(XLA_FFI_Buffer*)call->rets.rets[i];
    bool in_place = false;
    for (int j = 0; j < inputs; j++) in_place |= buffers[j] == result.data;
    if (!in_place) emulator::poison(result);
    buffers[inputs + i] = result.data;
  }
  emulator::run_grid(((XLA_FFI_Buffer*)call->rets.rets[0])->dims[0]);
  free(buffers);
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, emulator::failure,
                                     XLA_FFI_Error_Code_INTERNAL};
  pthread_mutex_unlock(&one_at_a_time);
  return error.message ? call->api->XLA_FFI_Error_Create(&error) : nullptr;
}

inline void __syncthreads() { emulator::wait(emulator::BLOCK); }
inline void __syncwarp() { emulator::wait(emulator::WARP); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

inline float erfinvf(float x) {
  if (!(fabsf(x) < 1)) return fabsf(x) == 1 ? x * INFINITY : NAN;
  double y = 0;
  for (int i = 0; i < 24; i++) y -= (erf(y) - x) * exp(y * y) * 0.886226925452758;  // Newton's method
  return y;
}

inline Pair pack(float first, float second) {
  return emulator::bits<Half>(_Float16(first)) | Pair(emulator::bits<Half>(_Float16(second))) << 16;
}
inline float unpack(Pair pair, int which) { return emulator::bits<_Float16>(Half(pair >> 16 * which)); }
inline Pair times_tanh_slope(Pair flow, Pair h) {
  const Pair slope = pack(1 - unpack(h, 0) * unpack(h, 0), 1 - unpack(h, 1) * unpack(h, 1));
  return pack(unpack(flow, 0) * unpack(slope, 0), unpack(flow, 1) * unpack(slope, 1));
}
template <class T> inline T opaque(T x) { return x; }

// A GPU's is off by up to 2^-11 of its value. Here that error follows from a hash of the argument.
inline float fast_tanh(float x) {
  const float y = tanhf(x), error = int(__float_as_uint(x) * 0x9e3779b1u) * 0x1p-42f;
  return fabsf(y) < 1 - 0x1p-11f ? y + y * error : y;
}
inline float fast_sqrt(float x) { return sqrtf(x); }
inline float fast_inverse(float x) { return 1 / x; }

inline float shuffle_xor(float x, int mask) {
  using namespace emulator;
  own_lane().words[0] = bits<Word>(x), own_lane().words[1] = mask;
  wait(WARP, [] {
    for (int i = 0; i < 32; i++) lanes[i].results[0] = lanes[i ^ lanes[i].words[1]].words[0];
  });
  return bits<float>(own_lane().results[0]);
}

inline unsigned warp_max(unsigned x) {
  using namespace emulator;
  own_lane().words[0] = x;
  wait(WARP, [] {
    Word largest = 0;
    for (auto& lane : lanes) largest = lane.words[0] > largest ? lane.words[0] : largest;
    for (auto& lane : lanes) lane.results[0] = largest;
  });
  return own_lane().results[0];
}

inline Pair transposed(Pair x) {
  using namespace emulator;
  own_lane().words[0] = x;
  wait(WARP, [] {
    auto at = [](int row, int column) { return Pair(Half(lanes[4 * row + column / 2].words[0] >> column % 2 * 16)); };
    for (int i = 0; i < 32; i++) lanes[i].results[0] = at(i % 4 * 2, i / 4) | at(i % 4 * 2 + 1, i / 4) << 16;
  });
  return own_lane().results[0];
}

inline void check_shared(const void* at) {
  const size_t offset = (const char*)at - shared_memory;
  if (offset % 16 || offset >= SHARED_BYTES) emulator::fail("an unaligned or stray shared address");
}

inline void copy_later(void* to, const void* from) {
  emulator::Fiber& own = emulator::fibers[threadIdx.x];
  check_shared(to);
  if (size_t(from) % 16) emulator::fail("a copy from an unaligned address");
  if (own.copies == emulator::MOST_COPIES) emulator::fail("too many copies are pending");
  memset(to, 0xff, 16);
  own.copy[own.copies++] = {to, from};
}

inline void cache(const void*) {}

inline void await_copies() {
  for (emulator::Fiber& own = emulator::fibers[threadIdx.x]; own.copies; own.copies--)
    memcpy(own.copy[own.copies - 1].to, own.copy[own.copies - 1].from, 16);
}

inline void mma(float (&sum)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  using namespace emulator;
  const Word words[6] = {a0, a1, a2, a3, b0, b1};
  memcpy(own_lane().words, words, sizeof words), own_lane().sum = sum;
  wait(WARP, [] {
    float a[16][16], b[16][8], c[16][8] = {};
    for (int lane = 0; lane < 32; lane++)
      for (int e = 0, row = lane / 4; e < 2; e++) {
        const int column = lane % 4 * 2 + e;
        for (int i = 0; i < 4; i++) a[row + i % 2 * 8][column + i / 2 * 8] = unpack(lanes[lane].words[i], e);
        for (int i = 0; i < 2; i++) b[column + 8 * i][row] = unpack(lanes[lane].words[4 + i], e);
      }
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 16; i++)
        for (int j = 0; j < 8; j++) c[i][j] += a[i][k] * b[k][j];
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < 4; i++) lanes[lane].sum[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  });
}

template <bool TRANSPOSE> inline void ldmatrix(Pair (&blocks)[4], const Half* row) {
  using namespace emulator;
  check_shared(row), own_lane().row = row;
  wait(WARP, [] {
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0, r = lane / 4, c = lane % 4 * 2; i < 4; i++) {
        const auto* block = lanes + 8 * i;
        lanes[lane].results[i] = TRANSPOSE ? block[c].row[r] | Pair(block[c + 1].row[r]) << 16
                                           : block[r].row[c] | Pair(block[r].row[c + 1]) << 16;
      }
  });
  memcpy(blocks, own_lane().results, sizeof blocks);
}
