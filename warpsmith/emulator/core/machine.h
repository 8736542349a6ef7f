// Runs launches on several ranks, and checks them.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "alu.h"
#include "state.h"

namespace ws {

struct Options {
  u32 ranks, sms;
  u64 schedule_seed;  // 0 runs blocks in order
  u32 value_seed;     // for the .approx instructions
  u64 budget;         // warp instructions
  bool trace;
};

class Machine {
 public:
  explicit Machine(const Options& options);
  Machine(const Machine&) = delete;

  // The caller keeps `data` alive. Returns the buffer's device address.
  u64 add_buffer(u8* data, u64 size, u32 flags);
  void add_launch(LaunchConfig config);
  // Runs once. `poll` is called now and then, and may throw to abandon the run.
  void run(const std::function<void()>& poll);

  const std::vector<Finding>& findings() const { return findings_; }
  const LaunchTrace& trace_of(u32 launch) const { return launches_.at(launch)->trace; }
  bool waited_first(u32 launch) const { return launches_.at(launch)->waited_first; }
  u64 instructions() const { return instructions_; }

 private:
  struct Halt {};  // thrown once a finding makes going on pointless

  // The instruction being executed, and its active lanes.
  struct Step {
    Warp& warp;
    const Instr& in;
    u32 pc;
    Mask lanes;
    Block& block() const { return *warp.block; }
    Launch& launch() const { return *warp.block->launch; }
  };

  // Those lanes of a step that fall in one region.
  struct Access : Step {
    Region& region;
    Block* owner;  // of shared memory
    const u64* offsets;
    u32 bytes;
    bool copy = false;
    // Its last record, which the next lane mostly shares.
    mutable u32 pushed = 0, pushed_onto = 0;
    mutable Mask pushed_lanes = 0;
  };

  // scheduler.cpp
  bool run_rank(u32 rank);
  bool try_start(Launch& launch);
  bool run_launch(Launch& launch);
  bool run_cluster(Launch& launch, Cluster& cluster);
  void instantiate(Launch& launch, Cluster& cluster);
  void instantiate(Block& block);
  Clock prerequisite(const Launch& launch) const;
  void trigger(Block& block, const Clock& known);
  void exit_lanes(const Step& step);
  void exit_block(Block& block);
  void report_deadlock();
  u64 random(u64 bound) { return mix(random_state_ += 0x9E3779B97F4A7C15ull) % bound; }

  // interpreter.cpp
  bool run_warp(Warp& warp);
  void run_group(Warp& warp, Group group, u64 until);
  Group::State loop_back(Warp& warp, Group& group);
  void stop_at(const Step& step);
  void alu(const Step& step);
  void spread_taint(const Step& step, const Lanes* const* sources);
  void special(const Step& step);
  void require_defined(const Step& step, Slot slot, const char* use, int bytes = 4);
  static void park(Warp& warp, Group group);
  static const Lanes& read(const Warp& warp, Slot slot) {
    return slot < 0 ? warp.block->launch->kernel->constants[~slot] : warp.registers[slot];
  }
  static void write(Warp& warp, Slot slot, Mask lanes, const Lanes& value);
  static void set_taint(Warp& warp, Slot slot, Mask lanes, const Taint& taint);
  static const Instr& instr_at(const Warp& warp, u32 pc) { return warp.block->launch->kernel->code[pc]; }

  // memory.cpp
  template <class F>
  void resolve(const Step& step, Space space, int operand, i64 displacement, u32 bytes, bool writes, F&& visit);
  Region* find_region(const Step& step, Space space, u64 key, Block*& owner);
  void check_access(const Access& access, bool writes);
  void load(const Step& step);
  void store(const Step& step);
  void store_taint(const Access& access);
  void atomic(const Step& step);
  void copy_async(const Step& step);

