// The 16-point Hadamard rotation with fixed signs.
#pragma once

#include "core/minifloat.h"

namespace megafp4::MEGAFP4_ISA {

// Bit i set: element i is negated first.
constexpr uint32_t kHadamardSigns = 0b1101'0111'1110'1000;

MEGAFP4_INLINE void rotate_unscaled(F32 (&values)[kBlock]) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    if (kHadamardSigns >> i & 1) values[i] = -values[i];
  }
  MEGAFP4_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    MEGAFP4_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      const int partner = i | 1 << stage;
      if (partner == i) continue;
      const F32 sum = values[i] + values[partner];
      values[partner] = values[i] - values[partner];
      values[i] = sum;
    }
  }
}

// This keeps the order of magnitudes, so an amax needs it only for the largest.
template <class Convert = SoftwareConvert, int kCount>
MEGAFP4_INLINE void finish_rotation(F32 (&values)[kCount], DType source) {
  MEGAFP4_UNROLL
  for (F32& value : values) value *= 0.25f;
  if (source != DType::kBFloat16) return;
  MEGAFP4_UNROLL
  for (int i = 0; i < kCount; i += 2) Convert::round_pair_to_bfloat16(values + i);
}

template <class Convert = SoftwareConvert>
MEGAFP4_INLINE void rotate(F32 (&values)[kBlock], DType source) {
  rotate_unscaled(values);
  finish_rotation<Convert>(values, source);
}

}  // namespace megafp4::MEGAFP4_ISA
