#include "load_store.h"

#include "forms.h"

namespace ws {
namespace {

template <class T>
T peek(const u8* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T>
void load_piece(const u8* data, const u64* offsets, Lanes& to) {
  auto at = [&](int lane) { return u32(peek<T>(data + offsets[lane])); };
  for (int i = 0; i < kLanes; i += 8)
    to.set(i, Words{at(i), at(i + 1), at(i + 2), at(i + 3), at(i + 4), at(i + 5), at(i + 6), at(i + 7)});
}

// Idle lanes get the first lane's values.
void load_pieces(const Access& access, Lanes* const* pieces) {
  const Instr& in = access.in;
  const u8* data = access.region.data;
  const u64* offsets = access.offsets;
  if (in.width == 4 && in.count >= 4) {
    for (int first = 0; first < in.count; first += 4, data += 16) {
      Lanes* const to[4] = {pieces[first], pieces[first + 1], pieces[first + 2], pieces[first + 3]};
      for (int lane = 0; lane < kLanes; lane += 8) {
        Words rows[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) rows[i] = two_quads(data + offsets[lane + i], data + offsets[lane + i + 4]);
        transpose_quads(rows);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) to[i]->set(lane, rows[i]);
      }
    }
    return;
  }
  const auto load = in.width == 4   ? load_piece<u32>
                    : in.width == 2 ? (in.has(Flag::Signed) ? load_piece<i16> : load_piece<u16>)
                                    : (in.has(Flag::Signed) ? load_piece<i8> : load_piece<u8>);
  for (int piece = 0; piece < in.count; ++piece) load(data + piece * in.width, offsets, *pieces[piece]);
}

// Returns the lanes that changed nothing.
template <class T>
Mask store_piece(u8* data, const u64* offsets, Mask lanes, const Lanes& values) {
  Mask same = 0;
  each_lane(lanes, [&](int lane) {
    const T value = T(values[lane]);
    same |= Mask(peek<T>(data + offsets[lane]) == value) << lane;
    std::memcpy(data + offsets[lane], &value, sizeof(T));
  });
  return same;
}

Mask store_pieces(const Access& access, int operand) {
  const Instr& in = access.in;
  u8* data = access.region.data;
  Mask same = access.lanes;
  if (in.width == 4 && in.count >= 4 && access.lanes == kAllLanes && access.pattern->distinct()) {
    Lanes old[8], differs{};
    load_pieces(access, std::array{old, old + 1, old + 2, old + 3, old + 4, old + 5, old + 6, old + 7}.data());
    for (int first = 0; first < in.count; first += 4, data += 16) {
      const Lanes* pieces[4];
      for (int i = 0; i < 4; ++i) pieces[i] = &access.source(operand + first + i);
      for (int i = 0; i < 4; ++i)
        for (int lane = 0; lane < kLanes; ++lane) differs[lane] |= old[first + i][lane] ^ pieces[i]->v[lane];
      for (int lane = 0; lane < kLanes; lane += 8) {
        Words rows[4];
        u8* at[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) at[i] = data + access.offsets[lane + i];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) rows[i] = pieces[i]->eight(lane);
        transpose_quads(rows);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Quad low = __builtin_shufflevector(rows[i], rows[i], 0, 1, 2, 3);
          const Quad high = __builtin_shufflevector(rows[i], rows[i], 4, 5, 6, 7);
          std::memcpy(at[i], &low, 16);
          std::memcpy(at[i + 4], &high, 16);
        }
      }
    }
    return lanes_where([&](int lane) { return !differs[lane]; });
  }
  const auto store = in.width == 4 ? store_piece<u32> : in.width == 2 ? store_piece<u16> : store_piece<u8>;
  for (int piece = 0; piece < in.count; ++piece)
    same &= store(data + piece * in.width, access.offsets, access.lanes, access.source(operand + piece));
  return same;
}

template <class T>
Mask flagged_lanes(const Access& access) {
  const u8* flags = access.region.unwritten.data();
  Mask lanes = 0;
  for (u32 at = 0; at < access.bytes; at += sizeof(T))
    each_lane(access.lanes, [&](int lane) { lanes |= Mask(peek<T>(flags + access.offsets[lane] + at) != 0) << lane; });
  return lanes;
}

// The lanes that touch a byte which nothing wrote.
Mask unwritten_lanes(const Access& access) {
  if (access.region.unwritten.empty()) return 0;
  auto flagged = [&](const Run& run) {
    return any_set(&access.region.unwritten[access.offsets[run.lane()]], run.count * access.bytes);
  };
  if (std::ranges::none_of(access.pattern->runs(), flagged)) return 0;
  return access.bytes >= 16  ? flagged_lanes<unsigned __int128>(access)
         : access.bytes == 8 ? flagged_lanes<u64>(access)
         : access.bytes == 4 ? flagged_lanes<u32>(access)
                             : flagged_lanes<u8>(access);
}

}  // namespace

// Kernels read each parameter at a fixed address, and nothing writes one.
bool LoadStore::load_parameter(const Execution& exec) {
  const Instr& in = exec.in;
  if (in.space != Space::Param || in.s[0] >= 0 || in.width != 4) return false;
  const Region& parameters = exec.launch().param_region;
  const u64 offset = u32(exec.source(0)[0] + in.offset);
  if (offset + in.bytes() > parameters.size || offset % in.bytes()) return false;
  for (int piece = 0; piece < in.count; ++piece) {
    Lanes value;
    std::ranges::fill(value.v, peek<u32>(parameters.data + offset + 4 * piece));
    exec.warp.write(in.d[piece], exec.lanes, value);
  }
  return true;
}

