#include "trace_flow.h"

namespace ws {
namespace {

// Calls `visit` with the offset and the length of each stretch of bytes that these lanes access.
template <class F>
void each_stretch(const Access& access, Mask lanes, F&& visit) {
  if (lanes != access.lanes) return each_lane(lanes, [&](int lane) { visit(access.offsets[lane], access.bytes); });
  for (const Run& run : access.pattern->runs()) visit(access.offsets[run.lane()], run.count * access.bytes);
}

}  // namespace

u32 Flow::add_write(const Execution& exec, bool leaves) {
  const Block& block = exec.block();
  const u32 cluster = block.cluster->blocks[0].linear;
  writes_.push_back({exec.launch().id, cluster, block.linear, exec.warp.index, exec.pc, leaves});
  return u32(writes_.size() - 1);
}

u32 Flow::add_link(const Link& link) {
  links_.push_back(link);
  return u32(links_.size() - 1);
}

void Flow::add_found(u32& link, u32 other) {
  if (!other) return;
  const u32 first = u32(ids_.size());
  for (const Writes& found : {links_[link].found, links_[other].found})
    for (u32 i = 0; i < found.count; ++i) ids_.push_back(u32(ids_[found.first + i]));
  link = add_link({links_[link].write, {first, u32(ids_.size()) - first}});
}

u32* Flow::word(const Access& access, u64 offset, bool make) {
  const u64 region = access.owner ? u64{1} << 63 | u64(access.owner->id) << 16 : u64(access.region.buffer) << 40;
  if (const u64 key = region | offset / 4 >> kPageShift; key != last_key_ || (make && !last_page_)) {
    const auto found = make ? pages_.try_emplace(key).first : pages_.find(key);
    last_key_ = key;
    last_page_ = found == pages_.end() ? nullptr : &found->second;
  }
  return last_page_ ? &(*last_page_)[offset / 4 % (1 << kPageShift)] : nullptr;
}

template <class F>
void Flow::each_page(const Access& access, u64 offset, u64 bytes, bool make, F&& visit) {
  for (u64 at = offset / 4, end = (offset + bytes + 3) / 4, stop; at < end; at = stop) {
    stop = std::min(end, (at | ((1 << kPageShift) - 1)) + 1);
    if (u32* first = word(access, 4 * at, make)) visit(std::span(first, stop - at));
  }
}

Flow::Writes Flow::found_by(const Access& access, Mask lanes) {
  Writes found{u32(ids_.size()), 0};
  u32 highest = 0;
  u32 last = 0;
  auto find = [&](std::span<const u32> words) {
    for (const u32 write : words) {
      if (std::exchange(last, write) == write || !write) continue;
      if (write <= highest && std::find(ids_.begin() + found.first, ids_.end(), write) != ids_.end()) continue;
      ids_.push_back(write), ++found.count;
      highest = std::max(highest, write);
    }
  };
  each_stretch(access, lanes, [&](u64 offset, u64 bytes) { each_page(access, offset, bytes, false, find); });
  return found;
}

void Flow::mark(const Access& access, Mask lanes, u32 write) {
  if (access.in.op == Op::Atomic && !writes_[write].built_on.count) {
    Write& own = writes_[write];
    own.built_on = found_by(access, lanes);
    for (const u32 id : ids(own.built_on))
      writes_[id].followed |= writes_[id].launch == own.launch && writes_[id].pc == own.pc;
  }
  each_stretch(access, lanes, [&](u64 offset, u64 bytes) { mark_range(access, offset, bytes, write); });
}

void Flow::mark_range(const Access& access, u64 offset, u64 bytes, u32 write) {
  each_page(access, offset, bytes, true, [&](std::span<u32> words) { std::ranges::fill(words, write); });
}

}  // namespace ws
