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
    const Tile old = *this;
    for (int r = 0; r < 8; ++r)
      for (int c = 0; c < 8; ++c) values[r][c] = old.values[c][r];
    for (int i = 0; i < 64 && spoiled; ++i) flags[i / 8][i % 8] = old.flags[i % 8][i / 8];
  }

  Lanes fragment() const { return std::bit_cast<Lanes>(values); }

  Taint taint(u32 origin) const {
    Taint result{{}, origin};
    for (int i = 0; i < 128 && spoiled; ++i)
      result.bytes[i % 4] |= Mask(reinterpret_cast<const u8*>(flags)[i]) << i / 4;
    return result;
  }
};

// Calls `visit` with each byte of a tile of 8-bit elements: its place in the registers, and its row and column in
// memory. ldmatrix has two registers for 16 rows of 16, and stmatrix one for 8 rows.
template <class F>
void each_transposed_byte(bool loads, int reg, F&& visit) {
  for (int lane = 0; lane < kLanes; ++lane)
    for (int byte = 0; byte < 4; ++byte)
      if (loads) visit(4 * lane + byte, lane % 4 * 4 + byte, lane / 4 + reg % 2 * 8);
      else visit(4 * lane + byte, lane % 4 * 2 + byte % 2, lane / 4 + byte / 2 * 8);
}

u8* bytes_of(u16 (&rows)[8][8]) { return reinterpret_cast<u8*>(rows); }

// Each row's 16 narrow elements get a byte each. What follows them is padding.
void widen(Tile& tile, int bits) {
  for (int row = 0; row < 8; ++row) {
    u8 *values = bytes_of(tile.values) + 16 * row, *flags = bytes_of(tile.flags) + 16 * row;
    for (int i = 15; i >= 0; --i) {
      const int at = bits * i / 8, last = (bits * i + bits - 1) / 8;
      values[i] = (values[at] | values[last] << 8) >> bits * i % 8 & ((1 << bits) - 1);
      flags[i] = flags[at] | flags[last];
    }
  }
}

Mask row_lanes(int matrices) { return kAllLanes >> (kLanes - 8 * matrices); }

}  // namespace

void WarpMatrices::load(const Execution& exec) {
  const Instr& in = exec.in;
  const Request request{Action::Read, in.space, 16, in.offset, 0, {Agent::Together}};
  u64 offsets[kLanes];
  memory_.resolve(exec.only(row_lanes(in.nd)), request, [&](const Access& access) {
    if (access.owner != &exec.block()) findings_.halt(Problem::WildAddress, {access.site(Action::Read)});
    memory_.check_reads(access);
    if (access.lanes & 1) std::copy_n(access.offsets, kLanes, offsets);
    else each_lane(access.lanes, [&](int lane) { offsets[lane] = access.offsets[lane]; });
  });
  const u8 *data = exec.block().shared.data, *flags = exec.block().shared.unwritten.data();
  const MatrixForm form = MatrixForm(in.form);
  bool spoiled = false;
  for (int row = 0; row < 8 * in.nd; ++row) spoiled |= any_set(flags + offsets[row], 16);
  if (!spoiled && form == MatrixForm::B16 && !in.has(Flag::Transposed)) {
    for (int i = 0; i < in.nd; ++i) {
      u32* words = exec.warp.registers[in.d[i]].v;
      for (int row = 0; row < 8; ++row) std::memcpy(words + 4 * row, data + offsets[8 * i + row], 16);
      exec.warp.set_taint(in.d[i], kAllLanes, {});
    }
    return;
  }
  Tile tiles[4];
  for (int row = 0; row < 8 * in.nd; ++row) {
    Tile& tile = tiles[row / 8];
    std::memcpy(tile.values[row % 8], data + offsets[row], 16);
    std::memcpy(tile.flags[row % 8], flags + offsets[row], 16);
    tile.spoiled |= any_set(flags + offsets[row], 16);
  }
  for (int i = 0; i < in.nd && form >= MatrixForm::B6; ++i) widen(tiles[i], form == MatrixForm::B6 ? 6 : 4);
  for (int i = 0; i < in.nd; ++i) {
    Tile tile = tiles[i];
    if (in.has(Flag::Transposed) && form == MatrixForm::B16) tile.transpose();
    else if (in.has(Flag::Transposed))
      each_transposed_byte(true, i, [&](int at, int row, int column) {
        Tile& from = tiles[std::min(i / 2 * 2 + row / 8, in.nd - 1)];
        bytes_of(tile.values)[at] = bytes_of(from.values)[row % 8 * 16 + column];
        tile.spoiled |= bytes_of(tile.flags)[at] = bytes_of(from.flags)[row % 8 * 16 + column];
      });
    exec.warp.write(in.d[i], kAllLanes, tile.fragment(), tile.taint(exec.pc));
  }
}

