// tcgen05.mma and tcgen05.cp, with one block to an MMA: their descriptors, layouts and block scales.
#pragma once

#include "budget.h"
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

 private:
  struct Matrix;
  void fetch_shared(const Execution& exec, u64 descriptor, bool transposed, Matrix& matrix);
  void fetch_tensor(const Execution& exec, u32 address, Matrix& matrix);
  void apply_scales(const Execution& exec, u32 address, u32 first_byte, u32 block, bool e8m0, bool of_a,
                    Matrix& matrix);

  Findings& findings_;
  Budget& budget_;
  HappensBefore& order_;
  Memory& memory_;
  TensorMemory& tensor_memory_;
  Tracer& tracer_;
};

}  // namespace ws
