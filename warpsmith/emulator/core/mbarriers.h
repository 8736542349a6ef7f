// mbarriers: phases, arrival and byte counts, and what a wait learns.
//
// An asynchronous operation moves its bytes as it is issued, and signals at once. Its accesses belong
// to the phase that it signalled, so whoever has not waited for that phase races with it.
#pragma once

#include "memory.h"

namespace ws {

struct Mbarrier;

// An mbarrier that an execution may use.
struct Signal {
  Mbarrier& barrier;
  Block& owner;
  u32 offset;
  // For accesses that complete on its current phase.
  Stamp stamp(bool through_async_proxy) const;
};

class Mbarriers {
 public:
  Mbarriers(Findings& findings, Clocks& clocks, HappensBefore& order, Races& races, Memory& memory, Tracer& tracer)
      : findings_(findings), clocks_(clocks), order_(order), races_(races), memory_(memory), tracer_(tracer) {}

  void init(const Execution& exec);
  void fence_inits(const Execution& exec);
  void invalidate(const Execution& exec);
  void arrive(const Execution& exec);
  void wait(const Execution& exec);

  // An asynchronous operation finds its mbarrier, stamps its accesses with it, and then completes their bytes.
  Signal find_to_signal(const Execution& exec, u32 address) { return find(exec, address, true); }
  void complete_bytes(const Execution& exec, const Signal& signal, u64 bytes, TraceEntry::After after);

  // What a wait that cannot pass still lacks.
  static Site stuck_at(const Execution& exec);

 private:
  Signal find(const Execution& exec, u32 address, bool signals);
  void arrive_at(const Execution& exec, const Lanes& addresses, const Lanes& bytes);
  void release_to(const Execution& exec, const Signal& signal);
  void settle(const Execution& exec, const Signal& signal);
  Mask try_phase(const Execution& exec);

  Findings& findings_;
  Clocks& clocks_;
  HappensBefore& order_;
  Races& races_;
  Memory& memory_;
  Tracer& tracer_;
};

}  // namespace ws
