// The way from an address to bytes whose bounds, alignment and use have been checked.
#pragma once

#include "buffers.h"
#include "operands.h"
#include "races.h"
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

  Memory(Findings& findings, Buffers& buffers, Races& races, Tracer& tracer, bool checks_races)
      : findings_(findings), buffers_(buffers), races_(races), tracer_(tracer), checks_races_(checks_races) {}

  bool is_checked(const Region& region) const { return checks_races_ && !region.pages.empty(); }

  // Null unless it is the window of a multicast address.
  const Region* multicast_in(u64 window) const;

  // Calls `visit` with an Access for the lanes in each region, once their addresses are known to be good.
  // `visit` moves the bytes, and has them checked with one of the next methods.
  template <class F>
  void resolve(const Execution& exec, const Request& request, F&& visit);
  void check_reads(const Access& access) {
    if (is_checked(access.region)) races_.check_reads(access);
  }
  void check_writes(const Access& access, Mask same_bytes = 0) {
    if (is_checked(access.region)) races_.check_writes(access, same_bytes);
  }
  void check_atomic(const Access& access, int lane) {
    if (is_checked(access.region)) races_.check_atomic(access, lane);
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
  Access first_region(const Execution& exec, const Request& request, u64* offsets);
  const Pattern& check_each_lane(const Execution& exec, const Request& request, const Region& region, u64 base);
  void check_region_rules(const Access& access);
  void check_dependency_wait(const Access& access);
  void check_outside(const Access& access, Mask lanes, u64 offset, u64 bytes);

  Findings& findings_;
  Buffers& buffers_;
  Races& races_;
  Tracer& tracer_;
  const bool checks_races_;
  Patterns patterns_;
  u32 changes_ = 0;
};

using Sweep = Memory::Sweep;

template <class F>
void Memory::resolve(const Execution& exec, const Request& request, F&& visit) {
  for (int word = 0; word < 2; ++word)
    require_written(findings_, exec, exec.in.s[request.operand + word], Action::Address);
  for (Mask rest = exec.lanes; rest;) {
    alignas(32) u64 offsets[kLanes];
    const Access access = first_region(exec.only(rest), request, offsets);
    std::unique_lock held(access.region.strong, std::defer_lock);
    if (exec.in.strong()) held.lock();
    visit(access);
    rest &= ~access.lanes;
  }
}

}  // namespace ws
