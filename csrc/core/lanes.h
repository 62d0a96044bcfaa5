// The number types of the block arithmetic. One lane holds one block: a GPU thread has one lane, a CPU register has
// MEGAFP4_LANES. Lanes never mix, so every width rounds alike and gives the same bytes.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/args.h"

#if defined(__AVX2__) && MEGAFP4_LANES == 8
#include <immintrin.h>
#define MEGAFP4_AVX2 1
#elif defined(__AVX512VNNI__) && MEGAFP4_LANES == 16
#include <immintrin.h>
#define MEGAFP4_AVX512 1
#endif

#ifdef __CUDACC__
#define MEGAFP4_UNROLL _Pragma("unroll")
#define MEGAFP4_KEEP_ROLLED _Pragma("unroll 1")
#elif defined(MEGAFP4_EMULATED)
#define MEGAFP4_UNROLL
#define MEGAFP4_KEEP_ROLLED
#else
#define MEGAFP4_UNROLL _Pragma("GCC unroll 16")
#endif

// A source is compiled once for each instruction set; the namespace keeps the linker from merging the copies.
#ifndef MEGAFP4_ISA
#define MEGAFP4_ISA scalar
#endif

namespace megafp4::MEGAFP4_ISA {

#ifdef MEGAFP4_LANES
constexpr int kLanes = MEGAFP4_LANES;
typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));

MEGAFP4_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
#else
constexpr int kLanes = 1;
using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;

MEGAFP4_INLINE F32 to_float(I32 value) { return static_cast<float>(value); }
#endif

template <class To, class From>
MEGAFP4_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MEGAFP4_INLINE U32 to_bits(F32 value) { return bit_cast<U32>(value); }
MEGAFP4_INLINE F32 from_bits(U32 bits) { return bit_cast<F32>(bits); }
MEGAFP4_INLINE F32 splat(float value) { return value - F32{}; }
MEGAFP4_INLINE U32 splat_bits(uint32_t value) { return value + U32{}; }

// With a NaN in `a`, minimum and maximum give `b`.
#if defined(__CUDA_ARCH__)
MEGAFP4_INLINE F32 magnitude(F32 a) { return fabsf(a); }
MEGAFP4_INLINE F32 minimum(F32 a, F32 b) { return fminf(a, b); }
MEGAFP4_INLINE F32 maximum(F32 a, F32 b) { return fmaxf(a, b); }
#elif defined(MEGAFP4_AVX2)
MEGAFP4_INLINE F32 magnitude(F32 a) { return from_bits(to_bits(a) & 0x7fffffffu); }
MEGAFP4_INLINE F32 minimum(F32 a, F32 b) { return _mm256_min_ps(a, b); }
MEGAFP4_INLINE F32 maximum(F32 a, F32 b) { return _mm256_max_ps(a, b); }
#elif defined(MEGAFP4_AVX512)
MEGAFP4_INLINE F32 magnitude(F32 a) { return from_bits(to_bits(a) & 0x7fffffffu); }
MEGAFP4_INLINE F32 minimum(F32 a, F32 b) { return _mm512_min_ps(a, b); }
MEGAFP4_INLINE F32 maximum(F32 a, F32 b) { return _mm512_max_ps(a, b); }
#else
MEGAFP4_INLINE F32 magnitude(F32 a) { return from_bits(to_bits(a) & 0x7fffffffu); }
MEGAFP4_INLINE F32 minimum(F32 a, F32 b) { return a < b ? a : b; }
MEGAFP4_INLINE F32 maximum(F32 a, F32 b) { return a > b ? a : b; }
#endif

// The larger of two magnitudes. Their bits order as integers with NaN on top, so a NaN is never lost.
MEGAFP4_INLINE F32 larger_magnitude(F32 a, F32 b) {
  const I32 x = bit_cast<I32>(a), y = bit_cast<I32>(b);
  return bit_cast<F32>(x > y ? x : y);
}

#if defined(__CUDA_ARCH__) || defined(MEGAFP4_AVX2) || defined(MEGAFP4_AVX512)
#define MEGAFP4_FAST_FMA 1
#endif

// a * b + c, rounded once.
MEGAFP4_INLINE F32 fused(F32 a, F32 b, F32 c) {
#if defined(__CUDA_ARCH__)
  return __fmaf_rn(a, b, c);
#elif defined(MEGAFP4_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(MEGAFP4_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MEGAFP4_LANES)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return fmaf(a, b, c);
#endif
}

// a * b + c, only for an exact product: fused and unfused then agree, so each target takes its cheaper form.
MEGAFP4_INLINE F32 add_exact_product(F32 a, F32 b, F32 c) {
#ifdef MEGAFP4_FAST_FMA
  return fused(a, b, c);
#else
  return a * b + c;
#endif
}

MEGAFP4_INLINE void multiply_wide(U32 a, uint32_t b, U32& high, U32& low) {
#if defined(MEGAFP4_AVX2)
  const __m256i factor = _mm256_set1_epi32(b);
  const __m256i even = _mm256_mul_epu32((__m256i)a, factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32((__m256i)a, 0xf5), factor);
  high = (U32)_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xf5), odd, 0xaa);
  low = (U32)_mm256_blend_epi32(even, _mm256_shuffle_epi32(odd, 0xa0), 0xaa);
#elif defined(MEGAFP4_AVX512)
  const __m512i factor = _mm512_set1_epi32(b);
  const __m512i even = _mm512_mul_epu32((__m512i)a, factor);
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64((__m512i)a, 32), factor);
  high = (U32)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
  low = (U32)_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CCAA);
#elif defined(MEGAFP4_LANES)
  for (int lane = 0; lane < kLanes; ++lane) high[lane] = static_cast<uint64_t>(a[lane]) * b >> 32;
  low = a * b;
#elif defined(__CUDA_ARCH__)
  // Written as a 64-bit product, it costs nvcc a further addition.
  asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
#else
  const uint64_t product = static_cast<uint64_t>(a) * b;
  high = static_cast<uint32_t>(product >> 32);
  low = static_cast<uint32_t>(product);
#endif
}

}  // namespace megafp4::MEGAFP4_ISA