void LoadStore::load(const Execution& exec) {
  if (load_parameter(exec)) return;
  const Instr& in = exec.in;
  if (in.strong()) exec.warp.poll = exec.pc;
  if (in.has(Flag::FirstWatched)) exec.warp.watch.begin(exec.lanes);
  const Request request{Action::Read, in.space, in.bytes(), in.offset};
  memory_.resolve(exec, request, [&](const Access& access) {
    Warp& warp = exec.warp;
    if (in.has(Flag::Watched))
      for (const Run& run : access.pattern->runs())
        warp.watch.add(access.lanes, access.region, access.offsets[run.lane()], run.count * access.bytes);
    const bool in_place = access.lanes == kAllLanes;
    Lanes staged[8], *pieces[8];
    for (int i = 0; i < in.count; ++i) pieces[i] = in_place ? &warp.registers[in.d[i]] : &staged[i];
    load_pieces(access, pieces);
    memory_.check_reads(access);
    for (int i = 0; i < in.count && !in_place; ++i) warp.set_value(in.d[i], access.lanes, staged[i]);
    const Mask unwritten = unwritten_lanes(access);
    for (int i = 0; i < in.count && (unwritten || warp.tainted_slots); ++i) {
      Taint taint{{}, exec.pc};
      each_lane(unwritten, [&](int lane) {
        const u8* flags = &access.region.unwritten[access.offsets[lane] + i * in.width];
        for (int byte = 0; byte < in.width; ++byte) taint.bytes[byte] |= Mask(flags[byte]) << lane;
      });
      warp.set_taint(in.d[i], access.lanes, taint);
    }
  });
}

void LoadStore::store(const Execution& exec) {
  if (exec.in.has(Flag::Multimem)) write_copies(exec, &LoadStore::store_at);
  else store_at(exec, exec.in.offset);
}

void LoadStore::store_at(const Execution& exec, i64 displacement) {
  const Instr& in = exec.in;
  const Request request{Action::Write, in.space, in.bytes(), displacement};
  memory_.resolve(exec, request, [&](const Access& access) { write(access); });
}

void LoadStore::write(const Access& access) {
  Mask same = store_pieces(access, 2);
  if (same) same &= ~(unwritten_lanes(access) & access.pattern->leaders);
  if (u8* flags = access.region.unwritten.data())
    for (const Run& run : access.pattern->runs())
      clear_flags(flags + access.offsets[run.lane()], run.count * access.bytes);
  memory_.check_writes(access, same);
  memory_.note_change(same != access.lanes);
  if (access.warp.tainted_slots) store_taint(access);
}

// Copying an unwritten value is harmless until it reaches a result.
void LoadStore::store_taint(const Access& access) {
  const Instr& in = access.in;
  Region& region = access.region;
  const bool carries = region.has(kScratch) && !region.unwritten.empty();
  for (int piece = 0; piece < in.count; ++piece) {
    const Slot slot = in.s[2 + piece];
    if (!carries) require_written(findings_, access, slot, Action::StoreOf, in.width);
    for (int byte = 0; byte < in.width && carries && slot >= 0; ++byte)
      each_lane(access.warp.taints[slot].bytes[byte] & access.lanes,
                [&](int lane) { region.unwritten[access.offsets[lane] + piece * in.width + byte] = 1; });
  }
}

void LoadStore::atomic(const Execution& exec) {
  if (exec.in.has(Flag::Multimem)) write_copies(exec, &LoadStore::atomic_at);
  else atomic_at(exec, exec.in.offset);
}

void LoadStore::atomic_at(const Execution& exec, i64 displacement) {
  const Instr& in = exec.in;
  const AtomicForm& form = atomic_forms()[in.form];
  const int words = in.width == 8 ? 2 : 1;
  for (int i = 2; i < in.ns; ++i)
    require_written(findings_, exec, in.s[i], Action::AtomicWith, std::min<int>(in.width, 4));
  auto operand = [&](int index, int lane) {
    const Slot* slots = &in.s[2 + index * words];
    return exec.warp.read(slots[0])[lane] | (words == 2 ? u64(exec.warp.read(slots[1])[lane]) << 32 : 0);
  };
  Lanes results[8];
  if (in.nd) exec.warp.poll = exec.pc;
  const Request request{Action::Write, in.space, in.bytes(), displacement};
  memory_.resolve(exec, request, [&](const Access& access) {
    Region& region = access.region;
    Mask changed = 0;
    each_lane(access.lanes, [&](int lane) {
      const u64 offset = access.offsets[lane];
      if (!region.unwritten.empty() && any_set(&region.unwritten[offset], in.bytes())) {
        if (form.op != AtomicOp::Exch)
          findings_.report(Problem::Unwritten, {exec.site(bit(lane), Action::AtomicOn)}, region.at(offset));
        std::memset(&region.unwritten[offset], 0, in.bytes());
      }
      memory_.check_atomic(access, lane);
      for (int i = 0; i < in.count; ++i) {
        u64 old = 0;
        std::memcpy(&old, region.data + offset + i * in.width, in.width);
        const u64 updated = form.apply(old, operand(i, lane), form.operands() == 2 ? operand(in.count + i, lane) : 0);
        changed |= Mask(std::memcmp(&old, &updated, in.width) != 0) << lane;
        std::memcpy(region.data + offset + i * in.width, &updated, in.width);
        for (int word = 0; word < words; ++word) results[i * words + word][lane] = u32(old >> 32 * word);
      }
    });
    memory_.note_change(changed);
    tracer_.record_change(access, changed);
  });
  for (int i = 0; i < in.nd; ++i) {
    exec.warp.write(in.d[i], exec.lanes, results[i]);
  }
}

}  // namespace ws
