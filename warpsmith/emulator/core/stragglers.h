// Makes one arrival at each counter late, so that a poll which waits for too few goes on without it.
//
// A poll acquires all that was released before the value that it reads. If every arrival has come by then, the race
// check sees nothing wrong, whatever the poll would have settled for. So a warp is stopped just before its arrival,
// until the others have done all that they can. That is a schedule which a GPU may run too.
#pragma once

#include <map>
#include <mutex>

#include "buffers.h"
#include "races.h"

namespace ws {

class Stragglers {
 public:
  // With `patient`, a straggler also waits for other ranks, and a flag's later stores are late too. That hides what
  // goes wrong when a rank or a flag runs ahead, so only some schedules are patient.
  Stragglers(Buffers& buffers, bool patient) : buffers_(buffers), patient_(patient) {}

  // Whether the warp must stop before this strong store or atomic. It runs it again once it has been let go.
  bool holds(const Execution& exec);
  // Call it between turns, when these ranks have stopped changing memory, or are `stuck`. Returns whether any warp
  // may go on.
  bool let_go(std::span<const u32> ranks, bool stuck);
  bool any() const { return !held_.empty(); }

 private:
  static constexpr u32 kNoLaunch = ~0u;
  struct Counter {
    bool has_straggler = false;
    u32 tried_in = kNoLaunch;  // one straggler a launch is enough, once a poll has seen the count without it
  };
  struct Held {
    Warp* warp;
    Counter* counter;
    Region* region;
    u64 offset;
    bool is_atomic;
    u32 rounds = 0;
  };

  bool arrives(const Execution& exec) const;
  bool is_polled(const Held& held) const;

  Buffers& buffers_;
  const bool patient_;
  std::mutex lock_;
  std::map<std::pair<u32, u64>, Counter> counters_;  // by the block whose shared memory holds it, if any, and address
  std::vector<Held> held_;
};

}  // namespace ws
