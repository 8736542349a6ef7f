// The race check. By the PTX memory model, two accesses race if they conflict, neither happens before the other, and
// they are not both strong within each other's scope.
//
// Each region keeps a history for its bytes, which only this class reads and writes.
#pragma once

#include "happens_before.h"

namespace ws {

class Races {
 public:
  // What became of the cells that one instruction has met. Those of a tile have only a few histories between them.
  struct Outcomes {
    u64 remembered = 0;  // a bit for each entry of the two tables
    u64 before[64], after[64];
    std::optional<std::array<Clock, 2>> fenced;  // what lies behind the proxy fences that it knows of, and loosely
  };

  Races(Findings& findings, HappensBefore& order, RecordStore& store)
      : findings_(findings), order_(order), records_(store) {}

  // Each of these checks an access against the history of its bytes, and adds it to that history.
  void check_reads(const Access& access);
  // In the lanes of `same_bytes` the write changes nothing.
  void check_writes(const Access& access, Mask same_bytes);
  void check_atomic(const Access& access, int lane);
  void check_range(const Access& access, Cursor& cursor, u64 offset, u64 bytes, Outcomes& outcomes);
  // Against all accesses of launches that `start` does not cover.
  void check_outside(const OutsideAccess& access, const Clock& start);

  // A tensor map in global memory must be released after its last write, and then acquired in the block that uses it.
  void acquire_tensor_map(const Access& access, u64 offset);
  void check_tensor_map(const Access& access, u64 offset);

  // The owner of the shared memory must not exit before this access, or else before its `landing`, if it has one.
  void note_visit(const Access& access, i64 offset, const Access* landing = nullptr);
  // `before` is what the block's threads knew as they exited, the last of them in this execution.
  void check_exit(const Execution& exec, const Clock& before);
  // Whether a strong load has seen the last write to that place.
  static bool is_polled(Region& region, u64 offset);
  // Reports writes between the runs of a sparse buffer.
  void check_gaps(const Region& region);
  void check_capacity(const Execution& exec, Action action) {
    if (records_.full()) findings_.halt(Problem::HistoryBudget, {exec.site(action)});
  }

 private:
  const Launch& launch_of(const Record& record) const { return *order_.block(record.block).launch; }
  const Instr& instr_of(const Record& record) const { return launch_of(record).kernel->code[record.pc]; }
  Site site(const Record& record, Mask lanes, Action action) const;

  // Whether an earlier access happens before this one.
  Mask known_lanes(const Clock& clock, const Record& record);
  Mask unknown_to(const Clock& clock, const Record& record, Mask lanes) { return lanes & ~known_lanes(clock, record); }
  Mask unordered(const Access& access, int lane, const Record& record, Mask lanes);
  bool executed_before(const Access& access, int lane, const Record& record, Mask lanes, bool by_polling);
  bool any_ordered(const Access& access, int lane, History history, u32 until);
  bool all_lanes_know(const Access& access, const Record& record);

  // Histories that one instruction has found its lanes to come after, so that the next lane need not look again.
  struct Followed {
    u32 head = 0;      // every lane comes after this list
    u32 relative = 0;  // each lane comes after a list with this head and this distance from the anchor
  };
  // A shortcut: true only if the lane comes after all of `history`.
  bool follows(const Access& access, int lane, History history, Followed& memo) {
    if (history.head() == memo.head || !history) return true;
    const u32 relative = history.seen_from(lane);
    return relative == memo.relative || find_followed(access, lane, history, memo, relative);
  }
  bool find_followed(const Access& access, int lane, History history, Followed& memo, u32 relative);

  // The rules.
  std::optional<Problem> judge(const Access& access, int lane, const Record& record, Mask lanes, Action earlier);
  void check_writes_before(const Access& access, u64 offset, Mask lanes, const Cell& cell, const StrongCell* strong,
                           Followed& writes);
  void check_read(const Access& access, Cursor& cursor, u64 offset, Mask lanes, Followed& writes);
  void check_strong_reads(const Access& access);
  void check_write(const Access& access, Cursor& cursor, int lane, bool same_bytes, bool modifies, Followed& polls);
  template <class F>
  void each_tensor_map_write(const Access& access, u64 offset, F&& visit);
  Problem race_between(const Record& record, const Execution& exec) const;
  void require_order(const Access& access, int lane, u64 offset, History history, Action earlier);
  void require_proxy_fence(const Access& access, u64 offset, History history, Action earlier, Outcomes& outcomes);
  void check_last_write(const Access& access, Mask lanes, u64 offset, History write);
  static bool in_every_scope(const Access& access, const StrongCell& strong) {
    return !strong.writes || std::min(access.in.scope, strong.narrowest) == Scope::Sys;
  }
  // With `after_reads`, the lane is known to come after all the strong reads.
  bool check_strong_writes(const Access& access, int lane, u64 offset, const StrongCell& strong,
                           bool after_reads = false);
  bool block_has_read(const Access& access, const StrongCell& strong) const;
  void check_overwrite(const Access& access, int lane, u64 offset, const StrongCell& strong);
  Cell check_cell(const Access& access, const Cell& cell, u64 offset, Outcomes& outcomes);
  Cell check_cell_once(const Access& access, const Cell& cell, u64 offset, Outcomes& outcomes);

  // The histories.
  u32 make_record(const Access& access, u32 next, Mask lanes);
  // Whatever comes after this read also comes after those that a block barrier has put before it, so they are dropped.
  History still_needed(const Access& access, History reads) const {
    if (!reads || access.stamp.agent > Agent::Together) return reads;
    const Record& last = records_[reads.head()];
    return last.local && last.block == access.block().id && last.time <= access.warp.known_block_time ? History()
                                                                                                      : reads;
  }
  void record_strong_read(const Access& access, Mask lanes, StrongCell& strong);
  History push(const Access& access, History history, Mask lanes) {
    const int anchor = history ? history.anchor() : first_lane(lanes);
    const Mask relative = std::rotr(lanes, anchor);
    if (relative != access.pushed_lanes || history.head() != access.pushed_onto)
      access.pushed = make_record(access, access.pushed_onto = history.head(), access.pushed_lanes = relative);
    return {access.pushed, anchor};
  }

  // Recent answers to one kind of question about clocks.
  class Answers {
   public:
    template <class F>
    u32 get(const Clock& clock, u64 question, F&& work_out) {
      Answer& answer = recent_[(clock.serial() * 0x2545F491 + question) * 0x9E3779B97F4A7C15ull >> 56];
      if (answer.question != question || answer.clock != clock.serial())
        answer = {clock.serial(), question, work_out()};
      return answer.value;
    }

   private:
    struct Answer {
      u64 clock = 0, question = 0;
      u32 value = 0;
    };
    std::array<Answer, 256> recent_;
  };
  u32 time_of(const Clock& clock, u64 actor) {
    return times_.get(clock, actor, [&] { return clock.time_of(actor); });
  }

  Findings& findings_;
  HappensBefore& order_;
  Records records_;
  Answers known_lanes_, times_;
};

}  // namespace ws
