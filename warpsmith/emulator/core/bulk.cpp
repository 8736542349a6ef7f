// st.async, and bulk and tensor copies. Their bytes move as they are issued; mbarrier.cpp says why that is enough.
#include "resolve.h"

namespace ws {
namespace {

void reduce(const AtomicForm& form, u8* to, const u8* from, u64 bytes) {
  for (u64 at = 0; at + form.width <= bytes; at += form.width) {
    u64 old = 0, operand = 0;
    std::memcpy(&old, to + at, form.width);
    std::memcpy(&operand, from + at, form.width);
    old = form.apply(old, operand, 0);
    std::memcpy(to + at, &old, form.width);
  }
}

// The reduction of a tensor copy, which takes its type from the map.
const AtomicForm* reduction_for(u32 operation, u32 type) {
  static const char* const operations[] = {"add", "min", "max"};
  static const char* const types[] = {"", "", ".u32", ".s32", ".u64", ".s64", ".noftz.f16", ".f32", ".f32", ".f64", ".noftz.bf16"};
  if (operation >= std::size(operations) || type >= std::size(types)) return nullptr;
  const auto found = std::ranges::find(atomic_forms(), std::string(operations[operation]) + types[type], &AtomicForm::name);
  return found == atomic_forms().end() ? nullptr : &*found;
}

}  // namespace

void Machine::store_async(const Step& step) {
  const Instr& in = step.in;
  Warp& warp = step.warp;
  for (int i = 0; i < 2; ++i) require_defined(step, in.s[i], "address");
  const Lanes &addresses = read(warp, in.s[0]), &barriers = read(warp, in.s[1]);
  for (Mask rest = step.lanes; rest;) {
    const u32 barrier = barriers[first_lane(rest)];
    const Step some{warp, in, step.pc, rest & lanes_where([&](int lane) { return barriers[lane] == barrier; })};
    rest &= ~some.lanes;
    const Signal signal = find_mbarrier(some, barrier, true);
    each_lane(some.lanes, [&](int lane) {
      const Step one{warp, in, step.pc, bit(lane)};
      const Place place = locate(one, Space::SharedCluster, addresses[lane], in.bytes(), in.bytes(), "write");
      if (place.owner != &signal.owner) halt("mbarrier_elsewhere", {site(one, one.lanes, "write")});
      Sweep(*this, one, place, signal.stamp(false), true).touch(place.offset, in.bytes());
      u8 bytes[32], *flags = &place.region->unwritten[place.offset];
      const bool spoiled = in.has(kReduces) && any_set(flags, in.bytes());
      for (u32 i = 0; i < in.bytes(); ++i) {
        const Slot slot = in.s[2 + i / 4];
        bytes[i] = u8(read(warp, slot)[lane] >> i % 4 * 8);
        flags[i] = spoiled || (slot >= 0 && warp.taints[slot].bytes[i % 4] >> lane & 1);
      }
      if (in.has(kReduces)) reduce(atomic_forms()[in.form], place.data(), bytes, in.bytes());
      else std::memcpy(place.data(), bytes, in.bytes());
    });
    complete_bytes(some, signal, std::popcount(some.lanes) * in.bytes(), TraceEntry::PeerTrip);
  }
  ++version_;
}

// Calls `visit` with the shared address and the mbarrier of each block that a copy goes to.
template <class F>
void Machine::each_destination(const Step& step, u32 address, u32 barrier, u32 blocks, F&& visit) {
  if (step.in.has(kManyBlocks))
    return each_lane(blocks & 0xFFFF, [&](int rank) { visit(in_peer(address, rank), find_mbarrier(step, in_peer(barrier, rank), true)); });
  const Signal signal = find_mbarrier(step, barrier, true);
  if (locate(step, Space::SharedCluster, address, 0, 1, "write").owner != &signal.owner)
    halt("mbarrier_elsewhere", {site(step, step.lanes, "write")});
  visit(address, signal);
}

// Moves the bytes and their unwritten flags. The caller touches them.
void Machine::move_bytes(const Step& step, Sweep& from, u64 source, Sweep& to, u64 target, u64 bytes, const AtomicForm* reduction) {
  Region &in = from.region(), &out = to.region();
  const bool spoiled = !in.unwritten.empty() && any_set(&in.unwritten[source], u32(bytes));
  const bool carries = out.has(kScratch) && !out.unwritten.empty();
  if ((spoiled && (reduction || !carries)) || (reduction && !out.unwritten.empty() && any_set(&out.unwritten[target], u32(bytes))))
    report("unwritten", {site(step, step.lanes, "copy of")}, in.id, i64(source));
  if (reduction) reduce(*reduction, out.data + target, in.data + source, bytes);
  else std::memmove(out.data + target, in.data + source, bytes);
  if (spoiled && carries) std::memmove(&out.unwritten[target], &in.unwritten[source], bytes);
  else if (!out.unwritten.empty()) std::memset(&out.unwritten[target], 0, bytes);
}

void Machine::bulk_copy(const Step& step) {
  const Instr& in = step.in;
  const u32 bytes = scalar(step, 4);
  if (bytes % 16) halt("misaligned", {site(step, step.lanes, "copy")}, Region::kShared, bytes);
  if (!bytes) return;
  const Place source = locate(step, Space(in.form), wide_scalar(step, 2), bytes, 16, "read");
  auto copy = [&](u64 address, Stamp reader, Stamp writer) {
    const Place target = locate(step, in.space, address, bytes, 16, "write");
    Sweep from(*this, step, source, reader, false), to(*this, step, target, writer, true);
    from.touch(source.offset, bytes);
    to.touch(target.offset, bytes);
    move_bytes(step, from, source.offset, to, target.offset, bytes, in.has(kReduces) ? &atomic_forms()[in.target] : nullptr);
  };
  instructions_ += bytes / 512;
  ++version_;
  if (in.space == Space::Global) {
    if (options_.trace) trace(step.warp, {step.pc, TraceEntry::Signal, 0, 0, TraceEntry::GlobalStore, 0, bytes});
    return copy(wide_scalar(step, 0), {Agent::BulkRead, true}, {Agent::BulkWrite, true});
  }
  each_destination(step, scalar(step, 0), scalar(step, 5), scalar(step, 6), [&](u32 address, const Signal& signal) {
    copy(address, signal.stamp(true), signal.stamp(true));
    complete_bytes(step, signal, bytes, source.owner ? TraceEntry::PeerTrip : TraceEntry::GlobalLoad);
  });
}

void Machine::tensor_copy(const Step& step) {
  const Place where = locate(step, Space::Generic, wide_scalar(step, 1), TensorMap::kBytes, 64, "read");
  Sweep(*this, step, where, {}, false).touch(where.offset, TensorMap::kBytes);
  const TensorMap map(where.data());
  if (!map.understood || (step.in.has(kReduces) && !reduction_for(step.in.form, map.type)))
    halt("unknown_operand", {site(step, step.lanes, "tensor map")});
  if (map.rank != step.in.ns - 5u) halt("bad_descriptor", {site(step, step.lanes, "tensor map of another rank")});
  ++version_;
  if (step.in.space == Space::Global) {
    const u64 bytes = move_box(step, map, scalar(step, 0), {Agent::BulkRead, true}, {Agent::BulkWrite, true});
    if (options_.trace) trace(step.warp, {step.pc, TraceEntry::Signal, 0, 0, TraceEntry::GlobalStore, 0, u32(bytes)});
    return;
  }
  each_destination(step, scalar(step, 0), scalar(step, 3), scalar(step, 4), [&](u32 address, const Signal& signal) {
    complete_bytes(step, signal, move_box(step, map, address, signal.stamp(true), signal.stamp(true)), TraceEntry::GlobalLoad);
  });
}

// Copies a box, 16 bytes of shared memory at a time. Returns the bytes that it counts for: padding does not.
u64 Machine::move_box(const Step& step, const TensorMap& map, u32 shared, Stamp reader, Stamp writer) {
  const bool loads = step.in.space != Space::Global;
  const u32 bits = map.element_bits(), chunk_bytes = map.per_chunk() * bits / 8, row_bytes = map.row_bytes();
  i64 origin[TensorMap::kMaxRank] = {};
  u64 rows = 1;
  for (u32 i = 0; i < map.rank; ++i) {
    origin[i] = i32(scalar(step, 5 + i));
    rows *= i ? map.box[i] : 1;
  }
  const Place tile = locate(step, Space::SharedCluster, shared, rows * row_bytes, 128, loads ? "write" : "read");
  const Place tensor = locate(step, Space::Global, map.address, 0, 16, loads ? "read" : "write");
  if (origin[0] * bits % 128) halt("misaligned", {site(step, step.lanes, "box")}, tensor.region->id, origin[0] * bits / 8);
  Sweep near(*this, step, tile, loads ? writer : reader, loads), far(*this, step, tensor, loads ? reader : writer, !loads);
  const AtomicForm* reduction = step.in.has(kReduces) ? reduction_for(step.in.form, map.type) : nullptr;
  const i64 first_byte = origin[0] * bits / 8, row_end = i64(map.dims[0] * bits / 8);
  instructions_ += rows * row_bytes / 512;

  for (u64 row = 0; row < rows; ++row) {
    unsigned __int128 start = tensor.offset;
    bool inside = true;
    for (u64 i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
      const i64 at = origin[i] + i64(rest % map.box[i]);
      inside &= at >= 0 && u64(at) < map.dims[i];
      start += inside ? (unsigned __int128)(at) * map.strides[i] : 0;
    }
    const i64 begin = std::max<i64>(first_byte, 0), end = inside ? std::min<i64>(first_byte + row_bytes / 16 * chunk_bytes, row_end) : 0;
    if (begin < end) {
      if (start + end > tensor.region->size)
        halt("out_of_bounds", {site(step, step.lanes, loads ? "read" : "write")}, tensor.region->id, i64(start + end - 1));
      far.touch(u64(start) + begin, end - begin);
    }
    for (u32 chunk = 0; chunk < row_bytes / 16; ++chunk) {
      const u64 at = swizzled(u32(tile.offset + row * row_bytes) + 16 * chunk, map.swizzle_bytes);
      if (at + 16 > tile.region->size) halt("out_of_bounds", {site(step, step.lanes, "copy")}, Region::kShared, i64(at));
      const i64 from = first_byte + chunk * chunk_bytes, valid = from < 0 ? 0 : std::clamp<i64>(end - from, 0, chunk_bytes);
      near.touch(at, 16);
      if (valid && loads) move_bytes(step, far, u64(start) + from, near, at, valid, nullptr);
      if (valid && !loads) move_bytes(step, near, at, far, u64(start) + from, valid, reduction);
      if (!loads) continue;
      u8* data = tile.region->data + at;
      for (u32 i = 0; map.rounds_to_tf32 && i + 4 <= valid; i += 4) {
        float value;
        std::memcpy(&value, data + i, 4);
        const u32 rounded = encode<8, 10>(value, Round::Nearest) << 13;
        std::memcpy(data + i, &rounded, 4);
      }
      if (valid == 16) continue;
      std::memset(data + valid, map.fills_nan ? 0xFF : 0, chunk_bytes - valid);
      std::memset(&tile.region->unwritten[at + valid], 0, chunk_bytes - valid);
    }
  }
  return rows * (row_bytes / 16) * chunk_bytes;
}

}  // namespace ws
