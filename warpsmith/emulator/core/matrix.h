// An operand of wgmma or tcgen05.mma, and how it is read from shared memory.
#pragma once

#include <bitset>

#include "memory.h"

namespace ws {

inline u32 field(u64 word, int low, int bits) { return u32(word >> low) & ((1u << bits) - 1); }

// Where a shared-memory descriptor puts the 16-byte chunks of a matrix.
struct SharedLayout {
  u32 start, leading, stride, phase, span, atom;
  bool absolute;  // `leading` is the address at which a row goes on after it crosses 128 bytes
  bool understood;

  explicit SharedLayout(u64 descriptor);
  u32 k_major(u32 row, u32 chunk) const;
  u32 mn_major(u32 chunk, u32 k) const;
};

// A or B: `rows` of M or N, each `depth` deep.
struct Matrix {
  static constexpr u32 kMaxRows = 256, kMaxDepth = 96;

  Number type;
  u32 rows, depth;
  std::bitset<kMaxRows> spoiled{};
  alignas(32) float values[kMaxRows * kMaxDepth];

  Matrix(Number type, u32 rows, u32 depth) : type(type), rows(rows), depth(depth) {}
  float* row(u32 index) { return values + index * depth; }
  const float* row(u32 index) const { return values + index * depth; }
};

// `count` rows of the matrix that a descriptor describes in one block's shared memory, from its row `first` on.
struct SharedRows {
  u64 descriptor;
  bool transposed;
  u32 rank, first, count;
  Agent agent;
};

// Reads them into the rows of `matrix` from `to` on.
void fetch(Findings& findings, Memory& memory, const Execution& exec, const SharedRows& from, Matrix& matrix, u32 to);

// Sixteen rows of A, ready to be multiplied.
class RowGroup {
 public:
  static constexpr u32 kRows = 16, kColumns = 4;

  RowGroup(const Matrix& a, u32 first, bool negated);
  // With kColumns of B, from `first` on. Each sum goes in the order of K, and rounds each product.
  void multiply(const Matrix& b, u32 first, float (&products)[kColumns][kRows]) const;

 private:
  alignas(32) float by_depth_[Matrix::kMaxDepth][kRows];
};

constexpr u32 kHalfDepth = 16;  // of one instruction on 16-bit elements

// A times B transposed, as a chain of such instructions sums it. The sizes are whole tiles.
void multiply_whole(const float* a, const float* b, float* sums, size_t rows, size_t columns, size_t depth);

}  // namespace ws
