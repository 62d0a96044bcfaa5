// The product of one block of `a` with one block from each of kLanes rows of `b`, scales included.
// It is exact in float32, so every instruction set adds the same terms in the same order.
#pragma once

#include "core/groups.h"
#include "cpu/decode.h"

namespace megafp4::MEGAFP4_ISA {

#ifdef MEGAFP4_AVX2

// Twice an E2M1 value is an integer within ±12. vpmaddubsw needs one side unsigned, so `a` is stored plus 12.
constexpr int kUnsignedShift = 12;

MEGAFP4_INLINE __m128i doubled_values() {
  return _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
}

// Both sides order a block's elements as the low nibbles of its 8 bytes, then the high ones.
struct RowBlock {
  uint32_t quads[4];
  float scale;
};

struct ColumnBlock {
  __m256i quads[4];
  __m256i shift_correction;
  F32 scale;
};

MEGAFP4_INLINE void unpack_row(const uint8_t* codes, float scale, RowBlock& out) {
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(codes));
  const __m128i nibbles = _mm_unpacklo_epi64(bytes, _mm_srli_epi64(bytes, 4)) & _mm_set1_epi8(0x0f);
  const __m128i shifted = _mm_shuffle_epi8(_mm_add_epi8(doubled_values(), _mm_set1_epi8(kUnsignedShift)), nibbles);
  memcpy(out.quads, &shifted, sizeof shifted);
  out.scale = scale;
}

MEGAFP4_INLINE void unpack_columns(const U32* words, F32 scale, ColumnBlock& out) {
  const __m256i table = _mm256_broadcastsi128_si256(doubled_values());
  __m256i sum = _mm256_setzero_si256();
  MEGAFP4_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    out.quads[quad] = _mm256_shuffle_epi8(table, (__m256i)((words[quad % 2] >> (quad / 2 * 4)) & 0x0f0f0f0fu));
    sum = _mm256_sub_epi8(sum, out.quads[quad]);
  }
  out.shift_correction = _mm256_maddubs_epi16(_mm256_set1_epi8(kUnsignedShift), sum);
  out.scale = scale * 0.25f;
}

MEGAFP4_INLINE F32 add_block_dot(const RowBlock& a, const ColumnBlock& b, F32 total) {
  __m256i pairs = b.shift_correction;
  MEGAFP4_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(_mm256_set1_epi32(a.quads[quad]), b.quads[quad]));
  }
  const F32 dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  return add_exact_product(dot, b.scale * a.scale, total);
}

#else

struct RowBlock {
  F32 values[kBlockVectors];
};

struct ColumnBlock {
  F32 values[kBlock];
};

MEGAFP4_INLINE void unpack_row(const uint8_t* codes, float scale, RowBlock& out) {
  decode_block(codes, scale, out.values);
}

MEGAFP4_INLINE void unpack_columns(const U32* words, F32 scale, ColumnBlock& out) {
  for (int i = 0; i < kBlock; ++i) out.values[i] = e2m1_value(words[i / 8] >> (i % 8 * 4)) * scale;
}

MEGAFP4_INLINE F32 add_block_dot(const RowBlock& a, const ColumnBlock& b, F32 total) {
  F32 dot{};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) dot += b.values[i] * a.values[i / kLanes][i % kLanes];
  return total + dot;
}

#endif

}  // namespace megafp4::MEGAFP4_ISA
