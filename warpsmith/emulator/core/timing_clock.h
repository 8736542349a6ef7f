// Time in the timing model: moments with the path that led to them, gates, and the queue of what happens next.
#pragma once

#include <queue>

#include "recording.h"

namespace ws::timing {

WS_SPELLED_ENUM(Cause, u8,
                "launch next_wave instructions instruction_fetch shared_memory L1_hit peer_memory memory_latency "
                "memory_bandwidth NVLink polling contended_atomics barrier fence stores_draining tensor_cores sleep "
                "assumed",
                Launch, NextWave, Instructions, Fetch, Shared, L1, Peer, Latency, Bandwidth, Nvlink, Polling, Atomics,
                Barrier, Fence, Stores, Tensor, Sleep, Assumed);

// A time in cycles.
struct Moment {
  static constexpr u32 kTrip = 1, kAfterWait = 1 << 19, kHop = 1 << 20;
  double time = 0;
  u32 path = 0;   // the last step of the critical path to it
  u32 depth = 0;  // the most round trips and hops on any path to it

  void merge(const Moment& other) {
    depth = std::max(depth, other.depth);
    if (other.time > time) time = other.time, path = other.path;
  }
};

// To whom a stretch of time is charged: a stage's number, or an instruction's.
struct Origin {
  u32 launch, site = Recording::kNone;
};

class Paths {
 public:
  struct Step {
    double until;
    u32 earlier;
    Origin origin;
    Cause cause;
  };

  explicit Paths(bool kept) : kept_(kept) {}

  Moment extend(Moment from, double until, Cause cause, Origin origin, u32 deeper = 0) {
    from.depth += deeper;
    if (until <= from.time) return from;
    if (kept_) steps_.push_back({until, std::exchange(from.path, u32(steps_.size())), origin, cause});
    from.time = until;
    return from;
  }
  const Step& operator[](u32 path) const { return steps_[path]; }

 private:
  const bool kept_;
  std::vector<Step> steps_{Step{}};
};

// A resource that serves one request after another.
struct Queue {
  double free = 0;
  double take(double now, double cycles) { return free = std::max(free, now) + cycles; }
};

class Actor {
 public:
  virtual void act(double now) = 0;
  Actor* next = nullptr;  // in the agenda, or among those that wait for something

 protected:
  ~Actor() = default;
};

class ActorList {
 public:
  bool empty() const { return !first_; }
  Actor* front() const { return first_; }
  void push(Actor* actor) {
    actor->next = nullptr;
    last_ = (first_ ? last_->next : first_) = actor;
  }
  Actor* pop() { return std::exchange(first_, first_->next); }

 private:
  Actor *first_ = nullptr, *last_ = nullptr;
};

// Those that fall in one tick act in the order in which they were added.
class Agenda {
 public:
  static constexpr double kTick = 4;

  double now() const { return double(tick_) * kTick; }
  // Up to here an actor may go on without giving way.
  double horizon() const { return now() + 2 * kTick; }

  void add(Actor* actor, double time) {
    const u64 tick = std::max(tick_, u64(time / kTick));
    if (tick - tick_ >= kTicks) return far_.emplace(tick, ++added_, actor);
    near_[tick % kTicks].push(actor);
    ++waiting_;
  }

  // Returns false if there is nothing to do.
  bool run_next() {
    while (near_[tick_ % kTicks].empty()) {
      if (!waiting_ && far_.empty()) return false;
      tick_ = waiting_ ? tick_ + 1 : std::get<0>(far_.top());
      for (; !far_.empty() && std::get<0>(far_.top()) - tick_ < kTicks; far_.pop(), ++waiting_)
        near_[std::get<0>(far_.top()) % kTicks].push(std::get<2>(far_.top()));
    }
    --waiting_;
    near_[tick_ % kTicks].pop()->act(now());
    return true;
  }

 private:
  static constexpr u64 kTicks = 1 << 11;
  using Far = std::tuple<u64, u64, Actor*>;

  std::vector<ActorList> near_{kTicks};
  std::priority_queue<Far, std::vector<Far>, std::greater<>> far_;
  u64 tick_ = 0, waiting_ = 0, added_ = 0;
};

// It opens when nothing is missing, and its moment may then still lie ahead.
struct Latch {
  Moment moment;
  u32 missing = 0;
  ActorList waiting;

  bool open() const { return !missing; }
  // Returns whether that has opened it.
  bool signal(Agenda& agenda, const Moment& at) {
    if (open()) return false;
    moment.merge(at);
    if (--missing) return false;
    while (!waiting.empty()) agenda.add(waiting.pop(), moment.time);
    return true;
  }
};

}  // namespace ws::timing
