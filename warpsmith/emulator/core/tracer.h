// Records what the timing model needs: each warp's path, and how its accesses coalesce and meet the caches.
//
// It only watches: nothing that a kernel computes depends on it. Each method does nothing unless the launch is traced.
#pragma once

#include "races.h"
#include "trace_format.h"

namespace ws {

class Tracer {
 public:
  explicit Tracer(const Races& races) : races_(races) {}

  void add_launch(const Launch& launch);
  const LaunchTrace& of(u32 launch) const { return *traces_.at(launch); }

  void record(Warp& warp, const TraceEntry& entry) {
    if (warp.block->launch->traced) append(warp, entry);
  }
  void record_sync(const Execution& exec) { record(exec.warp, {exec.pc, TraceEntry::Sync}); }
  void record_access(const Access& access) {
    if (access.launch().traced) append_access(access);
  }
  // A part of an access to whole ranges, as a bulk or a tensor copy makes.
  void record_range(const Access& access, u64 offset, u64 bytes) {
    if (access.region.is_buffer() && access.launch().traced && bytes) count_range(access, offset, bytes);
  }
  // An access that goes to the memory of this many other ranks.
  void record_remote(const Execution& exec, const u64* offsets, u32 ranks);
  // Keeps the trace of a block that has exited, unless it has enough like it.
  void keep(Block& block);

 private:
  // The last block, time and warp that touched a 32-byte sector.
  struct SectorUse {
    u32 block = 0;
    u32 time : 26 = 0, warp : 5 = 0, written : 1 = 0;
  };
  struct Free {
    void operator()(SectorUse* uses) const { std::free(uses); }
  };

  void append(Warp& warp, const TraceEntry& entry);
  void append_access(const Access& access);
  void count_sectors(const Access& access, TraceEntry& entry);
  void count_range(const Access& access, u64 offset, u64 bytes);
  u32 writer_seen(const Access& access) const;
  SectorUse* sectors_of(const Region& buffer);
  Counters& counters_of(const Execution& exec) { return traces_[exec.launch().id]->counters[exec.pc]; }

  const Races& races_;
  std::vector<std::unique_ptr<LaunchTrace>> traces_;       // by launch
  std::vector<std::unique_ptr<SectorUse, Free>> sectors_;  // by buffer
};

}  // namespace ws
