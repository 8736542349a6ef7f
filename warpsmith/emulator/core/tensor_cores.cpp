#include "tensor_cores.h"

#include <optional>

#include "numbers.h"

namespace ws {

constexpr int kFp4Shift = 2;  // in tensor memory, an FP4 value with a byte to itself is in the middle of it
namespace {

std::optional<Number> number_of(MmaKind kind, u32 code) {
  using enum Number;
  constexpr std::optional<Number> narrow[8] = {E4m3, E5m2, {}, E2m3, E3m2, E2m1};
  switch (kind) {
    case MmaKind::F16: return code < 2 ? std::optional(code ? Bf16 : F16) : std::nullopt;
    case MmaKind::Tf32: return code == 2 ? std::optional(Tf32) : std::nullopt;
    case MmaKind::I8: return code < 2 ? std::optional(code ? S8 : U8) : std::nullopt;
    case MmaKind::F8f6f4:
    case MmaKind::Mxf8f6f4: return narrow[code];
    default: return code == 1 ? std::optional(E2m1) : std::nullopt;
  }
}

}  // namespace

// What the instruction descriptor says, and how one block's share of D lies in its tensor memory.
struct TensorCores::Shape {
  u32 descriptor;
  Number a_type, b_type;
  Sum sum;
  u32 rows, n, depth;  // `rows` is one block's share of M
  u32 scale_block;     // the elements that share a scale factor, or 0
  // With fewer than 128 rows, a pair or a weight-stationary MMA cuts N into parts, and stacks them.
  u32 parts;
  u32 top;  // otherwise each warp's quarter holds 16 rows, from this one on

  u32 columns() const { return n / parts; }
  u32 tensor_row(u32 row, u32 part) const {
    return rows * parts == TensorMemory::kRows ? part * rows + row : row / 16 * 32 + row % 16 + top;
  }
};

TensorCores::Shape TensorCores::read_descriptor(const Execution& exec) {
  const Instr& in = exec.in;
  const MmaKind kind = MmaKind(in.form);
  const u32 descriptor = scalar(findings_, exec, 5), top = scalar(findings_, exec, 0) >> 16;
  const bool scaled = kind >= MmaKind::Mxf8f6f4, dense_fp4 = kind >= MmaKind::Mxf4, paired = in.has(Flag::Paired);
  const bool stacks = paired || in.has(Flag::Stationary);
  const u32 m = scaled ? field(descriptor, 27, 2) << 7 : field(descriptor, 24, 5) << 4, rows = m >> paired;
  const u32 n = field(descriptor, 17, 6) << 3, sum_code = scaled ? 1 : field(descriptor, 4, 2);
  const auto a_type = number_of(kind, field(descriptor, 7, 3)),
             b_type = number_of(kind, field(descriptor, 10, dense_fp4 ? 2 : 3));
  const bool rows_fit = rows == 64 || rows == 128 || (rows == 32 && !paired && stacks);
  if (!a_type || !b_type || !rows_fit || !n || n > Matrix::kMaxRows || (stacks && n % 16) || sum_code == 3 ||
      (sum_code == 2) != (kind == MmaKind::I8))
    findings_.halt(Problem::BadDescriptor, {exec.site(Action::ShapeOrTypes)});
  if (field(descriptor, 2, 1) || (!scaled && scalar(findings_, exec, 7)))
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::MmaMode)});
  if (top & ~(rows == 64 && !stacks ? 16 : 0))
    findings_.halt(Problem::TensorRows, {exec.site(Action::Write)}, {RegionKind::Tensor, top});
  const u32 depth = kind == MmaKind::Tf32  ? 8
                    : kind == MmaKind::F16 ? 16
                    : !dense_fp4           ? 32
                    : descriptor >> 31     ? 96
                                           : 64;
  const Sum sum = sum_code == 1             ? Sum::F32
                  : !sum_code               ? Sum::F16
                  : field(descriptor, 3, 1) ? Sum::S32Saturated
                                            : Sum::S32;
  const u32 scale_block = !scaled ? 0 : kind == MmaKind::Mxf4Block16 ? 16 : 32;
  return {descriptor, *a_type, *b_type, sum, rows, n, depth, scale_block, stacks ? TensorMemory::kRows / rows : 1, top};
}

