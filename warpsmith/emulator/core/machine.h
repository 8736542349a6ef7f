// Runs launches on several ranks, and checks them.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "alu.h"
#include "state.h"
#include "tensor_map.h"

namespace ws {

struct Options {
  u32 ranks, sms;
  u64 schedule_seed;  // 0 runs blocks in order
  u32 value_seed;     // for the .approx instructions
  u64 budget;         // warp instructions
  bool trace;
  u64 memory_budget;  // bytes by which the process may grow
};

class Machine {
 public:
  explicit Machine(const Options& options);
  Machine(const Machine&) = delete;

  // The caller keeps `data` alive. Returns the buffer's device address, which is `lead` bytes into its window.
  u64 add_buffer(u8* data, u64 size, u32 flags, i32 home, u64 lead = 0);
  // Of the buffer at `address`, only the `bytes` from each of these offsets on may be written.
  void set_runs(u64 address, std::vector<u64> runs, u64 bytes);
  // An address whose multimem accesses go to `size` bytes at each of `members`.
  u64 add_multicast(std::vector<u64> members, u64 size);
  void add_launch(LaunchConfig config);
  // Runs once. `poll` is called now and then, and may throw to abandon the run.
  void run(const std::function<void()>& poll);

  const std::vector<Finding>& findings() const { return findings_; }
  const LaunchTrace& trace_of(u32 launch) const { return launches_.at(launch)->trace; }
  bool waited_first(u32 launch) const { return launches_.at(launch)->waited_first; }
  // For each instruction, whether any lane executed it.
  const std::vector<u8>& reached(u32 launch) const { return launches_.at(launch)->reached; }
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

  // Whose access it is.
  struct Stamp {
    Agent agent = Agent::Thread;
    bool through_async_proxy = false;
    u32 channel = 0, time = 0;  // of a Signalled one
  };

  struct Place {
    Region* region;
    Block* owner;  // of shared memory
    u64 offset;
    u8* data() const { return region->data + offset; }
  };

  // Those lanes of a step that fall in one region.
  struct Access : Step {
    Region& region;
    Block* owner;  // of shared memory
    const u64* offsets;
    u32 bytes;
    Stamp stamp;
    // Its last record, which the next lane mostly shares.
    mutable u32 pushed = 0, pushed_onto = 0;
    mutable Mask pushed_lanes = 0;
  };

  // One instruction's accesses to whole ranges of one region. See spans.cpp.
  class Sweep {
   public:
    Sweep(Machine& machine, const Step& step, const Place& place, Stamp stamp, bool writes);
    Sweep(const Sweep&) = delete;
    void touch(u64 offset, u64 bytes);  // the caller has checked the bounds
    Region& region() const { return access_.region; }

   private:
    Cell judge(const Cell& cell, u64 offset);
    Cell judge_once(const Cell& cell, u64 offset);
    Machine& machine_;
    u64 offsets_[kLanes];
    Access access_;
    bool writes_;
    u64 remembered_ = 0;  // a bit for each entry of the two tables
    u64 before_[64], after_[64];  // cells
  };

  // scheduler.cpp
  bool run_rank(u32 rank);
  bool try_start(Launch& launch);
  bool run_launch(Launch& launch);
  void finish(Launch& launch);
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
  void execute_async(const Step& step);
  void execute_together(const Step& step);
  static void converge(Warp& warp);
  u32 scalar(const Step& step, int operand);
  u64 wide_scalar(const Step& step, int operand) { return scalar(step, operand) | u64(scalar(step, operand + 1)) << 32; }
  template <class F>
  static Mask lanes_lacking(const Step& step, F&& has) {
    const WarpKnowledge& knowledge = step.warp.knowledge;
    if (knowledge.uniform()) return has(knowledge.of(0)) ? 0 : step.lanes;
    Mask lacking = 0;
    each_lane(step.lanes, [&](int lane) { lacking |= has(knowledge.of(lane)) ? 0 : bit(lane); });
    return lacking;
  }
  void alu(const Step& step);
  void spread_taint(const Step& step, const Lanes* const* sources);
  void special(const Step& step);
  void require_defined(const Step& step, Slot slot, const char* use, int bytes = 4);
  static void park(Warp& warp, Group group);
  static const Lanes& read(const Warp& warp, Slot slot) {
    return slot < 0 ? warp.block->launch->kernel->constants[~slot] : warp.registers[slot];
  }
  static Taint taint_of(const Warp& warp, Slot slot) { return slot < 0 ? Taint{} : warp.taints[slot]; }
  static void write(Warp& warp, Slot slot, Mask lanes, const Lanes& value);
  static void set_taint(Warp& warp, Slot slot, Mask lanes, const Taint& taint);
  static const Instr& instr_at(const Warp& warp, u32 pc) { return warp.block->launch->kernel->code[pc]; }

  // memory.cpp
  template <class F>
  void resolve(const Step& step, Space space, int operand, i64 displacement, u32 bytes, bool writes, F&& visit);
  Region& find_region(const Step& step, Space space, u64 address, Block*& owner, const char* action);
  Place locate(const Step& step, Space space, u64 address, u64 bytes, u32 alignment, const char* action);
  void check_access(const Access& access, bool writes);
  void check_gaps(const Region& region);
  void load(const Step& step);
  void store(const Step& step, i64 displacement);
  void store_taint(const Access& access);
  void atomic(const Step& step, i64 displacement);
  void copy_async(const Step& step);

