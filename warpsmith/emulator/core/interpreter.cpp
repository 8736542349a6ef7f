// Executes one warp: divergence, loops that wait, and the instructions that touch only registers.
#include <cstring>

#include "machine.h"

namespace ws {
namespace {

constexpr u64 kSlice = 1 << 14;        // instructions before a warp gives way
constexpr u64 kPollInterval = 1 << 18;  // instructions between calls of the caller's poll

u64 hash_state(const Warp& warp, const Group& group) {
  u64 sum[4] = {group.pc, group.lanes, warp.collectives, 0};
  for (const Group& other : warp.groups) sum[3] += mix(u64(other.pc) << 32 | other.lanes);
  for (const Lanes& reg : warp.registers)
    for (int lane = 0; lane < kLanes; lane += 8)
      for (int i = 0; i < 4; ++i) {
        u64 pair;
        std::memcpy(&pair, &reg.v[lane + 2 * i], 8);
        sum[i] = std::rotl((sum[i] ^ pair) * 0x9E3779B97F4A7C15ull, 29);
      }
  return mix(sum[0] + mix(sum[1] + mix(sum[2] + mix(sum[3]))));
}

}  // namespace

void Machine::park(Warp& warp, Group group) {
  if (!group.lanes) return;
  for (Group& other : warp.groups)
    if (other.pc == group.pc && other.state == group.state && other.version == group.version) {
      other.lanes |= group.lanes;
      return;
    }
  warp.groups.push_back(group);
}

bool Machine::run_warp(Warp& warp) {
  const u64 before = instructions_, until = before + (options_.schedule_seed ? 16 + random(kSlice) : kSlice);
  bool woke = false;
  for (Group& group : warp.groups) {
    const bool waits = group.state == Group::AtCluster || group.state == Group::AtGrid;
    if (waits && pass_wait({warp, instr_at(warp, group.pc), group.pc, group.lanes})) {
      group = {group.pc + 1, group.lanes};
      woke = true;
    } else if (group.state == Group::Yielded || (group.state == Group::Spinning && group.version != version_) ||
               (group.state == Group::AtPhase && group.version != warp.block->signals)) {
      group = {group.pc, group.lanes};
    }
  }
  while (instructions_ < until) {
    const Group* next = nullptr;
    for (const Group& group : warp.groups)
      if (group.state == Group::Ready && (!next || instr_at(warp, group.pc).position < instr_at(warp, next->pc).position))
        next = &group;
    if (!next) break;
    Group group{next->pc, 0};
    std::erase_if(warp.groups, [&](const Group& other) {
      const bool joins = other.state == Group::Ready && other.pc == group.pc;
      if (joins) group.lanes |= other.lanes;
      return joins;
    });
    run_group(warp, group, until);
  }
  if (instructions_ >= next_poll_) {
    next_poll_ = instructions_ + kPollInterval;
    (*poll_)();
    check_memory();
  }
  return woke || instructions_ != before;
}

// Runs until the lanes stop, split, or pass other lanes of the warp that could run.
void Machine::run_group(Warp& warp, Group group, u64 until) {
  Block& block = *warp.block;
  const Instr* const code = block.launch->kernel->code.data();
  u8* const reached = block.launch->reached.data();
  u32 overtakes = ~0u;
  for (const Group& other : warp.groups)
    if (other.state == Group::Ready) overtakes = std::min(overtakes, code[other.pc].position);

  while (code[group.pc].position < overtakes) {
    const Instr& in = code[group.pc];
    Step step{warp, in, group.pc, group.lanes};
    ++instructions_;
    ++block.instructions;
    if (in.has(kLeader) && options_.trace) trace(warp, {group.pc, TraceEntry::Leader});
    if (in.guard != kNoGuard) {
      require_defined(step, in.guard, "branch on", 1);
      const Lanes& guard = read(warp, in.guard);
      const Mask set = lanes_where([&](int lane) { return guard[lane] & 1; });
      step.lanes &= in.has(kNegateGuard) ? ~set : set;
    }
    ++group.pc;
    if (!step.lanes) continue;
    reached[step.pc] = 1;

    switch (in.op) {
      case Op::Alu: alu(step); break;
      case Op::Special: special(step); break;
      case Op::Load: load(step); break;
      case Op::Store: in.has(kMultimem) ? multimem(step) : store(step, in.offset); break;
      case Op::Atomic: in.has(kMultimem) ? multimem(step) : atomic(step, in.offset); break;
      case Op::LoadReduce: multimem(step); break;
      case Op::CopyAsync: copy_async(step); break;
      case Op::CommitAsync:
      case Op::CommitBulk: commit_copies(step); break;
      case Op::WaitAsync:
      case Op::WaitBulk: wait_copies(step); break;
      case Op::ProxyFence ... Op::InitFence:
      case Op::BarrierInit ... Op::TensorCopy:
      case Op::TensorMma ... Op::TensorRelease: execute_async(step); break;
      case Op::LoadMatrix ... Op::TensorWait:
        if (group.lanes != warp.alive) {
          park(warp, {step.pc, group.lanes, Group::Converging});
          return converge(warp);
        }
        execute_together(step);
        break;
      case Op::Fence:
        fence(step);
        if (options_.trace) trace(warp, {step.pc, TraceEntry::Sync});
        break;
      case Op::GridTrigger:
        trigger(block, warp.knowledge.of(first_lane(step.lanes)).known);
        if (options_.trace) trace(warp, {step.pc, TraceEntry::Sync});
        break;
      case Op::Nop: break;
      case Op::Collective:
        if (step.lanes == group.lanes && shuffle_converged(step)) break;
        [[fallthrough]];
      default:
        park(warp, {group.pc, group.lanes & ~step.lanes});
        return stop_at(step);
      case Op::Trap: halt("trap", {site(step, step.lanes, "trap")});
      case Op::Unknown: throw Halt{};  // the lowering has reported it
      case Op::Branch: {
        const bool splits = step.lanes != group.lanes;
        park(warp, {group.pc, group.lanes & ~step.lanes});
        group = {in.target, step.lanes};
        if (code[in.target].position <= in.position) {
          if (instructions_ > options_.budget) halt("instruction_budget", {site(step, step.lanes, "loops")});
          if (records_.full()) halt("history_budget", {site(step, step.lanes, "loops")});
          group.state = loop_back(warp, group);
          if (group.state == Group::Ready && instructions_ >= until) group.state = Group::Yielded;
          if (group.state == Group::Spinning && group.poll == kNoOrigin) group.poll = step.pc;
        }
        if (splits || group.state != Group::Ready) return park(warp, group);
        break;
      }
    }
  }
  park(warp, group);
}

// A loop that comes round to the very same state can only be ended by a change in memory.
Group::State Machine::loop_back(Warp& warp, Group& group) {
  const u32 poll = std::exchange(warp.poll, kNoOrigin), round = ++warp.back_edges;
  if (poll == kNoOrigin && round % 1024 < 1022) return Group::Ready;
  const u64 state = hash_state(warp, group) + mix(version_);
  if (std::exchange(warp.loop_state, state) == state) {
    group.version = version_;
    group.poll = poll;
    return Group::Spinning;
  }
  // A poll that counts its tries never repeats its state, but must let the writer run.
  return poll != kNoOrigin && round % 8 == 0 ? Group::Yielded : Group::Ready;
}

void Machine::stop_at(const Step& step) {
  const bool exits = step.in.op == Op::Exit;
  if (instructions_ > options_.budget && exits) halt("instruction_budget", {site(step, step.lanes, "exit")});
  if (records_.full()) halt("history_budget", {site(step, step.lanes, "runs")});
  switch (step.in.op) {
    case Op::Exit: return exit_lanes(step);
    case Op::Collective: return collective(step);
    case Op::Barrier: return barrier(step);
    case Op::PhaseWait: return phase_wait(step);
    case Op::ClusterArrive:
      cluster_arrive(step);
      return park(step.warp, {step.pc + 1, step.lanes});
    default:
      if (pass_wait(step)) return park(step.warp, {step.pc + 1, step.lanes});
      park(step.warp, {step.pc, step.lanes, step.in.op == Op::GridWait ? Group::AtGrid : Group::AtCluster});
  }
}

void Machine::converge(Warp& warp) {
  if (warp.groups.size() == 1 && warp.groups[0].state == Group::Converging) warp.groups[0].state = Group::Ready;
}

// An operand of the first lane.
u32 Machine::scalar(const Step& step, int operand) {
  require_defined(step, step.in.s[operand], "operand");
  return read(step.warp, step.in.s[operand])[first_lane(step.lanes)];
}

[[gnu::noinline]] void Machine::execute_async(const Step& step) {
  Warp& warp = step.warp;
  auto by_lane = [&](void (Machine::*run)(const Step&)) {
    each_lane(step.lanes, [&](int lane) { (this->*run)({warp, step.in, step.pc, bit(lane)}); });
  };
  switch (step.in.op) {
    case Op::ProxyFence: return proxy_fence(step);
    case Op::InitFence:
      return warp.knowledge.update(step.lanes, warp.alive, [&](Knowledge& mine) {
        for (Scope scope : {Scope::Cta, Scope::Cluster}) clocks_.add(mine.released[level(scope)], mine.known.only(actor::kMbarriers));
      });
    case Op::BarrierInit: return by_lane(&Machine::init_mbarrier);
    case Op::BarrierInval: return by_lane(&Machine::invalidate_mbarrier);
    case Op::Arrive: return arrive(step);
    case Op::StoreAsync: return store_async(step);
    case Op::BulkCopy: return by_lane(&Machine::bulk_copy);
    case Op::TensorCopy: return by_lane(&Machine::tensor_copy);
    case Op::TensorMma: return by_lane(&Machine::tensor_mma);
    case Op::TensorFill: return by_lane(&Machine::tensor_fill);
    default: {
      const Clock issued = with_lanes({}, warp, warp.launched, Agent::MmaIssued);
      warp.knowledge.update(step.lanes, warp.alive, [&](Knowledge& mine) { clocks_.add(mine.known, issued); });
    }
  }
}

[[gnu::noinline]] void Machine::execute_together(const Step& step) {
  Warp& warp = step.warp;
  if (step.lanes != kAllLanes) halt("partial_warp", {site(step, step.lanes, "executes")});
  switch (step.in.op) {
    case Op::LoadMatrix: return load_matrix(step);
    case Op::StoreMatrix: return store_matrix(step);
    case Op::MoveMatrix: return move_matrix(step);
    case Op::Mma: return mma(step);
    case Op::TensorAlloc:
    case Op::TensorSeal: return tensor_alloc(step);
    case Op::TensorFree: return tensor_free(step);
    case Op::TensorWait: {
      const Clock done = with_lanes({}, warp, kAllLanes, step.in.form ? Agent::TensorStore : Agent::TensorLoad);
      return warp.knowledge.update(kAllLanes, kAllLanes, [&](Knowledge& mine) { clocks_.add(mine.known, done); });
    }
    default: return tensor_move(step);
  }
}

void Machine::write(Warp& warp, Slot slot, Mask lanes, const Lanes& value) {
  Lanes& to = warp.registers[slot];
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kLanes; lane += 8) std::memcpy(&to.v[lane], &value.v[lane], 32);
    return;
  }
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) to[lane] ^= (to[lane] ^ value[lane]) & -u32((lanes & kLaneBits[lane]) != 0);
}

