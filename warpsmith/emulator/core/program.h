// A kernel as the executor sees it: what the Python side lowers PTX into.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

namespace ws {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

using Mask = u32;  // one bit a lane
constexpr int kLanes = 32;
constexpr Mask kAllLanes = ~Mask{0};

// One 32-bit word in each lane. A 64-bit register is two of these; a predicate holds 0 or 1.
struct alignas(32) Lanes {
  u32 v[kLanes];
  u32& operator[](int lane) { return v[lane]; }
  u32 operator[](int lane) const { return v[lane]; }
};

constexpr Mask bit(int lane) { return Mask{1} << lane; }
constexpr int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class F>
inline void each_lane(Mask mask, F&& visit) {
  for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

// A table, because compilers vectorize a loop over it and not one that shifts by the lane.
inline constexpr Lanes kLaneBits = [] {
  Lanes bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits.v[lane] = bit(lane);
  return bits;
}();

template <class F>
inline Mask lanes_where(F&& test) {
  Mask mask = 0;
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) mask |= kLaneBits[lane] & -Mask(bool(test(lane)));
  return mask;
}

constexpr u64 mix(u64 x) {
  x = (x ^ (x >> 31)) * 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 29)) * 0xBF58476D1CE4E5B9ull;
  return x ^ (x >> 32);
}

// A generic address is (window << kWindowShift) + offset. Buffer n has window n + 1.
constexpr int kWindowShift = 40;
constexpr u64 kSharedWindow = 0x7FF0, kLocalWindow = 0x7FF1, kParamWindow = 0x7FF2, kConstWindow = 0x7FF3;
// The top byte of a shared address is 0 for the block's own memory, or 1 + a rank in its cluster.
constexpr int kPeerShift = 24;
constexpr u32 kSharedBase = 1024;  // the hardware reserves the first kilobyte too

// The operand lists are d (written) and s (read). An address is two words, low first.
enum class Op : u8 {
  Alu,            // `form` indexes alu_forms()
  Special,        // d: value. `form` is a Special
  Load,           // d: pieces; s: address
  Store,          // s: address, pieces
  Atomic,         // d: old words, or none for `red`; s: address, operand words. `form` indexes atomic_forms()
  CopyAsync,      // s: shared address, global address, source bytes
  CommitAsync,    //
  WaitAsync,      // `offset` groups may stay pending
  Fence,          //
  ProxyFence,     // between the generic and the async proxy, for `space`
  InitFence,      // releases the mbarriers that the thread knows of
  LoadReduce,     // d: words; s: multicast address. `form` indexes atomic_forms()
  BarrierInit,    // s: mbarrier, count
  BarrierInval,   // s: mbarrier
  Arrive,         // d: state; s: mbarrier, arrivals, expected bytes. `form` is an Arrival
  StoreAsync,     // s: shared address, mbarrier, pieces. With kReduces, `form` indexes atomic_forms()
  BulkCopy,       // s: address, address, bytes, mbarrier, block mask. `space` is the destination's, `form` the source's
  TensorCopy,     // s: shared address, tensor map address, mbarrier, block mask, coordinates. `space` is the destination's
  CommitBulk,     //
  WaitBulk,       // `offset` groups may stay pending. With `form` 1, only their reads are waited for
  TensorMma,      // s: D, A (two words), B (two words), descriptor, accumulate, A's scales or a lane mask, B's scales
  TensorFill,     // s: tensor address, matrix descriptor. `form` is a FillShape
  TensorRelease,  // orders the thread's MMAs before those of threads that it then synchronizes with
  Branch,         // to `target`
  Nop,            //
  Trap,           //
  Unknown,        //
  GridTrigger,    //
  LoadMatrix,     // From here on the whole warp executes it together. d: fragments; s: row address
  StoreMatrix,    // s: row address, fragments
  MoveMatrix,     // d, s: a fragment
  Mma,            // d: D; s: C, A, B. `form` holds A's and B's Number, and `count` B's registers
  TensorAlloc,    // s: shared address, columns
  TensorFree,     // s: tensor address, columns
  TensorSeal,     // gives up the right to allocate
  TensorLoad,     // d: registers from number `target` on; s: tensor address. `form` is a TensorShape
  TensorStore,    // s: tensor address, registers
  TensorWait,     // for stores if `form` is 1, else for loads
  Exit,           // From here on an instruction may stop its lanes.
  Collective,     // d: value, predicate; s: member mask, a, b, c. `form` is a Collective
  Barrier,        // d: reduction; s: id, thread count, predicate. `form` is a BarrierMode
  ClusterArrive,  //
  ClusterWait,    //
  PhaseWait,      // d: predicate; s: mbarrier, and a parity if `form` is 1, else a state
  GridWait,       //
};

