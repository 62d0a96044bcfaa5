// How a GEMM applies two tensor scales without leaving float32's range on the way to a result that is inside it.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

// The tensor scale of `b`, as power × rest. A GEMM multiplies by `power` first, by the scale of `a` next, and by
// `rest` last. A power of two rounds nothing, so it may go into the values of `b` before they are summed.
struct SplitScale {
  F32 power;
  F32 rest;
};

// Between the limits `rest` is in [1, 2), so no step is far from the result. At the lower limit a sum below 2^48 times
// any float is finite, and at the upper one the smallest sum, 2^-20, times any float is normal.
MEGAFP4_INLINE SplitScale split_scale(F32 scale) {
  const F32 power = minimum(maximum(from_bits(to_bits(scale) & 0x7f800000u), splat(0x1p-48f)), splat(0x1p48f));
  const F32 reciprocal = from_bits((2u * 127 << 23) - to_bits(power));
  return {power, scale * reciprocal};
}

}  // namespace megafp4::MEGAFP4_ISA
