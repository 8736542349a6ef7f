#include "tensor_cores.h"

#include <bitset>
#include <optional>

#include "numbers.h"
#include "tensor_map.h"

namespace ws {
namespace {

constexpr u32 kMaxRows = 256, kMaxDepth = 64;

u32 field(u64 word, int low, int bits) { return u32(word >> low) & ((1u << bits) - 1); }

// Where a shared-memory descriptor puts the 16-byte chunks of a matrix.
struct SharedLayout {
  u32 start, leading, stride, phase, span;

  explicit SharedLayout(u64 descriptor)
      : start(field(descriptor, 0, 14) << 4),
        leading(field(descriptor, 16, 14) << 4),
        stride(field(descriptor, 32, 14) << 4),
        phase(field(descriptor, 49, 3)),
        span(field(descriptor, 62, 2) ? 256 >> field(descriptor, 62, 2) : 16) {}

  static bool understood(u64 descriptor) { return !field(descriptor, 52, 10); }

  u32 k_major(u32 row, u32 chunk) const {
    return swizzled(start + row / 8 * stride + row % 8 * span + chunk * (span == 16 ? leading : 16), span, phase);
  }

  u32 mn_major(u32 chunk, u32 k) const {
    const u32 across = span / 16, outer = span == 16 ? stride : leading, deeper = span == 16 ? leading : stride;
    return swizzled(start + chunk % across * 16 + chunk / across * outer + k % 8 * span + k / 8 * deeper, span, phase);
  }
};

std::optional<Number> number_of(MmaKind kind, u32 code) {
  using enum Number;
  constexpr std::optional<Number> narrow[8] = {E4m3, E5m2, {}, E2m3, E3m2, E2m1};
  switch (kind) {
    case MmaKind::F16: return code < 2 ? std::optional(code ? Bf16 : F16) : std::nullopt;
    case MmaKind::Tf32: return code == 2 ? std::optional(Tf32) : std::nullopt;
    case MmaKind::F8f6f4:
    case MmaKind::Mxf8f6f4: return narrow[code];
    default: return code == 1 ? std::optional(E2m1) : std::nullopt;
  }
}

// With M = 64, each warp's quarter of tensor memory holds 16 rows.
u32 tensor_row(u32 row, u32 rows, u32 top) { return rows == 64 ? row / 16 * 32 + row % 16 + top : row; }

}  // namespace

// A or B: `rows` of M or N, each `depth` deep.
struct TensorCores::Matrix {
  Number type;
  u32 rows, depth;
  std::bitset<kMaxRows> spoiled{};
  float values[kMaxRows * kMaxDepth];

  Matrix(Number type, u32 rows, u32 depth) : type(type), rows(rows), depth(depth) {}
  float* row(u32 index) { return values + index * depth; }
};

void TensorCores::fetch_shared(const Execution& exec, u64 descriptor, bool transposed, Matrix& matrix) {
  const u32 per_chunk = matrix.depth / 2, used = per_chunk * bits_of(matrix.type) / 8;  // narrow types may be padded
  if (!SharedLayout::understood(descriptor) || (transposed && matrix.depth == kMaxDepth))
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::MatrixDescriptor)});
  const SharedLayout layout(descriptor);
  const Place first = memory_.locate(exec, Space::Shared, layout.start, 16, 16, Action::Read);
  Sweep sweep(memory_, exec, first, Action::Read, {Agent::Mma, true});
  const Region& shared = *first.region;
  auto fetch = [&](u32 address, float* values) {
    const u64 offset = u64(address) - kSharedBase;
    if (offset > shared.size - 16)
      findings_.halt(Problem::OutOfBounds, {exec.site(Action::Read)}, {RegionKind::Shared, i64(offset)});
    sweep.touch(offset, 16);
    decode(matrix.type, shared.data + offset, per_chunk, values);
    return &shared.unwritten[offset];
  };
  for (u32 row = 0; row < matrix.rows && !transposed; ++row)
    for (u32 chunk = 0; chunk < 2; ++chunk)
      if (any_set(fetch(layout.k_major(row, chunk), matrix.row(row) + chunk * per_chunk), used))
        matrix.spoiled[row] = true;
  for (u32 row = 0; row < matrix.rows && transposed; row += per_chunk)
    for (u32 k = 0; k < matrix.depth; ++k) {
      float values[kMaxDepth];
      const u8* flags = fetch(layout.mn_major(row / per_chunk, k), values);
      for (u32 i = 0; i < std::min(per_chunk, matrix.rows - row); ++i) {
        matrix.row(row + i)[k] = values[i];
        if (flags[i * used / per_chunk]) matrix.spoiled[row + i] = true;
      }
    }
}

