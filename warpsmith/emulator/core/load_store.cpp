#include "load_store.h"

#include <optional>

#include "forms.h"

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

void LoadStore::load(const Execution& exec) {
  const Instr& in = exec.in;
  Lanes pieces[8];
  std::optional<std::array<Taint, 8>> taints;
  if (in.strong()) exec.warp.poll = exec.pc;
  const Request request{Action::Read, in.space, in.bytes(), in.offset};
  memory_.resolve(exec, request, [&](const Access& access) {
    const Region& region = access.region;
    memory_.check_reads(access);
    const auto move = in.width == 4   ? scatter<u32>
                      : in.width == 2 ? (in.has(Flag::Signed) ? scatter<i16> : scatter<u16>)
                                      : (in.has(Flag::Signed) ? scatter<i8> : scatter<u8>);
    for (int piece = 0; piece < in.count; ++piece)
      move(region.data, access.offsets, access.lanes, piece, pieces[piece]);
    if (region.unwritten.empty()) return;
    each_lane(access.lanes, [&](int lane) {
      const u8* flags = &region.unwritten[access.offsets[lane]];
      if (!any_set(flags, in.bytes())) return;
      if (!taints) taints.emplace();
      for (u32 i = 0; i < in.bytes(); ++i) (*taints)[i / in.width].bytes[i % in.width] |= Mask(flags[i]) << lane;
    });
  });
  for (int piece = 0; piece < in.count; ++piece) {
    exec.warp.write(in.d[piece], exec.lanes, pieces[piece], taints ? Taint{(*taints)[piece].bytes, exec.pc} : Taint{});
  }
}

void LoadStore::store(const Execution& exec) {
  if (exec.in.has(Flag::Multimem)) write_copies(exec, &LoadStore::store_at);
  else store_at(exec, exec.in.offset);
}

void LoadStore::store_at(const Execution& exec, i64 displacement) {
  const Instr& in = exec.in;
  const Request request{Action::Write, in.space, in.bytes(), displacement};
  memory_.resolve(exec, request, [&](const Access& access) {
    Region& region = access.region;
    const Lanes* pieces[8];
    for (int piece = 0; piece < in.count; ++piece) pieces[piece] = &exec.source(2 + piece);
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
      memory_.check_write(access, lane, same);
    });
    memory_.note_change(changed);
    store_taint(access);
  });
}

// Copying an unwritten value is harmless until it reaches a result.
void LoadStore::store_taint(const Access& access) {
  const Instr& in = access.in;
  Region& region = access.region;
  const bool carries = region.has(kScratch) && !region.unwritten.empty();
  if (!region.unwritten.empty())
    each_lane(access.lanes, [&](int lane) { std::memset(&region.unwritten[access.offsets[lane]], 0, in.bytes()); });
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
      memory_.check_write(access, lane, false, true);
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