void TensorCores::fetch_tensor(const Execution& exec, Block& block, u32 address, const Shape& shape, u32 part,
                               Matrix& a) {
  constexpr u32 kColumns = 8;
  const bool widened = a.type == Number::E2m1 && a.depth == 4 * kColumns;
  if (!widened && a.depth * bits_of(a.type) != 32 * kColumns)
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::NarrowInTensorMemory)});
  if (address >> 16 != shape.top)
    findings_.halt(Problem::TensorRows, {exec.site(Action::Read)}, {RegionKind::Tensor, address >> 16});
  const Place place = tensor_memory_.locate(exec, block, address & 0xFFFF, kColumns, Action::Read);
  Sweep sweep(memory_, exec, place, Action::Read, {Agent::Mma});
  for (u32 row = 0; row < a.rows; ++row) {
    u8 bytes[4 * kColumns];
    for (u32 column = 0; column < kColumns; ++column) {
      const u64 at = place.offset + TensorMemory::offset(shape.tensor_row(row, part), column);
      if (row % 16 == 0) sweep.touch(at, 64);
      std::memcpy(bytes + 4 * column, place.region->data + at, 4);
      if (any_set(&place.region->unwritten[at], 4)) a.spoiled[row] = true;
    }
    for (u32 i = 0; widened && i < a.depth; i += 2)
      bytes[i / 2] = u8((bytes[i] >> kFp4Shift & 15) | (bytes[i + 1] >> kFp4Shift & 15) << 4);
    decode(a.type, bytes, a.depth, a.row(row));
  }
}

// The scales of row r are bytes of column r / 32, in row r % 32 of each quarter of tensor memory that needs them.
// At K = 96 they may run on into the next columns.
void TensorCores::apply_scales(const Execution& exec, Block& block, const Shape& shape, u32 part, bool of_a,
                               Matrix& matrix) {
  const u32 address = scalar(findings_, exec, of_a ? 7 : 8), first_byte = field(shape.descriptor, of_a ? 29 : 4, 2);
  const u32 count = matrix.depth / shape.scale_block, columns = (matrix.rows + 31) / 32, pitch = (columns + 3) / 4 * 4;
  const bool e8m0 = field(shape.descriptor, 23, 1);
  if (first_byte + count > (matrix.depth == Matrix::kMaxDepth ? 8 : 4))
    findings_.halt(Problem::BadDescriptor, {exec.site(Action::ScaleFactorId)});
  for (u32 i = 0; i < count; ++i) {
    const u32 byte = first_byte + i;
    const Place place =
        tensor_memory_.locate(exec, block, (address & 0xFFFF) + byte / 4 * pitch, columns, Action::Read);
    if (!i || byte == 4)
      Sweep(memory_, exec, place, Action::Read, {Agent::Mma}).touch(place.offset, TensorMemory::offset(0, columns));
    for (u32 row = 0; row < matrix.rows; ++row) {
      const u64 at =
          place.offset + TensorMemory::offset(shape.tensor_row(of_a ? row : row % 32, part), row / 32) + byte % 4;
      const u8 code = place.region->data[at];
      const float scale = e8m0 ? e8m0_value(code) : value_table(Number::E4m3)[code & 0x7F];
      if (place.region->unwritten[at]) matrix.spoiled[row] = true;
      for (float& value : std::span(matrix.row(row) + i * shape.scale_block, shape.scale_block)) value *= scale;
    }
  }
}

// Of a pair, each block holds half the rows of A and of D, and half those of B.
void TensorCores::mma(const Execution& exec) {
  const Shape shape = read_descriptor(exec);
  const std::span<Block> blocks = tensor_memory_.blocks_of(exec);
  const u32 share = shape.n / u32(blocks.size());
  Matrix b(shape.b_type, shape.n, shape.depth);
  for (u32 i = 0; i < blocks.size(); ++i)
    fetch(findings_, memory_, exec,
          {wide_scalar(findings_, exec, 3), bool(field(shape.descriptor, 16, 1)), blocks[i].cluster_rank, 0, share,
           Agent::Mma},
          b, i * share);
  for (Block& block : blocks) multiply(exec, shape, block, b);
  budget_.spend(blocks.size() * shape.rows * shape.n * shape.depth / 2048);
  tracer_.record(exec, {exec.pc, TraceEntry::Tensor, 0, 0, 0, 32 * (shape.rows * !exec.in.has(Flag::TensorA) + share),
                        128 * shape.columns() * 16});
}