  // races.cpp
  void check_reads(const Access& access);
  void check_write(const Access& access, int lane, bool same_bytes, bool modifies);
  void record_strong_read(const Access& access, Mask lanes, StrongCell& strong);
  void check_strong_writes(const Access& access, int lane, u64 offset, const StrongCell& strong, const char* action);
  template <class F>
  void each_cell(const Access& access, u64 offset, F&& visit);
  u32 make_record(const Access& access, u32 next, Mask lanes);
  History push(const Access& access, History history, Mask lanes);
  Mask unordered(const Access& access, int lane, const Record& record, Mask lanes);
  bool all_lanes_know(const Access& access, const Record& record);
  void check_last_write(const Access& access, Mask lanes, u64 offset, History write);
  Mask& known_lanes(const Clock& clock, const Record& record);
  Mask unknown_to(const Clock& clock, const Record& record, Mask lanes);
  bool any_ordered(const Access& access, int lane, History history, u32 until);
  void require_order(const Access& access, int lane, u64 offset, History history, const char* earlier,
                     const char* later);
  const char* race_between(const Record& record, const Step& step) const;
  const Instr& instr_of(const Record& record) const {
    return launches_[blocks_[record.block].launch]->kernel->code[record.pc];
  }
  Scope distance(u32 a, u32 b) const;
  u64 domain(int level, u32 block) const;
  void publish(const Access& access, int lane, StrongCell& cell, bool continues);
  void observe(const Access& access, Mask lanes, const Releases& releases);

  // sync.cpp
  Clock with_lanes(const Clock& clock, Warp& warp, Mask lanes);
  void gather(Knowledge& into, Warp& warp, Mask lanes);
  void fence(const Step& step);
  void commit_copies(const Step& step);
  void wait_copies(const Step& step);
  void barrier(const Step& step);
  void settle_barrier(Warp& warp);
  void try_release(Block& block, Barrier& barrier);
  void cluster_arrive(const Step& step);
  void try_release(Cluster& cluster);
  bool pass_wait(const Step& step);

  // collectives.cpp
  bool shuffle_converged(const Step& step);
  void collective(const Step& step);
  void settle_collectives(Warp& warp);
  void run_collective(Warp& warp, std::span<const Group> groups);

  // trace.cpp
  void trace(Warp& warp, TraceEntry entry);
  void trace_access(const Access& access, bool writes);
  void keep_trace(Block& block);

  // machine.cpp
  Site site(const Step& step, Mask lanes, const char* action) const;
  Site site(const Record& record, Mask lanes, const char* action) const;
  void report(const char* code, std::vector<Site> sites, i32 region = Region::kNone, i64 offset = 0);
  [[noreturn]] void halt(const char* code, std::vector<Site> sites, i32 region = Region::kNone, i64 offset = 0);

  Options options_;
  const std::vector<AluForm>& alu_forms_ = alu_forms();
  Clocks clocks_;
  Clock earlier_work_ = clocks_.with({}, actor::earlier_work, 1);
  Records records_;
  std::deque<Region> buffers_;
  std::vector<std::unique_ptr<Launch>> launches_;
  std::vector<std::deque<Launch*>> queues_;  // each rank's unfinished launches
  std::vector<Clock> completed_;             // the end of each rank's finished launches
  std::vector<double> free_sms_;
  std::vector<BlockInfo> blocks_{1};  // by id, from 1
  std::vector<Finding> findings_;
  std::map<std::tuple<std::string, const Instr*, const Instr*>, size_t> finding_index_;
  std::shared_ptr<Releases> last_published_;
  struct KnownLanes {
    u64 clock = 0;
    const Record* record = nullptr;
    Mask lanes = 0;
  };
  std::array<KnownLanes, 256> known_lanes_;  // lanes of records that clocks were lately found to cover
  const std::function<void()>* poll_ = nullptr;
  u64 instructions_ = 0, next_poll_ = 0, random_state_;
  u64 version_ = 1;  // advances whenever memory that another warp can see changes
};

}  // namespace ws
