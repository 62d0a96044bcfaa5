// What quantization did to a block. megafp4/backends/reference/statistics.py is the readable form of the same steps.
#pragma once

#include "core/block.h"

namespace megafp4::MEGAFP4_ISA {

// The square of a small gradient's error is below float32's range.
#ifdef MEGAFP4_LANES
typedef double F64 __attribute__((vector_size(8 * kLanes)));
#define MEGAFP4_WIDEN(value) __builtin_convertvector(value, F64)
#else
using F64 = double;
#define MEGAFP4_WIDEN(value) static_cast<double>(value)
#endif

// Each lane's part of the sums.
struct Tally {
  U32 counts[kCountedSums];
  F64 signal;
  F64 squared_error;
  F32 amax;
};

// `largest` is that of the block or of its tile. Only the first `real` values are not padding.
MEGAFP4_INLINE void tally_block(const F32 (&values)[kBlock], F32 largest, U32 real, const EncodedBlock& block,
                                F32 tensor_scale, Tally& tally) {
  const U32 one = splat_bits(1), none{};
  const F32 scale = e4m3_value(block.scale);
  const F32 limit = magnitude(kCodeMax * scale * tensor_scale);
  const F64 wide_scale = MEGAFP4_WIDEN(tensor_scale);
  MEGAFP4_UNROLL
  for (uint32_t i = 0; i < kBlock; ++i) {
    const F32 value = i < real ? values[i] : F32{};
    const F32 unscaled = i < real ? e2m1_value(block.codes[i / 8] >> (i % 8 * 4) & 15u) * scale : F32{};
    const F64 original = MEGAFP4_WIDEN(value), error = MEGAFP4_WIDEN(unscaled) * wide_scale - original;
    tally.signal += original * original;
    tally.squared_error += error * error;
    tally.amax = larger_magnitude(tally.amax, magnitude(value));
    tally.counts[kUnderflows] += (value != 0.0f) & ((unscaled == 0.0f) | (tensor_scale == 0.0f)) ? one : none;
    tally.counts[kClipped] += (magnitude(value) * kClipTolerance > limit) & (scale != 0.0f) ? one : none;
  }

  // The tensor scale stands for the amax and the ceiling, wherever they came from. It has been rounded, so next to a
  // tie both neighbours pass for the max rule's scale.
  const F32 ideal = largest / kCodeMax / magnitude(tensor_scale);
  const U32 byte = block.scale & 0x7fu, present = real > 0u ? one : none;
  const auto moved = (byte < SoftwareConvert::scale_byte(ideal * kClipTolerance)) |
                     (byte > SoftwareConvert::scale_byte(ideal * (2.0f - kClipTolerance)));
  tally.counts[kElements] += real;
  tally.counts[kBlocks] += present;
  tally.counts[kZeroScaleBlocks] += byte == 0u ? present : none;
  tally.counts[kRescaledBlocks] += moved & (byte != kScaleNanByte) ? present : none;
}

}  // namespace megafp4::MEGAFP4_ISA
