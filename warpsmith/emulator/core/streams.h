// The launches, and the order between them: one stream on each rank, with programmatic dependent launch.
#pragma once

#include "tracer.h"

namespace ws {

class Streams {
 public:
  Streams(Clocks& clocks, HappensBefore& order, Tracer& tracer, u32 ranks);

  const Launch& add(LaunchConfig config);
  const Launch& launch(u32 id) const { return entries_.at(id)->launch; }
  size_t launches() const { return entries_.size(); }
  // Whether some block of it passed its dependency wait before it triggered.
  bool waited_first(u32 id) const { return entries_.at(id)->waited_first; }

  // Starts whatever may start. Returns the rank's launches that have started and not finished, the oldest first.
  std::vector<Launch*> running(u32 rank);
  // Whoever comes after the launch will know this.
  void add_to_end(const Launch& launch, const Clock& clock) { clocks_.add(entries_[launch.id]->end, clock); }
  // `known` is what its threads knew as they exited.
  void block_exited(const Block& block, const Clock& known);
  void finish(const Launch& launch);
  bool all_finished() const;

  void trigger(const Execution& exec);
  void wait(const Execution& exec);
  // Returns false, having changed nothing, if the lanes must go on waiting.
  bool pass_wait(const Execution& exec);

 private:
  struct Entry {
    Launch launch;
    const Entry* previous;  // on its stream
    bool started = false, finished = false, waited_first = false;
    std::vector<bool> triggered;  // by block
    u32 blocks_triggered = 0;
    Clock handoff;  // known to a dependent launch that starts early
    Clock end;      // known after it completes
  };
  struct Stream {
    std::vector<Entry*> queue;  // its unfinished launches
    Clock completed;            // the end of the others
  };

  bool try_start(Entry& entry);
  void trigger(const Block& block, const Clock& known);
  // What a thread of the launch knows after its dependency wait.
  const Clock& prerequisite(const Entry& entry) const { return entry.previous ? entry.previous->end : earlier_work_; }

  Clocks& clocks_;
  HappensBefore& order_;
  Tracer& tracer_;
  const Clock earlier_work_;
  std::vector<std::unique_ptr<Entry>> entries_;  // by launch
  std::vector<Stream> streams_;                  // by rank
};

}  // namespace ws
