// The way from an address to bytes whose bounds, alignment and use have been checked.
#pragma once

#include "buffers.h"
#include "operands.h"
#include "tracer.h"

namespace ws {

struct Place {
  Region* region;
  Block* owner;  // of shared memory
  u64 offset;
  u8* data() const { return region->data + offset; }
};

// An access by each lane to its own address, which is in the sources from number `operand` on.
struct Request {
  Action role;  // Read or Write
  Space space;
  u32 bytes;
  i64 displacement = 0;
  int operand = 0;
  Stamp stamp{};
};

class Memory {
 public:
  // One instruction's accesses to whole ranges of one region.
  class Sweep {
   public:
    Sweep(Memory& memory, const Execution& exec, const Place& place, Action role, Stamp stamp = {});
    Sweep(const Sweep&) = delete;
    void touch(u64 offset, u64 bytes);  // the caller has checked the bounds
    Region& region() const { return access_.region; }
    const Access& access() const { return access_; }

   private:
    Memory& memory_;
    u64 offsets_[kLanes];
    Access access_;
    Cursor cursor_;
    Races::Outcomes outcomes_;
  };

  Memory(Findings& findings, Buffers& buffers, Races& races, Tracer& tracer)
      : findings_(findings), buffers_(buffers), races_(races), tracer_(tracer) {}

  // Null unless it is the window of a multicast address.
  const Region* multicast_in(u64 window) const;

  // Calls `visit` with an Access for the lanes in each region, once their addresses are known to be good.
  // `visit` moves the bytes, and has them checked with one of the next methods.
  template <class F>
  void resolve(const Execution& exec, const Request& request, F&& visit);
  void check_reads(const Access& access) {
    if (!access.region.pages.empty()) races_.check_reads(access);
  }
  void check_writes(const Access& access, Mask same_bytes = 0) {
    if (!access.region.pages.empty()) races_.check_writes(access, same_bytes);
  }
  void check_atomic(const Access& access, int lane) {
    if (!access.region.pages.empty()) races_.check_atomic(access, lane);
  }

  // One address for the whole execution. A Sweep then accesses it.
  Place locate(const Execution& exec, Space space, u64 address, u64 bytes, u32 alignment, Action action);

  // Advances whenever memory that another warp can see changes. A warp that polls sleeps until it does.
  u64 version() const { return buffers_.epoch.load(std::memory_order_acquire) << 32 | changes_; }
  void note_change(bool changed = true) { changes_ += changed; }
  // After a cluster's turn, so that the others see its changes.
  void end_turn() {
    if (std::exchange(changes_, 0)) ++buffers_.epoch;
  }

  // At the end of a run.
  void check_sparse_buffers();

 private:
  Region& find_region(const Execution& exec, Space space, u64 address, Block*& owner, Action action);
  Mask check_each_lane(const Execution& exec, const Request& request, const Region& region, const u64* addresses,
                       const u64* offsets);
  void check_region_rules(const Access& access);
  void check_dependency_wait(const Access& access);
  void check_outside(const Access& access, Mask lanes, u64 offset, u64 bytes);

  Findings& findings_;
  Buffers& buffers_;
  Races& races_;
  Tracer& tracer_;
  u32 changes_ = 0;
};

using Sweep = Memory::Sweep;

template <class F>
void Memory::resolve(const Execution& exec, const Request& request, F&& visit) {
  for (int word = 0; word < 2; ++word)
    require_written(findings_, exec, exec.in.s[request.operand + word], Action::Address);
  const Lanes &low = exec.source(request.operand), &high = exec.source(request.operand + 1);
  const Space space = request.space;
  const i64 displacement = request.displacement;
  // As generic_address, in a form that vectorizes.
  const u64 window = generic_address(space, 0), kept = window ? ~u32{0} : ~u64{0};
  alignas(32) u64 addresses[kLanes], offsets[kLanes + 1];
  for (int lane = 0; lane < kLanes; ++lane)
    addresses[lane] = window | (((low[lane] | u64(high[lane]) << 32) + displacement) & kept);
  offsets[kLanes] = u64{1} << 62;

  for (Mask rest = exec.lanes; rest;) {
    const u64 first = addresses[first_lane(rest)];
    Block* owner = nullptr;
    Region& region = find_region(exec.only(rest), space, first, owner, request.role);
    const u64 lead = region.lead, base = region_base(first, owner) + lead, size = region.size,
              last = size - request.bytes;
    u64 suspect = last;  // the top bit marks an offset below 0 or beyond `last`
    u64 all_bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      offsets[lane] = addresses[lane] - base;
      suspect |= (last - offsets[lane]) | offsets[lane];
      all_bits |= offsets[lane] + lead;
    }
    Mask lanes = rest;
    if (suspect >> 63 || all_bits & (exec.in.bytes() - 1))  // but perhaps only in lanes that are idle, or elsewhere
      lanes = check_each_lane(exec.only(rest), request, region, addresses, offsets);
    if (region.kind == RegionKind::Local)
      for (int lane = 0; lane < kLanes; ++lane) offsets[lane] += lane * size;

    u64 rises = ~u64{0};  // the top bit stays if each offset is below the next
    for (int lane = 0; lane < kLanes; ++lane) rises &= offsets[lane] - offsets[lane + 1];
    // Offsets that are aligned and rise cannot be closer together.
    const bool ascending = rises >> 63, dense = ascending &&
                                                offsets[kLanes - 1] - offsets[0] == (kLanes - 1) * exec.in.bytes() &&
                                                request.bytes == exec.in.bytes();

    const Access access{exec.only(lanes), region,        owner,     offsets, request.bytes,
                        request.role,     request.stamp, ascending, dense};
    check_region_rules(access);
    if (!exec.launch().outside.empty())
      each_lane(lanes, [&](int lane) { check_outside(access, bit(lane), offsets[lane], request.bytes); });
    tracer_.record_access(access);
    std::unique_lock held(region.strong, std::defer_lock);
    if (exec.in.strong()) held.lock();
    visit(access);
    rest &= ~lanes;
  }
}

}  // namespace ws
