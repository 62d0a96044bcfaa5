// Choosing a block scale from cheap estimates of the squared error, wherever they must agree with the exact errors.
#pragma once

#include "core/block.h"
#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

// The error in units of the block scale, which saves decoding each element. The codes are the exact ones.
MEGAFP4_INLINE F32 estimated_error(const F32 (&sizes)[kBlock], const BlockScale& scale) {
  F32 sums[4] = {};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const F32 scaled = sizes[i] * scale.factor, clamped = minimum(scaled, splat(kCodeMax));
    const F32 difference = scaled - e2m1_nearest(clamped, binade(clamped, 1.0f));
    sums[i % 4] = multiply_add(difference, difference, sums[i % 4]);
  }
  return (sums[0] + sums[1] + (sums[2] + sums[3])) * (scale.value * scale.value);
}

// Whether `chosen` is what the exact errors would choose, in every lane.
MEGAFP4_INLINE bool screen_scales(const Spec& spec, const F32 (&values)[kBlock], F32 largest, const TensorScale& tensor,
                                  BlockScale& chosen) {
  F32 sizes[kBlock], best = splat(INFINITY), second = best;
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) sizes[i] = magnitude(values[i]);
  U32 best_byte = splat_bits(kScaleNanByte);
  // Within this range no square overflows, and none that matters underflows.
  I32 usable = (tensor.amax > 0x1p-25f) & (tensor.amax < 0x1p50f) & (largest <= tensor.amax * 4.0f);
  chosen = choose_scale<SoftwareConvert>(spec, largest, tensor, [&](const BlockScale& candidate, U32) {
    const F32 error = estimated_error(sizes, candidate);
    usable &= candidate.byte != 0u;
    second = candidate.byte == best_byte ? second : minimum(maximum(error, best), second);
    best_byte = error < best ? candidate.byte : best_byte;
    best = minimum(error, best);
    return error;
  });
  // With L the block's largest value, an element's two differences lie within 2^-20 L of each other, and a sum of
  // squares is rounded by under 2^-20 of itself. So the roots of the two errors lie within 2^-17 L.
  // A lead of 2^-15 L between roots is (second - best)^2 > 2^-30 L^2 (sqrt(second) + sqrt(best))^2, which this implies.
  const F32 lead = second - best, top = largest * tensor.encode;
  const I32 clear = (lead * lead > top * top * second * 0x1p-28f) | (second == INFINITY);
  return all_lanes((usable & clear) | (largest == 0.0f));
}

}  // namespace megafp4::MEGAFP4_ISA
