#include "tensor_memory.h"

#include <bitset>

namespace ws {

struct BlockTensorMemory {
  static constexpr u64 kBytes = TensorMemory::offset(0, TensorMemory::kColumns);

  std::vector<u8> data;  // up to the last column that it has had: most blocks take few
  Region region{RegionKind::Tensor, nullptr, kBytes, kScratch};
  std::bitset<TensorMemory::kColumns> allocated;
  Site last_allocation{};
  bool relinquished = false;
  // The allocations and frees that it has begun together with its peer, and whether the last is still under way.
  u32 meetings = 0;
  bool meeting = false;
  std::optional<u32> granted;  // the columns that its peer has taken for both

  BlockTensorMemory() {
    // No access takes fewer than 16 rows.
    for (u64 offset = 0; offset < kBytes; offset += 1 << Page::kShift)
      region.pages.at(offset >> Page::kShift).cell_shift = 6;
  }

  void add_unwritten(u32 first, u32 columns) {
    const u64 size = std::max<u64>(data.size(), TensorMemory::offset(0, first + columns));
    data.resize(size, 0xFF);
    region.data = data.data();
    region.unwritten.resize(size, 1);
    std::fill_n(&region.unwritten[TensorMemory::offset(0, first)], TensorMemory::offset(0, columns), 1);
  }
};

struct WarpTensorLoads {
  std::array<u32, 64> times{};  // of its last loads, by their number
  u64 count = 0;
  u32 used = 0;  // the time up to which it knows them to have been used
};

namespace {

// The row and the column, from the address, of a lane's register. The split shape adds its offset to that.
std::pair<u32, u32> position(TensorShape shape, u32 lane, u32 index) {
  switch (shape) {
    case TensorShape::S32x32: return {lane, index};
    case TensorShape::S16x64: return {lane / 4 + lane % 2 * 8, lane / 2 % 2 + 2 * index};
    case TensorShape::S16x128: return {lane / 4 + index % 2 * 8, lane % 4 + index / 2 * 4};
    case TensorShape::S16x256: return {lane / 4 + index / 2 % 2 * 8, lane % 4 * 2 + index % 2 + index / 4 * 8};
    default: return {lane % 16, index};
  }
}

std::bitset<TensorMemory::kColumns> column_range(u32 first, u32 count) {
  return ~std::bitset<TensorMemory::kColumns>() >> (TensorMemory::kColumns - count) << first;
}

}  // namespace

std::span<Block> TensorMemory::blocks_of(const Execution& exec) {
  Block& block = exec.block();
  if (!exec.in.has(Flag::Paired)) return {&block, 1};
  if ((block.cluster_rank | 1) >= block.cluster->blocks.size())
    findings_.halt(Problem::NoPeer, {exec.site(Action::Executes)});
  return {&block - block.cluster_rank % 2, 2};
}

Place TensorMemory::locate(const Execution& exec, Block& block, u32 column, u32 columns, Action action) {
  BlockTensorMemory* memory = block.tensor_memory.find();
  if (!memory || !columns || u64(column) + columns > kColumns ||
      (column_range(column, columns) & ~memory->allocated).any())
    findings_.halt(Problem::TensorUnallocated, {exec.site(action)}, {RegionKind::Tensor, column});
  return {&memory->region, nullptr, offset(0, column)};
}

void TensorMemory::relinquish_permit(const Execution& exec) {
  if (!std::exchange(exec.block().tensor_memory.get().relinquished, true) && exec.launch().kernel->has(Op::TensorAlloc))
    gpus_[exec.launch().rank].return_permit(exec.block().cluster->sms, exec.block().cluster_rank);
}

// The first warp of a pair may block until the second comes, so a kernel must be right if it does.
bool TensorMemory::meet_peer(const Execution& exec) {
  BlockTensorMemory& mine = exec.block().tensor_memory.get();
  if (!std::exchange(mine.meeting, true)) ++mine.meetings, memory_.note_change();
  return std::ranges::all_of(blocks_of(exec),
                             [&](Block& block) { return block.tensor_memory.get().meetings >= mine.meetings; });
}

bool TensorMemory::allocate(const Execution& exec) {
  BlockTensorMemory* const memory = &exec.block().tensor_memory.get();
  const u32 columns = scalar(findings_, exec, 1);
  if (memory->relinquished || !std::has_single_bit(columns) || columns < Placement::kColumnsAGroup ||
      (!memory->granted && columns > kColumns - memory->allocated.count()))
    findings_.halt(Problem::TensorAllocation, {exec.site(Action::Allocates)});
  if (!meet_peer(exec)) return false;
  if (!memory->granted) {
    const std::span<Block> blocks = blocks_of(exec);
    const auto taken = gpus_[exec.launch().rank].take_columns(blocks.front().sm, blocks.back().sm, columns);
    if (!taken) return false;
    for (Block& block : blocks) {
      BlockTensorMemory& each = block.tensor_memory.get();
      each.granted = taken;
      each.allocated |= column_range(*taken, columns);
      each.add_unwritten(*taken, columns);
    }
  }
  const u32 first = *std::exchange(memory->granted, std::nullopt);
  memory->meeting = false;
  memory->last_allocation = exec.site(Action::Allocates);

  const Place place = memory_.locate(exec, Space::Shared, scalar(findings_, exec, 0), 4, 4, Action::Write);
  Sweep(memory_, exec, place, Action::Write, {Agent::Together}).touch(place.offset, 4);
  std::memcpy(place.data(), &first, 4);
  std::memset(&place.region->unwritten[place.offset], 0, 4);
  memory_.note_change();
  return true;
}

// Another block may get the columns at once, so this counts as a write to them.
bool TensorMemory::deallocate(const Execution& exec) {
  const u32 first = scalar(findings_, exec, 0), columns = scalar(findings_, exec, 1);
  const Place place = locate(exec, exec.block(), first, columns, Action::Frees);
  if ((first | columns) % Placement::kColumnsAGroup)
    findings_.halt(Problem::TensorAllocation, {exec.site(Action::Frees)});
  if (!meet_peer(exec)) return false;
  Sweep(memory_, exec, place, Action::Write, {Agent::Together}).touch(place.offset, offset(0, columns));
  BlockTensorMemory& memory = exec.block().tensor_memory.get();
  memory.allocated &= ~column_range(first, columns);
  memory.meeting = false;
  gpus_[exec.launch().rank].free_columns(exec.block().sm, first, columns);
  memory_.note_change();
  return true;
}

void TensorMemory::move(const Execution& exec, Action role) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  const bool stores = role == Action::Write;
  const TensorShape shape = TensorShape(in.form);
  const u32 address = scalar(findings_, exec, 0), named = address >> 16, left = address & 0xFFFF,
            rows = shape == TensorShape::S32x32 ? 32 : 16;
  const u32 count = stores ? in.ns - 1 : in.nd, split = u32(in.offset) & 0xFFFF;
  const u32 top = warp.index % 4 * 32 + named % 32;
  if ((named != top && named >= 32) || top % rows)
    findings_.halt(Problem::TensorRows, {exec.site(role)}, {RegionKind::Tensor, named});
  if (named != top) findings_.report(Problem::TensorRowsImplied, {exec.site(role)}, {RegionKind::Tensor, named});

