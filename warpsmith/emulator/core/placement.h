// Which blocks are on which SM of one GPU. A block is whole on an SM, and a cluster's blocks are on different SMs of
// one GPC. Cards of one model differ in the sizes of their GPCs, so a cluster starts only when it fits in each of the
// plausible layouts.
#pragma once

#include "state.h"

namespace ws {

using Layout = std::vector<u32>;  // the SMs of each GPC

// What one block of a launch asks of an SM.
struct Needs {
  Footprint footprint{};
  u32 warps = 0;
  u32 local_bytes = 0;  // of a thread
  bool permit = false;  // to allocate tensor memory

  static Needs of(const LaunchConfig& launch) {
    return {launch.footprint, u32(volume(launch.block) + kLanes - 1) / kLanes, launch.kernel->local_bytes,
            launch.kernel->has(Op::TensorAlloc)};
  }
};

class Placement {
 public:
  static constexpr u32 kColumnsAGroup = 32;  // of tensor memory

  explicit Placement(const std::vector<Layout>& layouts);

  u32 sms() const { return u32(columns_.size()); }
  // Cluster::sms for a new cluster of this many blocks. Empty if there is no room.
  std::vector<u16> find_room(const Needs& needs, u32 blocks) const;
  // `sms` has those of one or more blocks, for each layout in turn.
  void enter(const Needs& needs, std::span<const u16> sms) { count(needs, sms, 1); }
  void leave(const Needs& needs, std::span<const u16> sms) { count(needs, sms, -1); }
  u32 warps(u32 sm) const { return cards_[0].sms[sm].warps; }
  u32 carveout(u32 sm) const { return cards_[0].sms[sm].carveout; }

  // These are thread-safe.

  // The first of `count` columns of tensor memory that are free on both SMs, which may be the same.
  std::optional<u32> take_columns(u32 sm, u32 other, u32 count);
  void free_columns(u32 sm, u32 first, u32 count);
  // Until a block gives up its permit to allocate tensor memory, no other that needs one starts on its SM.
  void return_permit(std::span<const u16> sms, u32 cluster_rank);

 private:
  struct Sm {
    u32 blocks = 0, warps = 0, registers = 0, shared_bytes = 0, carveout = 0;
    bool permit_taken = false;

    bool has_room(const Needs& needs) const;
  };
  struct Card {
    Layout gpcs;
    std::vector<Sm> sms;
  };

  void count(const Needs& needs, std::span<const u16> sms, int sign);

  std::vector<Card> cards_;
  std::vector<u32> columns_;  // by SM of the first layout: a bit for each group that is taken
  SpinLock lock_;
};

}  // namespace ws