void TensorCores::fetch_tensor(const Execution& exec, u32 address, Matrix& matrix) {
  constexpr u32 kColumns = 8;
  const u32 top = address >> 16;
  if (matrix.depth * bits_of(matrix.type) != 32 * kColumns)
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::NarrowInTensorMemory)});
  if (top & ~(matrix.rows == 64 ? 16 : 0))
    findings_.halt(Problem::TensorRows, {exec.site(Action::Read)}, {RegionKind::Tensor, top});
  const Place place = tensor_memory_.locate(exec, address & 0xFFFF, kColumns, Action::Read);
  Sweep sweep(memory_, exec, place, Action::Read, {Agent::Mma});
  for (u32 row = 0; row < matrix.rows; ++row) {
    u8 bytes[4 * kColumns];
    for (u32 column = 0; column < kColumns; ++column) {
      const u64 at = place.offset + TensorMemory::offset(tensor_row(row, matrix.rows, top), column);
      if (row % 16 == 0) sweep.touch(at, 64);
      std::memcpy(bytes + 4 * column, place.region->data + at, 4);
      if (any_set(&place.region->unwritten[at], 4)) matrix.spoiled[row] = true;
    }
    decode(matrix.type, bytes, matrix.depth, matrix.row(row));
  }
}

// The scales of row r are bytes of column r / 32, in row r % 32 of each quarter of tensor memory.
void TensorCores::apply_scales(const Execution& exec, u32 address, u32 first_byte, u32 block, bool e8m0, bool of_a,
                               Matrix& matrix) {
  const u32 count = matrix.depth / block, columns = (matrix.rows + 31) / 32;
  if (first_byte + count > 4) findings_.halt(Problem::BadDescriptor, {exec.site(Action::ScaleFactorId)});
  const Place place = tensor_memory_.locate(exec, address & 0xFFFF, columns, Action::Read);
  Sweep(memory_, exec, place, Action::Read, {Agent::Mma}).touch(place.offset, TensorMemory::offset(0, columns));
  for (u32 row = 0; row < matrix.rows; ++row)
    for (u32 i = 0; i < count; ++i) {
      const u64 at = place.offset + TensorMemory::offset(of_a ? row : row % 32, row / 32) + first_byte + i;
      const u8 code = place.region->data[at];
      const float scale = e8m0 ? e8m0_value(code) : value_table(Number::E4m3)[code & 0x7F];
      if (place.region->unwritten[at]) matrix.spoiled[row] = true;
      for (float& value : std::span(matrix.row(row) + i * block, block)) value *= scale;
    }
}