  // The registers of one execution fill whole columns: one run of them, or two with the split shape.
  const bool two = shape == TensorShape::S16x32x2;
  const u32 wide = in.has(Flag::Packed) ? 2 : 1, bytes = 4 / wide;  // the columns of a register, and its bytes in each
  const u32 first = wide * position(shape, 0, in.target).second;
  const u32 columns = wide * (position(shape, two ? 0 : kLanes - 1, in.target + count - 1).second + 1) - first;
  for (u32 half = 0; half <= two; ++half) {
    const Place place = locate(exec, exec.block(), left + first + half * split, columns, role);
    Sweep sweep(memory_, exec, place, role, {stores ? Agent::TensorStore : Agent::TensorLoad});
    for (u32 column = 0; column < columns; ++column) sweep.touch(place.offset + offset(top, column), 4 * rows);
  }
  if (!stores && exec.launch().kernel->has(Op::TensorLoadsUsed)) {
    WarpTensorLoads& loads = warp.tensor_loads.get();
    loads.times[loads.count++ % loads.times.size()] = exec.block().now++;
  }

  Region& region = exec.block().tensor_memory.get().region;
  for (u32 i = 0; i < count; ++i) {
    Lanes values = stores ? exec.source(1 + i) : Lanes{};
    Taint taint = stores ? warp.taint(in.s[1 + i]) : Taint{{}, exec.pc};
    auto transfer = [&](u64 at, void* word, size_t size) {
      stores ? std::memcpy(region.data + at, word, size) : std::memcpy(word, region.data + at, size);
    };
    const u64 whole = offset(top, left + in.target + i) % region.size;
    if (shape == TensorShape::S32x32 && wide == 1 &&
        (stores ? !taint.lanes() : !any_set(&region.unwritten[whole], sizeof values))) {
      transfer(whole, values.v, sizeof values);
      if (stores) std::memset(&region.unwritten[whole], 0, sizeof values);
    } else {
      for (u32 piece = 0; piece < kLanes * wide; ++piece) {
        const u32 lane = piece / wide, first_byte = piece % wide * bytes;
        const auto [row, column] = position(shape, lane, in.target + i);
        const u64 at =
            offset(top + row, left + wide * column + piece % wide + (two && lane >= 16) * split) % region.size;
        u8* word = reinterpret_cast<u8*>(&values[lane]) + first_byte;
        wide == 1 ? transfer(at, word, 4) : transfer(at, word, 2);
        if (!stores && !any_set(&region.unwritten[at], 4)) continue;
        for (u32 byte = 0; byte < bytes; ++byte)
          if (stores) region.unwritten[at + byte] = taint.bytes[first_byte + byte] >> lane & 1;
          else taint.bytes[first_byte + byte] |= Mask(region.unwritten[at + byte]) << lane;
      }
    }
    if (!stores) warp.write(in.d[i], kAllLanes, values, taint);
  }
}

