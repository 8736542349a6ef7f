// How the lanes of an access lie in memory, as runs of adjacent elements. A kernel has few such patterns, so each is
// worked out once, and the checks then take a run at a time.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "lanes.h"

namespace ws {

// The lanes `lanes << i * step` access its element i.
struct Run {
  Mask lanes;
  u8 count, step;

  int lane() const { return first_lane(lanes); }
  Mask lanes_at(u32 element) const { return lanes << element * step; }
};

struct alignas(32) Distances {
  i64 v[kLanes];  // of each lane's address from the first lane's; 0 in idle lanes
};

struct Pattern {
  Distances distances;
  Mask lanes = 0;
  u32 bytes = 0;
  i64 lowest, highest;  // of the distances
  u64 all_bits;         // those that any distance has
  Mask leaders;         // the first lane at each element
  u32 run_count;
  std::array<Run, kLanes> run_list;

  std::span<const Run> runs() const { return {run_list.data(), run_count}; }
  bool distinct() const { return leaders == lanes; }
};

class Patterns {
 public:
  // The result stands until the next call.
  const Pattern& find(const Distances& distances, Mask lanes, u32 bytes) {
    const i64* d = distances.v;
    const u64 key = u64(d[1]) + 3 * u64(d[2]) + 9 * u64(d[4]) + 27 * u64(d[8]) + 81 * u64(d[16]) + 243 * u64(d[31]) +
                    (u64(lanes) << 24) + bytes;
    Pattern& pattern = recent_[key * 0x9E3779B97F4A7C15ull >> 56];
    Words differs{};
    for (int lane = 0; lane < kLanes; lane += 4) differs |= words_at(pattern.distances.v + lane) ^ words_at(d + lane);
    if (any(differs) || pattern.lanes != lanes || pattern.bytes != bytes) [[unlikely]]
      work_out(pattern, distances, lanes, bytes);
    return pattern;
  }

 private:
  static void work_out(Pattern& pattern, const Distances& distances, Mask lanes, u32 bytes);

  std::vector<Pattern> recent_{256};
};

}  // namespace ws
