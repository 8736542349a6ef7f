#include "buffers.h"

#include <stdexcept>

namespace ws {

void Buffers::add(u64 address, u8* data, u64 size, u32 flags, i32 home) {
  const u64 window = address >> kWindowShift, lead = address - (window << kWindowShift);
  if (!window || window >= kSharedWindow) throw std::invalid_argument("too many buffers");
  if (in(window) || lead % 16 || (lead | size | (lead + size)) >> (kWindowShift - 1))
    throw std::invalid_argument("a buffer does not fit its window");
  by_window_.resize(std::max<size_t>(by_window_.size(), window + 1));
  Region& buffer = *(by_window_[window] = std::make_unique<Region>(RegionKind::Buffer, data, size, flags));
  buffer.buffer = u32(window - 1);
  buffer.home = home;
  buffer.lead = lead;
}

Region& Buffers::at(u64 address) const {
  if (Region* buffer = in(address >> kWindowShift)) return *buffer;
  throw std::invalid_argument("the address is in no buffer");
}

void Buffers::set_runs(u64 address, std::vector<u64> runs, u64 bytes) {
  Region& buffer = at(address);
  std::ranges::sort(runs);
  buffer.runs = std::move(runs);
  buffer.run_bytes = bytes;
}

void Buffers::add_multicast(u64 address, std::vector<u64> members, u64 size) {
  if (members.empty()) throw std::invalid_argument("a multicast address needs members");
  add(address, nullptr, size, kReadOnly, -1);
  at(address).members = std::move(members);
}

}  // namespace ws
