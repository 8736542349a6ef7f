// Launches as the timing model replays them: traces in the order of the machine code, and the writes that polls wait
// for. A recording holds nothing of the emulated machine, and no constant of the hardware.
#pragma once

#include <string>

#include "placement.h"
#include "tracer.h"

namespace ws {

// What instructions queue for. Each of an SM's four schedulers has those before LoadStore to itself.
WS_SPELLED_ENUM(Unit, u8, "Issue Registers Integer Multiply Special Double Mma LoadStore Spill", Issue, Registers,
                Integer, Multiply, Special, Double, Mma, LoadStore, Spill);
constexpr size_t kUnits = kMemberCount<Unit>;

// A few machine instructions of one run. They wait for some loads, compute, and may end in one that has an entry.
struct Stage {
  float cycles = 0;  // with a scheduler to itself
  std::array<float, kUnits> demand{};
  u32 first_wait = 0, waits = 0;  // in Code::waits
  u32 event = ~0u;                // the pc of that last instruction
};

// What the timing model must know of an instruction that has entries.
struct Deed {
  Op op = Op::Unknown;
  Scope fence = Scope::Weak;  // of the fence that the machine code has before it
  bool reads = false, strong = false, acquires = false, past_l1 = false, paired = false;
  bool retries = false;     // an atomic that is a loop of compare-and-swap
  bool counts = false;      // an atomic that adds
  bool reads_only = false;  // a wait for bulk copies to have read their source
  u32 slot = 0;             // of a load: where a warp keeps the time of its result
  u32 pending = 0;          // of a wait: the groups that it lets stay
  float poll_sleep_ns = 0;
};

struct Code {
  std::vector<Stage> stages;
  std::vector<u32> waits;        // slots
  std::vector<u32> first_stage;  // by the pc of a run; one more for the end of the last
  std::vector<Deed> deeds;       // by pc
  u32 slots = 0;
};

struct Recording {
  static constexpr u32 kNone = ~0u;

  struct Block {
    u32 cluster_size;
    float pace;
  };
  struct Launch {
    u32 rank, code;
    Needs needs;
    std::vector<Block> blocks;        // cluster by cluster, in the order in which they start
    std::vector<u32> warp_starts{0};  // in `entries`, block by block
    std::vector<TraceEntry> entries;
    std::vector<Span> spans;
    std::vector<u32> signals;  // by gate
    std::vector<Counters> counters;
    u64 instructions = 0;
  };
  // It has landed once all its inputs have. One with a `launch` has no inputs, and is a write of that launch.
  struct Landing {
    u32 launch = kNone, inputs = 0;
    u32 first_output = 0, outputs = 0;
    bool skewed = false;  // it is another rank's
  };
  struct Link {
    u32 awaited = kNone, made = kNone;  // landings
  };

  std::vector<Code> codes;
  std::vector<Launch> launches;
  std::vector<Landing> landings;
  std::vector<u32> outputs;
  std::vector<Link> links{Link{}};
  std::vector<u32> mailboxes;  // buffers that other ranks write to
  u32 ranks = 1;

  // Of the tracer's launches `kept`, each with the code that `code_of` names. A write of any other is taken to happen
  // when its twin among them makes the same write.
  static Recording of(const Tracer& tracer, u32 ranks, std::span<const u32> kept, std::span<const u32> code_of,
                      std::vector<Code> codes);

  // Only for this very build to read.
  std::string to_bytes() const;
  static Recording from_bytes(std::string_view bytes);
};

// Whether no rank's launch does much more than its twin on rank 0.
bool ranks_are_alike(const Tracer& tracer);

}  // namespace ws