void WarpMatrices::store(const Execution& exec) {
  const Instr& in = exec.in;
  Tile tiles[4];
  for (int i = 0; i < in.ns - 2; ++i) {
    tiles[i] = Tile(exec.source(2 + i), exec.warp.taint(in.s[2 + i]));
    if (MatrixForm(in.form) != MatrixForm::B16)
      each_transposed_byte(false, i, [&, from = tiles[i]](int at, int row, int column) mutable {
        bytes_of(tiles[i].values)[row * 16 + column] = bytes_of(from.values)[at];
        bytes_of(tiles[i].flags)[row * 16 + column] = bytes_of(from.flags)[at];
      });
    else if (in.has(Flag::Transposed)) tiles[i].transpose();
  }
  const Request request{Action::Write, in.space, 16, in.offset};
  memory_.resolve(exec.only(row_lanes(in.ns - 2)), request, [&](const Access& access) {
    if (access.owner != &exec.block()) findings_.halt(Problem::WildAddress, {access.site(Action::Write)});
    memory_.check_writes(access);
    each_lane(access.lanes, [&](int lane) {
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
  exec.warp.write(exec.in.d[0], kAllLanes, tile.fragment(), tile.taint(taint.origin));
}

// m16n8. A register of A or B holds 16 bytes of K for each of 8 rows; A's odd registers hold rows 8 to 15.
void WarpMatrices::mma(const Execution& exec) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  const Number a_type = Number(in.form % 16), b_type = Number(in.form / 16);
  const int depth = 128 / std::max(bits_of(a_type), bits_of(b_type));
  using Row = float __attribute__((vector_size(32)));
  u32 spoiled_rows = 0, spoiled_columns = 0, origin = 0;
  auto unpack = [&](Slot slot, Number type, float* values, u32& spoiled, int first) {
    decode(type, reinterpret_cast<const u8*>(warp.read(slot).v), 8 * depth, values);
    if (!warp.tainted_slots) return;
    const Taint taint = warp.taint(slot);
    each_lane(taint.lanes(), [&](int lane) { spoiled |= 1u << (first + lane / 4), origin = taint.origin; });
  };
  float a[2][2][8 * 16];  // by part of K, and by half of the rows
  Row b[2][16];
  for (int part = 0; part < in.count; ++part) {
    float columns[8 * 16];
    for (int half = 0; half < 2; ++half)
      unpack(in.s[4 + 2 * part + half], a_type, a[part][half], spoiled_rows, 8 * half);
    unpack(in.s[4 + 2 * in.count + part], b_type, columns, spoiled_columns, 0);
    for (int k = 0; k < depth; ++k) {
      const float* at = columns + k;
      b[part][k] = Row{at[0],         at[depth],     at[2 * depth], at[3 * depth],
                       at[4 * depth], at[5 * depth], at[6 * depth], at[7 * depth]};
    }
  }
  Row products[4][4];  // as the result's registers hold them
  for (int half = 0; half < 2; ++half) {
    Row rows[8] = {};
    for (int part = 0; part < in.count; ++part)
      for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
        for (int m = 0; m < 8; ++m) rows[m] += a[part][half][m * depth + k] * b[part][k];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      products[2 * half][i] = __builtin_shufflevector(rows[2 * i], rows[2 * i + 1], 0, 2, 4, 6, 8, 10, 12, 14);
      products[2 * half + 1][i] = __builtin_shufflevector(rows[2 * i], rows[2 * i + 1], 1, 3, 5, 7, 9, 11, 13, 15);
    }
  }
  Lanes results[4];
  Taint taints[4];
  for (int i = 0; i < 4; ++i) {
    auto row = [&](int lane) { return lane / 4 + i / 2 * 8; };
    auto column = [&](int lane) { return lane % 4 * 2 + i % 2; };
    copy(exec.source(i), results[i]);
    accumulate(Sum(in.target), results[i].v, reinterpret_cast<const float*>(products[i]), kLanes, 1);
    taints[i] = warp.taint(in.s[i]);
    Mask spoiled = taints[i].lanes();
    if (spoiled_rows | spoiled_columns) {
      spoiled |=
          lanes_where([&](int lane) { return (spoiled_rows >> row(lane) | spoiled_columns >> column(lane)) & 1; });
      taints[i].origin = origin;
    }
    taints[i].bytes.fill(spoiled);
  }
  for (int i = 0; i < 4; ++i) warp.write(in.d[i], kAllLanes, results[i], taints[i]);
}

}  // namespace ws