// Lanes that are elsewhere may have uses of their own ahead, so only a whole warp learns anything.
void TensorMemory::note_loads_used(const Execution& exec) {
  WarpTensorLoads* loads = exec.warp.tensor_loads.find();
  const u64 pending = exec.in.offset;
  if (!loads || exec.lanes != exec.warp.alive || pending >= std::min(loads->count, loads->times.size())) return;
  const u32 time = loads->times[(loads->count - 1 - pending) % loads->times.size()];
  if (time > loads->used)
    order_.learn(exec, order_.with_lanes({}, exec.warp, kAllLanes, Agent::LoadUsed, loads->used = time));
}

// ptxas makes the wait for stores a fence behind all that the warp has sent to tensor memory, its loads too.
void TensorMemory::wait(const Execution& exec) {
  const bool stores = exec.in.form;
  const Clock done = order_.with_lanes({}, exec.warp, kAllLanes, stores ? Agent::TensorStore : Agent::TensorLoad);
  order_.learn(exec, stores ? order_.with_lanes(done, exec.warp, kAllLanes, Agent::LoadUsed) : done);
}

void TensorMemory::block_exited(const Execution& exec) {
  const BlockTensorMemory* memory = exec.block().tensor_memory.find();
  Placement& gpu = gpus_[exec.launch().rank];
  if (exec.launch().kernel->has(Op::TensorAlloc) && !(memory && memory->relinquished))
    gpu.return_permit(exec.block().cluster->sms, exec.block().cluster_rank);
  if (!memory || memory->allocated.none()) return;
  findings_.report(
      Problem::TensorLeak,
      {memory->last_allocation.instr ? memory->last_allocation : exec.site(Action::Exit), exec.site(Action::Exit)});
  for (u32 first = 0; first < kColumns; first += Placement::kColumnsAGroup)
    if (memory->allocated[first]) gpu.free_columns(exec.block().sm, first, Placement::kColumnsAGroup);
  memory_.note_change();
}

}  // namespace ws
