// Launches in the timing model: when each may start, where its blocks go, and when it has ended.
#pragma once

#include <functional>
#include <optional>

#include "timing_sm.h"
#include "timing_warps.h"

namespace ws::timing {

struct World {
  Constants constants;
  Agenda agenda;
  Paths paths;
};

// One replay of a recording, on buffers of its own.
struct Call {
  Call(World& world, const Recording& recording);
  void land(u32 landing, const Moment& moment);

  World& world;
  const Recording& recording;
  Lines lines;
  std::vector<Latch> landings;
};

// Calls a function at the times at which it is put on the agenda. It may be there several times.
class Alarms {
 public:
  explicit Alarms(Agenda& agenda) : agenda_(agenda) {}
  void set(double time, std::function<void()> action) {
    Alarm& alarm = alarms_.emplace_back();
    alarm.action = std::move(action);
    agenda_.add(&alarm, time);
  }

 private:
  struct Alarm final : Actor {
    void act(double) override { action(); }
    std::function<void()> action;
  };
  Agenda& agenda_;
  std::deque<Alarm> alarms_;
};

struct Gpu {
  Gpu(World& world, const Layout& layout);
  // Starts as many clusters as there is room for.
  void dispatch(const Moment& now);

  World& world;
  Placement placement;
  Uncore uncore{world.constants};
  std::deque<Sm> sms;
  Alarms alarms{world.agenda};
  Queue dispatcher;
  std::vector<Running*> starting;                    // in the order in which they became ready
  std::map<const Code*, std::vector<Fetched>> code;  // in the L2, by stage
  double code_bytes = 0;                             // all that has run
};

struct Resident {
  Running& launch;
  Sm& sm;
  std::span<const u16> cluster_sms;
  u32 cluster_rank;
  double pace;  // of its way to the L2
  std::vector<Fetched>&code, &code_in_l2;
  u32 live_warps;
  bool triggered = false, has_permit;
  Moment left;
  // Freed as it leaves.
  std::vector<Warp> warps;
  std::vector<Moment> loads;

  Sm& peer(u32 rank) const { return sm.gpu.sms[cluster_sms[std::min<size_t>(rank, cluster_sms.size() - 1)]]; }
  void trigger(const Moment& now);
  void return_permit(const Moment& now);
  void warp_exited(const Moment& now, const Moment& drained);
};

struct Running {
  struct Order {
    std::vector<u32> after;
    std::optional<u32> previous;  // under PDL
    u64 stream;
  };
  // For a launch that has no trace.
  struct Assumed {
    double cycles;
    u64 bytes;
  };

  Running(u32 number, Gpu& gpu, Call& call, const Recording::Launch* trace, Order order, Assumed assumed);
  // Of the launches that its order names.
  void follow(Running& earlier, bool under_pdl);
  void unblock(const Moment& moment);
  // Returns false once there is no room, or nothing left.
  bool start_cluster(const Moment& now);
  bool all_started() const { return next_block_ == trace->blocks.size(); }
  void block_triggered(const Moment& now);
  void add_part() { ++unfinished_; }
  void part_done(const Moment& now);
  void count_sectors(u32 pc, u32 sectors) { l2_sectors[pc] += sectors; }

  const u32 number;
  World& world;
  Gpu& gpu;
  Call& call;
  const Recording::Launch* const trace;
  const Code* const code;
  const Order order;

  std::vector<Latch> gates;
  Latch released;  // its dependency wait
  Traffic traffic;
  std::vector<u64> l2_sectors;  // by pc
  double started = -1;
  Moment end;
  bool ended = false;
  bool repeats = false;  // an earlier launch had the same code

 private:
  void begin();

  const Assumed assumed_;
  Moment ready_, triggered_;
  u32 obstacles_ = 1;  // the simulation takes one away as it starts
  u32 untriggered_, unfinished_;
  size_t next_block_ = 0;
  std::vector<Running*> followers_, overlappers_;
  std::deque<std::vector<u16>> clusters_;
  std::deque<Resident> blocks_;
};

}  // namespace ws::timing
