#include "warp_matrices.h"

#include "numbers.h"

namespace ws {
namespace {

// An 8 x 8 matrix of 16-bit elements, with a flag for each unwritten byte. Its rows are the lanes' words in order.
struct Tile {
  alignas(32) u16 values[8][8];
  u16 flags[8][8] = {};
  bool spoiled = false;

  Tile() = default;
  Tile(const Lanes& fragment, const Taint& taint) : spoiled(taint.lanes()) {
    std::memcpy(values, fragment.v, sizeof values);
    for (int i = 0; i < 128 && spoiled; ++i) reinterpret_cast<u8*>(flags)[i] = taint.bytes[i % 4] >> i / 4 & 1;
  }

  void transpose() {
    for (int r = 0; r < 8; ++r)
      for (int c = 0; c < r; ++c) {
        std::swap(values[r][c], values[c][r]);
        std::swap(flags[r][c], flags[c][r]);
      }
  }

  Lanes fragment() const { return std::bit_cast<Lanes>(values); }

  Taint taint(u32 origin) const {
    Taint result{{}, origin};
    for (int i = 0; i < 128 && spoiled; ++i)
      result.bytes[i % 4] |= Mask(reinterpret_cast<const u8*>(flags)[i]) << i / 4;
    return result;
  }
};

Mask row_lanes(int matrices) { return kAllLanes >> (kLanes - 8 * matrices); }

}  // namespace

void WarpMatrices::load(const Execution& exec) {
  const Instr& in = exec.in;
  Tile tiles[4];
  const Request request{Action::Read, in.space, 16, in.offset, 0, Agent::Together};
  memory_.resolve(exec.only(row_lanes(in.nd)), request, [&](const Access& access) {
    if (access.owner != &exec.block()) findings_.halt(Problem::WildAddress, {access.site(Action::Read)});
    memory_.check_reads(access);
    each_lane(access.lanes, [&](int lane) {
      Tile& tile = tiles[lane / 8];
      const u8* flags = &access.region.unwritten[access.offsets[lane]];
      std::memcpy(tile.values[lane % 8], access.region.data + access.offsets[lane], 16);
      std::memcpy(tile.flags[lane % 8], flags, 16);
      tile.spoiled |= any_set(flags, 16);
    });
  });
  for (int i = 0; i < in.nd; ++i) {
    if (in.has(Flag::Transposed)) tiles[i].transpose();
    exec.warp.registers[in.d[i]] = tiles[i].fragment();
    exec.warp.taints[in.d[i]] = tiles[i].taint(exec.pc);
  }
}

void WarpMatrices::store(const Execution& exec) {
  const Instr& in = exec.in;
  Tile tiles[4];
  for (int i = 0; i < in.ns - 2; ++i) {
    tiles[i] = Tile(exec.source(2 + i), exec.warp.taint(in.s[2 + i]));
    if (in.has(Flag::Transposed)) tiles[i].transpose();
  }
  const Request request{Action::Write, in.space, 16, in.offset};
  memory_.resolve(exec.only(row_lanes(in.ns - 2)), request, [&](const Access& access) {
    if (access.owner != &exec.block()) findings_.halt(Problem::WildAddress, {access.site(Action::Write)});
    each_lane(access.lanes, [&](int lane) {
      memory_.check_write(access, lane);
      std::memcpy(access.region.data + access.offsets[lane], tiles[lane / 8].values[lane % 8], 16);
      std::memcpy(&access.region.unwritten[access.offsets[lane]], tiles[lane / 8].flags[lane % 8], 16);
    });
  });
  memory_.note_change();
}

void WarpMatrices::transpose(const Execution& exec) {
  const Taint taint = exec.warp.taint(exec.in.s[0]);
  Tile tile(exec.source(0), taint);
  tile.transpose();
  exec.warp.registers[exec.in.d[0]] = tile.fragment();
  exec.warp.taints[exec.in.d[0]] = tile.taint(taint.origin);
}

// m16n8. A register of A or B holds 16 bytes of K for each of 8 rows; A's odd registers hold rows 8 to 15.
void WarpMatrices::mma(const Execution& exec) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  const Number a_type = Number(in.form % 8), b_type = Number(in.form / 8);
  const int depth = 128 / std::max(bits_of(a_type), bits_of(b_type));
  float products[16][8] = {};
  u32 spoiled_rows = 0, spoiled_columns = 0, origin = 0;
  auto unpack = [&](Slot slot, Number type, float* values, u32& spoiled, int first) {
    decode(type, reinterpret_cast<const u8*>(warp.read(slot).v), 8 * depth, values);
    const Taint taint = warp.taint(slot);
    each_lane(taint.lanes(), [&](int lane) { spoiled |= 1u << (first + lane / 4), origin = taint.origin; });
  };
  for (int part = 0; part < in.count; ++part) {
    float a[16 * 16], b[8 * 16], by_depth[16][8];
    for (int half = 0; half < 2; ++half)
      unpack(in.s[4 + 2 * part + half], a_type, a + half * 8 * depth, spoiled_rows, 8 * half);
    unpack(in.s[4 + 2 * in.count + part], b_type, b, spoiled_columns, 0);
    for (int n = 0; n < 8; ++n)
      for (int k = 0; k < depth; ++k) by_depth[k][n] = b[n * depth + k];
    for (int k = 0; k < depth; ++k)
      for (int m = 0; m < 16; ++m)
#pragma GCC unroll 1
        for (int n = 0; n < 8; ++n) products[m][n] += a[m * depth + k] * by_depth[k][n];
  }
  Lanes results[4];
  Taint taints[4];
  for (int i = 0; i < 4; ++i) {
    auto row = [&](int lane) { return lane / 4 + i / 2 * 8; };
    auto column = [&](int lane) { return lane % 4 * 2 + i % 2; };
    const Lanes& c = exec.source(i);
    for (int lane = 0; lane < kLanes; ++lane)
      results[i][lane] = accumulate(std::bit_cast<float>(c[lane]), products[row(lane)][column(lane)]);
    taints[i] = warp.taint(in.s[i]);
    Mask spoiled = taints[i].lanes();
    if (spoiled_rows | spoiled_columns) {
      spoiled |=
          lanes_where([&](int lane) { return (spoiled_rows >> row(lane) | spoiled_columns >> column(lane)) & 1; });
      taints[i].origin = origin;
    }
    taints[i].bytes.fill(spoiled);
  }
  for (int i = 0; i < 4; ++i) warp.registers[in.d[i]] = results[i], warp.taints[in.d[i]] = taints[i];
}

}  // namespace ws
