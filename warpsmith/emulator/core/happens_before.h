// Happens-before: how threads come to know of each other's past, through fences, releases and acquires.
//
// What a thread knows is the Knowledge in its warp. Barriers, mbarriers and launches pass it on with the methods here.
#pragma once

#include "access.h"

namespace ws {

// All that must be remembered of a block after it has exited.
struct BlockInfo {
  const Launch* launch;
  u32 linear, cluster;  // `cluster` is the id of the cluster's first block
};

// The fences that stand between two proxies.
enum class Crossing : u8 { AsyncShared, AsyncGlobal, TensorMap };

// What the numbers in clocks and records stand for. All threads of a run share it.
struct Actors {
  using Fence = std::array<Clock, 3>;  // what it and its warp's earlier ones cover, by Crossing

  Actors() {
    blocks.append({});
    proxy_fences.append({});
  }
  AppendOnly<BlockInfo> blocks;  // from 1
  AppendOnly<Fence> proxy_fences;
  std::atomic<u32> mbarriers = 0;
};

class HappensBefore {
 public:
  HappensBefore(Clocks& clocks, Actors& actors) : clocks_(clocks), actors_(actors), blocks_(actors.blocks) {}

  // Gives the blocks their ids.
  void add_blocks(Cluster& cluster);
  const BlockInfo& block(u32 id) const { return blocks_[id]; }
  u32 add_mbarrier() { return ++actors_.mbarriers; }
  // The narrowest scope that holds both blocks.
  Scope distance(u32 a, u32 b) const {
    if (a == b) return Scope::Cta;
    if (blocks_[a].cluster == blocks_[b].cluster) return Scope::Cluster;
    return blocks_[a].launch->rank == blocks_[b].launch->rank ? Scope::Gpu : Scope::Sys;
  }

  // `clock`, and all that this agent of these lanes has done so far, or up to `time`.
  Clock with_lanes(Clock clock, Warp& warp, Mask lanes, Agent agent = Agent::Thread, u32 time = 0);
  // `clock`, and the copies that these lanes have waited for.
  Clock with_awaited(Clock clock, const Warp& warp, Mask lanes);
  // Adds all that these lanes know and have done, as their arrival at a barrier does.
  void gather(Knowledge& into, Warp& warp, Mask lanes);
  void learn(const Execution& exec, const Clock& clock);
  void learn(const Execution& exec, const Knowledge& knowledge);

  // A strong write leaves its releases with the location. If it `continues` a release sequence, the old ones stay.
  void publish(const Access& access, int lane, StrongCell& cell, bool continues);
  // A strong read picks up those that are meant for its scope.
  void observe(const Access& access, Mask lanes, const Releases& releases);
  // What the proxy fences that `clock` knows of cover.
  Clock behind_proxy_fences(const Clock& clock, Crossing crossing);

  void fence(const Execution& exec);
  void fence_proxies(const Execution& exec);
  void release_tensor_maps(const Execution& exec) { cross(exec, 1 << int(Crossing::TensorMap)); }
  void fence_mbarrier_inits(const Execution& exec);

 private:
  u64 domain(int level, u32 block) const;
  Clock with_runs(Clock clock, const Warp& warp, Mask lanes, Agent agent, u32 time);
  void cross(const Execution& exec, u32 crossings);

  Clocks& clocks_;
  Actors& actors_;
  const AppendOnly<BlockInfo>& blocks_;
  Counted<Releases> last_published_;
  u32 last_block_ = 0;  // whose relaxed write published it, with `last_released_`
  std::array<Clock, kScopes> last_released_;
};

}  // namespace ws
