// Tensor memory: its allocation, and moves between it and registers.
#include "resolve.h"

namespace ws {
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

// Row 0 of the first of these columns, which must all be allocated.
Machine::Place Machine::tensor_place(const Step& step, u32 column, u32 columns, const char* action) {
  TensorMemory* memory = step.block().tensor.get();
  if (!memory || !columns || u64(column) + columns > TensorMemory::kColumns || (column_range(column, columns) & ~memory->allocated).any())
    halt("tensor_unallocated", {site(step, step.lanes, action)}, Region::kTensor, column);
  return {&memory->region, nullptr, TensorMemory::offset(0, column)};
}

void Machine::tensor_alloc(const Step& step) {
  auto& memory = step.block().tensor;
  if (!memory) {
    memory = std::make_unique<TensorMemory>();
    memory->data.assign(TensorMemory::offset(0, TensorMemory::kColumns), 0xFF);
    memory->region = Region(Region::kTensor, memory->data.data(), memory->data.size(), kUnwritten | kScratch);
    for (u64 offset = 0; offset < memory->data.size(); offset += 1 << Page::kShift)
      memory->region.pages.at(offset).cell_shift = 6;  // no access takes fewer than 16 rows
  }
  if (step.in.op == Op::TensorSeal) return void(memory->sealed = true);
  const u32 columns = scalar(step, 1);
  u32 first = 0;
  const bool sound = !memory->sealed && std::has_single_bit(columns) && columns >= 32 && columns <= TensorMemory::kColumns;
  while (sound && first < TensorMemory::kColumns && (memory->allocated & column_range(first, columns)).any()) first += columns;
  if (!sound || first == TensorMemory::kColumns) halt("tensor_allocation", {site(step, step.lanes, "allocates")});
  memory->allocated |= column_range(first, columns);
  memory->last_allocation = site(step, step.lanes, "allocates");
  std::memset(&memory->region.unwritten[TensorMemory::offset(0, first)], 1, TensorMemory::offset(0, columns));

  const Place place = locate(step, Space::Shared, scalar(step, 0), 4, 4, "write");
  Sweep(*this, step, place, {Agent::Together}, true).touch(place.offset, 4);
  std::memcpy(place.data(), &first, 4);
  std::memset(&place.region->unwritten[place.offset], 0, 4);
  ++version_;
}

// Another block may get the columns at once, so this counts as a write to them.
void Machine::tensor_free(const Step& step) {
  const u32 first = scalar(step, 0), columns = scalar(step, 1);
  const Place place = tensor_place(step, first, columns, "frees");
  Sweep(*this, step, place, {Agent::Together}, true).touch(place.offset, TensorMemory::offset(0, columns));
  step.block().tensor->allocated &= ~column_range(first, columns);
}

void Machine::tensor_move(const Step& step) {
  const Instr& in = step.in;
  Warp& warp = step.warp;
  const bool stores = in.op == Op::TensorStore;
  const TensorShape shape = TensorShape(in.form);
  const u32 address = scalar(step, 0), top = address >> 16, left = address & 0xFFFF, rows = shape == TensorShape::S32x32 ? 32 : 16;
  const u32 count = stores ? in.ns - 1 : in.nd, split = u32(in.offset) & 0xFFFF;
  const char* action = stores ? "write" : "read";
  if (top / 32 != warp.index % 4 || top % rows) halt("tensor_rows", {site(step, step.lanes, action)}, Region::kTensor, top);

  // The registers of one step fill whole columns: one run of them, or two with the split shape.
  const bool two = shape == TensorShape::S16x32x2;
  const u32 first = left + position(shape, 0, in.target, 0).second;
  const u32 columns = left + position(shape, two ? 0 : kLanes - 1, in.target + count - 1, 0).second - first + 1;
  for (u32 half = 0; half <= two; ++half) {
    const Place place = tensor_place(step, first + half * split, columns, action);
    Sweep sweep(*this, step, place, {stores ? Agent::TensorStore : Agent::TensorLoad}, stores);
    for (u32 column = 0; column < columns; ++column) sweep.touch(place.offset + TensorMemory::offset(top, column), 4 * rows);
  }

  Region& region = step.block().tensor->region;
  for (u32 i = 0; i < count; ++i) {
    Lanes values = stores ? read(warp, in.s[1 + i]) : Lanes{};
    Taint taint = stores ? taint_of(warp, in.s[1 + i]) : Taint{{}, step.pc};
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const auto [row, column] = position(shape, lane, in.target + i, split);
      const u64 at = TensorMemory::offset(top + row, left + column) % region.size;
      stores ? std::memcpy(region.data + at, &values[lane], 4) : std::memcpy(&values[lane], region.data + at, 4);
      for (int byte = 0; byte < 4; ++byte)
        if (stores) region.unwritten[at + byte] = taint.bytes[byte] >> lane & 1;
        else taint.bytes[byte] |= Mask(region.unwritten[at + byte]) << lane;
    }
    if (!stores) warp.registers[in.d[i]] = values, warp.taints[in.d[i]] = taint;
  }
}

}  // namespace ws
