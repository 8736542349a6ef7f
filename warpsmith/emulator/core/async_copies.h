// cp.async, st.async, and bulk and tensor copies.
//
// Their bytes move as they are issued. But their accesses belong to an agent that no thread knows of before its wait,
// so using either end early is a race however the warps are scheduled.
#pragma once

#include "budget.h"
#include "load_store.h"
#include "mbarriers.h"
#include "tensor_maps.h"

namespace ws {

struct AtomicForm;

class AsyncCopies {
 public:
  AsyncCopies(Findings& findings, Budget& budget, Memory& memory, LoadStore& load_store, Mbarriers& mbarriers,
              TensorMaps& maps, Tracer& tracer)
      : findings_(findings),
        budget_(budget),
        memory_(memory),
        load_store_(load_store),
        mbarriers_(mbarriers),
        maps_(maps),
        tracer_(tracer) {}

  void copy(const Execution& exec);
  void store(const Execution& exec);
  void zero_fill(const Execution& exec);
  // bulk_copies.cpp
  void bulk_copy(const Execution& exec);
  void tensor_copy(const Execution& exec);

 private:
  void reduce(const Execution& exec, const Signal& signal);
  bool repeats_store(const Execution& exec, const TensorMap& map, const Place& where);
  void copy_box(const Execution& exec);
  template <class F>
  void each_destination(const Execution& exec, int barrier_operand, F&& visit);
  void move_bytes(const Execution& exec, Sweep& from, u64 source, Sweep& to, u64 target, u64 bytes,
                  const AtomicForm* reduction);
  u64 move_box(const Execution& exec, const TensorMap& map, u32 shared, Stamp reader, Stamp writer);

  Findings& findings_;
  Budget& budget_;
  Memory& memory_;
  LoadStore& load_store_;
  Mbarriers& mbarriers_;
  TensorMaps& maps_;
  Tracer& tracer_;
};

}  // namespace ws
