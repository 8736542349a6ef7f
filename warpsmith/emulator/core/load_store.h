// Loads, stores and atomics, to ordinary and to multicast addresses.
#pragma once

#include "memory.h"

namespace ws {

class LoadStore {
 public:
  LoadStore(Findings& findings, Memory& memory, Tracer& tracer)
      : findings_(findings), memory_(memory), tracer_(tracer) {}

  void load(const Step& step);
  void store(const Step& step);
  void atomic(const Step& step);
  void load_reduce(const Step& step);

 private:
  using Write = void (LoadStore::*)(const Step&, i64 displacement);
  void store_at(const Step& step, i64 displacement);
  void atomic_at(const Step& step, i64 displacement);
  void store_taint(const Access& access);

  // multimem.cpp
  template <class F>
  void each_multicast(const Step& step, F&& visit);
  void write_copies(const Step& step, Write write);
  void reduce_copies(const Step& step, const Region& group, u64 base);

  Findings& findings_;
  Memory& memory_;
  Tracer& tracer_;
};

}  // namespace ws
