#include "stragglers.h"

#include "forms.h"

namespace ws {
namespace {

constexpr u8 kMostDelays = 4;  // of one warp, since each costs a pass over all the others
constexpr u32 kPatience = 8;   // chances for a poll to come

}  // namespace

// Whether it could tell a poll that something is ready.
bool Stragglers::arrives(const Execution& exec) const {
  const Instr& in = exec.in;
  if (in.op == Op::Store) return patient_ && in.bytes() <= 8 && (in.has(Flag::Release) || exec.warp.has_fenced);
  const AtomicForm& form = atomic_forms()[in.form];
  if (form.op == AtomicOp::Cas || form.type > AtomicType::S64) return false;
  return in.has(Flag::Release) || std::ranges::any_of(exec.warp.knowledge.of(first_lane(exec.lanes)).released,
                                                      [](const Clock& clock) { return bool(clock); });
}

bool Stragglers::holds(const Execution& exec) {
  Warp& warp = exec.warp;
  if (std::exchange(warp.lateness, Lateness::None) == Lateness::Over) return false;
  // A trace should show the order that a GPU mostly has.
  if (exec.launch().traced || warp.delays == kMostDelays || !arrives(exec)) return false;

  const int lane = first_lane(exec.lanes);
  const u64 address =
      generic_address(exec.in.space, (exec.source(0)[lane] | u64(exec.source(1)[lane]) << 32) + exec.in.offset);
  const u64 key = region_key(address), peer = key >> 32;
  auto& blocks = exec.block().cluster->blocks;
  Block* owner = nullptr;
  if (u32(key) == kSharedWindow && peer < blocks.size())
    owner = peer || exec.in.space != Space::Shared ? &blocks[peer] : &exec.block();
  Region* region = owner ? &owner->shared : buffers_.in(key);
  if (!region) return false;  // the access will report it
  const u64 offset = address - region_base(address, owner) - region->lead;

  const std::lock_guard held(lock_);
  // The first to arrive is not held. It often is the one that polls.
  const auto [entry, is_first] = counters_.try_emplace(owner ? std::pair(owner->id, offset) : std::pair(0u, address));
  Counter& counter = entry->second;
  if (is_first || counter.has_straggler || counter.tried_in == exec.launch().id) return false;
  counter.has_straggler = true;
  held_.push_back({&warp, &counter, region, offset, exec.in.op == Op::Atomic});
  warp.lateness = Lateness::Held;
  ++warp.delays;
  return true;
}

bool Stragglers::is_polled(const Held& held) const {
  auto on_rank = [&](u64 member) {
    Region& copy = buffers_.at(member);
    return Races::is_polled(copy, member - region_base(member, false) - copy.lead + held.offset);
  };
  return Races::is_polled(*held.region, held.offset) || std::ranges::any_of(held.region->members, on_rank);
}

// Those that a poll waits for go first. What follows that poll may be the next one that waits for too few.
bool Stragglers::let_go(std::span<const u32> ranks, bool stuck) {
  auto release = [&](auto&& is_due) {
    return std::erase_if(held_, [&](Held& held) {
      if (std::ranges::find(ranks, held.warp->block->launch->rank) == ranks.end() || !is_due(held)) return false;
      held.counter->has_straggler = false;
      held.warp->lateness = Lateness::Over;
      return true;
    });
  };
  auto awaited = [&](Held& held) {
    if (!is_polled(held)) return false;
    if (held.is_atomic) held.counter->tried_in = held.warp->block->launch->id;
    return true;
  };
  return release(awaited) || release([&](Held& held) { return (stuck && !patient_) || ++held.rounds > kPatience; });
}

}  // namespace ws
