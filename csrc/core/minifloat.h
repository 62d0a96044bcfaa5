// E2M1, E4M3 and the 16-bit floats, in plain arithmetic.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

constexpr float kCodeMax = 6.0f;
constexpr float kScaleMax = 448.0f;
constexpr uint32_t kScaleMaxByte = 0x7e;
constexpr uint32_t kScaleNanByte = 0x7f;
constexpr uint32_t kNanBits = 0x7fc00000;

// The power of two at or below a magnitude, but at least `lowest`.
MEGAFP4_INLINE F32 binade(F32 value, float lowest) {
  return maximum(from_bits(to_bits(value) & 0x7f800000u), splat(lowest));
}

// Adding this to a magnitude of that binade leaves one mantissa bit, so float addition does the E2M1 rounding.
// The 6 in its mantissa cancels the exponent's bias in e2m1_code.
MEGAFP4_INLINE F32 e2m1_rounder(F32 power) { return from_bits(to_bits(power) + ((22u << 23) + 6)); }

MEGAFP4_INLINE U32 e2m1_code(F32 value_plus_rounder) {
  const U32 bits = to_bits(value_plus_rounder);
  return (bits + (bits >> 22)) & 7u;
}

// The nearest E2M1 value to a magnitude of at most 6, whose binade is `power`.
MEGAFP4_INLINE F32 e2m1_nearest(F32 value, F32 power) {
  return add_exact_product(power, splat(-0x1p22f), add_exact_product(power, splat(0x1p22f), value));
}

MEGAFP4_INLINE F32 e2m1_value(U32 code) {
#ifdef MEGAFP4_AVX512
  return _mm512_permutexvar_ps((__m512i)code,
                               F32{0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6});
#endif
  const U32 low = code & 7u;
#ifdef MEGAFP4_AVX2
  const F32 size = _mm256_permutevar8x32_ps(F32{0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)low);
#else
  const F32 size = low < 2u ? to_float(bit_cast<I32>(low)) * 0.5f : from_bits((low << 22) + (126u << 23));
#endif
  return from_bits(to_bits(size) | (code >> 3 << 31));
}

// For the bytes that a scale rule can choose: no sign, no NaN.
MEGAFP4_INLINE F32 e4m3_magnitude(U32 byte) {
  return byte < 8u ? to_float(bit_cast<I32>(byte)) * 0x1p-9f : from_bits((byte << 20) + (120u << 23));
}

MEGAFP4_INLINE F32 e4m3_value(U32 byte) {
  const U32 low = byte & 0x7fu;
  return from_bits(low == kScaleNanByte ? splat_bits(kNanBits) : to_bits(e4m3_magnitude(low)) | (byte >> 7 << 31));
}

MEGAFP4_INLINE F32 float16_value(U32 half) {
  const U32 exponent = half & 0x7c00u;
  const U32 normal = ((half & 0x7fffu) << 13) + (112u << 23);
  const U32 subnormal = to_bits(from_bits(normal + (1u << 23)) - 0x1p-14f);
  const U32 size = exponent == 0u ? subnormal : (exponent == 0x7c00u ? normal + (112u << 23) : normal);
  return from_bits(size | (half >> 15 << 31));
}

// The nearest 16-bit floats, in the low end of each lane.
MEGAFP4_INLINE U32 bfloat16_bits(F32 value) {
  const U32 bits = to_bits(value);
  return (value != value ? splat_bits(kNanBits) : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

MEGAFP4_INLINE U32 float16_bits(F32 value) {
  const F32 size = minimum(magnitude(value), splat(65536.0f));
  const U32 bits = to_bits(size), normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  const U32 rounded = size < 0x1p-14f ? to_bits(size + 0.5f) & 0x7ffu : normal;
  return (value != value ? splat_bits(0x7e00) : rounded) | (to_bits(value) >> 31 << 15);
}

// value / range for the two ranges there are, as a product with a reciprocal in two parts. A quotient by 3 or 21 is
// never near a tie, so this is the IEEE one from 2^-120 up; below that it may be a step off, which squaring loses.
// Both parts are positive, so that an infinite value stays one.
struct Reciprocal {
  float high;
  float low;
};

MEGAFP4_INLINE Reciprocal reciprocal_of(float range) {
  return range == 1536.0f ? Reciprocal{0x1.555554p-11f, 0x1.555556p-35f} : Reciprocal{0x1.861860p-12f, 0x1.861862p-36f};
}

MEGAFP4_INLINE F32 times_reciprocal(F32 value, float range) {
  const Reciprocal reciprocal = reciprocal_of(range);
  return fused(value, splat(reciprocal.high), value * reciprocal.low);
}

// The conversions that some GPUs have an instruction for. The block arithmetic takes this, or a type derived from it.
struct SoftwareConvert {
  static MEGAFP4_INLINE U32 scale_byte(F32 value) {
    const F32 clamped = minimum(value, splat(kScaleMax));
    const U32 power = to_bits(binade(clamped, 0x1p-6f));
    const U32 steps = to_bits(clamped + from_bits(power + (20u << 23))) & 0x1fu;
    return steps + (power >> 20) - (121u << 3);
  }

  static MEGAFP4_INLINE F32 scale_value(U32 byte) { return e4m3_magnitude(byte); }

  static MEGAFP4_INLINE F32 factor(U32 /*byte*/, F32 scale, F32 tensor_scale) {
    return minimum(1.0f / (scale * tensor_scale), splat(FLT_MAX));
  }

  // Rounds two magnitudes to the nearest E2M1 values.
  static MEGAFP4_INLINE void round_pair(F32 (&pair)[2]) {
    MEGAFP4_UNROLL
    for (F32& value : pair) {
      const F32 clamped = minimum(value, splat(kCodeMax));
      value = e2m1_nearest(clamped, binade(clamped, 1.0f));
    }
  }

  // The nearest codes of eight values times `factor`, the first in the lowest nibble.
  static MEGAFP4_INLINE U32 nearest_codes(const F32* values, F32 factor) {
    U32 word{};
    MEGAFP4_UNROLL
    for (int i = 0; i < 8; ++i) {
      const F32 clamped = minimum(magnitude(values[i]) * factor, splat(kCodeMax));
      const U32 code = e2m1_code(clamped + e2m1_rounder(binade(clamped, 1.0f)));
      word |= (code | ((to_bits(values[i]) >> 28) & 8u)) << (4 * i);
    }
    return word;
  }

  // On a CPU, a NaN that came from bfloat16 values has no low mantissa bits, so the carry cannot destroy it.
  static MEGAFP4_INLINE void round_pair_to_bfloat16(F32* pair) {
    MEGAFP4_UNROLL
    for (int i = 0; i < 2; ++i) {
      const U32 bits = to_bits(pair[i]);
      pair[i] = from_bits((bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u);
    }
  }

  static MEGAFP4_INLINE F32 divide_before_squaring(F32 value, float range) {
#ifdef MEGAFP4_FAST_FMA
    return times_reciprocal(value, range);
#else
    return value / range;
#endif
  }
};

}  // namespace megafp4::MEGAFP4_ISA
