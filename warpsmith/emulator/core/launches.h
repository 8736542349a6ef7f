// The launches, and the order between them. emulator/streams.py turns streams, events and graphs into that order.
// All threads of a run share it.
#pragma once

#include <deque>

#include "happens_before.h"

namespace ws {

class Launches {
 public:
  // `clocks` are those of the thread that calls every method which is not said to be thread-safe.
  Launches(Clocks& clocks, const Actors& actors, u32 ranks);

  const Launch& add(LaunchConfig config);
  const Launch& at(u32 id) const { return entries_.at(id)->launch; }
  bool finished(u32 id) const { return entries_.at(id)->finished; }
  bool all_finished() const { return !unfinished_; }
  // Whether some block of it passed its dependency wait before it triggered.
  bool waited_first(u32 id) const { return entries_.at(id)->waited_first; }

  // Starts whatever may start. Returns the rank's launches that have started and not finished, the oldest first.
  std::vector<Launch*> running(u32 rank);
  void finish(const Launch& launch);

  // Launches that start from now on are checked against it. Returns the earlier ones that it races with.
  std::vector<OutsideAccess> add_outside(const OutsideAccess& access);
  // Whether all the emulated launches that have started are complete before this one.
  bool follows_all(const Launch& launch) const;

  // The rest is thread-safe.

  // The next cluster that has not started, of the launch's preferred size or else of its plain one.
  std::optional<ClusterShape> take_cluster(const Launch& launch, bool preferred);
  // The same, for a cluster that will never start.
  std::optional<ClusterShape> cancel_cluster(const Launch& launch, bool preferred);
  u64 blocks_left(const Launch& launch) const { return entries_[launch.id]->blocks_left; }

  // Whoever comes after the launch will know this.
  void add_to_end(Clocks& clocks, const Launch& launch, const Clock& clock);
  // The block lets a dependent launch start. `known` is what it knows as it does.
  void trigger(Clocks& clocks, const Block& block, const Clock& known);
  // What a thread knows after its dependency wait. Null while it must go on waiting.
  const Clock* prerequisite(const Launch& launch) const;

 private:
  struct Entry {
    Launch launch;
    std::vector<Entry*> dependents;
    u32 obstacles = 0;  // the launches of `after` that have not finished, and `previous` until it triggers
    bool finished = false, waited_first = false, handed_off = false;
    std::vector<bool> triggered;  // by block
    u64 blocks_triggered = 0, blocks_left = 0, tiles_taken = 0;
    std::deque<ClusterShape> split;  // what is left of a preferred cluster's blocks
    std::vector<Entry*> early_dependents;
    Clock handoff;  // known to a dependent launch that starts early
    Clock end;      // known after it completes
    SpinLock lock;
  };

  void clear_obstacle(Entry& entry);
  void hand_off(Entry& entry);
  void start(Entry& entry);

  Clocks& clocks_;
  const Actors& actors_;
  const Clock earlier_work_;
  std::vector<std::unique_ptr<Entry>> entries_;  // by launch
  std::vector<Entry*> ready_;
  std::vector<std::vector<Entry*>> running_;  // by rank
  std::vector<u32> kernels_started_;
  std::vector<OutsideAccess> outside_;
  size_t unfinished_ = 0;
};

}  // namespace ws
