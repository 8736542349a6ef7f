// A tiled tensor map. NVIDIA does not publish its bytes: these are the fields that the DSL's launcher writes.
// emulator/tensor_map.py writes the same.
#pragma once

#include <cstring>

#include "lanes.h"

namespace ws {

struct TensorMap {
  static constexpr u32 kBytes = 128, kMaxRank = 5;
  enum Type : u32 { U8, U16, U32, S32, U64, S64, F16, F32, F32Ftz, F64, Bf16, U4Packed, U4Padded, U6Padded };

  u64 address, strides[kMaxRank], dims[kMaxRank];
  u32 rank, type, swizzle_bytes, box[kMaxRank];
  bool fills_nan, rounds_to_tf32, understood;

  explicit TensorMap(const u8* bytes) {
    u32 w[16];
    std::memcpy(w, bytes, sizeof w);
    address = w[0] | u64(w[1]) << 32;
    rank = (w[2] >> 4 & 7) + 1;
    type = w[2] >> 7 & 15;
    swizzle_bytes = 16 << (w[2] >> 13 & 3);
    fills_nan = w[2] >> 15 & 1;
    rounds_to_tf32 = w[2] >> 16 & 1;
    for (u32 i = 0; i < kMaxRank; ++i) {
      strides[i] = i ? (w[2 + i] | u64(w[7] >> 4 * (i - 1) & 15) << 32) << 4 : 0;
      dims[i] = u64(w[8 + i]) + 1;
      box[i] = (i ? w[14] >> 8 * (i - 1) & 255 : w[13] >> 24) + 1;
    }
    constexpr u32 kKnown = 0x27E7F2;  // the rest mean im2col, interleaving or a wider swizzle atom
    understood = !(w[2] & ~kKnown) && !(w[13] & 0xFFFFFF) && rank <= kMaxRank && type <= U6Padded &&
                 row_bytes() % 16 == 0 && (swizzle_bytes == 16 || row_bytes() == swizzle_bytes);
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
constexpr u32 swizzled(u32 address, u32 span_bytes, u32 phase = 0) {
  return address ^ (((address >> 7) - phase) & (span_bytes / 16 - 1)) << 4;
}

}  // namespace ws
