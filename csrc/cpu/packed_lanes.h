// x86's instructions on the 16-bit and 8-bit parts of a lane. AVX-512 has the twin of each, at twice the width.
#pragma once

#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

#ifdef MEGAFP4_AVX512
using Register = __m512i;
#define MEGAFP4_X86(instruction) _mm512_##instruction
#else
using Register = __m256i;
#define MEGAFP4_X86(instruction) _mm256_##instruction
#endif

#define MEGAFP4_BINARY(name, instruction) \
  MEGAFP4_INLINE U32 name(U32 a, U32 b) { return (U32)MEGAFP4_X86(instruction)((Register)a, (Register)b); }

MEGAFP4_BINARY(add_shorts, add_epi16)
MEGAFP4_BINARY(subtract_shorts, sub_epi16)
MEGAFP4_BINARY(smaller_shorts, min_epi16)
MEGAFP4_BINARY(smaller_bytes, min_epu8)
MEGAFP4_BINARY(mean_shorts, avg_epu16)          // Rounded up.
MEGAFP4_BINARY(low_products, mullo_epi16)       // a b mod 2^16
MEGAFP4_BINARY(high_products, mulhi_epu16)      // floor(a b / 2^16)
MEGAFP4_BINARY(rounded_products, mulhrs_epi16)  // round(a b / 2^15)
MEGAFP4_BINARY(dot_shorts, madd_epi16)          // Each two neighbouring products, added.
MEGAFP4_BINARY(dot_bytes, maddubs_epi16)
// These four work within each 16 bytes. Packing saturates, and puts all that comes from `a` first.
MEGAFP4_BINARY(pack_to_shorts, packs_epi32)
MEGAFP4_BINARY(pack_to_bytes, packs_epi16)
MEGAFP4_BINARY(pack_to_unsigned_bytes, packus_epi16)
MEGAFP4_BINARY(pick_bytes, shuffle_epi8)

MEGAFP4_INLINE U32 shift_shorts_right(U32 a, int bits) { return (U32)MEGAFP4_X86(srai_epi16)((Register)a, bits); }

#undef MEGAFP4_BINARY
#undef MEGAFP4_X86

constexpr uint32_t both_shorts(uint32_t value) { return value * 0x10001u; }

MEGAFP4_INLINE U32 repeat_bytes(__m128i bytes) {
#ifdef MEGAFP4_AVX512
  return (U32)_mm512_broadcast_i32x4(bytes);
#else
  return (U32)_mm256_broadcastsi128_si256(bytes);
#endif
}

// Packing four vectors to bytes leaves each four lanes transposed. This gives a lane its own four bytes again.
MEGAFP4_INLINE U32 return_to_lanes(U32 packed) {
  return pick_bytes(packed, repeat_bytes(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)));
}

// Only the last three bits of an index count.
MEGAFP4_INLINE U32 look_up(const uint32_t (&table)[8], U32 indices) {
#ifdef MEGAFP4_AVX512
  return (U32)_mm512_permutexvar_epi32((__m512i)indices, _mm512_broadcast_i32x8(load<__m256i>(table)));
#else
  return (U32)_mm256_permutevar8x32_epi32(load<__m256i>(table), (__m256i)indices);
#endif
}

// The nearest float16 values, as the low and the high short of each lane.
MEGAFP4_INLINE U32 float16_pairs(F32 low, F32 high) {
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
#ifdef MEGAFP4_AVX512
  return (U32)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(low, kNearest)) |
         (U32)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(high, kNearest)) << 16;
#else
  const __m256i halves = _mm256_set_m128i(_mm256_cvtps_ph(high, kNearest), _mm256_cvtps_ph(low, kNearest));
  return pick_bytes((U32)_mm256_permute4x64_epi64(halves, 0xd8),
                    repeat_bytes(_mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)));
#endif
}

}  // namespace megafp4::MEGAFP4_ISA