void Machine::set_taint(Warp& warp, Slot slot, Mask lanes, const Taint& taint) {
  Taint& to = warp.taints[slot];
  for (int i = 0; i < 4; ++i) to.bytes[i] = (to.bytes[i] & ~lanes) | (taint.bytes[i] & lanes);
  if (taint.lanes() & lanes) to.origin = taint.origin;
}

void Machine::require_defined(const Step& step, Slot slot, const char* use, int bytes) {
  if (slot < 0) return;
  const Taint& taint = step.warp.taints[slot];
  Mask lanes = 0;
  for (int i = 0; i < bytes; ++i) lanes |= taint.bytes[i] & step.lanes;
  if (!lanes) return;
  if (taint.origin == kNoOrigin) return report("unwritten_register", {site(step, lanes, use)});
  const Step origin{step.warp, instr_at(step.warp, taint.origin), taint.origin, lanes};
  const bool loaded = origin.in.op != Op::Collective;
  report(loaded ? "unwritten" : "unwritten_lane", {site(origin, lanes, loaded ? "read" : "shuffle"), site(step, lanes, use)});
}

void Machine::alu(const Step& step) {
  const Instr& in = step.in;
  Warp& warp = step.warp;
  const Lanes* sources[kMaxSourceWords];
  Mask tainted = 0;
  for (int i = 0; i < in.ns; ++i) {
    sources[i] = &read(warp, in.s[i]);
    if (in.s[i] >= 0) tainted |= warp.taints[in.s[i]].lanes();
  }
  Lanes results[kMaxResultWords];
  run_form(alu_forms_[in.form], in.flags, sources, results, options_.value_seed);
  if (tainted & step.lanes) spread_taint(step, sources);
  else
    for (int i = 0; i < in.nd; ++i) set_taint(warp, in.d[i], step.lanes, {});
  for (int i = 0; i < in.nd; ++i) write(warp, in.d[i], step.lanes, results[i]);
}

