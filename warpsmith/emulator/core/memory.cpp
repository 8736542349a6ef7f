#include "memory.h"

namespace ws {

const Region* Memory::multicast_in(u64 window) const {
  const Region* buffer = buffers_.in(window);
  return buffer && !buffer->members.empty() ? buffer : nullptr;
}

Region& Memory::find_region(const Execution& exec, Space space, u64 address, Block*& owner, Action action) {
  const u64 key = region_key(address), window = u32(key), peer = key >> 32;
  if (Region* buffer = buffers_.in(window)) {
    if (!buffer->members.empty()) findings_.halt(Problem::MulticastMisuse, {exec.site(action)}, buffer->at(0));
    return *buffer;
  }
  if (window == kConstWindow) return exec.launch().const_region;
  if (space != Space::Global) {
    if (window == kLocalWindow) return exec.warp.local;
    if (window == kParamWindow) return exec.launch().param_region;
    if (auto& blocks = exec.block().cluster->blocks; window == kSharedWindow && peer < blocks.size()) {
      owner = peer || space != Space::Shared ? &blocks[peer] : &exec.block();  // a bare offset is the block's own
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

// The lanes that are in the first lane's region. An idle lane gets the first lane's offset.
Access Memory::first_region(const Execution& exec, const Request& request, u64* offsets) {
  const Lanes &low = exec.source(request.operand), &high = exec.source(request.operand + 1);
  const int first = first_lane(exec.lanes);
  const u32 high_bits = generic_address(request.space, 0) ? 0 : ~0u;
  auto operand = [&](int lane) { return low[lane] | u64(high[lane] & high_bits) << 32; };
  const u64 own = operand(first), address = generic_address(request.space, own + request.displacement);
  Distances distances;
  for (int lane = 0; lane < kLanes; ++lane) distances.v[lane] = operand(lane) - own;
  for (int lane = 0; lane < kLanes && exec.lanes != kAllLanes; ++lane)
    distances.v[lane] &= -i64((exec.lanes & u64(kLaneBits[lane])) != 0);
  const Pattern* pattern = &patterns_.find(distances, exec.lanes, request.bytes);

  Block* owner = nullptr;
  Region& region = find_region(exec, request.space, address, owner, request.role);
  const u64 base = region_base(address, owner) + region.lead, last = region.size - request.bytes;
  u64 offset = address - base;
  const bool inside = region.size >= request.bytes && offset <= last && -u64(pattern->lowest) <= offset &&
                      u64(pattern->highest) <= last - offset;
  if (!inside || ((offset + region.lead) | pattern->all_bits) & (exec.in.bytes() - 1) ||
      region.kind == RegionKind::Local)
    pattern = &check_each_lane(exec, request, region, base);
  if (region.kind == RegionKind::Local) offset += first * region.size;
  for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = offset + pattern->distances.v[lane];

  const Access access{
      exec.only(pattern->lanes), region, owner, offsets, request.bytes, request.role, request.stamp, pattern};
  check_region_rules(access);
  if (!exec.launch().outside.empty())
    each_lane(access.lanes, [&](int lane) { check_outside(access, bit(lane), offsets[lane], request.bytes); });
  tracer_.record_access(access);
  return access;
}

// Each lane in the first lane's region must be in bounds and aligned. Returns their pattern.
[[gnu::noinline]] const Pattern& Memory::check_each_lane(const Execution& exec, const Request& request,
                                                         const Region& region, u64 base) {
  const Lanes &low = exec.source(request.operand), &high = exec.source(request.operand + 1);
  auto address = [&](int lane) {
    return generic_address(request.space, (low[lane] | u64(high[lane]) << 32) + request.displacement);
  };
  const int first = first_lane(exec.lanes);
  const u64 lane_bytes = region.kind == RegionKind::Local ? region.size : 0;
  Distances distances{};
  Mask lanes = 0;
  each_lane(exec.lanes, [&](int lane) {
    if (region_key(address(lane)) != region_key(address(first))) return;
    const u64 offset = address(lane) - base;
    if (offset > region.size || region.size - offset < request.bytes)
      findings_.halt(Problem::OutOfBounds, {exec.site(bit(lane), request.role)}, region.at(offset));
    if ((offset + region.lead) & (exec.in.bytes() - 1))
      findings_.halt(Problem::Misaligned, {exec.site(bit(lane), request.role)}, region.at(offset));
    lanes |= bit(lane);
    distances.v[lane] = address(lane) - address(first) + (lane - first) * lane_bytes;
  });
  return patterns_.find(distances, lanes, request.bytes);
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

  if (access.launch().alone && region.is_buffer()) check_dependency_wait(access);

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

// With nothing known of the work before a PDL launch, a read may be of constants, and a strong access may belong to a
// protocol of its own. But that work may still be using whatever is simply written.
void Memory::check_dependency_wait(const Access& access) {
  const Launch& launch = access.launch();
  const Where where = access.region.at(access.offsets[first_lane(access.lanes)]);
  if (!launch.kernel->has(Op::GridWait)) {
    if (!std::atomic_flag_test_and_set(&access.launch().reported_no_wait))
      findings_.report(Problem::NeverWaits, {access.site(access.role)}, where);
    return;
  }
  if (!access.writes() || access.in.strong()) return;
  const u64 waited = actor::waited(launch.id);
  if (const Mask early = access.lanes_lacking([&](const Knowledge& mine) { return mine.follows(waited); }))
    findings_.report(Problem::WriteBeforeWait, {access.site(early, Action::Write)}, where);
}

void Memory::check_outside(const Access& access, Mask lanes, u64 offset, u64 bytes) {
  for (const OutsideAccess& other : access.launch().outside) {
    if (other.region != &access.region || !(other.writes || access.writes()) || !other.overlaps(offset, bytes))
      continue;
    const Mask early = access.only(lanes).lanes_lacking(
        [&](const Knowledge& mine) { return mine.follows(actor::launch(other.launch)); });
    const bool under_pdl = other.stream == access.launch().stream;
    const Problem problem = !early ? Problem::NonCoherent : under_pdl ? Problem::RaceLaunches : Problem::RaceStreams;
    if (early || access.in.has(Flag::NonCoherent))
      findings_.report(problem, {other.site(), access.site(early ? early : lanes, access.role)},
                       access.region.at(offset));
  }
}

void Memory::check_sparse_buffers() {
  buffers_.each([&](const Region& buffer) {
    if (!buffer.runs.empty()) races_.check_gaps(buffer);
  });
}

Memory::Sweep::Sweep(Memory& memory, const Execution& exec, const Place& place, Action role, Stamp stamp)
    : memory_(memory),
      access_{exec, *place.region, place.owner, offsets_, 0, role, stamp},
      cursor_(place.region->cursor()) {
  std::ranges::fill(offsets_, place.offset);
  memory.check_region_rules(access_);
}

void Memory::Sweep::touch(u64 offset, u64 bytes) {
  memory_.tracer_.record_range(access_, offset, bytes);
  if (!access_.launch().outside.empty()) memory_.check_outside(access_, access_.lanes, offset, bytes);
  if (memory_.is_checked(access_.region)) memory_.races_.check_range(access_, cursor_, offset, bytes, outcomes_);
  if (access_.region.is_buffer()) cursor_.leave();  // no thread may hold two pages
}

}  // namespace ws
