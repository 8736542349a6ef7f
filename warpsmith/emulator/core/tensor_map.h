// A tiled tensor map. NVIDIA does not publish its bytes: these are the fields that the DSL's launcher writes.
// emulator/tensor_map.py writes the same.
#pragma once

#include <cstring>

#include "program.h"

namespace ws {

struct TensorMap {
  static constexpr u32 kBytes = 128, kMaxRank = 5;
  enum Type : u32 { U8, U16, U32, S32, U64, S64, F16, F32, F32Ftz, F64, Bf16, U4Packed, U4Padded, U6Padded };

  u64 address, strides[kMaxRank], dims[kMaxRank];
  u32 rank, type, swizzle_bytes, atom_bytes, box[kMaxRank];
  bool fills_nan, rounds_to_tf32, understood;

  explicit TensorMap(const u8* bytes) {
    u32 w[16];
    std::memcpy(w, bytes, sizeof w);
    address = w[0] | u64(w[1]) << 32;
    rank = (w[2] >> 4 & 7) + 1;
    type = w[2] >> 7 & 15;
    swizzle_bytes = 16 << (w[2] >> 13 & 3);
    atom_bytes = w[2] >> 19 & 1 ? 32 : 16;
    fills_nan = w[2] >> 15 & 1;
    rounds_to_tf32 = w[2] >> 16 & 1;
    for (u32 i = 0; i < kMaxRank; ++i) {
      strides[i] = i ? (w[2 + i] | u64(w[7] >> 4 * (i - 1) & 15) << 32) << 4 : 0;
      dims[i] = u64(w[8 + i]) + 1;
      box[i] = (i ? w[14] >> 8 * (i - 1) & 255 : w[13] >> 24) + 1;
    }
    constexpr u32 kKnown = 0x2FE7F2;  // the rest mean im2col, interleaving or another swizzle atom
    understood = !(w[2] & ~kKnown) && !(w[13] & 0xFFFFFF) && rank <= kMaxRank && type <= U6Padded &&
                 row_bytes() % 16 == 0 && (swizzle_bytes == 16 || row_bytes() == swizzle_bytes);
  }

  // As tensormap.replace does. `dimension` is below kMaxRank.
  static void replace(u8* bytes, MapField field, u32 dimension, u64 value) {
    u32 w[16];
    std::memcpy(w, bytes, sizeof w);
    auto set = [&](u32 word, u32 low, u32 bits, u64 to) {
      const u32 mask = u32((u64{1} << bits) - 1) << low;
      w[word] = (w[word] & ~mask) | (u32(to) << low & mask);
    };
    constexpr u32 kTf32 = 11;  // PTX has two codes from here on that the map spells as F32 and F32Ftz, with a flag
    switch (field) {
      case MapField::Address: set(0, 0, 32, value), set(1, 0, 32, value >> 32); break;
      case MapField::Rank: set(2, 4, 3, value); break;
      case MapField::BoxDim: set(dimension ? 14 : 13, dimension ? 8 * (dimension - 1) : 24, 8, value - 1); break;
      case MapField::GlobalDim: set(8 + dimension, 0, 32, value - 1); break;
      case MapField::GlobalStride:
        if (dimension < kMaxRank - 1) set(3 + dimension, 0, 32, value >> 4), set(7, 4 * dimension, 4, value >> 36);
        break;
      case MapField::ElementStride: set(13, 3 * dimension, 3, value - 1); break;
      case MapField::ElementType:
        set(2, 7, 4, value < kTf32 ? value : value < kTf32 + 2 ? value - kTf32 + F32 : value - 2);
        set(2, 16, 1, value - kTf32 < 2);
        break;
      case MapField::Interleave: set(2, 11, 2, value); break;
      case MapField::Swizzle: set(2, 13, 2, value), set(2, 22, 1, value > 3); break;
      case MapField::Atomicity: set(2, 19, 2, value); break;
      case MapField::Fill: set(2, 15, 1, value); break;
    }
    std::memcpy(bytes, w, sizeof w);
  }

  // In global memory.
  u32 element_bits() const {
    constexpr u32 bits[16] = {8, 16, 32, 32, 64, 64, 16, 32, 32, 64, 16, 4, 4, 6, 8, 8};
    return bits[type];
  }
  // How many elements go into 16 bytes of shared memory.
  u32 per_chunk() const { return type >= U4Padded ? 16 : 128 / element_bits(); }
  u32 row_bytes() const { return box[0] % per_chunk() ? 1 : box[0] / per_chunk() * 16; }
};

// Both the copy engine and the tensor cores swizzle the bits of the shared address itself.
constexpr u32 swizzled(u32 address, u32 span_bytes, u32 atom_bytes, u32 phase = 0) {
  const int shift = atom_bytes == 32 ? 5 : 4;
  return address ^ ((((address >> 7) - phase) << shift) & (span_bytes - 1));
}

}  // namespace ws
