// Loads, stores, atomics and asynchronous copies: addresses, bounds, and moving the bytes.
#include <cstring>
#include <optional>

#include "machine.h"

namespace ws {
namespace {

constexpr u64 kPeerMask = (1u << kPeerShift) - 1;
constexpr u64 kBias = u64{1} << (kWindowShift - 1);  // keeps an address just below a buffer in its window

u64 generic_address(Space space, u64 address) {
  switch (space) {
    case Space::Shared:
    case Space::SharedCluster: return kSharedWindow << kWindowShift | u32(address);
    case Space::Local: return kLocalWindow << kWindowShift | u32(address);
    case Space::Param: return kParamWindow << kWindowShift | u32(address);
    case Space::Const: return kConstWindow << kWindowShift | u32(address);
    default: return address;
  }
}

// Equal for addresses in the same region. Shared memory has a region a peer.
u64 region_key(u64 address) {
  const u64 window = (address + kBias) >> kWindowShift;
  return window == kSharedWindow ? window | u64(u32(address) >> kPeerShift) << 32 : window;
}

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

bool any_set(const u8* flags, u32 count) {
  u64 any = 0;
  if (count % 4) return std::any_of(flags, flags + count, std::identity());
  for (u32 word; count; count -= 4, flags += 4) any |= (std::memcpy(&word, flags, 4), word);
  return any;
}

}  // namespace

Region* Machine::find_region(const Step& step, Space space, u64 key, Block*& owner) {
  const u64 window = u32(key), peer = key >> 32;
  if (window - 1 < buffers_.size()) return &buffers_[window - 1];
  if (window == kConstWindow) return &step.launch().const_region;
  if (space == Space::Global) return nullptr;
  if (window == kLocalWindow) return &step.warp.local;
  if (window == kParamWindow) return &step.launch().param_region;
  auto& blocks = step.block().cluster->blocks;
  if (window != kSharedWindow || peer > blocks.size()) return nullptr;
  owner = peer ? &blocks[peer - 1] : &step.block();
  return owner == &step.block() || space != Space::Shared ? &owner->shared : nullptr;
}

// Calls `visit` with the lanes in each region, once their addresses are known to be good.
template <class F>
void Machine::resolve(const Step& step, Space space, int operand, i64 displacement, u32 bytes, bool writes, F&& visit) {
  const char* action = writes ? "write" : "read";
  require_defined(step, step.in.s[operand], "address");
  require_defined(step, step.in.s[operand + 1], "address");
  const Lanes &low = read(step.warp, step.in.s[operand]), &high = read(step.warp, step.in.s[operand + 1]);
  u64 addresses[kLanes], offsets[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    addresses[lane] = generic_address(space, (low[lane] | u64(high[lane]) << 32) + displacement);

  for (Mask rest = step.lanes; rest;) {
    const u64 first = addresses[first_lane(rest)], key = region_key(first);
    Block* owner = nullptr;
    Region* region = find_region(step, space, key, owner);
    if (!region) halt("wild_address", {site(step, rest, action)}, Region::kNone, i64(first));
    const u64 base = owner ? (first & ~kPeerMask) + kSharedBase : u64(u32(key)) << kWindowShift;
    const u64 last = region->size - bytes, low_bits = step.in.bytes() - 1, size = region->size;
    u64 suspect = last;  // the top bit marks an offset below 0 or beyond `last`
    u64 all_bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      offsets[lane] = addresses[lane] - base;
      suspect |= last - offsets[lane];
      all_bits |= offsets[lane];
    }
    Mask lanes = rest;
    if ((suspect | all_bits) >> 63 || all_bits & low_bits) {  // but perhaps only in lanes that are idle, or elsewhere
      each_lane(rest, [&](int lane) {
        if (region_key(addresses[lane]) != key) lanes &= ~bit(lane);
        else if (offsets[lane] > size || size - offsets[lane] < bytes)
          halt("out_of_bounds", {site(step, bit(lane), action)}, region->id, i64(offsets[lane]));
        else if (offsets[lane] & low_bits) halt("misaligned", {site(step, bit(lane), action)}, region->id, i64(offsets[lane]));
      });
    }
    if (region->id == Region::kLocal)
      for (int lane = 0; lane < kLanes; ++lane) offsets[lane] += lane * size;

    const Access access{{step.warp, step.in, step.pc, lanes}, *region, owner, offsets, bytes, step.in.op == Op::CopyAsync};
    check_access(access, writes);
    if (options_.trace) trace_access(access, writes);
    visit(access);
    rest &= ~lanes;
  }
}

// The rules that hold for a whole region.
void Machine::check_access(const Access& access, bool writes) {
  const Region& region = access.region;
  const char* action = writes ? "write" : "read";
  auto offset = [&](Mask lanes) { return i64(access.offsets[first_lane(lanes)]); };
  if (writes && region.has(kReadOnly)) halt("read_only", {site(access, access.lanes, action)}, region.id, offset(access.lanes));

  if (region.has(kProduced) && !access.launch().start.time_of(actor::earlier_work)) {
    const WarpKnowledge& knowledge = access.warp.knowledge;
    auto early = [&](int lane) { return !knowledge.of(lane).known.time_of(actor::earlier_work); };
    const Mask lanes = access.lanes & (knowledge.uniform() ? (early(0) ? kAllLanes : 0) : lanes_where(early));
    if (lanes) report("before_wait", {site(access, lanes, action)}, region.id, offset(lanes));
    else if (access.in.has(kNonCoherent)) report("non_coherent", {site(access, access.lanes, action)}, region.id, offset(access.lanes));
  }

  if (Block* owner = access.owner; owner && owner != &access.block()) {
    if (const Mask early = access.lanes & ~access.warp.met_cluster)
      report("peer_not_started", {site(access, early, action)}, region.id, offset(early));
    if (!owner->live_warps) halt("peer_exited", {site(access, access.lanes, action)}, region.id, offset(access.lanes));
    const u32 record = records_.intern({access.block().id, access.block().now, access.pc, access.lanes, 0, u8(access.warp.index)});
    if (owner->visits.empty() || owner->visits.back().record != record) owner->visits.push_back({record, offset(access.lanes)});
  }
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

void Machine::store(const Step& step) {
  const Instr& in = step.in;
  resolve(step, in.space, 0, in.offset, in.bytes(), true, [&](const Access& access) {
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

void Machine::atomic(const Step& step) {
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
  resolve(step, in.space, 0, in.offset, in.bytes(), true, [&](const Access& access) {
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
