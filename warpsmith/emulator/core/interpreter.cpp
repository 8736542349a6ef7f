#include "interpreter.h"

#include <numeric>

namespace ws {
namespace {

u64 hash_state(const Warp& warp, const Group& group) {
  u64 sum[8] = {group.pc, group.lanes, warp.arrivals};
  for (const Group& other : warp.groups) sum[3] += mix(u64(other.pc) << 32 | other.lanes);
  for (const Lanes& reg : warp.registers)
    for (int lane = 0; lane < kLanes; lane += 16)
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        u64 pair;
        std::memcpy(&pair, &reg.v[lane + 2 * i], 8);
        sum[i] = absorbed(sum[i], pair);
      }
  return std::accumulate(sum, sum + 8, u64{0}, [](u64 total, u64 part) { return mix(total + part); });
}

// Returns whether it is newly marked. It reads first, so that threads do not fight for the cache line.
bool mark(u8& reached) {
  const std::atomic_ref flag(reached);
  return !flag.load(std::memory_order_relaxed) && (flag.store(1, std::memory_order_relaxed), true);
}

}  // namespace

bool Interpreter::run(Warp& warp, u64 slice) {
  const u64 before = budget_.instructions(), until = before + slice;
  if (warp.groups.empty() || warp.lateness == Lateness::Held) return false;
  const bool passed = wake(warp);
  while (budget_.instructions() < until && warp.lateness != Lateness::Held) {
    const Group* next = nullptr;
    for (const Group& group : warp.groups)
      if (group.state == Group::Ready && (!next || warp.code[group.pc].position < warp.code[next->pc].position))
        next = &group;
    if (!next || holds_back(warp, warp.code[next->pc].position)) break;
    Group group{next->pc, 0};
    std::erase_if(warp.groups, [&](const Group& other) {
      const bool joins = other.state == Group::Ready && other.pc == group.pc;
      if (joins) group.lanes |= other.lanes;
      return joins;
    });
    run_group(warp, group, until);
  }
  budget_.tick();
  return passed || budget_.instructions() != before;
}

// On a GPU, lanes mostly reconverge after a poll. So in a trace they pass others that poll only if nothing else helps.
bool Interpreter::holds_back(Warp& warp, u32 position) {
  constexpr u8 kMostHolds = 2;
  Cluster& cluster = *warp.block->cluster;
  if (!warp.block->launch->traced || cluster.lanes_may_pass) return false;
  for (const Group& group : warp.groups) {
    if (warp.code[group.pc].position >= position) continue;
    if (group.state == Group::Spinning) return warp.holds = 0, cluster.holds_lanes = true;
    if (group.state == Group::Yielded) return warp.holds < kMostHolds && ++warp.holds;
  }
  return false;
}

// Makes ready the groups that may go on or try again. Returns whether any has passed its wait.
bool Interpreter::wake(Warp& warp) {
  bool passed = false;
  for (Group& group : warp.groups) {
    if (const u64 version = memory_.version();
        group.state == Group::Spinning && group.version != version && warp.watch.unchanged_for(group.pc, group.lanes)) {
      group.version = version;
    } else if ((group.state == Group::AtCluster && units_.barriers.pass_cluster_wait(Execution::of(warp, group))) ||
               (group.state == Group::AtGrid && units_.launch_control.pass_wait(Execution::of(warp, group)))) {
      group = {group.pc + 1, group.lanes};
      passed = true;
    } else if (group.state == Group::Yielded ||
               ((group.state == Group::Spinning || group.state == Group::Retrying) &&
                group.version != memory_.version()) ||
               (group.state == Group::AtPhase && group.version != warp.block->signals)) {
      // No other lanes have run since it stopped, so one round will show whether the change was for it.
      if (group.state == Group::Spinning && warp.groups.size() == 1) warp.loop_version = memory_.version();
      group = {group.pc, group.lanes};
    }
  }
  return passed;
}

// `group` is already past the instruction. Returns whether it goes on; if not, all its lanes have been parked.
template <Issue kIssue, class F>
[[gnu::always_inline]] inline bool Interpreter::issue(const Execution& exec, Group& group, u64 until, F&& handler) {
  Warp& warp = exec.warp;
  if constexpr (kIssue == Issue::Lanes) {
    handler(exec);
  } else if constexpr (kIssue == Issue::MayLag) {
    if (exec.in.strong() && stragglers_.holds(exec)) return warp.park({exec.pc, group.lanes}), false;
    handler(exec);
  } else if constexpr (kIssue == Issue::EachLane) {
    for (Mask rest = exec.lanes; rest; rest &= rest - 1) handler(exec.only(bit(first_lane(rest))));
  } else if constexpr (kIssue == Issue::Warp || kIssue == Issue::Retries) {
    if (group.lanes != warp.alive) {
      warp.park({exec.pc, group.lanes, Group::Converging});
      warp.converge();
      return false;
    }
    if (exec.lanes != kAllLanes) findings_.halt(Problem::PartialWarp, {exec.site(Action::Executes)});
    if constexpr (kIssue == Issue::Warp) {
      handler(exec);
    } else if (const u64 version = memory_.version(); !handler(exec)) {
      warp.park({exec.pc, group.lanes, Group::Retrying, version});
      return false;
    }
  } else if constexpr (kIssue == Issue::Stops) {
    if (exec.in.op == Op::Collective && exec.lanes == group.lanes && Collectives::shuffle_converged(exec)) return true;
    warp.park({group.pc, group.lanes & ~exec.lanes});
    if (exec.in.op == Op::Exit) budget_.check_instructions(exec, Action::Exit);
    races_.check_capacity(exec, Action::Runs);
    handler(exec);
    return false;
  } else {
    return branch(exec, group, until);
  }
  return true;
}

