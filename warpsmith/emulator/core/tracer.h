// Records what the timing model needs: each warp's path, and the lines and banks that its accesses touch.
//
// Nothing that a kernel computes depends on it. Each method does nothing unless the launch is traced.
#pragma once

#include <unordered_set>

#include "trace_flow.h"
#include "trace_format.h"

namespace ws {

class Tracer {
 public:
  static constexpr u64 kMaxEntries = 1 << 26;

  // Of the other ranks, it then keeps only the writes that a poll may wait for.
  explicit Tracer(bool first_rank_only) : first_rank_only_(first_rank_only) {}

  void add_launch(const Launch& launch);
  const LaunchTrace& of(u32 launch) const { return *traces_.at(launch); }
  size_t launches() const { return traces_.size(); }
  const Flow& flow() const { return flow_; }
  // The buffers that another rank has written to.
  const std::unordered_set<u32>& mailboxes() const { return mailboxes_; }
  u64 most_entries() const { return kMaxEntries << first_rank_only_; }  // that is of several layers
  bool overflowed() const { return entries_ > most_entries(); }

  // Whether it keeps the paths of the launch's warps.
  bool follows(const Launch& launch) const { return launch.traced && is_timed(launch); }
  void record_run(Warp& warp, u32 pc);
  void record(const Execution& exec, const TraceEntry& entry) {
    if (exec.launch().traced) append_deed(exec.warp, entry);
  }
  // An instruction that needs no more than an entry of the kind Other.
  void record_other(const Execution& exec) {
    if (exec.launch().traced) append_other(exec);
  }
  void record_access(const Access& access) {
    if (access.launch().traced) append_access(access);
  }
  // After an atomic's access, with the lanes that changed memory.
  void record_change(const Access& access, Mask changed);
  // An access to the memory of this many other ranks.
  void record_remote(const Execution& exec, const u64* offsets, u32 ranks);
  // It holds for the warp's next access.
  void set_policy(const Execution& exec);

  // A bulk or tensor copy takes in the ranges that are recorded until it ends.
  void begin_copy(const Execution& exec);
  void record_range(const Access& access, u64 offset, u64 bytes) {
    if (copying_ && access.region.is_buffer() && !access.stamp.of_tensor_map) append_range(access, offset, bytes);
  }
  // The address need not be valid.
  void record_prefetch(const Execution& exec, u64 address, u64 bytes);
  void end_copy(const Execution& exec, TraceEntry::Way way, u64 bytes);

  void signal(const Execution& exec, Gate& gate, const Block& owner, TraceEntry::After after, u64 bytes = 0);
  void await(const Execution& exec, Gate gate) { record(exec, {exec.pc, TraceEntry::Await, 0, 0, 0, gate}); }
  // A test of an mbarrier's phase. `gate` is 0 if it failed.
  void test(const Execution& exec, u64 phase, Gate gate);

  // Of a block that has exited.
  void keep(Block& block);

 private:
  LaunchTrace& trace_of(const Warp& warp) { return *traces_[warp.block->launch->id]; }
  bool is_timed(const Launch& launch) const { return !first_rank_only_ || !launch.rank; }
  void append(Warp& warp, const TraceEntry& entry);
  void append_deed(Warp& warp, const TraceEntry& entry);
  void append_other(const Execution& exec);
  void append_access(const Access& access);
  void append_range(const Access& access, u64 offset, u64 bytes);
  void add_lines(Warp& warp, u32 buffer, u64 offset, u64 bytes);
  void add_line(Warp& warp, const Span& line);
  void end_lines(Warp& warp);
  void describe(const Access& access, TraceEntry& entry);
  void link(const Access& access, bool leaves);
  void end_polls(Warp& warp);

  std::vector<std::unique_ptr<LaunchTrace>> traces_;  // by launch
  Flow flow_;
  std::unordered_set<u32> mailboxes_;
  u64 entries_ = 0;
  const bool first_rank_only_;
  // Of the access or copy that is being recorded.
  bool copying_ = false, leaves_ = false;
  size_t first_span_ = 0;
  Span line_{};
  u32 write_ = 0;
};

}  // namespace ws
