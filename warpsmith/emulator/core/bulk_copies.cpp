// Bulk and tensor copies.
#include <optional>
#include <string_view>

#include "async_copies.h"
#include "floats.h"
#include "tensor_map.h"

namespace ws {

struct BlockStores {
  std::unordered_map<u32, u64> by_pc;  // a hash of each tensor store's last execution
};

namespace {

constexpr u64 kRowsAhead = 8;  // of a box, which are too far apart for the host to prefetch them by itself

// A row that lies wholly inside its tensor, and has no unwritten byte.
template <u32 kChunkBytes>
void load_row(const TensorMap& map, const u8* from, Region& tile, u32 target) {
  u8 *const data = tile.data, *const flags = tile.unwritten.data();
  const u32 chunks = map.row_bytes() / 16, span = map.swizzle_bytes, atom = map.atom_bytes;
  for (u32 chunk = 0; chunk < chunks; ++chunk) {
    const u32 at = swizzled(target + 16 * chunk, span, atom);
    std::memcpy(data + at, from + chunk * kChunkBytes, kChunkBytes);
    std::memset(flags + at, 0, kChunkBytes);
  }
}

std::optional<AtomicType> atomic_type(u32 map_type) {
  switch (map_type) {
    case TensorMap::U32: return AtomicType::U32;
    case TensorMap::S32: return AtomicType::S32;
    case TensorMap::U64: return AtomicType::U64;
    case TensorMap::S64: return AtomicType::S64;
    case TensorMap::F16: return AtomicType::F16;
    case TensorMap::Bf16: return AtomicType::Bf16;
    case TensorMap::F32:
    case TensorMap::F32Ftz: return AtomicType::F32;
    case TensorMap::F64: return AtomicType::F64;
    default: return std::nullopt;
  }
}

// The reduction of a tensor copy, which takes its type from the map. Null if the emulator has none.
const AtomicForm* reduction_for(u32 op, u32 map_type) {
  for (const AtomicForm& form : atomic_forms())
    if (u32(form.op) == op && form.op <= AtomicOp::Max && form.type == atomic_type(map_type)) return &form;
  return nullptr;
}

}  // namespace

// Calls `visit` with the shared address and the mbarrier of each block that a copy goes to.
// The block mask is the operand after the mbarrier.
template <class F>
void AsyncCopies::each_destination(const Execution& exec, int barrier_operand, F&& visit) {
  const u32 blocks = scalar(findings_, exec, barrier_operand + 1), barrier = scalar(findings_, exec, barrier_operand),
            address = scalar(findings_, exec, 0);
  const bool paired = exec.in.has(Flag::Paired);
  if (exec.in.has(Flag::ManyBlocks))
    return each_lane(blocks & 0xFFFF, [&](int rank) {
      // Of a pair, the block that is signalled is the one whose rank is as odd as that of the mbarrier's address.
      const u32 signalled = paired ? (rank & ~1) | (barrier >> kPeerShift & 1) : rank;
      visit(in_peer(address, rank), mbarriers_.find_to_signal(exec, in_peer(barrier, signalled)));
    });
  const Signal signal = mbarriers_.find_to_signal(exec, barrier);
  const Block& owner = *memory_.locate(exec, Space::SharedCluster, address, 0, 1, Action::Write).owner;
  if (owner.cluster_rank >> paired != signal.owner.cluster_rank >> paired)
    findings_.halt(Problem::MbarrierElsewhere, {exec.site(Action::Write)});
  visit(address, signal);
}

// Moves the bytes and their unwritten flags. The caller touches them.
void AsyncCopies::move_bytes(const Execution& exec, Sweep& from, u64 source, Sweep& to, u64 target, u64 bytes,
                             const AtomicForm* reduction) {
  Region &in = from.region(), &out = to.region();
  const bool spoiled = !in.unwritten.empty() && any_set(&in.unwritten[source], u32(bytes));
  const bool carries = out.has(kScratch) && !out.unwritten.empty();
  if ((spoiled && (reduction || !carries)) ||
      (reduction && !out.unwritten.empty() && any_set(&out.unwritten[target], u32(bytes))))
    findings_.report(Problem::Unwritten, {exec.site(Action::CopyOf)}, in.at(source));
  if (reduction) {
    const std::lock_guard held(out.strong);
    reduction->reduce(out.data + target, in.data + source, bytes);
  } else {
    copy_bytes(out.data + target, in.data + source, u32(bytes));
  }
  if (spoiled && carries) std::memmove(&out.unwritten[target], &in.unwritten[source], bytes);
  else if (!out.unwritten.empty()) clear_flags(&out.unwritten[target], u32(bytes));
}

void AsyncCopies::bulk_copy(const Execution& exec) {
  const Instr& in = exec.in;
  const u32 bytes = scalar(findings_, exec, 4);
  if (bytes % 16) findings_.halt(Problem::Misaligned, {exec.site(Action::Copy)}, {RegionKind::Shared, bytes});
  if (!bytes) return;
  const Place source = memory_.locate(exec, Space(in.form), wide_scalar(findings_, exec, 2), bytes, 16, Action::Read);
  auto copy = [&](u64 address, Stamp reader, Stamp writer) {
    const Place target = memory_.locate(exec, in.space, address, bytes, 16, Action::Write);
    Sweep from(memory_, exec, source, Action::Read, reader), to(memory_, exec, target, Action::Write, writer);
    from.touch(source.offset, bytes);
    to.touch(target.offset, bytes);
    move_bytes(exec, from, source.offset, to, target.offset, bytes,
               in.has(Flag::Reduces) ? &atomic_forms()[in.target] : nullptr);
  };
  budget_.spend(bytes / 512);
  memory_.note_change();
  tracer_.begin_copy(exec);
  if (in.space == Space::Global) {
    copy(wide_scalar(findings_, exec, 0), {Agent::BulkRead, true}, {Agent::BulkWrite, true});
    return tracer_.end_copy(exec, TraceEntry::Store, bytes);
  }
  each_destination(exec, 5, [&](u32 address, const Signal& signal) {
    copy(address, signal.stamp(true), signal.stamp(true));
    tracer_.end_copy(exec, source.owner ? TraceEntry::ToPeer : TraceEntry::Load, bytes);
    mbarriers_.complete_bytes(exec, signal, bytes, TraceEntry::OwnCopy);
  });
  tracer_.end_copy(exec, TraceEntry::Load, 0);  // if it had no destination
}

// A copy is one instruction of the warp's uniform datapath. So lanes that store the same box store it once, which is
// also what they would leave in memory one by one. That does not hold for a load's byte count, or for a reduction.
void AsyncCopies::tensor_copy(const Execution& exec) {
  if (exec.in.space == Space::Global && !exec.in.has(Flag::Reduces))
    return each_alike(exec, [&](const Execution& some) { copy_box(some); });
  each_lane(exec.lanes, [&](int lane) { copy_box(exec.only(bit(lane))); });
}

// Whether the block's last such store had the same map, operands and bytes, as when each warp elects a lane for it.
bool AsyncCopies::repeats_store(const Execution& exec, const TensorMap& map, const Place& where) {
  if (exec.in.has(Flag::Reduces)) return false;
  u64 bytes = map.row_bytes() * (exec.in.has(Flag::Rows) ? 4 : 1);
  for (u32 i = 1; i < map.rank; ++i) bytes *= map.box[i];
  const Place tile = memory_.locate(exec, Space::SharedCluster, scalar(findings_, exec, 0), bytes, 128, Action::Read);
  auto hash = [](const u8* data, u64 size) {
    return std::hash<std::string_view>{}({reinterpret_cast<const char*>(data), size});
  };
  u64 all = mix(hash(where.data(), TensorMap::kBytes)) + hash(tile.data(), bytes);
  for (int i = 0; i < exec.in.ns; ++i) all = mix(all) + exec.source(i)[first_lane(exec.lanes)];
  return std::exchange(exec.block().stores.get().by_pc[exec.pc], all) == all;
}

void AsyncCopies::copy_box(const Execution& exec) {
  const Place where = maps_.locate(exec, 1, Action::Read);
  const TensorMap map(where.data());
  const bool by_rows = exec.in.has(Flag::Rows);
  if (!map.understood || (exec.in.has(Flag::Reduces) && !reduction_for(exec.in.form, map.type)))
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::TensorMap)});
  if (by_rows ? map.rank != 2 || map.box[1] != 1 || exec.in.ns != 10 : map.rank != exec.in.ns - 5u)
    findings_.halt(Problem::BadDescriptor, {exec.site(Action::TensorMapRank)});
  memory_.note_change();
  tracer_.begin_copy(exec);
  if (exec.in.space == Space::Global) {
    maps_.use(exec, where, {});
    const Stamp writer{
        .agent = Agent::BulkWrite, .through_async_proxy = true, .repeats = repeats_store(exec, map, where)};
    const u64 bytes = move_box(exec, map, scalar(findings_, exec, 0), {Agent::BulkRead, true}, writer);
    return tracer_.end_copy(exec, TraceEntry::Store, bytes);
  }
  // Any destination's completion shows that the map has been read. The issuer is likeliest to learn of its own.
  const u32 own = exec.block().cluster_rank, blocks = exec.source(4)[first_lane(exec.lanes)];
  const bool to_itself = exec.in.has(Flag::ManyBlocks) && blocks >> own & 1;
  bool used = false;
  each_destination(exec, 3, [&](u32 address, const Signal& signal) {
    if ((!to_itself || address >> kPeerShift == own) && !std::exchange(used, true))
      maps_.use(exec, where, signal.stamp(true));
    const u64 bytes = move_box(exec, map, address, signal.stamp(true), signal.stamp(true));
    tracer_.end_copy(exec, TraceEntry::Load, bytes);
    mbarriers_.complete_bytes(exec, signal, bytes, TraceEntry::OwnCopy);
  });
  tracer_.end_copy(exec, TraceEntry::Load, 0);  // if it had no destination
}