// Runs until the lanes stop, split, or pass other lanes of the warp that could run.
void Interpreter::run_group(Warp& warp, Group group, u64 until) {
  Block& block = *warp.block;
  Budget& budget = budget_;
  const Instr* const code = warp.code;
  u8* const reached = block.launch->reached.data();
  u32 overtakes = ~0u;
  for (const Group& other : warp.groups)
    if (other.state == Group::Ready) overtakes = std::min(overtakes, code[other.pc].position);

  const bool traced = tracer_.follows(*block.launch), has_all_lanes = warp.groups.empty();

  while (code[group.pc].position < overtakes) {
    // No other lane needs its registers, so these write all 32.
    if (has_all_lanes && code[group.pc].plain && !warp.group_mmas.find()) {
      const u32 first = group.pc;
      group.pc = u32(units_.arithmetic.compute_plain(warp, code + first, u32(traced) << int(Flag::Leader)) - code);
      block.instructions += group.pc - first;
      for (u32 pc = first; pc < group.pc && mark(reached[pc]);) ++pc;  // what follows a marked one is marked too
      budget.spend(group.pc - first);
    }
    const Instr& in = code[group.pc];
    Execution exec{warp, in, group.pc, group.lanes};
    budget.spend(1);
    ++block.instructions;
    if (traced && in.has(Flag::Leader)) tracer_.record_run(warp, group.pc);
    if (in.guard != kNoGuard) {
      require_written(findings_, exec, in.guard, Action::BranchOn, 1);
      const Lanes& guard = warp.read(in.guard);
      const Mask set = lanes_where([&](int lane) { return guard[lane] & 1; });
      exec.lanes &= in.has(Flag::NegateGuard) ? ~set : set;
    }
    ++group.pc;
    if (!exec.lanes) continue;
    mark(reached[exec.pc]);
    if (warp.group_mmas.find()) units_.group_mmas.watch(exec);

    switch (in.op) {
#define OP(name, handler, how, traits, operands)                                                                \
  case Op::name:                                                                                                \
    if (!issue<Issue::how>(exec, group, until, [this](const Execution& some) { return units_.handler(some); })) \
      return;                                                                                                   \
    if constexpr (((traits) & kSyncs) != 0) tracer_.record_other(exec);                                         \
    break;
#include "operations.inc"
#undef OP
    }
  }
  warp.park(group);
}

inline bool Interpreter::branch(const Execution& exec, Group& group, u64 until) {
  Warp& warp = exec.warp;
  const bool splits = exec.lanes != group.lanes;
  warp.park({group.pc, group.lanes & ~exec.lanes});
  group = {exec.in.target, exec.lanes};
  if (warp.code[group.pc].position <= exec.in.position) {
    budget_.check_instructions(exec, Action::Loops);
    races_.check_capacity(exec, Action::Loops);
    group.state = loop_back(exec, group);
    if (group.state == Group::Ready && budget_.instructions() >= until) group.state = Group::Yielded;
    if (group.state == Group::Spinning && group.poll == kNoOrigin) group.poll = exec.pc;
  }
  if (!splits && group.state == Group::Ready) return true;
  warp.park(group);
  return false;
}

// A loop that comes round to the very same state can only be ended by a change in memory.
Group::State Interpreter::loop_back(const Execution& exec, Group& group) const {
  Warp& warp = exec.warp;
  const u32 poll = std::exchange(warp.poll, kNoOrigin), round = ++warp.back_edges;
  if (warp.pause != Pause::None) {
    Pause& pause = warp.block->cluster->pause;
    pause = std::max(pause, std::exchange(warp.pause, Pause::None));
    return Group::Yielded;
  }
  if (exec.in.has(Flag::Watched) && warp.watch.end(group.pc, group.lanes)) {
    group.version = Concurrency::on() ? 0 : memory_.version();  // another thread may have written since the loads
    group.poll = poll;
    return Group::Spinning;
  }
  if (poll == kNoOrigin && round % 1024 < 1022) return Group::Ready;
  const u64 state = hash_state(warp, group), version = memory_.version();
  if ((std::exchange(warp.loop_state, state) == state) & (std::exchange(warp.loop_version, version) == version)) {
    group.version = version;
    group.poll = poll;
    return Group::Spinning;
  }
  // A poll that counts its tries never repeats its state, but must let the writer run.
  return poll != kNoOrigin && round % 8 == 0 ? Group::Yielded : Group::Ready;
}

}  // namespace ws
