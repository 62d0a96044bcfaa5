// A packed block as floats, with its block scale but without the tensor scale.
#pragma once

#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

constexpr int kBlockVectors = kBlock / kLanes;

struct ScaleTable {
  float values[256];

  ScaleTable() {
    for (uint32_t byte = 0; byte < 256; ++byte) values[byte] = e4m3_value(splat_bits(byte))[0];
  }
};

// Built at first use: a static initializer would run this instruction set on any processor.
inline const float* scale_table() {
  static const ScaleTable table;
  return table.values;
}

MEGAFP4_INLINE void decode_block(const uint8_t* codes, float scale, F32 (&values)[kBlockVectors]) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) {
    const int first = i * kLanes;
    const U32 word = splat_bits(load<uint32_t>(codes + first / 8 * 4));
    values[i] = e2m1_value(word >> (lane_indices() + first % 8) * 4u) * scale;
  }
}

}  // namespace megafp4::MEGAFP4_ISA