// For a routed form, the spoiled bytes are those that change when the unwritten ones do.
void Machine::spread_taint(const Step& step, const Lanes* const* sources) {
  const Instr& in = step.in;
  const AluForm& form = alu_forms_[in.form];
  Lanes filled[2][kMaxSourceWords], results[2][kMaxResultWords];
  const Lanes* probes[2][kMaxSourceWords];
  Taint whole;
  for (int i = 0; i < in.ns; ++i) {
    const Taint taint = in.s[i] < 0 ? Taint{} : step.warp.taints[in.s[i]];
    if (taint.lanes() & step.lanes) whole.origin = taint.origin;
    for (Mask& byte : whole.bytes) byte |= taint.lanes();
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 bits = 0;
      for (int byte = 0; byte < 4; ++byte) bits |= (taint.bytes[byte] >> lane & 1) * 0xFFu << 8 * byte;
      filled[0][i][lane] = sources[i]->v[lane] & ~bits;
      filled[1][i][lane] = sources[i]->v[lane] | bits;
    }
    for (int k = 0; k < 2; ++k) probes[k][i] = &filled[k][i];
  }
  if (form.spread == Spread::Routed)
    for (int k = 0; k < 2; ++k) run_form(form, in.flags, probes[k], results[k], options_.value_seed);
  for (int i = 0; i < in.nd; ++i) {
    Taint taint = whole;
    for (int byte = 0; byte < 4 && form.spread == Spread::Routed; ++byte)
      taint.bytes[byte] = lanes_where([&](int lane) { return (results[0][i][lane] ^ results[1][i][lane]) >> 8 * byte & 0xFF; });
    set_taint(step.warp, in.d[i], step.lanes, taint);
  }
}

