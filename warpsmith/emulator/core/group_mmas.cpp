#include "group_mmas.h"

#include "numbers.h"

namespace ws {

struct WarpGroupMmas {
  struct Register {
    u32 group = 0;   // the number, from 1, of the last group that accumulates in it
    u32 fences = 0;  // 1 + the fences that had been executed when an ordinary instruction computed it
    u32 pc = 0;      // of that wgmma, or of that instruction
  };
  std::vector<Register> registers;  // by slot
  std::vector<u32> commits;         // their times
  u32 complete = 0, fences = 0;

  // Of the last wgmma.
  float products[Matrix::kMaxRows / RowGroup::kColumns][RowGroup::kColumns][RowGroup::kRows] = {};
  std::bitset<Matrix::kMaxRows> spoiled_rows, spoiled_columns;
};

namespace {

constexpr u32 kGroupWarps = 4;

WarpGroupMmas& state_of(Warp& warp) {
  WarpGroupMmas& state = warp.group_mmas.get();
  state.registers.resize(warp.registers.size());
  return state;
}

}  // namespace

void GroupMmas::require_fence(const Execution& exec, Slot slot) {
  const WarpGroupMmas& state = state_of(exec.warp);
  if (slot < 0 || state.registers[slot].fences <= state.fences) return;
  const Site write = Execution::of(exec.warp, {state.registers[slot].pc, exec.lanes}).site(Action::Write);
  findings_.report(Problem::RegistersUnfenced, {write, exec.site(Action::Uses)});
}

void GroupMmas::multiply(const Execution& exec) {
  const Instr& in = exec.in;
  WarpGroupMmas& state = state_of(exec.warp);
  if (!state.fences) findings_.report(Problem::RegistersUnfenced, {exec.site(Action::Uses)});
  const Number a_type = Number(in.form % 16), b_type = Number(in.form / 16);
  const u32 depth = 256 / std::max(bits_of(a_type), bits_of(b_type)), n = 8 * in.count,
            rank = exec.block().cluster_rank;
  Matrix a(a_type, RowGroup::kRows, depth), b(b_type, n, depth);
  if (in.ns == 4) {
    const u32 first = exec.warp.index % kGroupWarps * RowGroup::kRows;
    fetch(findings_, memory_, exec,
          {wide_scalar(findings_, exec, 2), in.has(Flag::TransposedA), rank, first, a.rows, Agent::GroupMma}, a, 0);
  }
  // A register holds 16 bytes of K for each of 8 rows. The odd ones hold rows 8 to 15.
  for (u32 i = 0; i < 4 && in.ns == 6; ++i) {
    require_fence(exec, in.s[2 + i]);
    const u8* bytes = reinterpret_cast<const u8*>(exec.source(2 + i).v);
    for (u32 row = 0; row < 8; ++row)
      decode(a_type, bytes + 16 * row, depth / 2, a.row(i % 2 * 8 + row) + i / 2 * depth / 2);
    each_lane(exec.warp.taint(in.s[2 + i]).lanes(), [&](int lane) { a.spoiled[i % 2 * 8 + lane / 4] = true; });
  }
  fetch(findings_, memory_, exec,
        {wide_scalar(findings_, exec, 0), in.has(Flag::Transposed), rank, 0, n, Agent::GroupMma}, b, 0);

  const RowGroup rows(a, 0, in.has(Flag::Negated));
  for (u32 column = 0; column < n; column += RowGroup::kColumns)
    rows.multiply(b, column, state.products[column / RowGroup::kColumns]);
  state.spoiled_rows = a.spoiled;
  state.spoiled_columns = b.spoiled;
  budget_.spend(RowGroup::kRows * n * depth / 2048);
  tracer_.record(exec, {exec.pc, TraceEntry::Tensor, 0, 0, 0, 32 * (RowGroup::kRows * (in.ns == 4) + n / kGroupWarps),
                        16 * n * 16});
}

// Lane 4r + c holds, of each 8 columns, columns 2c and 2c + 1 of row r, and then of row r + 8.
void GroupMmas::accumulate(const Execution& exec) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  WarpGroupMmas& state = state_of(warp);
  const bool keeps = scalar(findings_, exec, 0) & 1,
             any_spoiled = state.spoiled_rows.any() || state.spoiled_columns.any();
  const u32 halves = Sum(in.form) == Sum::F16 ? 2 : 1;
  for (u32 i = 0; i < in.nd; ++i) {
    if (keeps) require_fence(exec, in.s[1 + i]);
    Taint taint = keeps ? warp.taint(in.s[1 + i]) : Taint{};
    Mask spoiled = taint.lanes();
    Lanes result{};
    for (u32 half = 0; half < halves; ++half) {
      const u32 element = ((in.target + i) * halves + half) % 128;
      auto row = [&](int lane) { return lane / 4 + element / 2 % 2 * 8; };
      auto column = [&](int lane) { return element / 4 * 8 + lane % 4 * 2 + element % 2; };
      float products[kLanes];
      Lanes sums = exec.source(1 + i);
      for (int lane = 0; lane < kLanes; ++lane) {
        products[lane] =
            state.products[column(lane) / RowGroup::kColumns][column(lane) % RowGroup::kColumns][row(lane)];
        sums[lane] >>= 16 * half;
      }
      ws::accumulate(Sum(in.form), sums.v, products, kLanes, keeps);
      for (int lane = 0; lane < kLanes; ++lane) result[lane] |= sums[lane] << 16 * half;
      if (any_spoiled)
        spoiled |=
            lanes_where([&](int lane) { return state.spoiled_rows[row(lane)] || state.spoiled_columns[column(lane)]; });
    }
    warp.write(in.d[i], kAllLanes, result,
               {{spoiled, spoiled, spoiled, spoiled}, taint.lanes() ? taint.origin : exec.pc});
    state.registers[in.d[i]] = {u32(state.commits.size()) + 1, 0, exec.pc};
  }
}

