// tcgen05.mma and tcgen05.cp, for one block or a pair: their descriptors, layouts and block scales.
#pragma once

#include "budget.h"
#include "matrix.h"
#include "tensor_memory.h"

namespace ws {

class TensorCores {
 public:
  TensorCores(Findings& findings, Budget& budget, HappensBefore& order, Memory& memory, TensorMemory& tensor_memory,
              Tracer& tracer)
      : findings_(findings),
        budget_(budget),
        order_(order),
        memory_(memory),
        tensor_memory_(tensor_memory),
        tracer_(tracer) {}

  void mma(const Execution& exec);
  void copy(const Execution& exec);
  // Orders the warp's MMAs before those of threads that it then synchronizes with.
  void fence_before_sync(const Execution& exec);
  void fence_after_sync(const Execution& exec);

 private:
  struct Shape;
  Shape read_descriptor(const Execution& exec);
  void multiply(const Execution& exec, const Shape& shape, Block& block, const Matrix& b);
  void fetch_tensor(const Execution& exec, Block& block, u32 address, const Shape& shape, u32 part, Matrix& a);
  void apply_scales(const Execution& exec, Block& block, const Shape& shape, u32 part, bool of_a, Matrix& matrix);
  void copy_to(const Execution& exec, Block& block);

  Findings& findings_;
  Budget& budget_;
  HappensBefore& order_;
  Memory& memory_;
  TensorMemory& tensor_memory_;
  Tracer& tracer_;
};

}  // namespace ws
