// SwiGLU and its gradient on two elements at a time, for the general kernel and the fused ones alike.
#pragma once

#include "core/swiglu.h"
#include "cuda/convert.cuh"

namespace megafp4::cuda {

using ptx::Pair;

// A thread takes a piece of 8 neighbouring elements, so that 8 lanes share one of `Producer::row_dots`.
constexpr int kPiece = 8;
constexpr int kDotLanes = kDotCols / kPiece;

struct PairMath {
  using Values = Pair;

  static MEGAFP4_INLINE Pair all(float value) { return ptx::both(value); }
  static MEGAFP4_INLINE Pair at_least_keeping_nan(Pair pair, float limit) {
    return {ptx::max_keeping_nan(pair.low, limit), ptx::max_keeping_nan(pair.high, limit)};
  }
  static MEGAFP4_INLINE Pair at_most(Pair pair, float limit) {
    return {minimum(pair.low, limit), minimum(pair.high, limit)};
  }
  static MEGAFP4_INLINE Pair exponent_from_last_bits(Pair pair) {
    return {from_bits(to_bits(pair.low) << 23), from_bits(to_bits(pair.high) << 23)};
  }
  static MEGAFP4_INLINE Pair reciprocal(Pair pair) { return ptx::normal_reciprocals(pair); }
};

MEGAFP4_INLINE Pair gate_gradient(const Silu<PairMath>& silu, Pair up, Pair upstream, float weight, Pair& dots) {
  const Pair through_up = upstream * up;
  dots = fused(through_up, silu.value, dots);
  return through_up * silu.slope() * ptx::both(weight);
}

MEGAFP4_INLINE Pair up_gradient(const Silu<PairMath>& silu, Pair upstream, float weight) {
  return upstream * silu.value * ptx::both(weight);
}

// Adds up the dots of the 8 lanes whose first piece starts at a multiple of kDotCols. The whole warp must call it.
MEGAFP4_INLINE void store_row_dot(const Producer& producer, int64_t row, int64_t col, bool real, Pair dots) {
  float dot = dots.low + dots.high;
  MEGAFP4_UNROLL
  for (int distance = 1; distance < kDotLanes; distance *= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
  if (!real || threadIdx.x % kDotLanes) return;
  const uint32_t parts = (static_cast<uint32_t>(producer.width) + kDotCols - 1) / kDotCols;
  producer.row_dots[row * parts + static_cast<uint32_t>(col) / kDotCols] = dot;
}

}  // namespace megafp4::cuda
