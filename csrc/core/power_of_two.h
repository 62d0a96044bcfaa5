// Wide block scales, which let a block be encoded before its power-of-two tensor scale is known.
// megafp4/backends/reference/power_of_two.py is the readable form of the same steps.
#pragma once

#include "core/minifloat.h"

namespace megafp4::MEGAFP4_ISA {

// A smaller block or tensor is scaled as if its largest magnitude were this, which keeps every factor a normal float.
constexpr float kSmallestAmax = 0x1p-100f;
// A wide scale is a float32's exponent and first three mantissa bits, above this much noise.
constexpr int kScaleNoiseBits = 5;
constexpr uint32_t kScaleNoiseMask = (1u << kScaleNoiseBits) - 1;
constexpr uint32_t kWideNan = 0x7ffu << kScaleNoiseBits;

MEGAFP4_INLINE F32 power_at_or_above(F32 value) { return from_bits((to_bits(value) + 0x007fffffu) & 0x7f800000u); }

// Brings a block's largest magnitude to [64, 128), where E4M3 has every candidate scale, and returns the factor that
// its values need too.
MEGAFP4_INLINE F32 normalize(F32& largest) {
  largest = larger_magnitude(largest, splat(kSmallestAmax));
  const F32 normalizer = from_bits(((2u * 127 + 6) << 23) - (to_bits(largest) & 0x7f800000u));
  largest *= normalizer;
  return normalizer;
}

// The exclusive or of four random words is independent of each of them, and so of each element's noise.
MEGAFP4_INLINE U32 scale_noise(const U32 (&words)[4]) {
  return (words[0] ^ words[1] ^ words[2] ^ words[3]) & kScaleNoiseMask;
}

// The wide scale of a block that got `byte` after being multiplied by `normalizer`.
MEGAFP4_INLINE U32 widen(U32 byte, F32 normalizer, U32 noise) {
  const U32 bits = byte + (120u + 127u) * 8 - (to_bits(normalizer) >> 20);
  return byte == kScaleNanByte ? splat_bits(kWideNan) : bits << kScaleNoiseBits | noise;
}

MEGAFP4_INLINE F32 wide_value(U32 wide) { return from_bits(wide >> kScaleNoiseBits << 20); }

// What a wide scale's E4M3 byte is the nearest to, or NaN. `encode` is the tensor scale's reciprocal, or NaN.
// With `random`, a scale below the normal range gets the noise that keeps its mean.
MEGAFP4_INLINE F32 narrowed_value(U32 wide, F32 encode, bool random) {
  const F32 scale = wide_value(wide) * encode;
  if (!random) return scale;
  // The noise, as the last bits of 2^9, counts in 32nds of the subnormal step.
  const F32 dither = from_bits((wide & kScaleNoiseMask) | 0x44000000u) - 0x1p9f - 15.5f * 0x1p-14f;
  return scale < 0x1p-6f ? maximum(scale + dither, F32{}) : scale;
}

}  // namespace megafp4::MEGAFP4_ISA
