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
  Branch,         // to `target`
  Nop,            //
  Trap,           //
  Unknown,        //
  GridTrigger,    //
  Exit,           // From here on an instruction may stop its lanes.
  Collective,     // d: value, predicate; s: member mask, a, b, c. `form` is a Collective
  Barrier,        // d: reduction; s: id, thread count, predicate. `form` is a BarrierMode
  ClusterArrive,  //
  ClusterWait,    //
  GridWait,       //
};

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
