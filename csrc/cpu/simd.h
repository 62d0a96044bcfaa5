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

// Between two buffers, GCC would copy 16 bytes at a time.
MEGAFP4_INLINE void copy_vector(const void* source, void* out) {
  typedef uint32_t Unaligned __attribute__((vector_size(sizeof(U32)), may_alias, aligned(1)));
  *static_cast<Unaligned*>(out) = *static_cast<const Unaligned*>(source);
}

// The processor's own prefetcher stops at each page. An address past the tensor does no harm here.
MEGAFP4_INLINE void prefetch_ahead(const uint8_t* source, int bytes, uintptr_t distance = 4096) {
  MEGAFP4_UNROLL
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(source) + distance + line), 0, 2);
  }
}

// Fused where that is faster, so not for anything that decides a quantized byte.
MEGAFP4_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if defined(MEGAFP4_FAST_FMA) || defined(__aarch64__)
  return fused(a, b, c);
#else
  return a * b + c;
#endif
}

// Indexing would load the whole vector and shuffle it, where a broadcast from memory is free.
template <class Lane, class Vector>
MEGAFP4_INLINE Lane lane_in_memory(const Vector& vector, int lane) {
  return load<Lane>(reinterpret_cast<const uint8_t*>(&vector) + lane * sizeof(Lane));
}

MEGAFP4_INLINE bool all_lanes(I32 mask) {
#if defined(MEGAFP4_AVX512)
  return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
#elif defined(MEGAFP4_AVX2)
  return _mm256_movemask_ps((__m256)mask) == 0xff;
#else
  return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

MEGAFP4_INLINE U32 lane_indices() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<U32>(kIndices);
}

// For i below 4: word i of row r, which starts `stride` bytes after row r - 1, goes to lane r of words[i].
MEGAFP4_INLINE void load_transposed(const uint8_t* source, int64_t stride, U32* words) {
#if defined(MEGAFP4_AVX512)
  __m512i rows[4];
  MEGAFP4_UNROLL
  for (int r = 0; r < 4; ++r) {
    const uint8_t* row = source + r * stride;
    rows[r] = _mm512_inserti32x4(_mm512_castsi128_si512(load<__m128i>(row)), load<__m128i>(row + 4 * stride), 1);
    rows[r] = _mm512_inserti32x4(rows[r], load<__m128i>(row + 8 * stride), 2);
    rows[r] = _mm512_inserti32x4(rows[r], load<__m128i>(row + 12 * stride), 3);
  }
#define MEGAFP4_UNPACK(kind) _mm512_unpack##kind
#elif defined(MEGAFP4_AVX2)
  __m256i rows[4];
  MEGAFP4_UNROLL
  for (int r = 0; r < 4; ++r) {
    rows[r] = _mm256_set_m128i(load<__m128i>(source + (r + 4) * stride), load<__m128i>(source + r * stride));
  }
#define MEGAFP4_UNPACK(kind) _mm256_unpack##kind
#endif
#ifdef MEGAFP4_UNPACK
  const auto low01 = MEGAFP4_UNPACK(lo_epi32)(rows[0], rows[1]), high01 = MEGAFP4_UNPACK(hi_epi32)(rows[0], rows[1]);
  const auto low23 = MEGAFP4_UNPACK(lo_epi32)(rows[2], rows[3]), high23 = MEGAFP4_UNPACK(hi_epi32)(rows[2], rows[3]);
  words[0] = (U32)MEGAFP4_UNPACK(lo_epi64)(low01, low23);
  words[1] = (U32)MEGAFP4_UNPACK(hi_epi64)(low01, low23);
  words[2] = (U32)MEGAFP4_UNPACK(lo_epi64)(high01, high23);
  words[3] = (U32)MEGAFP4_UNPACK(hi_epi64)(high01, high23);
#undef MEGAFP4_UNPACK
#else
  for (int i = 0; i < 4; ++i) {
    U32 word{};
    for (int r = 0; r < kLanes; ++r) word[r] = load<uint32_t>(source + r * stride + 4 * i);
    words[i] = word;
  }
#endif
}

// Pair l of `out` is lane l of `first`, then of `second`.
MEGAFP4_INLINE void store_interleaved(U32 first, U32 second, uint8_t* out) {
  const U32 lanes = lane_indices(), order = lanes / 2 + lanes % 2 * kLanes;
#ifdef __clang__
  U32 low{}, high{};
  for (int lane = 0; lane < kLanes; ++lane) {
    low[lane] = (order[lane] < kLanes ? first : second)[lane / 2];
    high[lane] = (order[lane] < kLanes ? first : second)[lane / 2 + kLanes / 2];
  }
#else
  const U32 low = __builtin_shuffle(first, second, order), high = __builtin_shuffle(first, second, order + kLanes / 2);
#endif
  memcpy(out, &low, sizeof low);
  memcpy(out + sizeof low, &high, sizeof high);
}

// Lanes that each hold a byte, as kLanes consecutive bytes.
MEGAFP4_INLINE void store_bytes(U32 bytes, uint8_t* out) {
#if defined(MEGAFP4_AVX512)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm512_cvtepi32_epi8((__m512i)bytes));
#elif defined(MEGAFP4_AVX2)
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128((__m256i)bytes), _mm256_extracti128_si256((__m256i)bytes, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), _mm_packus_epi16(shorts, shorts));
#else
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = static_cast<uint8_t>(bytes[lane]);
#endif
}

typedef uint16_t LaneShorts __attribute__((vector_size(2 * kLanes)));

// kLanes consecutive 16-bit words, one in each lane.
MEGAFP4_INLINE U32 load_shorts(const void* source) {
#if defined(MEGAFP4_AVX512)
  return (U32)_mm512_cvtepu16_epi32(load<__m256i>(source));
#elif defined(MEGAFP4_AVX2)
  return (U32)_mm256_cvtepu16_epi32(load<__m128i>(source));
#else
  return __builtin_convertvector(load<LaneShorts>(source), U32);
#endif
}

MEGAFP4_INLINE void store_shorts(U32 shorts, void* out) {
  const LaneShorts packed = __builtin_convertvector(shorts, LaneShorts);
  memcpy(out, &packed, sizeof packed);
}

// Byte i goes to lanes 2 i and 2 i + 1.
MEGAFP4_INLINE U32 load_bytes_twice(const uint8_t* source) {
#if defined(MEGAFP4_AVX512)
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(source));
  return (U32)_mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes));
#elif defined(MEGAFP4_AVX2)
  return splat_bits(load<uint32_t>(source)) >> lane_indices() / 2 * 8 & 0xffu;
#else
  return U32{source[0], source[0], source[1], source[1]};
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
  return element_value<kType>(load_shorts(source));
}

// kLanes consecutive blocks, one in each lane.
template <DType kType>
MEGAFP4_INLINE void load_blocks(const uint8_t* source, F32 (&values)[kBlock]) {
  constexpr int kWords = kBlock * element_bytes(kType) / 4;
  U32 words[kWords];
  MEGAFP4_UNROLL
  for (int i = 0; i < kWords; i += 4) load_transposed(source + 4 * i, 4 * kWords, words + i);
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
