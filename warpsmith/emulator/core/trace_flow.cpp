#include "trace_flow.h"

namespace ws {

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

Flow::Writes Flow::found_by(const Access& access, Mask lanes) {
  Writes found{u32(ids_.size()), 0};
  u32 highest = 0;
  each_lane(lanes, [&](int lane) {
    for (u32 at = 0; at < access.bytes; at += 4) {
      const u32* write = word(access, access.offsets[lane] + at, false);
      if (!write || !*write || (found.count && ids_.back() == *write)) continue;
      if (*write <= highest && std::find(ids_.begin() + found.first, ids_.end(), *write) != ids_.end()) continue;
      ids_.push_back(*write), ++found.count;
      highest = std::max(highest, *write);
    }
  });
  return found;
}

void Flow::mark(const Access& access, Mask lanes, u32 write) {
  if (access.in.op == Op::Atomic && !writes_[write].built_on.count) {
    Write& own = writes_[write];
    own.built_on = found_by(access, lanes);
    for (const u32 id : ids(own.built_on))
      writes_[id].followed |= writes_[id].launch == own.launch && writes_[id].pc == own.pc;
  }
  each_lane(lanes, [&](int lane) { mark_range(access, access.offsets[lane], access.bytes, write); });
}

void Flow::mark_range(const Access& access, u64 offset, u64 bytes, u32 write) {
  for (u64 at = 0; at < bytes; at += 4) *word(access, offset + at, true) = write;
}

}  // namespace ws