  // multicast.cpp
  void multimem(const Step& step);
  void load_reduce(const Step& step, const Region& group, i64 base);

  // mbarrier.cpp
  struct Signal {
    Mbarrier& barrier;
    Block& owner;
    u32 offset;
    Stamp stamp(bool through_async_proxy) const { return {Agent::Signalled, through_async_proxy, barrier.id, barrier.phase + 2}; }
    u32 traced_phase() const { return offset / 8 << 16 | barrier.phase % 0x10000; }
  };
  Signal find_mbarrier(const Step& step, u32 address, bool signals);
  void init_mbarrier(const Step& step);
  void invalidate_mbarrier(const Step& step);
  void arrive(const Step& step);
  void arrive_at(const Step& step, const Lanes& addresses, const Lanes& bytes);
  void release_to(const Step& step, const Signal& signal);
  void complete_bytes(const Step& step, const Signal& signal, u64 bytes, TraceEntry::After after);
  void settle(const Step& step, const Signal& signal);
  Mask try_phase(const Step& step);
  void phase_wait(const Step& step);
  std::string phase_state(const Warp& warp, const Group& group) const;

  // bulk.cpp
  void store_async(const Step& step);
  template <class F>
  void each_destination(const Step& step, u32 address, u32 barrier, u32 blocks, F&& visit);
  void move_bytes(const Step& step, Sweep& from, u64 source, Sweep& to, u64 target, u64 bytes, const AtomicForm* reduction);
  void bulk_copy(const Step& step);
  void tensor_copy(const Step& step);
  u64 move_box(const Step& step, const TensorMap& map, u32 shared, Stamp reader, Stamp writer);

  // matrix.cpp
  void load_matrix(const Step& step);
  void store_matrix(const Step& step);
  void move_matrix(const Step& step);
  void mma(const Step& step);

  // tensor_memory.cpp
  Place tensor_place(const Step& step, u32 column, u32 columns, const char* action);
  void tensor_alloc(const Step& step);
  void tensor_free(const Step& step);
  void tensor_move(const Step& step);

  // tensor_core.cpp
  struct Operands;
  void fetch_shared(const Step& step, u64 descriptor, bool transposed, Operands& matrix);
  void fetch_tensor(const Step& step, u32 address, Operands& matrix);
  void apply_scales(const Step& step, u32 address, u32 first_byte, u32 block, bool e8m0, bool of_a, Operands& matrix);
  void tensor_mma(const Step& step);
  void tensor_fill(const Step& step);

  // spans.cpp
  void proxy_fence(const Step& step);
  void require_proxy_fence(const Access& access, u64 offset, History history, const char* earlier, const char* later);

  // races.cpp
  bool pipelined(const Access& access, int lane, const Record& record) const;
  bool executed_before(const Access& access, int lane, const Record& record, Mask lanes, bool by_polling);
  void check_overwrite(const Access& access, int lane, u64 offset, const StrongCell& strong);
  void check_reads(const Access& access);
  void check_write(const Access& access, int lane, bool same_bytes, bool modifies);
  void record_strong_read(const Access& access, Mask lanes, StrongCell& strong);
  void check_strong_writes(const Access& access, int lane, u64 offset, const StrongCell& strong, const char* action);
  template <class F>
  void each_cell(const Access& access, u64 offset, F&& visit);
  u32 make_record(const Access& access, u32 next, Mask lanes);
  History push(const Access& access, History history, Mask lanes);
  History push_record(const Access& access, History history);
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
  Clock with_lanes(const Clock& clock, Warp& warp, Mask lanes, Agent agent = Agent::Thread, u32 time = 0);
  void learn_own(const Step& step, Agent agent, u32 time = 0);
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
  void forget_failed_poll(const Access& access);
  u32 writer_seen(const Access& access);
  void trace_remote(const Step& step, const u64* offsets, u32 ranks);
  void trace_span(const Step& step, Region& region, u64 offset, u64 bytes, bool writes);
  void keep_trace(Block& block);

  // machine.cpp
  Site site(const Step& step, Mask lanes, const char* action) const;
  Site site(const Record& record, Mask lanes, const char* action) const;
  void report(const char* code, std::vector<Site> sites, i32 region = Region::kNone, i64 offset = 0);
  static u64 block_bytes(const LaunchConfig& launch);
  void check_memory();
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
  std::array<std::vector<Clock>, 2> fenced_{std::vector<Clock>(1), std::vector<Clock>(1)};  // what each proxy fence covers, in shared and in global memory
  u32 mbarriers_ = 0;
  struct KnownLanes {
    u64 clock = 0;
    const Record* record = nullptr;
    Mask lanes = 0;
  };
  std::array<KnownLanes, 256> known_lanes_;  // lanes of records that clocks were lately found to cover
  const std::function<void()>* poll_ = nullptr;
  u64 instructions_ = 0, next_poll_ = 0, random_state_;
  u64 resident_at_start_ = 0, unchecked_bytes_ = 0;
  u64 version_ = 1;  // advances whenever memory that another warp can see changes
};

}  // namespace ws
