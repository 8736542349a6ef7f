// A kernel as the core sees it: what the Python side lowers PTX into.
#pragma once

#include <array>
#include <bitset>
#include <vector>

#include "enums.h"
#include "lanes.h"

namespace ws {

// A generic address is (window << kWindowShift) + offset. Buffer n has window n + 1.
constexpr int kWindowShift = 40;
constexpr u64 kSharedWindow = 0x7FF0, kLocalWindow = 0x7FF1, kParamWindow = 0x7FF2, kConstWindow = 0x7FF3;
// The top byte of a shared address is the rank of a block in its cluster. A block's own variables have its own.
constexpr int kPeerShift = 24;
constexpr u32 kSharedBase = 1024;  // the hardware reserves the first kilobyte too

enum class Op : u8 {
#define OP(name, ...) name,
#include "operations.inc"
#undef OP
};

WS_SPELLED_ENUM(Space, u8, "generic global shared shared::cluster local param const",  //
                Generic, Global, Shared, SharedCluster, Local, Param, Const);
WS_SPELLED_ENUM(Scope, u8, "weak cta cluster gpu sys", Weak, Cta, Cluster, Gpu, Sys);

// Each is the number of a bit of Instr::flags.
WS_SPELLED_ENUM(Flag, u8,
                "ACQUIRE RELEASE SIGNED NON_COHERENT FLUSH SATURATE ALIGNED NEGATE_GUARD LEADER MULTIMEM TRANSPOSED "
                "BLOCKS REDUCES MANY_BLOCKS WIDE_SUM TENSOR_A PAIRED PACKED STATIONARY ROWS NEGATED TRANSPOSED_A "
                "PAST_L1 EVICT_FIRST EVICT_LAST COMPUTES PROGRESSES WATCHED FIRST_WATCHED",
                Acquire, Release,
                Signed,       // a narrow load extends its sign
                NonCoherent,  // ld.global.nc
                Flush,        // .ftz on f32 operands
                Saturate,     // .sat on an f32 result
                Aligned,      // a barrier that the whole warp must reach at one instruction
                NegateGuard,  // it runs where its guard is false
                Leader,       // starts a run of instructions that the trace records as one
                Multimem,     // the address is a multicast one
                Transposed,   // of a matrix load or store
                Blocks,       // a phase wait whose loop does nothing else
                Reduces,      // an asynchronous write combines with what is there
                ManyBlocks,   // the block mask says where it goes
                WideSum,      // .acc::f32
                TensorA,      // a tcgen05 MMA takes A from tensor memory
                Paired,       // .cta_group::2
                Packed,      // a register holds the low halves of two columns of tensor memory; a tcgen05.cp widens FP4
                Stationary,  // tcgen05.mma.ws
                Rows,        // a tensor copy gathers or scatters four rows
                Negated,     // a wgmma negates its products
                TransposedA,            // a wgmma's A is M-major; Transposed then says that its B is N-major
                PastL1,                 // the L1 does not keep what it loads
                EvictFirst, EvictLast,  // of the L2
                Computes,               // a leader whose run has floating-point arithmetic, or is long
                Progresses,   // a leader whose run carries a computation on from one round of a loop to the next
                Watched,      // a load or the branch of a loop that only polls
                FirstWatched  // the first of those loads
);

// What Instr::form holds. operations.inc says which operation takes which.
WS_ENUM(Arrival, u16, Plain, Drop, CompleteBytes, AfterCopies, AfterCopiesCounted, AfterMma);
WS_SPELLED_ENUM(BarrierMode, u16, "sync arrive popc and or", Sync, Arrive, Popc, And, Or);
WS_SPELLED_ENUM(AtomicOp, u8, "add min max and or xor exch cas inc dec",  //
                Add, Min, Max, And, Or, Xor, Exch, Cas, Inc, Dec);
WS_SPELLED_ENUM(Number, u8, "f16 bf16 tf32 e4m3 e5m2 e2m3 e3m2 e2m1 s8 u8",  //
                F16, Bf16, Tf32, E4m3, E5m2, E2m3, E3m2, E2m1, S8, U8);
WS_SPELLED_ENUM(Sum, u8, "f32 f16 s32 satfinite", F32, F16, S32, S32Saturated);  // the type of an accumulator
WS_SPELLED_ENUM(MmaKind, u16, "f16 tf32 f8f6f4 i8 mxf8f6f4 mxf4 mxf4.block16",   //
                F16, Tf32, F8f6f4, I8, Mxf8f6f4, Mxf4, Mxf4Block16);
WS_SPELLED_ENUM(MatrixForm, u16, "b16 b8 b6x16_p32 b4x16_p64", B16, B8, B6, B4);  // of ldmatrix and stmatrix
WS_SPELLED_ENUM(MapField, u16,
                "global_address rank box_dim global_dim global_stride element_stride elemtype interleave_layout "
                "swizzle_mode swizzle_atomicity fill_mode",
                Address, Rank, BoxDim, GlobalDim, GlobalStride, ElementStride, ElementType, Interleave, Swizzle,
                Atomicity, Fill);
WS_SPELLED_ENUM(TensorShape, u16, "32x32b 16x64b 16x128b 16x256b 16x32bx2", S32x32, S16x64, S16x128, S16x256, S16x32x2);
WS_SPELLED_ENUM(FillShape, u16, "128x256b 128x128b 64x128b.warpx2::02_13 64x128b.warpx2::01_23 32x128b.warpx4",
                S128x256, S128x128, S64x128Alternate, S64x128Adjacent, S32x128);
WS_SPELLED_ENUM(
    Special, u16,
    "tid.x tid.y tid.z ntid.x ntid.y ntid.z ctaid.x ctaid.y ctaid.z nctaid.x nctaid.y nctaid.z "
    "clusterid.x clusterid.y clusterid.z nclusterid.x nclusterid.y nclusterid.z "
    "cluster_ctaid.x cluster_ctaid.y cluster_ctaid.z cluster_nctaid.x cluster_nctaid.y cluster_nctaid.z "
    "cluster_ctarank cluster_nctarank laneid warpid smid nsmid dynamic_smem_size total_smem_size clock activemask "
    "lanemask_eq lanemask_lt lanemask_le lanemask_gt lanemask_ge",
    TidX, TidY, TidZ, NtidX, NtidY, NtidZ, CtaidX, CtaidY, CtaidZ, NctaidX, NctaidY, NctaidZ, ClusteridX, ClusteridY,
    ClusteridZ, NclusteridX, NclusteridY, NclusteridZ, ClusterCtaidX, ClusterCtaidY, ClusterCtaidZ, ClusterNctaidX,
    ClusterNctaidY, ClusterNctaidZ, ClusterCtarank, ClusterNctarank, Laneid, Warpid, Smid, Nsmid, DynamicSmemSize,
    TotalSmemSize, Clock, Activemask, LanemaskEq, LanemaskLt, LanemaskLe, LanemaskGt, LanemaskGe);
WS_SPELLED_ENUM(
    Collective, u16,
    "bar.warp shfl.up.b32 shfl.down.b32 shfl.bfly.b32 shfl.idx.b32 "
    "vote.all.pred vote.any.pred vote.uni.pred vote.ballot.b32 match.any.b32 match.all.b32 elect "
    "redux.add.u32 redux.min.u32 redux.max.u32 redux.min.s32 redux.max.s32 "
    "redux.and.b32 redux.or.b32 redux.xor.b32 redux.min.f32 redux.max.f32 redux.min.NaN.f32 redux.max.NaN.f32",
    Sync, ShflUp, ShflDown, ShflBfly, ShflIdx, VoteAll, VoteAny, VoteUni, VoteBallot, MatchAny, MatchAll, Elect,
    ReduxAdd, ReduxMinU32, ReduxMaxU32, ReduxMinS32, ReduxMaxS32, ReduxAnd, ReduxOr, ReduxXor, ReduxMinF32, ReduxMaxF32,
    ReduxMinNan, ReduxMaxNan);

// A slot >= 0 is a register; slot ~n is constant n.
using Slot = i32;
constexpr Slot kNoGuard = INT32_MIN;

struct Instr {
  Op op = Op::Unknown;
  Space space = Space::Generic;
  Scope scope = Scope::Weak;
  u8 width = 0, count = 0;  // a memory access moves `count` pieces of `width` bytes
  u8 nd = 0, ns = 0;
  bool plain = false;  // arithmetic with no guard and no flag, which the interpreter runs in a loop of its own
  u16 form = 0;
  u32 flags = 0;
  Slot guard = kNoGuard;
  u32 target = 0;
  u32 position = 0;  // in topological order: diverged lanes with the lowest position run first
  i64 offset = 0;
  std::array<Slot, 8> d{};
  std::array<Slot, 10> s{};

  bool has(Flag flag) const { return flags & 1u << int(flag); }
  bool strong() const { return scope != Scope::Weak; }
  u32 bytes() const { return u32(width) * count; }
};

struct Kernel {
  std::vector<Instr> code;
  std::vector<Lanes> constants;
  std::vector<u32> shared_constants;  // those that are addresses of shared variables, and so differ by cluster rank
  std::vector<Slot> undefined;        // registers that some path reads before any write
  std::vector<u8> module_data;        // .const and .global variables, read-only
  u32 slots = 0, static_shared = 0, local_bytes = 0;
  std::bitset<256> ops{};  // those that occur in the code

  bool has(Op op) const { return ops[size_t(op)]; }
};

}  // namespace ws
