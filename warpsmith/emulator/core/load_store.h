// Loads, stores and atomics, to ordinary and to multicast addresses.
#pragma once

#include "memory.h"

namespace ws {

class LoadStore {
 public:
  LoadStore(Findings& findings, Memory& memory, Tracer& tracer)
      : findings_(findings), memory_(memory), tracer_(tracer) {}

  void load(const Execution& exec);
  void store(const Execution& exec);
  void atomic(const Execution& exec);
  void load_reduce(const Execution& exec);
  // Stores the sources from number 2 on, and checks that.
  void write(const Access& access);

 private:
  using Write = void (LoadStore::*)(const Execution&, i64 displacement);
  static bool load_parameter(const Execution& exec);
  void store_at(const Execution& exec, i64 displacement);
  void atomic_at(const Execution& exec, i64 displacement);
  void store_taint(const Access& access);

  // multimem.cpp
  template <class F>
  void each_multicast(const Execution& exec, F&& visit);
  void write_copies(const Execution& exec, Write write);
  void reduce_copies(const Execution& exec, const Region& group, u64 base);

  Findings& findings_;
  Memory& memory_;
  Tracer& tracer_;
};

}  // namespace ws
