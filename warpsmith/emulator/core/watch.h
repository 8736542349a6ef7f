// Lets a poll sleep until the very bytes that it read have changed. To try it again at every change of memory would
// take a large part of a run of many ranks.
#pragma once

#include <vector>

#include "region.h"

namespace ws {

// What a warp read in its last round of a loop that only polls. Such a round gives the same result on the same bytes.
class Watch {
 public:
  void begin(Mask lanes) { lanes_ = lanes, asleep_ = 0, hash_ = 0, stretches_.clear(); }
  // Of a load, while no other thread can write the bytes. Buffers outlive every warp.
  void add(Mask lanes, const Region& region, u64 offset, u32 bytes) {
    if (lanes != lanes_ || !region.is_buffer()) lanes_ = 0;
    else hash_ = hashed(hash_, stretches_.emplace_back(region.data + offset, bytes));
  }
  // The lanes sleep, if they all made the whole round.
  bool end(u32 loop, Mask lanes) {
    loop_ = loop;
    asleep_ = lanes & ~std::exchange(lanes_, 0) ? 0 : lanes;
    return asleep_;
  }

  bool unchanged_for(u32 loop, Mask lanes) const {
    if (loop != loop_ || lanes != asleep_) return false;
    u64 hash = 0;
    for (const Stretch& stretch : stretches_) hash = hashed(hash, stretch);
    return hash == hash_;
  }

 private:
  using Stretch = std::span<const u8>;

  static u64 hashed(u64 hash, Stretch bytes) {
    u64 sums[4] = {hash, 1, 2, 3}, words[4];
    auto absorb = [&] {
      for (int i = 0; i < 4; ++i) sums[i] = absorbed(sums[i], words[i]);
    };
    for (; bytes.size() >= sizeof words; bytes = bytes.subspan(sizeof words))
      std::memcpy(words, bytes.data(), sizeof words), absorb();
    if (!bytes.empty()) std::memset(words, 0, sizeof words), std::memcpy(words, bytes.data(), bytes.size()), absorb();
    return mix(mix(mix(mix(sums[0]) + sums[1]) + sums[2]) + sums[3]);
  }

  Mask lanes_ = 0, asleep_ = 0;
  u32 loop_ = 0;
  u64 hash_ = 0;
  std::vector<Stretch> stretches_;
};

}  // namespace ws