void Machine::special(const Step& step) {
  const Block& block = step.block();
  const Launch& launch = step.launch();
  const Special which = Special(step.in.form);
  auto value_in = [&](int lane) -> u32 {
    if (which < Special::ClusterCtarank) {
      const int axis = int(which) % 3;
      const u32 thread = step.warp.thread(lane), x = launch.block[0], y = launch.block[1];
      switch (Special(int(which) - axis)) {
        case Special::TidX: return axis == 0 ? thread % x : axis == 1 ? thread / x % y : thread / x / y;
        case Special::NtidX: return launch.block[axis];
        case Special::CtaidX: return block.index[axis];
        case Special::NctaidX: return launch.grid[axis];
        case Special::ClusteridX: return block.index[axis] / launch.cluster[axis];
        case Special::NclusteridX: return launch.grid[axis] / launch.cluster[axis];
        case Special::ClusterCtaidX: return block.index[axis] % launch.cluster[axis];
        default: return launch.cluster[axis];
      }
    }
    switch (which) {
      case Special::ClusterCtarank: return block.cluster_rank;
      case Special::ClusterNctarank: return u32(volume(launch.cluster));
      case Special::Laneid: return lane;
      case Special::Warpid: return step.warp.index;
      case Special::Smid: return block.linear % options_.sms;
      case Special::Nsmid: return options_.sms;
      case Special::DynamicSmemSize: return launch.dynamic_shared;
      case Special::Clock: return u32(instructions_);
      case Special::Activemask: return step.lanes;
      case Special::LanemaskEq: return bit(lane);
      case Special::LanemaskLt: return bit(lane) - 1;
      case Special::LanemaskLe: return bit(lane) * 2 - 1;
      case Special::LanemaskGt: return ~(bit(lane) * 2 - 1);
      default: return ~(bit(lane) - 1);
    }
  };
  Lanes value;
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = value_in(lane);
  write(step.warp, step.in.d[0], step.lanes, value);
  set_taint(step.warp, step.in.d[0], step.lanes, {});
}

}  // namespace ws
