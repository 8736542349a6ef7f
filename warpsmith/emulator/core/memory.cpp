// Loads, stores, atomics and asynchronous copies: addresses, bounds, and moving the bytes.
#include <cstring>
#include <optional>

#include "resolve.h"

namespace ws {
namespace {

template <class T>
void scatter(const u8* data, const u64* offsets, Mask lanes, int piece, Lanes& to) {
  auto move = [&](int lane) {
    T value;
    std::memcpy(&value, data + offsets[lane] + piece * sizeof(T), sizeof(T));
    to[lane] = u32(value);
  };
  if (lanes != kAllLanes) return each_lane(lanes, move);
  for (int lane = 0; lane < kLanes; ++lane) move(lane);
}

}  // namespace

Region& Machine::find_region(const Step& step, Space space, u64 address, Block*& owner, const char* action) {
  const u64 key = region_key(address), window = u32(key), peer = key >> 32;
  if (window - 1 < buffers_.size()) {
    Region& buffer = buffers_[window - 1];
    if (!buffer.members.empty()) halt("multicast_misuse", {site(step, step.lanes, action)}, buffer.id);
    return buffer;
  }
  if (window == kConstWindow) return step.launch().const_region;
  if (space != Space::Global) {
    if (window == kLocalWindow) return step.warp.local;
    if (window == kParamWindow) return step.launch().param_region;
    if (auto& blocks = step.block().cluster->blocks; window == kSharedWindow && peer <= blocks.size()) {
      owner = peer ? &blocks[peer - 1] : &step.block();
      if (owner == &step.block() || space != Space::Shared) return owner->shared;
    }
  }
  halt("wild_address", {site(step, step.lanes, action)}, Region::kNone, i64(address));
}

Machine::Place Machine::locate(const Step& step, Space space, u64 address, u64 bytes, u32 alignment, const char* action) {
  address = generic_address(space, address);
  Block* owner = nullptr;
  Region& region = find_region(step, space, address, owner, action);
  const u64 offset = address - region_base(address, owner) - region.lead;
  if (region.id == Region::kLocal) halt("wild_address", {site(step, step.lanes, action)}, Region::kNone, i64(address));
  if (offset > region.size || region.size - offset < bytes)
    halt("out_of_bounds", {site(step, step.lanes, action)}, region.id, i64(offset > region.size ? offset : region.size));
  if ((offset + region.lead) % alignment) halt("misaligned", {site(step, step.lanes, action)}, region.id, i64(offset));
  return {&region, owner, offset};
}

// The rules that hold for a whole region.
void Machine::check_access(const Access& access, bool writes) {
  const Region& region = access.region;
  const char* action = writes ? "write" : "read";
  auto offset = [&](Mask lanes) { return i64(access.offsets[first_lane(lanes)]); };
  if (writes && region.has(kReadOnly)) halt("read_only", {site(access, access.lanes, action)}, region.id, offset(access.lanes));

  if (region.has(kProduced) && (writes || !region.has(kSettled)) && !access.launch().start.time_of(actor::earlier_work)) {
    const Mask lanes = lanes_lacking(access, [](const Knowledge& mine) { return mine.follows(actor::earlier_work); });
    if (lanes) report("before_wait", {site(access, lanes, action)}, region.id, offset(lanes));
    else if (access.in.has(kNonCoherent)) report("non_coherent", {site(access, access.lanes, action)}, region.id, offset(access.lanes));
  }

  // A block must outlive a peer's accesses to its memory, and the copies that are under way in it.
  if (Block* owner = access.owner; owner && (owner != &access.block() || access.stamp.channel || access.stamp.through_async_proxy)) {
    const u64 started = actor::cluster_started(blocks_[owner->id].cluster);
    if (owner != &access.block() && !access.stamp.channel)  // to know an mbarrier is to know that its block runs
      if (const Mask early = lanes_lacking(access, [&](const Knowledge& mine) { return mine.known.time_of(started); }))
        report("peer_not_started", {site(access, early, action)}, region.id, offset(early));
    if (!owner->live_warps) halt("peer_exited", {site(access, access.lanes, action)}, region.id, offset(access.lanes));
    owner->visit({make_record(access, 0, access.lanes), 0, offset(access.lanes)});
  }
}

// The caller reads back only the runs of a sparse buffer, so it would not see a write between them.
void Machine::check_gaps(const Region& region) {
  region.pages.each([&](u64 start, const Page& page) {
    for (size_t i = 0; i < page.cells.size(); ++i) {
      const History write = page.cells[i].write || page.strong.empty() ? page.cells[i].write : page.strong[i].writes;
      if (!write) continue;
      const u64 bytes = u64{1} << page.cell_shift, offset = start + i * bytes - region.skew();
      const auto after = std::ranges::upper_bound(region.runs, offset);
      if (after != region.runs.begin() && offset + bytes <= after[-1] + region.run_bytes) continue;
      const Record& record = records_[write.head()];
      report("stray_write", {site(record, std::rotl(record.lanes, write.anchor()), "write")}, region.id, i64(offset));
    }
  });
}

void Machine::load(const Step& step) {
  const Instr& in = step.in;
  Lanes pieces[8];
  std::optional<std::array<Taint, 8>> taints;
  if (in.scope != Scope::Weak) step.warp.poll = step.pc;
  resolve(step, in.space, 0, in.offset, in.bytes(), false, [&](const Access& access) {
    const Region& region = access.region;
    if (!region.pages.empty()) check_reads(access);
    const auto move = in.width == 4 ? scatter<u32> : in.width == 2 ? (in.has(kSigned) ? scatter<i16> : scatter<u16>)
                                                                   : (in.has(kSigned) ? scatter<i8> : scatter<u8>);
    for (int piece = 0; piece < in.count; ++piece) move(region.data, access.offsets, access.lanes, piece, pieces[piece]);
    if (region.unwritten.empty()) return;
    each_lane(access.lanes, [&](int lane) {
      const u8* flags = &region.unwritten[access.offsets[lane]];
      if (!any_set(flags, in.bytes())) return;
      if (!taints) taints.emplace();
      for (u32 i = 0; i < in.bytes(); ++i) (*taints)[i / in.width].bytes[i % in.width] |= Mask(flags[i]) << lane;
    });
  });
  for (int piece = 0; piece < in.count; ++piece) {
    write(step.warp, in.d[piece], step.lanes, pieces[piece]);
    set_taint(step.warp, in.d[piece], step.lanes, taints ? Taint{(*taints)[piece].bytes, step.pc} : Taint{});
  }
}

void Machine::store(const Step& step, i64 displacement) {
  const Instr& in = step.in;
  resolve(step, in.space, 0, displacement, in.bytes(), true, [&](const Access& access) {
    Region& region = access.region;
    const Lanes* pieces[8];
    for (int piece = 0; piece < in.count; ++piece) pieces[piece] = &read(step.warp, in.s[2 + piece]);
    bool changed = false;
    const int count = in.count;
    each_lane(access.lanes, [&](int lane) {
      const u64 offset = access.offsets[lane];
      bool same = region.unwritten.empty() || !any_set(&region.unwritten[offset], in.bytes());
      auto put = [&]<class T>(T) {
        u8* at = region.data + offset;
        for (int piece = 0; piece < count; ++piece, at += sizeof(T)) {
          const T value = T(pieces[piece]->v[lane]);
          same &= !std::memcmp(at, &value, sizeof(T));
          std::memcpy(at, &value, sizeof(T));
        }
      };
      in.width == 4 ? put(u32{}) : in.width == 2 ? put(u16{}) : put(u8{});
      changed |= !same;
      if (!region.pages.empty()) check_write(access, lane, same, false);
    });
    version_ += changed;
    store_taint(access);
  });
}

// Copying an unwritten value is harmless until it reaches a result.
void Machine::store_taint(const Access& access) {
  const Instr& in = access.in;
  Region& region = access.region;
  const bool carries = region.has(kScratch) && !region.unwritten.empty();
  if (!region.unwritten.empty())
    each_lane(access.lanes, [&](int lane) { std::memset(&region.unwritten[access.offsets[lane]], 0, in.bytes()); });
  for (int piece = 0; piece < in.count; ++piece) {
    const Slot slot = in.s[2 + piece];
    if (!carries) require_defined(access, slot, "store of", in.width);
    for (int byte = 0; byte < in.width && carries && slot >= 0; ++byte)
      each_lane(access.warp.taints[slot].bytes[byte] & access.lanes,
                [&](int lane) { region.unwritten[access.offsets[lane] + piece * in.width + byte] = 1; });
  }
}

void Machine::atomic(const Step& step, i64 displacement) {
  const Instr& in = step.in;
  const AtomicForm& form = atomic_forms()[in.form];
  const int words = in.width == 8 ? 2 : 1;
  for (int i = 2; i < in.ns; ++i) require_defined(step, in.s[i], "atomic with", std::min<int>(in.width, 4));
  auto operand = [&](int index, int lane) {
    const Slot* slots = &in.s[2 + index * words];
    return read(step.warp, slots[0])[lane] | (words == 2 ? u64(read(step.warp, slots[1])[lane]) << 32 : 0);
  };
  Lanes results[8];
  if (in.nd) step.warp.poll = step.pc;
  resolve(step, in.space, 0, displacement, in.bytes(), true, [&](const Access& access) {
    Region& region = access.region;
    each_lane(access.lanes, [&](int lane) {
      const u64 offset = access.offsets[lane];
      if (!region.unwritten.empty() && any_set(&region.unwritten[offset], in.bytes())) {
        if (!form.name.starts_with("exch")) report("unwritten", {site(step, bit(lane), "atomic on")}, region.id, i64(offset));
        std::memset(&region.unwritten[offset], 0, in.bytes());
      }
      if (!region.pages.empty()) check_write(access, lane, false, true);
      for (int i = 0; i < in.count; ++i) {
        u64 old = 0;
        std::memcpy(&old, region.data + offset + i * in.width, in.width);
        const u64 updated = form.apply(old, operand(i, lane), form.operands == 2 ? operand(in.count + i, lane) : 0);
        version_ += std::memcmp(&old, &updated, in.width) != 0;
        std::memcpy(region.data + offset + i * in.width, &updated, in.width);
        for (int word = 0; word < words; ++word) results[i * words + word][lane] = u32(old >> 32 * word);
      }
    });
  });
  for (int i = 0; i < in.nd; ++i) {
    write(step.warp, in.d[i], step.lanes, results[i]);
    set_taint(step.warp, in.d[i], step.lanes, {});
  }
}

// The bytes move at once. Their records belong to the lanes' copies, which no thread knows of
// before its wait, so using either end early is a race however the warps are scheduled.
void Machine::copy_async(const Step& step) {
  const Instr& in = step.in;
  require_defined(step, in.s[4], "copy size");
  const Lanes& sizes = read(step.warp, in.s[4]);
  u8 staged[kLanes][32] = {}, unwritten[kLanes][32] = {};
  for (Mask rest = step.lanes; rest;) {
    const u32 size = sizes[first_lane(rest)];
    const Step some{step.warp, in, step.pc, rest & lanes_where([&](int lane) { return sizes[lane] == size; })};
    rest &= ~some.lanes;
    if (size > in.bytes()) halt("copy_size", {site(some, some.lanes, "copy")});
    if (size == 0) continue;
    resolve(some, Space::Global, 2, 0, size, false, [&](const Access& access) {
      const Region& region = access.region;
      if (!region.pages.empty()) check_reads(access);
      each_lane(access.lanes, [&](int lane) {
        std::memcpy(staged[lane], region.data + access.offsets[lane], size);
        if (!region.unwritten.empty()) std::memcpy(unwritten[lane], &region.unwritten[access.offsets[lane]], size);
      });
    });
  }
  resolve(step, Space::Shared, 0, in.offset, in.bytes(), true, [&](const Access& access) {
    each_lane(access.lanes, [&](int lane) {
      check_write(access, lane, false, false);
      std::memcpy(access.region.data + access.offsets[lane], staged[lane], in.bytes());
      std::memcpy(&access.region.unwritten[access.offsets[lane]], unwritten[lane], in.bytes());
    });
  });
  ++version_;
}

}  // namespace ws
