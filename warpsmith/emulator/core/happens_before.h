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

class HappensBefore {
 public:
  explicit HappensBefore(Clocks& clocks) : clocks_(clocks) {}

  // Gives the block its id. The blocks of a cluster come in the order of their ranks.
  void add_block(Block& block);
  const BlockInfo& block(u32 id) const { return blocks_[id]; }
  // The narrowest scope that holds both blocks.
  Scope distance(u32 a, u32 b) const {
    if (a == b) return Scope::Cta;
    if (blocks_[a].cluster == blocks_[b].cluster) return Scope::Cluster;
    return blocks_[a].launch->rank == blocks_[b].launch->rank ? Scope::Gpu : Scope::Sys;
  }

  // `clock`, and all that this agent of these lanes has done so far, or up to `time`.
  Clock with_lanes(const Clock& clock, Warp& warp, Mask lanes, Agent agent = Agent::Thread, u32 time = 0);
  // Adds all that these lanes know and have done, as their arrival at a barrier does.
  void gather(Knowledge& into, Warp& warp, Mask lanes);
  void learn(const Execution& exec, const Clock& clock);
  void learn(const Execution& exec, const Knowledge& knowledge);

  // A strong write leaves its releases with the location. If it `continues` a release sequence, the old ones stay.
  void publish(const Access& access, int lane, StrongCell& cell, bool continues);
  // A strong read picks up those that are meant for its scope.
  void observe(const Access& access, Mask lanes, const Releases& releases);
  // What the proxy fences that `clock` knows of cover, in this region's state space.
  Clock behind_proxy_fences(const Clock& clock, const Region& region);

  void fence(const Execution& exec);
  void fence_proxies(const Execution& exec);
  void fence_mbarrier_inits(const Execution& exec);

 private:
  u64 domain(int level, u32 block) const;

  Clocks& clocks_;
  std::vector<BlockInfo> blocks_{1};  // by id, from 1
  std::shared_ptr<Releases> last_published_;
  // What each proxy fence covers, in shared and in global memory.
  std::array<std::vector<Clock>, 2> fenced_{std::vector<Clock>(1), std::vector<Clock>(1)};
};

}  // namespace ws
