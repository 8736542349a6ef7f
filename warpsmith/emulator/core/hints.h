// Instructions that change no value and only steer the caches. Any address is allowed, and only the trace sees them.
#pragma once

#include "budget.h"
#include "buffers.h"
#include "tracer.h"

namespace ws {

class Hints {
 public:
  Hints(const Buffers& buffers, Budget& budget, Tracer& tracer) : buffers_(buffers), budget_(budget), tracer_(tracer) {}

  void set_policy(const Execution& exec) { tracer_.set_policy(exec); }
  void prefetch(const Execution& exec);
  void prefetch_box(const Execution& exec);

 private:
  const Buffers& buffers_;
  Budget& budget_;
  Tracer& tracer_;
};

}  // namespace ws
