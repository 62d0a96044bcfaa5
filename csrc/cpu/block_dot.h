// The product of one block of `a` with one block from each of kLanes rows of `b`, scales included.
// Between packed operands it is exact in float32, so every instruction set adds the same terms in the same order.
#pragma once

#include "core/groups.h"
#include "cpu/decode.h"

namespace megafp4::MEGAFP4_ISA {

#if defined(MEGAFP4_AVX2) || defined(MEGAFP4_AVX512)

// Twice an E2M1 value is an integer within ±12. The instructions need one side unsigned, so `a` is stored plus 12.
constexpr int kUnsignedShift = 12;

// One block from each of kLanes rows, four elements to a lane: the low nibbles of its 8 bytes, then the high ones.
struct RowBlocks {
  U32 quads[4];
  F32 scale;
};

MEGAFP4_INLINE void unpack_quads(const U32* words, int8_t shift, U32 (&quads)[4]) {
  const __m128i table =
      _mm_add_epi8(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), _mm_set1_epi8(shift));
  MEGAFP4_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    const U32 nibbles = (words[quad % 2] >> (quad / 2 * 4)) & 0x0f0f0f0fu;
#ifdef MEGAFP4_AVX512
    quads[quad] = (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)nibbles);
#else
    quads[quad] = (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)nibbles);
#endif
  }
}

MEGAFP4_INLINE void unpack(const U32* words, F32 scale, RowBlocks& out) {
  unpack_quads(words, kUnsignedShift, out.quads);
  out.scale = scale;
}

// Minus the sum of the four quads, byte by byte.
MEGAFP4_INLINE U32 negated_sum(const U32 (&quads)[4]) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(U32))));
  return (U32)(-((Bytes)quads[0] + (Bytes)quads[1] + (Bytes)quads[2] + (Bytes)quads[3]));
}

#endif

#if defined(MEGAFP4_AVX512)

// Integers added to this float's bits add to its value, so the dot product needs no conversion.
constexpr float kIntegerBase = 0x1.8p23f;

struct ColumnBlocks {
  U32 quads[4];
  U32 start;  // kIntegerBase, less what the shift of `a` will add.
  F32 scale;
  F32 minus_scaled_base;
};

MEGAFP4_INLINE void unpack(const U32* words, F32 scale, ColumnBlocks& out) {
  unpack_quads(words, 0, out.quads);
  out.start = (U32)_mm512_dpbusd_epi32((__m512i)splat(kIntegerBase), _mm512_set1_epi8(kUnsignedShift),
                                       (__m512i)negated_sum(out.quads));
  out.scale = scale * 0.25f;
  out.minus_scaled_base = out.scale * -kIntegerBase;
}

MEGAFP4_INLINE F32 add_block_dot(const RowBlocks& a, int row, const ColumnBlocks& b, F32 total) {
  __m512i dot = (__m512i)b.start;
  MEGAFP4_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    dot = _mm512_dpbusd_epi32(dot, _mm512_set1_epi32(lane_in_memory<int32_t>(a.quads[quad], row)),
                              (__m512i)b.quads[quad]);
  }
  return fused(fused((F32)dot, b.scale, b.minus_scaled_base), splat(lane_in_memory<float>(a.scale, row)), total);
}

#elif defined(MEGAFP4_AVX2)

struct ColumnBlocks {
  U32 quads[4];
  __m256i shift_correction;
  F32 scale;
};

MEGAFP4_INLINE void unpack(const U32* words, F32 scale, ColumnBlocks& out) {
  unpack_quads(words, 0, out.quads);
  out.shift_correction = _mm256_maddubs_epi16(_mm256_set1_epi8(kUnsignedShift), (__m256i)negated_sum(out.quads));
  out.scale = scale * 0.25f;
}

MEGAFP4_INLINE F32 add_block_dot(const RowBlocks& a, int row, const ColumnBlocks& b, F32 total) {
  __m256i pairs = b.shift_correction;
  MEGAFP4_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    const __m256i left = _mm256_set1_epi32(lane_in_memory<int32_t>(a.quads[quad], row));
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(left, (__m256i)b.quads[quad]));
  }
  const F32 dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  return add_exact_product(dot, b.scale * lane_in_memory<float>(a.scale, row), total);
}

#else

using RowBlocks = DecodedBlocks;
using ColumnBlocks = DecodedBlocks;

MEGAFP4_INLINE F32 add_block_dot(const RowBlocks& a, int row, const ColumnBlocks& b, F32 total) {
  F32 dot{};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) dot += b.values[i] * lane_in_memory<float>(a.values[i], row);
  return total + dot;
}

#endif

// How the GEMM multiplies two packed operands. A strip is the tile of the output that stays in registers.
struct PackedProduct {
  using Rows = RowBlocks;
  using Columns = ColumnBlocks;
  static constexpr int kSlabBlocks = 32;
  static constexpr int kStripRows = kLanes == 4 ? 4 : 8;
  static constexpr int kStripVectors = kLanes == 16 ? 2 : 1;

  template <int kRows>
  static MEGAFP4_INLINE void add_block(const Rows& a, int first_row, const Columns* b,
                                       F32 (&sums)[kRows * kStripVectors]) {
    MEGAFP4_UNROLL
    for (int i = 0; i < kRows * kStripVectors; ++i) {
      sums[i] = add_block_dot(a, first_row + i / kStripVectors, b[i % kStripVectors], sums[i]);
    }
  }
};

// And float32 rows with a packed operand.
struct FloatProduct {
  struct alignas(64) Rows {
    float values[kLanes][kBlock];
  };
  using Columns = DecodedBlocks;
  static constexpr int kSlabBlocks = 16;
  static constexpr int kStripRows = kLanes == 16 ? 8 : 4;
  static constexpr int kStripVectors = 2;

  template <int kRows>
  static MEGAFP4_INLINE void add_block(const Rows& a, int first_row, const Columns* b,
                                       F32 (&sums)[kRows * kStripVectors]) {
#pragma GCC unroll 4
    for (int k = 0; k < kBlock; ++k) {
      MEGAFP4_UNROLL
      for (int i = 0; i < kRows * kStripVectors; ++i) {
        sums[i] =
            multiply_add(splat(a.values[first_row + i / kStripVectors][k]), b[i % kStripVectors].values[k], sums[i]);
      }
    }
  }
};

}  // namespace megafp4::MEGAFP4_ISA
