#include "tensor_memory.h"

#include <bitset>

namespace ws {

struct BlockTensorMemory {
  std::vector<u8> data = std::vector<u8>(TensorMemory::offset(0, TensorMemory::kColumns), 0xFF);
  Region region{RegionKind::Tensor, data.data(), data.size(), kUnwritten | kScratch};
  std::bitset<TensorMemory::kColumns> allocated;
  Site last_allocation{};
  bool relinquished = false;

  BlockTensorMemory() {
    // No access takes fewer than 16 rows.
    for (u64 offset = 0; offset < data.size(); offset += 1 << Page::kShift) region.pages.at(offset).cell_shift = 6;
  }
};

namespace {

// The row and the column, from the address, of a lane's register.
std::pair<u32, u32> position(TensorShape shape, u32 lane, u32 index, u32 split) {
  switch (shape) {
    case TensorShape::S32x32: return {lane, index};
    case TensorShape::S16x64: return {lane / 4 + lane % 2 * 8, lane / 2 % 2 + 2 * index};
    case TensorShape::S16x128: return {lane / 4 + index % 2 * 8, lane % 4 + index / 2 * 4};
    case TensorShape::S16x256: return {lane / 4 + index / 2 % 2 * 8, lane % 4 * 2 + index % 2 + index / 4 * 8};
    default: return {lane % 16, index + lane / 16 * split};
  }
}

std::bitset<TensorMemory::kColumns> column_range(u32 first, u32 count) {
  return ~std::bitset<TensorMemory::kColumns>() >> (TensorMemory::kColumns - count) << first;
}

}  // namespace

Place TensorMemory::locate(const Execution& exec, u32 column, u32 columns, Action action) {
  BlockTensorMemory* memory = exec.block().tensor_memory.find();
  if (!memory || !columns || u64(column) + columns > kColumns ||
      (column_range(column, columns) & ~memory->allocated).any())
    findings_.halt(Problem::TensorUnallocated, {exec.site(action)}, {RegionKind::Tensor, column});
  return {&memory->region, nullptr, offset(0, column)};
}

void TensorMemory::relinquish_permit(const Execution& exec) { exec.block().tensor_memory.get().relinquished = true; }

void TensorMemory::allocate(const Execution& exec) {
  BlockTensorMemory* const memory = &exec.block().tensor_memory.get();
  const u32 columns = scalar(findings_, exec, 1);
  u32 first = 0;
  const bool sound = !memory->relinquished && std::has_single_bit(columns) && columns >= 32 && columns <= kColumns;
  while (sound && first < kColumns && (memory->allocated & column_range(first, columns)).any()) first += columns;
  if (!sound || first == kColumns) findings_.halt(Problem::TensorAllocation, {exec.site(Action::Allocates)});
  memory->allocated |= column_range(first, columns);
  memory->last_allocation = exec.site(Action::Allocates);
  std::memset(&memory->region.unwritten[offset(0, first)], 1, offset(0, columns));

  const Place place = memory_.locate(exec, Space::Shared, scalar(findings_, exec, 0), 4, 4, Action::Write);
  Sweep(memory_, exec, place, Action::Write, {Agent::Together}).touch(place.offset, 4);
  std::memcpy(place.data(), &first, 4);
  std::memset(&place.region->unwritten[place.offset], 0, 4);
  memory_.note_change();
}

// Another block may get the columns at once, so this counts as a write to them.
void TensorMemory::deallocate(const Execution& exec) {
  const u32 first = scalar(findings_, exec, 0), columns = scalar(findings_, exec, 1);
  const Place place = locate(exec, first, columns, Action::Frees);
  Sweep(memory_, exec, place, Action::Write, {Agent::Together}).touch(place.offset, offset(0, columns));
  exec.block().tensor_memory.get().allocated &= ~column_range(first, columns);
}

void TensorMemory::move(const Execution& exec, Action role) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  const bool stores = role == Action::Write;
  const TensorShape shape = TensorShape(in.form);
  const u32 address = scalar(findings_, exec, 0), top = address >> 16, left = address & 0xFFFF,
            rows = shape == TensorShape::S32x32 ? 32 : 16;
  const u32 count = stores ? in.ns - 1 : in.nd, split = u32(in.offset) & 0xFFFF;
  if (top / 32 != warp.index % 4 || top % rows)
    findings_.halt(Problem::TensorRows, {exec.site(role)}, {RegionKind::Tensor, top});

  // The registers of one execution fill whole columns: one run of them, or two with the split shape.
  const bool two = shape == TensorShape::S16x32x2;
  const u32 first = left + position(shape, 0, in.target, 0).second;
  const u32 columns = left + position(shape, two ? 0 : kLanes - 1, in.target + count - 1, 0).second - first + 1;
  for (u32 half = 0; half <= two; ++half) {
    const Place place = locate(exec, first + half * split, columns, role);
    Sweep sweep(memory_, exec, place, role, {stores ? Agent::TensorStore : Agent::TensorLoad});
    for (u32 column = 0; column < columns; ++column) sweep.touch(place.offset + offset(top, column), 4 * rows);
  }

  Region& region = exec.block().tensor_memory.get().region;
  for (u32 i = 0; i < count; ++i) {
    Lanes values = stores ? exec.source(1 + i) : Lanes{};
    Taint taint = stores ? warp.taint(in.s[1 + i]) : Taint{{}, exec.pc};
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const auto [row, column] = position(shape, lane, in.target + i, split);
      const u64 at = offset(top + row, left + column) % region.size;
      stores ? std::memcpy(region.data + at, &values[lane], 4) : std::memcpy(&values[lane], region.data + at, 4);
      for (int byte = 0; byte < 4; ++byte)
        if (stores) region.unwritten[at + byte] = taint.bytes[byte] >> lane & 1;
        else taint.bytes[byte] |= Mask(region.unwritten[at + byte]) << lane;
    }
    if (!stores) warp.registers[in.d[i]] = values, warp.taints[in.d[i]] = taint;
  }
}

void TensorMemory::wait(const Execution& exec) {
  order_.learn(exec,
               order_.with_lanes({}, exec.warp, kAllLanes, exec.in.form ? Agent::TensorStore : Agent::TensorLoad));
}

void TensorMemory::check_all_freed(const Execution& exec) {
  if (const BlockTensorMemory* memory = exec.block().tensor_memory.find(); memory && memory->allocated.any())
    findings_.report(Problem::TensorLeak, {memory->last_allocation, exec.site(Action::Exit)});
}

}  // namespace ws