void TensorCores::mma(const Execution& exec) {
  const Instr& in = exec.in;
  const MmaKind kind = MmaKind(in.form);
  const u32 descriptor = scalar(findings_, exec, 5), address = scalar(findings_, exec, 0), top = address >> 16;
  const bool scaled = kind >= MmaKind::Mxf8f6f4, accumulates = scalar(findings_, exec, 6) & 1;
  const u32 m = scaled ? field(descriptor, 27, 2) << 7 : field(descriptor, 24, 5) << 4, n = field(descriptor, 17, 6)
                                                                                            << 3;
  const u32 depth = kind == MmaKind::Tf32 ? 8 : kind == MmaKind::F16 ? 16 : kind < MmaKind::Mxf4 ? 32 : kMaxDepth;
  const auto a_type = number_of(kind, field(descriptor, 7, 3)),
             b_type = number_of(kind, field(descriptor, 10, kind < MmaKind::Mxf4 ? 3 : 2));
  if (!a_type || !b_type || (m != 64 && m != 128) || !n || n > kMaxRows)
    findings_.halt(Problem::BadDescriptor, {exec.site(Action::ShapeOrTypes)});
  if (field(descriptor, 2, 1) ||
      (scaled ? field(descriptor, 31, 1) : field(descriptor, 4, 2) != 1 || scalar(findings_, exec, 7)))
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::MmaMode)});
  if (top & ~(m == 64 ? 16 : 0))
    findings_.halt(Problem::TensorRows, {exec.site(Action::Write)}, {RegionKind::Tensor, top});

  Matrix a(*a_type, m, depth), b(*b_type, n, depth);
  if (in.has(Flag::TensorA)) fetch_tensor(exec, scalar(findings_, exec, 1), a);
  else fetch_shared(exec, wide_scalar(findings_, exec, 1), field(descriptor, 15, 1), a);
  fetch_shared(exec, wide_scalar(findings_, exec, 3), field(descriptor, 16, 1), b);
  if (scaled) {
    const u32 block = kind == MmaKind::Mxf4Block16 ? 16 : 32;
    apply_scales(exec, scalar(findings_, exec, 7), field(descriptor, 29, 2), block, field(descriptor, 23, 1), true, a);
    apply_scales(exec, scalar(findings_, exec, 8), field(descriptor, 4, 2), block, field(descriptor, 23, 1), false, b);
  }
  alignas(32) float by_depth[kMaxDepth][TensorMemory::kRows];
  const float sign = field(descriptor, 13, 1) != field(descriptor, 14, 1) ? -1 : 1,
              kept = std::ldexp(1.0f, -int(in.offset));
  for (u32 row = 0; row < m; ++row)
    for (u32 k = 0; k < depth; ++k) by_depth[k][row] = sign * a.row(row)[k];

  const Place place = tensor_memory_.locate(exec, address & 0xFFFF, n, Action::Write);
  Sweep sweep(memory_, exec, place, Action::Write, {Agent::Mma});
  const bool any_spoiled = a.spoiled.any() || b.spoiled.any();
  for (u32 column = 0; column < n; ++column)
    for (u32 first = 0; first < m; first += 16) {
      float products[16] = {}, before[16] = {};
      for (u32 k = 0; k < depth; ++k)
#pragma GCC unroll 1
        for (u32 i = 0; i < 16; ++i) products[i] += by_depth[k][first + i] * b.row(column)[k];
      const u64 at = place.offset + TensorMemory::offset(tensor_row(first, m, top), column);
      sweep.touch(at, 64);
      u32 after[16];
      u8* flags = &place.region->unwritten[at];
      if (accumulates) std::memcpy(before, place.region->data + at, 64);
      else std::memset(flags, 0, 64);
      for (u32 i = 0; i < 16; ++i) after[i] = accumulate(before[i] * kept, products[i]);
      std::memcpy(place.region->data + at, after, 64);
      for (u32 i = 0; i < 16 && any_spoiled; ++i)
        if (a.spoiled[first + i] || b.spoiled[column]) std::memset(flags + 4 * i, 1, 4);
    }
  budget_.spend(m * n * depth / 2048);
  tracer_.record(exec.warp, {exec.pc, TraceEntry::Tensor, 0, 0, 0, 32 * (m + n), 128 * n * 16});
}

void TensorCores::copy(const Execution& exec) {
  const FillShape shape = FillShape(exec.in.form);
  const u64 descriptor = wide_scalar(findings_, exec, 1);
  const u32 address = scalar(findings_, exec, 0), chunks = shape == FillShape::S128x256 ? 2 : 1;
  if (!SharedLayout::understood(descriptor))
    findings_.halt(Problem::UnknownOperand, {exec.site(Action::MatrixDescriptor)});
  if (address >> 16)
    findings_.halt(Problem::TensorRows, {exec.site(Action::Write)}, {RegionKind::Tensor, address >> 16});
  const SharedLayout layout(descriptor);
  const Place target = tensor_memory_.locate(exec, address, 4 * chunks, Action::Write);
  Sweep(memory_, exec, target, Action::Write, {Agent::Mma}).touch(target.offset, TensorMemory::offset(0, 4 * chunks));
  Sweep source(memory_, exec, memory_.locate(exec, Space::Shared, layout.start, 16, 16, Action::Read), Action::Read,
               {Agent::Mma, true});
  // Which 32 rows of the source each quarter of tensor memory gets.
  constexpr u32 kQuarters[][4] = {{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 0, 1}, {0, 0, 1, 1}, {0, 0, 0, 0}};
  for (u32 row = 0; row < TensorMemory::kRows; ++row)
    for (u32 chunk = 0; chunk < chunks; ++chunk) {
      const u32* quarters = kQuarters[int(shape)];
      const Place from = memory_.locate(exec, Space::Shared, layout.k_major(quarters[row / 32] * 32 + row % 32, chunk),
                                        16, 16, Action::Read);
      if (std::find(quarters, quarters + 4, quarters[row / 32]) - quarters == row / 32) source.touch(from.offset, 16);
      for (u32 word = 0; word < 4; ++word) {
        const u64 at = target.offset + TensorMemory::offset(row, 4 * chunk + word);
        std::memcpy(target.region->data + at, from.data() + 4 * word, 4);
        std::memcpy(&target.region->unwritten[at], &from.region->unwritten[from.offset + 4 * word], 4);
      }
    }
  tracer_.record(exec.warp,
                 {exec.pc, TraceEntry::Tensor, 0, 0, 0, shape == FillShape::S32x128 ? 512 : 2048 * chunks, 0});
}

void TensorCores::fence_before_sync(const Execution& exec) {
  order_.learn(exec, order_.with_lanes({}, exec.warp, exec.warp.launched, Agent::MmaIssued));
}

}  // namespace ws
