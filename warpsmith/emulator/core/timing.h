// The timing model: replays recordings on every SM of a simulated GPU, side by side as their streams and PDL allow.
#pragma once

#include "timing_launches.h"

namespace ws::timing {

class Simulation {
 public:
  struct Share {
    Cause cause;
    Origin origin;
    double cycles;
  };

  // Only with `profiles` does it keep critical paths.
  Simulation(const Constants& constants, Layout layout, bool profiles);

  Simulation(const Simulation&) = delete;

  // Returns its number. The buffers in `warm` stay in the L2. Writes of the launches that are never added have landed.
  u32 add_call(const Recording& recording, std::span<const u32> warm);
  // These return the launch's number.
  u32 add_launch(u32 call, u32 launch, Running::Order order);
  u32 add_assumed(Running::Assumed assumed, Running::Order order);

  // Until that launch has ended. No launch can be added afterwards. Returns false if it never can.
  bool run(u32 launch);
  const Running& launch(u32 number) const { return launches_.at(number); }
  // The critical path to the end of a launch, as far back as the time `since`.
  std::vector<Share> critical_path(u32 launch, double since) const;

 private:
  Running& add(u32 rank, Call& call, const Recording::Launch* trace, Running::Order order, Running::Assumed assumed);
  void start();
  bool excuse();

  World world_;
  const Layout layout_;
  const Recording nothing_;
  std::map<u32, Gpu> gpus_;  // by rank
  std::deque<Call> calls_;
  std::deque<Running> launches_;
  bool started_ = false;
};

}  // namespace ws::timing