enum class Arrival : u16 { Plain, Drop, CompleteBytes, AfterCopies, AfterCopiesCounted, AfterMma };
enum class Number : u8 { F16, Bf16, Tf32, E4m3, E5m2, E2m3, E3m2, E2m1 };
enum class MmaKind : u16 { F16, Tf32, F8f6f4, Mxf8f6f4, Mxf4, Mxf4Block16 };
enum class TensorShape : u16 { S32x32, S16x64, S16x128, S16x256, S16x32x2 };
enum class FillShape : u16 { S128x256, S128x128, S64x128Alternate, S64x128Adjacent, S32x128 };

enum class Special : u16 {
  TidX, TidY, TidZ, NtidX, NtidY, NtidZ, CtaidX, CtaidY, CtaidZ, NctaidX, NctaidY, NctaidZ,
  ClusteridX, ClusteridY, ClusteridZ, NclusteridX, NclusteridY, NclusteridZ,
  ClusterCtaidX, ClusterCtaidY, ClusterCtaidZ, ClusterNctaidX, ClusterNctaidY, ClusterNctaidZ,
  ClusterCtarank, ClusterNctarank, Laneid, Warpid, Smid, Nsmid, DynamicSmemSize, Clock, Activemask,
  LanemaskEq, LanemaskLt, LanemaskLe, LanemaskGt, LanemaskGe,
};

enum class Collective : u16 {
  Sync, ShflUp, ShflDown, ShflBfly, ShflIdx, VoteAll, VoteAny, VoteUni, VoteBallot, MatchAny, MatchAll, Elect,
  ReduxAdd, ReduxMinU32, ReduxMaxU32, ReduxMinS32, ReduxMaxS32, ReduxAnd, ReduxOr, ReduxXor,
  ReduxMinF32, ReduxMaxF32,
};

enum class BarrierMode : u16 { Sync, Arrive, Popc, And, Or };
enum class Space : u8 { Generic, Global, Shared, SharedCluster, Local, Param, Const };
enum class Scope : u8 { Weak, Cta, Cluster, Gpu, Sys };

enum Flag : u16 {
  kAcquire = 1,
  kRelease = 2,
  kSigned = 4,         // a narrow load extends its sign
  kNonCoherent = 8,    // ld.global.nc
  kFlush = 16,         // .ftz on f32 operands
  kSaturate = 32,      // .sat on an f32 result
  kAligned = 64,       // a barrier that the whole warp must reach at one instruction
  kNegateGuard = 128,
  kLeader = 256,       // starts a run of instructions that the trace records as one
  kMultimem = 512,     // the address is a multicast one
  kTransposed = 1024,  // of a matrix load or store
  kBlocks = 2048,      // a phase wait whose loop does nothing else
  kReduces = 4096,     // an asynchronous write combines with what is there
  kManyBlocks = 8192,  // the block mask says where it goes
  kWideSum = 16384,    // .acc::f32
  kTensorA = 32768,    // an MMA takes A from tensor memory
};

// A slot >= 0 is a register; slot ~n is constant n.
using Slot = i32;
constexpr Slot kNoGuard = INT32_MIN;

struct Instr {
  Op op = Op::Unknown;
  Space space = Space::Generic;
  Scope scope = Scope::Weak;
  u8 width = 0, count = 0;  // a memory access moves `count` pieces of `width` bytes
  u8 nd = 0, ns = 0;
  u16 flags = 0, form = 0;
  Slot guard = kNoGuard;
  u32 target = 0;
  u32 position = 0;  // in topological order: diverged lanes with the lowest position run first
  i64 offset = 0;
  std::array<Slot, 8> d{};
  std::array<Slot, 10> s{};

  bool has(Flag flag) const { return flags & flag; }
  u32 bytes() const { return u32(width) * count; }
};

struct Kernel {
  std::vector<Instr> code;
  std::vector<Lanes> constants;
  std::vector<Slot> undefined;  // registers that some path reads before any write
  std::vector<u8> module_data;  // .const and .global variables, read-only
  u32 slots = 0, static_shared = 0, local_bytes = 0;

  // Throws std::invalid_argument unless every instruction is safe to execute.
  void validate() const;
};

}  // namespace ws
