// What the tracer records of a launch: the path of every warp of every block.
#pragma once

#include <vector>

#include "state.h"

namespace ws {

constexpr int kLineShift = 7, kSectorShift = 5, kSectorBytes = 1 << kSectorShift;

// How long the L2 is asked to keep a line.
enum class Policy : u8 { Normal, EvictFirst, EvictLast };

struct TraceEntry {
  enum Kind : u8 {
    Run,     // a straight run of instructions begins at `pc`
    Stage,   // in a recording, these take the place of a Run. `item` numbers the stage.
    Local,   // an access to the thread's own memory,
    Shared,  // to its block's,
    Peer,    // to another block's,
    Global,  // to the spans from `item` on,
    Remote,  // or to the memory of `detail` other ranks. With no sectors, it stands for the bulk store before it.
    Copy,    // a bulk or tensor copy of `amount` bytes, with its spans from `item` on
    Signal,  // an arrival at the gate `item`, in the block of cluster rank `sectors`, with `amount` bytes
    Await,   // a wait for the gate `item`
    Tensor,  // `amount` multiply-adds at the 16-bit rate, on `item` bytes of shared memory
    Other,   // its instruction says what it does. `amount` is a sleep's nanoseconds, or an allocation's columns.
  };
  enum Way : u8 { Load, Prefetch, Store, ToRank, ToPeer };      // a Copy's `passes`
  enum After : u8 { Nothing, OwnCopy, Copies, Mmas, Barrier };  // what a Signal waits for, in its `detail`

  u32 pc;
  Kind kind;
  u8 passes = 0;   // through the L1 or the banks of shared memory
  u8 sectors = 0;  // that leave the SM, unless the L1 has them
  u8 detail = 0;   // of Global and Copy, a Policy. Above it, the most lanes of an atomic that have one address.
  u32 item = 0;
  u32 amount = 0;  // of an access that polls or is polled for, 1 + the number of its Link

  Policy policy() const { return Policy(detail & 3); }
  u32 rivals() const { return detail >> 2; }
  bool is_access() const { return kind >= Local && kind <= Remote; }
};
static_assert(sizeof(TraceEntry) == 16);

// The same sectors of `count` lines, each `stride` lines after the last.
struct Span {
  u32 line, count;
  i32 stride;
  u16 buffer;
  u8 sectors;  // a bit each
  bool last;   // of its entry
};

// Summed over a launch, for one instruction.
struct Counters {
  u64 accesses = 0, bytes = 0, passes = 0, sectors = 0;
  u64 poll_sleep_ns = 0;  // the longest sleep between two of its tries
};

// A gate is one phase of a barrier of any kind. It opens once it has had all its signals.
using Gate = u32;  // 0 until the first of them

struct BlockTrace {
  u32 id, cluster_rank, cluster_size;
  float pace;
  std::vector<std::vector<TraceEntry>> warps;
};

struct LaunchTrace {
  const Launch* launch;
  std::vector<Counters> counters;  // by instruction
  std::vector<BlockTrace> blocks;
  std::vector<Span> spans;
  std::vector<u32> signals{0};  // by gate
};

// From -1 to 1: how much slower than the average a block's SM is. Any few blocks in a row cover the range evenly.
inline float pace_of(const Block& block) { return float(u32(block.linear * 0x9E3779B9u + (1u << 31))) * 0x1p-31f - 1; }

}  // namespace ws
