// Moving data into lanes: the steps that, unlike the block arithmetic, look across lanes.
#pragma once

#include "core/minifloat.h"

namespace megafp4::MEGAFP4_ISA {

template <class Vector>
MEGAFP4_INLINE Vector load(const void* source) {
  Vector vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

MEGAFP4_INLINE U32 lane_indices() {
  U32 indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Word i of row r, which starts `stride` bytes after row r - 1, goes to lane r of words[i].
MEGAFP4_INLINE void load_transposed(const uint8_t* source, int64_t stride, U32* words) {
#ifdef MEGAFP4_AVX2
  MEGAFP4_UNROLL
  for (int half = 0; half < 2; ++half) {
    __m256i rows[4];
    MEGAFP4_UNROLL
    for (int r = 0; r < 4; ++r) {
      const uint8_t* row = source + r * stride + 16 * half;
      rows[r] = _mm256_set_m128i(load<__m128i>(row + 4 * stride), load<__m128i>(row));
    }
    const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[4 * half + 0] = (U32)_mm256_unpacklo_epi64(low01, low23);
    words[4 * half + 1] = (U32)_mm256_unpackhi_epi64(low01, low23);
    words[4 * half + 2] = (U32)_mm256_unpacklo_epi64(high01, high23);
    words[4 * half + 3] = (U32)_mm256_unpackhi_epi64(high01, high23);
  }
#else
  for (int i = 0; i < kLanes; ++i) {
    U32 word{};
    for (int r = 0; r < kLanes; ++r) word[r] = load<uint32_t>(source + r * stride + 4 * i);
    words[i] = word;
  }
#endif
}

// From an element's bits in the low end of each lane.
template <DType kType>
MEGAFP4_INLINE F32 element_value(U32 bits) {
  if (kType == DType::kFloat16) return float16_value(bits);
  return from_bits(kType == DType::kBFloat16 ? bits << 16 : bits);
}

// kLanes consecutive elements, one in each lane.
template <DType kType>
MEGAFP4_INLINE F32 load_elements(const uint8_t* source) {
  if (kType == DType::kFloat32) return load<F32>(source);
#ifdef MEGAFP4_AVX2
  return element_value<kType>((U32)_mm256_cvtepu16_epi32(load<__m128i>(source)));
#else
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  return element_value<kType>(__builtin_convertvector(load<Halves>(source), U32));
#endif
}

// kLanes consecutive blocks, one in each lane.
template <DType kType>
MEGAFP4_INLINE void load_blocks(const uint8_t* source, F32 (&values)[kBlock]) {
  constexpr int kWords = kBlock * element_bytes(kType) / 4;
  U32 words[kWords];
  MEGAFP4_UNROLL
  for (int i = 0; i < kWords; i += kLanes) load_transposed(source + 4 * i, 4 * kWords, words + i);
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    if constexpr (kType == DType::kFloat32) {
      values[i] = from_bits(words[i]);
    } else if constexpr (kType == DType::kBFloat16) {
      values[i] = from_bits(i & 1 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      values[i] = float16_value(i & 1 ? words[i / 2] >> 16 : words[i / 2] & 0xffffu);
    }
  }
}

}  // namespace megafp4::MEGAFP4_ISA
