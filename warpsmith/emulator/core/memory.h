// The address space: buffers, and the way from an address to bytes whose bounds, alignment and use have been checked.
#pragma once

#include "addresses.h"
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
  Agent agent = Agent::Thread;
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

   private:
    Memory& memory_;
    u64 offsets_[kLanes];
    Access access_;
    Races::Outcomes outcomes_;
  };

  Memory(Findings& findings, Races& races, Tracer& tracer) : findings_(findings), races_(races), tracer_(tracer) {}

  // The caller keeps `data` alive. Returns the buffer's device address, which is `lead` bytes into its window.
  u64 add_buffer(u8* data, u64 size, u32 flags, i32 home, u64 lead = 0);
  // Of the buffer at `address`, only the `bytes` from each of these offsets on may be written.
  void set_runs(u64 address, std::vector<u64> runs, u64 bytes);
  // An address whose multimem accesses go to `size` bytes at each of `members`.
  u64 add_multicast(std::vector<u64> members, u64 size);
  // Null unless it is the window of a multicast address.
  const Region* multicast_in(u64 window) const;

  // Calls `visit` with an Access for the lanes in each region, once their addresses are known to be good.
  // `visit` moves the bytes, and has them checked with one of the next two methods.
  template <class F>
  void resolve(const Execution& exec, const Request& request, F&& visit);
  void check_reads(const Access& access) {
    if (!access.region.pages.empty()) races_.check_reads(access);
  }
  void check_write(const Access& access, int lane, bool same_bytes = false, bool modifies = false) {
    if (!access.region.pages.empty()) races_.check_write(access, lane, same_bytes, modifies);
  }

  // One address for the whole execution. A Sweep then accesses it.
  Place locate(const Execution& exec, Space space, u64 address, u64 bytes, u32 alignment, Action action);

  // Advances whenever memory that another warp can see changes. A warp that polls sleeps until it does.
  u64 version() const { return version_; }
  void note_change(bool changed = true) { version_ += changed; }

  // At the end of a run.
  void check_sparse_buffers();

 private:
  Region& find_region(const Execution& exec, Space space, u64 address, Block*& owner, Action action);
  Mask check_each_lane(const Execution& exec, const Request& request, const Region& region, const u64* addresses,
                       const u64* offsets);
  void check_region_rules(const Access& access);

  Findings& findings_;
  Races& races_;
  Tracer& tracer_;
  std::vector<std::unique_ptr<Region>> buffers_;
  u64 version_ = 1;
};

using Sweep = Memory::Sweep;

template <class F>
void Memory::resolve(const Execution& exec, const Request& request, F&& visit) {
  for (int word = 0; word < 2; ++word)
    require_written(findings_, exec, exec.in.s[request.operand + word], Action::Address);
  const Lanes &low = exec.source(request.operand), &high = exec.source(request.operand + 1);
  const Space space = request.space;
  const i64 displacement = request.displacement;
  u64 addresses[kLanes], offsets[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    addresses[lane] = generic_address(space, (low[lane] | u64(high[lane]) << 32) + displacement);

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

    const Access access{exec.only(lanes), region, owner, offsets, request.bytes, request.role, {request.agent}};
    check_region_rules(access);
    tracer_.record_access(access);
    visit(access);
    rest &= ~lanes;
  }
}

}  // namespace ws
