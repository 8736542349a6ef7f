#include "matrix.h"

#include "numbers.h"
#include "tensor_map.h"

namespace ws {

// wgmma has the swizzle in the top two bits. tcgen05 adds one below them, for atoms of 32 bytes.
SharedLayout::SharedLayout(u64 descriptor)
    : start(field(descriptor, 0, 14) << 4),
      leading(field(descriptor, 16, 14) << 4),
      stride(field(descriptor, 32, 14) << 4),
      phase(field(descriptor, 49, 3)),
      span(field(descriptor, 62, 2)   ? 256 >> field(descriptor, 62, 2)
           : field(descriptor, 61, 1) ? 128
                                      : 16),
      atom(field(descriptor, 61, 1) ? 32 : 16),
      absolute(field(descriptor, 52, 1)),
      understood(!field(descriptor, 53, 8) && (atom == 16 || !field(descriptor, 62, 2)) && (!absolute || span == 128)) {
}

u32 SharedLayout::k_major(u32 row, u32 chunk) const {
  u32 first = start + chunk * (span == 16 ? leading : 16);
  if (absolute && first / 128 != start / 128) first = leading + first % 128;
  return swizzled(first + row / 8 * stride + row % 8 * span, span, atom, phase);
}

u32 SharedLayout::mn_major(u32 chunk, u32 k) const {
  const u32 across = span / 16, outer = span == 16 ? stride : leading, deeper = span == 16 ? leading : stride;
  const u32 deep = atom == 32 ? 4 : 8;
  return swizzled(start + chunk % across * 16 + chunk / across * outer + k % deep * span + k / deep * deeper, span,
                  atom, phase);
}

void fetch(Findings& findings, Memory& memory, const Execution& exec, const SharedRows& from, Matrix& matrix, u32 to) {
  // A row is 32 bytes, in which narrow types may be padded, but for FP4 at K = 96.
  const u32 chunks = matrix.depth == Matrix::kMaxDepth ? 3 : 2, per_chunk = matrix.depth / chunks;
  const u32 used = per_chunk * bits_of(matrix.type) / 8;
  const SharedLayout layout(from.descriptor);
  if (!layout.understood || (from.transposed && per_chunk > 16) || used > 16)
    findings.halt(Problem::UnknownOperand, {exec.site(Action::MatrixDescriptor)});
  const Place first = memory.locate(exec, Space::SharedCluster, in_peer(layout.start, from.rank), 16, 16, Action::Read);
  Sweep sweep(memory, exec, first, Action::Read, {from.agent, true});
  const Region& shared = *first.region;
  u64 begin = 0, end = 0;  // of adjacent chunks, which are checked together
  auto read = [&](u32 address, float* values) {
    const u64 offset = u64(address) - kSharedBase;
    if (offset > shared.size - 16)
      findings.halt(Problem::OutOfBounds, {exec.site(Action::Read)}, {RegionKind::Shared, i64(offset)});
    if (offset != end && offset + 16 != begin) {
      if (begin < end) sweep.touch(begin, end - begin);
      begin = end = offset;
    }
    begin = std::min(begin, offset), end = std::max(end, offset + 16);
    decode(matrix.type, shared.data + offset, per_chunk, values);
    return &shared.unwritten[offset];
  };
  for (u32 row = 0; row < from.count && !from.transposed; ++row)
    for (u32 chunk = 0; chunk < chunks; ++chunk)
      if (any_set(read(layout.k_major(from.first + row, chunk), matrix.row(to + row) + chunk * per_chunk), used))
        matrix.spoiled[to + row] = true;
  for (u32 row = 0; row < from.count && from.transposed; row += per_chunk)
    for (u32 k = 0; k < matrix.depth; ++k) {
      float values[Matrix::kMaxDepth / 2];  // the most in any chunk
      const u8* flags = read(layout.mn_major((from.first + row) / per_chunk, k), values);
      const u32 count = std::min(per_chunk, from.count - row);
      for (u32 i = 0; i < count; ++i) matrix.row(to + row + i)[k] = values[i];
      for (u32 i = 0, spoiled = any_set(flags, used); i < count && spoiled; ++i)
        if (flags[i * used / per_chunk]) matrix.spoiled[to + row + i] = true;
    }
  if (begin < end) sweep.touch(begin, end - begin);
}

RowGroup::RowGroup(const Matrix& a, u32 first, bool negated) {
  const u32 sign = negated ? 1u << 31 : 0;
  for (u32 top = 0; top < kRows; top += 8)
    for (u32 k = 0; k < a.depth; k += 4) {
      Words rows[4];
#pragma GCC unroll 4
      for (u32 i = 0; i < 4; ++i) rows[i] = two_quads(a.row(first + top + i) + k, a.row(first + top + i + 4) + k);
      transpose_quads(rows);
#pragma GCC unroll 4
      for (u32 i = 0; i < 4; ++i) put_words(&by_depth_[k + i][top], rows[i] ^ sign);
    }
}

void RowGroup::multiply(const Matrix& b, u32 first, float (&products)[kColumns][kRows]) const {
  using Eight = float __attribute__((vector_size(32)));
  Eight sums[kColumns][2] = {};
  for (u32 k = 0; k < b.depth; ++k)
    for (u32 half = 0; half < 2; ++half) {
      Eight a;
      std::memcpy(&a, &by_depth_[k][8 * half], sizeof a);
      for (u32 column = 0; column < kColumns; ++column) sums[column][half] += a * b.row(first + column)[k];
    }
  std::memcpy(products, sums, sizeof sums);
}

void multiply_whole(const float* a, const float* b, float* sums, size_t rows, size_t columns, size_t depth) {
  constexpr u32 kTile = Matrix::kMaxRows, kRows = RowGroup::kRows, kColumns = RowGroup::kColumns;
  const auto left = std::make_unique<Matrix>(Number::F16, kTile, kHalfDepth), right = std::make_unique<Matrix>(*left);
  for (size_t top = 0; top < rows; top += kTile)
    for (size_t side = 0; side < columns; side += kTile) {
      const u32 height = u32(std::min<size_t>(kTile, rows - top)), width = u32(std::min<size_t>(kTile, columns - side));
      std::vector<u32> tile(height * width);  // by group of rows, column and row
      for (size_t k = 0; k < depth; k += kHalfDepth) {
        for (u32 i = 0; i < height; ++i) std::copy_n(a + (top + i) * depth + k, kHalfDepth, left->row(i));
        for (u32 i = 0; i < width; ++i) std::copy_n(b + (side + i) * depth + k, kHalfDepth, right->row(i));
        for (u32 row = 0; row < height; row += kRows) {
          const RowGroup group(*left, row, false);
          for (u32 column = 0; column < width; column += kColumns) {
            float products[kColumns][kRows];
            group.multiply(*right, column, products);
            for (u32 i = 0; i < kColumns; ++i)
              accumulate(Sum::F32, &tile[row * width + (column + i) * kRows], products[i], kRows, 1);
          }
        }
      }
      for (u32 row = 0; row < height; ++row)
        for (u32 column = 0; column < width; ++column)
          sums[(top + row) * columns + side + column] =
              std::bit_cast<float>(tile[row / kRows * kRows * width + column * kRows + row % kRows]);
    }
}

}  // namespace ws