void GroupMmas::fence(const Execution& exec) { ++state_of(exec.warp).fences; }

void GroupMmas::commit(const Execution& exec) {
  state_of(exec.warp).commits.push_back(exec.block().now++);
  memory_.note_change();
}

// A group is the whole warpgroup's, so any of its warps learns that all four are done with shared memory.
bool GroupMmas::wait(const Execution& exec) {
  WarpGroupMmas& state = state_of(exec.warp);
  const i64 complete = i64(state.commits.size()) - exec.in.offset;
  if (complete <= state.complete) return true;
  std::vector<Warp>& warps = exec.block().warps;
  const u32 first = exec.warp.index / kGroupWarps * kGroupWarps;
  if (first + kGroupWarps > warps.size()) findings_.halt(Problem::PartialWarp, {exec.site(Action::Executes)});
  Clock done;
  for (Warp& warp : std::span(warps).subspan(first, kGroupWarps)) {
    const WarpGroupMmas* theirs = warp.group_mmas.find();
    if (!theirs || i64(theirs->commits.size()) < complete) return false;
    done = order_.with_lanes(done, warp, kAllLanes, Agent::GroupMma, theirs->commits[complete - 1]);
  }
  order_.learn(exec, done);
  state.complete = u32(complete);
  return true;
}

// A move uses no register and computes none: the compiler emits many, and ptxas removes them.
void GroupMmas::watch(const Execution& exec) {
  const Instr& in = exec.in;
  if (in.op == Op::GroupSum) return;
  WarpGroupMmas& state = *exec.warp.group_mmas.find();
  const bool moves = in.op == Op::Alu && alu_forms()[in.form].moves;
  WarpGroupMmas::Register result{0, moves ? 0 : state.fences + 1, exec.pc};
  for (int i = 0; i < in.ns; ++i) {
    if (in.s[i] < 0) continue;
    const WarpGroupMmas::Register& source = state.registers[in.s[i]];
    if (moves && std::tie(source.group, source.fences) > std::tie(result.group, result.fences)) result = source;
    if (moves || source.group <= state.complete) continue;
    const Site write = Execution::of(exec.warp, {source.pc, exec.lanes}).site(Action::Write);
    findings_.report(Problem::AccumulatorInFlight, {write, exec.site(Action::Uses)});
  }
  for (int i = 0; i < in.nd; ++i) state.registers[in.d[i]] = result;
}

}  // namespace ws