void TensorCores::multiply(const Execution& exec, const Shape& shape, Block& block, const Matrix& whole_b) {
  const bool negated = field(shape.descriptor, 13, 1) != field(shape.descriptor, 14, 1);
  const float kept = scalar(findings_, exec, 6) & 1 ? std::ldexp(1.0f, -int(exec.in.offset)) : 0;
  for (u32 part = 0; part < shape.parts; ++part) {
    Matrix a(shape.a_type, shape.rows, shape.depth), b(shape.b_type, shape.columns(), shape.depth);
    if (exec.in.has(Flag::TensorA)) fetch_tensor(exec, block, scalar(findings_, exec, 1), shape, part, a);
    else
      fetch(findings_, memory_, exec,
            {wide_scalar(findings_, exec, 1), bool(field(shape.descriptor, 15, 1)), block.cluster_rank, 0, a.rows,
             Agent::Mma},
            a, 0);
    std::copy_n(whole_b.row(part * b.rows), b.rows * b.depth, b.values);
    b.spoiled = whole_b.spoiled >> part * b.rows;
    if (shape.scale_block) {
      apply_scales(exec, block, shape, part, true, a);
      apply_scales(exec, block, shape, part, false, b);
    }

    const Place place = tensor_memory_.locate(exec, block, scalar(findings_, exec, 0) & 0xFFFF, b.rows, Action::Write);
    Sweep sweep(memory_, exec, place, Action::Write, {Agent::Mma});
    const bool whole_columns = shape.rows == TensorMemory::kRows, any_spoiled = a.spoiled.any() || b.spoiled.any();
    if (whole_columns) sweep.touch(place.offset, TensorMemory::offset(0, b.rows));
    for (u32 first = 0; first < a.rows; first += RowGroup::kRows) {
      const RowGroup rows(a, first, negated);
      float products[RowGroup::kColumns][RowGroup::kRows];
      const u64 top = place.offset + TensorMemory::offset(shape.tensor_row(first, part), 0);
      for (u32 column = 0; column < b.rows; ++column) {
        if (column % RowGroup::kColumns == 0) rows.multiply(b, column, products);
        const u64 at = top + TensorMemory::offset(0, column);
        u32 sums[RowGroup::kRows];
        u8* flags = &place.region->unwritten[at];
        if (!whole_columns) sweep.touch(at, sizeof sums);
        std::memcpy(sums, place.region->data + at, sizeof sums);
        accumulate(shape.sum, sums, products[column % RowGroup::kColumns], RowGroup::kRows, kept);
        std::memcpy(place.region->data + at, sums, sizeof sums);
        if (!kept) std::memset(flags, 0, sizeof sums);
        for (u32 i = 0; i < RowGroup::kRows && any_spoiled; ++i)
          if (a.spoiled[first + i] || b.spoiled[column]) std::memset(flags + 4 * i, 1, 4);
      }
    }
  }
}

void TensorCores::copy(const Execution& exec) {
  for (Block& block : tensor_memory_.blocks_of(exec)) copy_to(exec, block);
  constexpr u32 kBytes[] = {4096, 2048, 2048, 2048, 512};
  tracer_.record(exec, {exec.pc, TraceEntry::Tensor, 0, 0, 0, kBytes[exec.in.form], 0});
}

// From the block's own shared memory.
void TensorCores::copy_to(const Execution& exec, Block& block) {
  const FillShape shape = FillShape(exec.in.form);
  const SharedLayout layout(wide_scalar(findings_, exec, 1));
  const u32 address = scalar(findings_, exec, 0), chunks = shape == FillShape::S128x256 ? 2 : 1;
  if (!layout.understood) findings_.halt(Problem::UnknownOperand, {exec.site(Action::MatrixDescriptor)});
  if (address >> 16)
    findings_.halt(Problem::TensorRows, {exec.site(Action::Write)}, {RegionKind::Tensor, address >> 16});
  auto in_shared = [&](u32 at) {
    return memory_.locate(exec, Space::SharedCluster, in_peer(at, block.cluster_rank), 16, 16, Action::Read);
  };
  const Place target = tensor_memory_.locate(exec, block, address, 4 * chunks, Action::Write);
  Sweep(memory_, exec, target, Action::Write, {Agent::Mma}).touch(target.offset, TensorMemory::offset(0, 4 * chunks));
  Sweep source(memory_, exec, in_shared(layout.start), Action::Read, {Agent::Mma, true});
  // Which 32 rows of the source each quarter of tensor memory gets.
  constexpr u32 kQuarters[][4] = {{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 0, 1}, {0, 0, 1, 1}, {0, 0, 0, 0}};
  for (u32 row = 0; row < TensorMemory::kRows; ++row)
    for (u32 chunk = 0; chunk < chunks; ++chunk) {
      const u32* quarters = kQuarters[int(shape)];
      const Place from = in_shared(layout.k_major(quarters[row / 32] * 32 + row % 32, chunk));
      if (std::find(quarters, quarters + 4, quarters[row / 32]) - quarters == row / 32) source.touch(from.offset, 16);
      u8 bytes[16], flags[16];
      for (u32 i = 0; i < 16; ++i) {
        const bool widens = exec.in.has(Flag::Packed);
        const u64 at = from.offset + (widens ? i / 2 : i);
        bytes[i] = widens ? u8((from.region->data[at] >> i % 2 * 4 & 15) << kFp4Shift) : from.region->data[at];
        flags[i] = from.region->unwritten[at];
      }
      for (u32 word = 0; word < 4; ++word) {
        const u64 at = target.offset + TensorMemory::offset(row, 4 * chunk + word);
        std::memcpy(target.region->data + at, bytes + 4 * word, 4);
        std::memcpy(&target.region->unwritten[at], flags + 4 * word, 4);
      }
    }
}

void TensorCores::fence_before_sync(const Execution& exec) {
  order_.learn(exec, order_.with_lanes({}, exec.warp, exec.warp.launched, Agent::MmaIssued));
}

void TensorCores::fence_after_sync(const Execution& exec) {
  exec.warp.behind_tensor_fence = exec.warp.knowledge.of(first_lane(exec.lanes)).loose;
}

}  // namespace ws
