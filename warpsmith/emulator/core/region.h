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
  kNew = 32,       // its addresses have held nothing else, so no SM can remember a tensor map at one
};

struct Region {
  Region() = default;
  Region(RegionKind kind, u8* data, u64 size, u32 flags) : kind(kind), flags(flags), data(data), size(size) {
    if (!has(kReadOnly)) pages.cover(size + 32);
    if (has(kUnwritten)) unwritten.assign(size, 1);
  }

  bool has(RegionFlag flag) const { return flags & flag; }
  bool is_buffer() const { return kind == RegionKind::Buffer; }
  Cursor cursor() { return {pages, is_buffer()}; }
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
  SpinLock strong;            // held during a strong access, so that its bytes and its history change together
  std::vector<u8> unwritten;  // a flag a byte; empty if all are defined
  i32 home = -1;              // the rank whose memory it is, if that is known
  std::vector<u64> members;   // of a multicast address: where each rank's copy starts
};

inline bool any_set(const u8* flags, u32 count) {
  auto in_steps = [&]<class T>(T any) {
    for (u32 at = 0; at < count; at += sizeof(T)) {
      T some;
      std::memcpy(&some, flags + at, sizeof(T));
      any |= some;
    }
    return any != 0;
  };
  using Wide = unsigned __int128;
  return count % 16 == 0 ? in_steps(Wide{}) : count % 4 == 0 ? in_steps(u32{}) : in_steps(u8{});
}

// These two use a constant size where they can, since a library call takes longer than the rest of an access.
inline void copy_bytes(u8* to, const u8* from, u32 count) {
  if (count == 16) std::memmove(to, from, 16);
  else std::memmove(to, from, count);
}

inline void clear_flags(u8* flags, u32 count) {
  if (count == 16) std::memset(flags, 0, 16);
  else if (count == 8) std::memset(flags, 0, 8);
  else if (count == 4) std::memset(flags, 0, 4);
  else std::memset(flags, 0, count);
}

// Rows of equal length at a fixed pitch in one buffer, which work outside the emulator reads or writes.
struct OutsideAccess {
  u32 launch;  // stands for that work in the order of launches
  u64 stream;
  const Region* region;
  bool writes;
  u64 start, bytes, pitch, rows;

  u64 end() const { return start + (rows - 1) * pitch + bytes; }
  bool overlaps(u64 offset, u64 size) const {
    if (offset >= end() || offset + size <= start) return false;
    if (offset <= start || rows == 1) return true;
    const u64 within = (offset - start) % pitch;
    return within < bytes || within + size > pitch;
  }
  Site site() const { return {launch, 0, 0, 0, nullptr, writes ? Action::Write : Action::Read}; }
};

}  // namespace ws
