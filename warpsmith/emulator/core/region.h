// A stretch of emulated memory: its bytes, which of them nothing wrote, and their history.
#pragma once

#include <cstring>

#include "findings.h"
#include "shadow.h"

namespace ws {

enum RegionFlag : u32 {
  kReadOnly = 1,   // needs no history
  kUnwritten = 2,  // starts with no defined contents
  kProduced = 4,   // the work before the first launch may still be using it
  kScratch = 8,    // may hold copies of unwritten values
  kSettled = 16,   // with kProduced: that work only reads it
};

struct Region {
  Region() = default;
  Region(RegionKind kind, u8* data, u64 size, u32 flags) : kind(kind), flags(flags), data(data), size(size) {
    if (!has(kReadOnly)) pages.cover(size + 32);
    if (has(kUnwritten)) unwritten.assign(size, 1);
  }

  bool has(RegionFlag flag) const { return flags & flag; }
  bool is_buffer() const { return kind == RegionKind::Buffer; }
  Where at(u64 offset) const { return {kind, i64(offset), buffer}; }
  // Added to an offset, it gives the place in `pages`. So an aligned access never lies on two of them.
  u64 skew() const { return lead % 32; }

  RegionKind kind = RegionKind::Nowhere;
  u32 buffer = 0;  // a buffer's index
  u32 flags = 0;
  u8* data = nullptr;
  u64 size = 0;
  u64 lead = 0;           // where in its window a buffer starts
  std::vector<u64> runs;  // of a sparse buffer, in order: where each stretch that holds data starts
  u64 run_bytes = 0;
  Pages pages;
  std::vector<u8> unwritten;  // a flag a byte; empty if all are defined
  i32 home = -1;              // the rank whose memory it is, if that is known
  std::vector<u64> members;   // of a multicast address: where each rank's copy starts
};

inline bool any_set(const u8* flags, u32 count) {
  u32 any = 0;
  if (count % 4) return std::any_of(flags, flags + count, [](u8 flag) { return flag; });
  for (u32 word; count; count -= 4, flags += 4) any |= (std::memcpy(&word, flags, 4), word);
  return any;
}

}  // namespace ws
