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
#ifdef MEGAFP4_AVX512
  const U32 words =
      (U32)_mm512_mask_set1_epi32(_mm512_set1_epi32(load<int32_t>(codes)), 0xff00, load<int32_t>(codes + 4));
  values[0] = e2m1_value(words >> lane_indices() % 8 * 4) * scale;
  return;
#endif
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) {
    const int first = i * kLanes;
    const U32 word = splat_bits(load<uint32_t>(codes + first / 8 * 4));
    values[i] = e2m1_value(word >> (lane_indices() + first % 8) * 4u) * scale;
  }
}

// values[i] × the result is the value of nibble i of each lane.
MEGAFP4_INLINE float decode_nibbles(U32 words, F32 (&values)[8]) {
#ifdef MEGAFP4_AVX2
  // Its float permute is slow, and has no room for the sign.
  const __m256i doubled =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  MEGAFP4_UNROLL
  for (int i = 0; i < 8; ++i) {
    const U32 bytes = (U32)_mm256_shuffle_epi8(doubled, (__m256i)((words >> (i % 2 * 4)) & 0x0f0f0f0fu));
    values[i] = to_float(bit_cast<I32>(bytes << (24 - i / 2 * 8)) >> 24);
  }
  return 0.5f;
#else
  MEGAFP4_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = e2m1_value(words >> (4 * i));
  return 1.0f;
#endif
}

// One block from each of kLanes rows, a row in each lane.
struct DecodedBlocks {
  F32 values[kBlock];
};

MEGAFP4_INLINE void unpack(const U32* words, F32 scale, DecodedBlocks& out) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) out.values[i] = e2m1_value(words[i / 8] >> (i % 8 * 4)) * scale;
}

}  // namespace megafp4::MEGAFP4_ISA
