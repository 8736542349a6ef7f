#include "load_store.h"

#include "forms.h"

namespace ws {
namespace {

using Quad = u32 __attribute__((vector_size(16)));

// Turns four lanes' rows of four words into four words' rows of four lanes, or back.
void transpose(Quad (&rows)[4]) {
  const Quad a = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Quad b = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Quad c = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quad d = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = __builtin_shufflevector(a, c, 0, 1, 4, 5);
  rows[1] = __builtin_shufflevector(a, c, 2, 3, 6, 7);
  rows[2] = __builtin_shufflevector(b, d, 0, 1, 4, 5);
  rows[3] = __builtin_shufflevector(b, d, 2, 3, 6, 7);
}

template <class T>
T peek(const u8* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T>
void load_piece(const u8* data, const u64* offsets, Mask lanes, Lanes& to) {
  if (lanes != kAllLanes) return each_lane(lanes, [&](int lane) { to[lane] = u32(peek<T>(data + offsets[lane])); });
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = u32(peek<T>(data + offsets[lane]));
}

void load_pieces(const Access& access, Lanes* pieces) {
  const Instr& in = access.in;
  const u8* data = access.region.data;
  if (in.width == 4 && in.count >= 4 && access.lanes == kAllLanes) {
    for (int first = 0; first < in.count; first += 4)
      for (int lane = 0; lane < kLanes; lane += 4) {
        Quad rows[4];
        for (int i = 0; i < 4; ++i) rows[i] = peek<Quad>(data + access.offsets[lane + i] + 4 * first);
        transpose(rows);
        for (int i = 0; i < 4; ++i) std::memcpy(&pieces[first + i][lane], &rows[i], 16);
      }
    return;
  }
  const auto load = in.width == 4   ? load_piece<u32>
                    : in.width == 2 ? (in.has(Flag::Signed) ? load_piece<i16> : load_piece<u16>)
                                    : (in.has(Flag::Signed) ? load_piece<i8> : load_piece<u8>);
  for (int piece = 0; piece < in.count; ++piece)
    load(data + piece * in.width, access.offsets, access.lanes, pieces[piece]);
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
  if (in.width == 4 && in.count >= 4 && access.lanes == kAllLanes) {
    for (int first = 0; first < in.count; first += 4) {
      const Lanes* pieces[4];
      for (int i = 0; i < 4; ++i) pieces[i] = &access.source(operand + first + i);
      for (int lane = 0; lane < kLanes; lane += 4) {
        Quad rows[4];
        for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], &pieces[i]->v[lane], 16);
        transpose(rows);
        for (int i = 0; i < 4; ++i) {
          u8* at = data + access.offsets[lane + i] + 4 * first;
          same &= ~(Mask(peek<unsigned __int128>(at) != std::bit_cast<unsigned __int128>(rows[i])) << (lane + i));
          std::memcpy(at, &rows[i], 16);
        }
      }
    }
    return same;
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
  if (access.dense && access.lanes == kAllLanes &&
      !any_set(&access.region.unwritten[access.offsets[0]], kLanes * access.bytes))
    return 0;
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
  Lanes pieces[8];
  std::unique_ptr<Taint[]> taints;
  if (in.strong()) exec.warp.poll = exec.pc;
  const Request request{Action::Read, in.space, in.bytes(), in.offset};
  memory_.resolve(exec, request, [&](const Access& access) {
    load_pieces(access, pieces);
    memory_.check_reads(access);
    each_lane(unwritten_lanes(access), [&](int lane) {
      const u8* flags = &access.region.unwritten[access.offsets[lane]];
      if (!taints) taints = std::make_unique<Taint[]>(8);
      for (u32 i = 0; i < in.bytes(); ++i) taints[i / in.width].bytes[i % in.width] |= Mask(flags[i]) << lane;
    });
  });
  for (int piece = 0; piece < in.count; ++piece) {
    exec.warp.write(in.d[piece], exec.lanes, pieces[piece], taints ? Taint{taints[piece].bytes, exec.pc} : Taint{});
  }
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
  const Mask fresh = unwritten_lanes(access);
  Mask same = store_pieces(access, 2), first_writers = 0;
  each_lane(fresh, [&](int lane) {
    u8* flags = &access.region.unwritten[access.offsets[lane]];
    first_writers |= Mask(access.ascending || any_set(flags, access.bytes)) << lane;
    clear_flags(flags, access.bytes);
  });
  same &= ~first_writers;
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
        memory_.note_change(std::memcmp(&old, &updated, in.width) != 0);
        std::memcpy(region.data + offset + i * in.width, &updated, in.width);
        for (int word = 0; word < words; ++word) results[i * words + word][lane] = u32(old >> 32 * word);
      }
    });
  });
  for (int i = 0; i < in.nd; ++i) {
    exec.warp.write(in.d[i], exec.lanes, results[i]);
  }
}

}  // namespace ws
