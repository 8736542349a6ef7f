#include "memory.h"

#include <stdexcept>

namespace ws {

u64 Memory::add_buffer(u8* data, u64 size, u32 flags, i32 home, u64 lead) {
  if (buffers_.size() + 1 >= kSharedWindow) throw std::invalid_argument("too many buffers");
  if (lead % 16 || (lead | size | (lead + size)) >> (kWindowShift - 1))
    throw std::invalid_argument("a buffer does not fit its window");
  Region& buffer = *buffers_.emplace_back(std::make_unique<Region>(RegionKind::Buffer, data, size, flags));
  buffer.buffer = u32(buffers_.size() - 1);
  buffer.home = home;
  buffer.lead = lead;
  return (u64(buffers_.size()) << kWindowShift) + lead;
}

void Memory::set_runs(u64 address, std::vector<u64> runs, u64 bytes) {
  Region& buffer = *buffers_.at((address >> kWindowShift) - 1);
  std::ranges::sort(runs);
  buffer.runs = std::move(runs);
  buffer.run_bytes = bytes;
}

u64 Memory::add_multicast(std::vector<u64> members, u64 size) {
  if (members.empty()) throw std::invalid_argument("a multicast address needs members");
  const u64 address = add_buffer(nullptr, size, kReadOnly, -1);
  buffers_.back()->members = std::move(members);
  return address;
}

const Region* Memory::multicast_in(u64 window) const {
  return window - 1 < buffers_.size() && !buffers_[window - 1]->members.empty() ? buffers_[window - 1].get() : nullptr;
}

Region& Memory::find_region(const Execution& exec, Space space, u64 address, Block*& owner, Action action) {
  const u64 key = region_key(address), window = u32(key), peer = key >> 32;
  if (window - 1 < buffers_.size()) {
    Region& buffer = *buffers_[window - 1];
    if (!buffer.members.empty()) findings_.halt(Problem::MulticastMisuse, {exec.site(action)}, buffer.at(0));
    return buffer;
  }
  if (window == kConstWindow) return exec.launch().const_region;
  if (space != Space::Global) {
    if (window == kLocalWindow) return exec.warp.local;
    if (window == kParamWindow) return exec.launch().param_region;
    if (auto& blocks = exec.block().cluster->blocks; window == kSharedWindow && peer <= blocks.size()) {
      owner = peer ? &blocks[peer - 1] : &exec.block();
      if (owner == &exec.block() || space != Space::Shared) return owner->shared;
    }
  }
  findings_.halt(Problem::WildAddress, {exec.site(action)}, {.offset = i64(address)});
}

Place Memory::locate(const Execution& exec, Space space, u64 address, u64 bytes, u32 alignment, Action action) {
  address = generic_address(space, address);
  Block* owner = nullptr;
  Region& region = find_region(exec, space, address, owner, action);
  const u64 offset = address - region_base(address, owner) - region.lead;
  if (region.kind == RegionKind::Local)
    findings_.halt(Problem::WildAddress, {exec.site(action)}, {.offset = i64(address)});
  if (offset > region.size || region.size - offset < bytes)
    findings_.halt(Problem::OutOfBounds, {exec.site(action)}, region.at(offset > region.size ? offset : region.size));
  if ((offset + region.lead) % alignment) findings_.halt(Problem::Misaligned, {exec.site(action)}, region.at(offset));
  return {&region, owner, offset};
}

// Returns the lanes that are in the first lane's region, each of which must be in bounds and aligned.
Mask Memory::check_each_lane(const Execution& exec, const Request& request, const Region& region, const u64* addresses,
                             const u64* offsets) {
  const u64 key = region_key(addresses[first_lane(exec.lanes)]), low_bits = exec.in.bytes() - 1;
  Mask lanes = exec.lanes;
  each_lane(exec.lanes, [&](int lane) {
    const u64 offset = offsets[lane];
    if (region_key(addresses[lane]) != key) lanes &= ~bit(lane);
    else if (offset > region.size || region.size - offset < request.bytes)
      findings_.halt(Problem::OutOfBounds, {exec.site(bit(lane), request.role)}, region.at(offset));
    else if ((offset + region.lead) & low_bits)
      findings_.halt(Problem::Misaligned, {exec.site(bit(lane), request.role)}, region.at(offset));
  });
  return lanes;
}

void Memory::check_region_rules(const Access& access) {
  const Region& region = access.region;
  const Action action = access.role;
  const bool writes = access.writes();
  auto offset = [&](Mask lanes) { return i64(access.offsets[first_lane(lanes)]); };
  if (writes && region.has(kReadOnly))
    findings_.halt(Problem::ReadOnly, {access.site(action)}, region.at(offset(access.lanes)));

  if (region.has(kProduced) && (writes || !region.has(kSettled)) &&
      !access.launch().start.time_of(actor::earlier_work)) {
    const Mask lanes = access.lanes_lacking([](const Knowledge& mine) { return mine.follows(actor::earlier_work); });
    if (lanes) findings_.report(Problem::BeforeWait, {access.site(lanes, action)}, region.at(offset(lanes)));
    else if (access.in.has(Flag::NonCoherent))
      findings_.report(Problem::NonCoherent, {access.site(action)}, region.at(offset(access.lanes)));
  }

  // A block must outlive a peer's accesses to its memory, and the copies that are under way in it.
  if (Block* owner = access.owner;
      owner && (owner != &access.block() || access.stamp.channel || access.stamp.through_async_proxy)) {
    const u64 started = actor::cluster_started(owner->id - owner->cluster_rank);
    if (owner != &access.block() && !access.stamp.channel)  // to know an mbarrier is to know that its block runs
      if (const Mask early = access.lanes_lacking([&](const Knowledge& mine) { return mine.known.time_of(started); }))
        findings_.report(Problem::PeerNotStarted, {access.site(early, action)}, region.at(offset(early)));
    if (!owner->live_warps) findings_.halt(Problem::PeerExited, {access.site(action)}, region.at(offset(access.lanes)));
    races_.note_visit(access, offset(access.lanes));
  }
}

void Memory::check_sparse_buffers() {
  for (const auto& buffer : buffers_)
    if (!buffer->runs.empty()) races_.check_gaps(*buffer);
}

Memory::Sweep::Sweep(Memory& memory, const Execution& exec, const Place& place, Action role, Stamp stamp)
    : memory_(memory), access_{exec, *place.region, place.owner, offsets_, 0, role, stamp} {
  std::ranges::fill(offsets_, place.offset);
  memory.check_region_rules(access_);
}

void Memory::Sweep::touch(u64 offset, u64 bytes) {
  memory_.tracer_.record_range(access_, offset, bytes);
  if (!access_.region.pages.empty()) memory_.races_.check_range(access_, offset, bytes, outcomes_);
}

}  // namespace ws
