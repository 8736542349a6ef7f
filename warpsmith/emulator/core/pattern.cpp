#include "pattern.h"

#include <algorithm>

namespace ws {

[[gnu::noinline]] void Patterns::work_out(Pattern& pattern, const Distances& distances, Mask lanes, u32 bytes) {
  pattern.distances = distances;
  pattern.lanes = lanes;
  pattern.bytes = bytes;
  pattern.lowest = pattern.highest = pattern.all_bits = pattern.leaders = pattern.run_count = 0;
  const i64* d = distances.v;
  u64 falls = 0;  // its top bit, if any lane's distance is not above that of the lane before
  for (int lane = 0; lane < kLanes; ++lane) {
    pattern.lowest = std::min(pattern.lowest, d[lane]);
    pattern.highest = std::max(pattern.highest, d[lane]);
    pattern.all_bits |= d[lane];
    if (lane) falls |= u64(d[lane]) - u64(d[lane - 1]) - 1;
  }
  const bool rising = !(falls >> 63) && u64(pattern.highest) - u64(pattern.lowest) < u64{1} << 63;

  Run* run = nullptr;
  for (Mask rest = lanes; rest;) {
    const int lane = first_lane(rest);
    const Mask some = rising ? bit(lane) : rest & lanes_where([&](int other) { return d[other] == d[lane]; });
    rest &= ~some;
    pattern.leaders |= bit(lane);
    const int step = !run ? 0 : run->count == 1 ? lane - run->lane() : run->step;
    if (run && u64(d[lane]) - u64(d[run->lane()]) == u64(run->count) * bytes &&
        u64(run->lanes) << run->count * step == some)
      run->step = u8(step), ++run->count;
    else *(run = &pattern.run_list[pattern.run_count++]) = {some, 1, 0};
  }
}

}  // namespace ws
