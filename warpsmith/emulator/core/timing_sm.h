// One SM in the timing model: its schedulers, its L1 and instruction cache, and its ways to the L2.
#pragma once

#include <deque>
#include <map>

#include "timing_memory.h"

namespace ws::timing {

struct Running;
struct Resident;
struct World;

// The bytes that are on their way from the L2. They come back in order, and only so many can be outstanding.
class Window {
 public:
  // When there will be room for more. Not after `now` if there is.
  double opens(double now, double capacity) {
    for (; !flights_.empty() && flights_.front().first <= now; flights_.pop_front()) bytes_ -= flights_.front().second;
    return bytes_ < capacity ? now : flights_.front().first;
  }
  void add(double done, u32 bytes) { flights_.emplace_back(done, bytes), bytes_ += bytes; }

 private:
  std::deque<std::pair<double, u32>> flights_;
  u32 bytes_ = 0;
};

class L1 {
 public:
  struct Way {
    u32 tag = 0, filled = 0;
    float ready = 0;
    u32 valid = 0;
  };

  // Emptied first if it holds another line, or has been pushed out.
  Way& find(u64 line, u32 capacity_bytes);
  void invalidate() { invalid_until_ = fills_; }

 private:
  static constexpr int kBits = 12;
  std::vector<Way> ways_;
  u32 fills_ = 0, invalid_until_ = 0;
};

// Lets the warps whose loads found the window full go on, in their order.
class LoadPort final : public Actor {
 public:
  explicit LoadPort(Agenda& agenda) : agenda_(agenda) {}

  // If not, the warp acts again once it may.
  bool admits(Actor* warp, double now, double capacity);
  void act(double now) override;

  Window window;

 private:
  Agenda& agenda_;
  ActorList waiting_;
  Actor* admitted_ = nullptr;
  double capacity_ = 0;
};

// The unit that does bulk and tensor copies. It works through its loads and prefetches in order, a piece at a time.
class Copier final : public Actor {
 public:
  struct Load {
    Resident* block;
    const TraceEntry *entry, *end;  // its signals follow it
    Moment asked;
    LineWalk lines;
    bool begun = false;
    double done = 0, queued = 0;
  };

  Copier(World& world, struct Sm& sm) : world_(world), sm_(sm) {}
  void add(const Load& load);
  void act(double now) override;

  Queue issue;

 private:
  void finish(const Load& load, double now);

  World& world_;
  struct Sm& sm_;
  std::deque<Load> loads_;
  Window window_;
};

struct Fetched {
  u32 at = 0;       // 0 if never; else the cache's count of bytes just before
  u32 near_at = 0;  // likewise for the small cache next to the schedulers
  float ready = 0;
};

struct Gpu;

struct Sm {
  static constexpr u32 kSchedulers = 4, kColumns = 512, kL1AndShared = 256 << 10;

  Sm(World& world, Gpu& gpu, Agenda& agenda, bool side) : gpu(gpu), side(side), port(agenda), copier(world, *this) {}

  Gpu& gpu;
  const bool side;
  std::array<std::array<Queue, size_t(Unit::LoadStore)>, kSchedulers> schedulers{};
  u32 warps_started = 0;
  Queue load_store, in, out, tensor, fetch, near_fetch;
  L1 l1;
  u32 l1_bytes = 0;
  LoadPort port;
  Copier copier;

  u32 free_columns = kColumns;
  ActorList wanting_columns;
  Moment columns_freed;

  u32 code_fetched = 1, near_fetched = 1;            // bytes
  std::map<const Code*, std::vector<Fetched>> code;  // by stage
};

}  // namespace ws::timing