// Copies a box, 16 bytes of shared memory at a time. Returns the bytes that it counts for: padding does not.
u64 AsyncCopies::move_box(const Execution& exec, const TensorMap& map, u32 shared, Stamp reader, Stamp writer) {
  const bool loads = exec.in.space != Space::Global;
  const u32 bits = map.element_bits(), chunk_bytes = map.per_chunk() * bits / 8, row_bytes = map.row_bytes();
  i64 origin[TensorMap::kMaxRank] = {};
  const bool by_rows = exec.in.has(Flag::Rows);
  u64 rows = by_rows ? 4 : 1;
  for (u32 i = 0; i + 5 < exec.in.ns; ++i) origin[i] = i32(scalar(findings_, exec, 5 + i));
  for (u32 i = 1; i < map.rank; ++i) rows *= map.box[i];
  const Action tile_role = loads ? Action::Write : Action::Read, tensor_role = loads ? Action::Read : Action::Write;
  const Place tile = memory_.locate(exec, Space::SharedCluster, shared, rows * row_bytes, 128, tile_role);
  const Place tensor = memory_.locate(exec, Space::Global, map.address, 0, 16, tensor_role);
  if (origin[0] * bits % 128)
    findings_.halt(Problem::Misaligned, {exec.site(Action::Box)}, tensor.region->at(origin[0] * bits / 8));
  Sweep near(memory_, exec, tile, tile_role, loads ? writer : reader),
      far(memory_, exec, tensor, tensor_role, loads ? reader : writer);
  const AtomicForm* reduction = exec.in.has(Flag::Reduces) ? reduction_for(exec.in.form, map.type) : nullptr;
  const i64 first_byte = origin[0] * bits / 8, row_end = i64(map.dims[0] * bits / 8);
  budget_.spend(rows * row_bytes / 512);
  near.touch(tile.offset, rows * row_bytes);  // a swizzle keeps each chunk in its row
  const bool plain = loads && !map.rounds_to_tf32 && chunk_bytes % 8 == 0;

  for (u64 row = 0; row < rows; ++row) {
    unsigned __int128 start = tensor.offset;
    bool inside = true;
    for (u64 i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
      const i64 at = by_rows ? origin[1 + row] : origin[i] + i64(rest % map.box[i]);
      inside &= at >= 0 && u64(at) < map.dims[i];
      start += inside ? (unsigned __int128)(at)*map.strides[i] : 0;
    }
    const i64 begin = std::max<i64>(first_byte, 0),
              end = inside ? std::min<i64>(first_byte + row_bytes / 16 * chunk_bytes, row_end) : 0;
    if (begin < end) {
      if (start + end > tensor.region->size)
        findings_.halt(Problem::OutOfBounds, {exec.site(tensor_role)}, tensor.region->at(start + end - 1));
      far.touch(u64(start) + begin, end - begin);
    }
    const u64 source = u64(start) + begin, target = tile.offset + row * row_bytes;
    if (plain && end - begin == row_bytes / 16 * chunk_bytes &&
        (tensor.region->unwritten.empty() || !any_set(&tensor.region->unwritten[source], u32(end - begin)))) {
      if (const u64 ahead = source + kRowsAhead * map.strides[1];
          row + kRowsAhead < rows && ahead < tensor.region->size)
        for (i64 at = 0; at < end - begin; at += 64) __builtin_prefetch(tensor.region->data + ahead + at);
      (chunk_bytes == 16 ? load_row<16> : load_row<8>)(map, tensor.region->data + source, *tile.region, u32(target));
      continue;
    }
    for (u32 chunk = 0; chunk < row_bytes / 16; ++chunk) {
      const u64 at = swizzled(u32(target) + 16 * chunk, map.swizzle_bytes, map.atom_bytes);
      if (at + 16 > tile.region->size)
        findings_.halt(Problem::OutOfBounds, {exec.site(Action::Copy)}, {RegionKind::Shared, i64(at)});
      const i64 from = first_byte + chunk * chunk_bytes,
                valid = from < 0 ? 0 : std::clamp<i64>(end - from, 0, chunk_bytes);
      if (valid && loads) move_bytes(exec, far, u64(start) + from, near, at, valid, nullptr);
      if (valid && !loads) move_bytes(exec, near, at, far, u64(start) + from, valid, reduction);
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
