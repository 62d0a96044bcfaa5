// The block arithmetic's conversions, on the GPU's instructions where it has them.
#pragma once

#include "core/block.h"
#include "cuda/launch.cuh"
#include "cuda/ptx_pairs.cuh"

namespace megafp4::cuda {

using namespace scalar;

MEGAFP4_INLINE float low_bfloat16(uint32_t pair) { return from_bits(pair << 16); }
MEGAFP4_INLINE float high_bfloat16(uint32_t pair) { return from_bits(pair & 0xffff0000u); }

struct DeviceConvert : SoftwareConvert {
  static MEGAFP4_INLINE U32 scale_byte(F32 value) {
    return ptx::has_e4m3() ? ptx::to_e4m3x2(value, 0.0f) : SoftwareConvert::scale_byte(value);
  }

  static MEGAFP4_INLINE F32 scale_value(U32 byte) {
    return ptx::has_e4m3() ? ptx::from_e4m3(byte) : SoftwareConvert::scale_value(byte);
  }

  static MEGAFP4_INLINE void round_pair(F32 (&pair)[2]) {
    ptx::has_e2m1() ? ptx::round_to_e2m1(pair) : SoftwareConvert::round_pair(pair);
  }

  static MEGAFP4_INLINE U32 nearest_codes(const F32* values, F32 factor) {
    if (!ptx::has_e2m1()) return SoftwareConvert::nearest_codes(values, factor);
    float scaled[8];
    MEGAFP4_UNROLL
    for (int i = 0; i < 8; ++i) scaled[i] = values[i] * factor;
    return ptx::to_e2m1x8(scaled);
  }

  static MEGAFP4_INLINE void round_pair_to_bfloat16(F32* pair) {
    const uint32_t rounded = ptx::to_bfloat16x2(pair[0], pair[1]);
    pair[0] = low_bfloat16(rounded);
    pair[1] = high_bfloat16(rounded);
  }

  static MEGAFP4_INLINE F32 divide_before_squaring(F32 value, float range) { return times_reciprocal(value, range); }
};

MEGAFP4_INLINE float decode_scale(uint32_t byte) { return ptx::has_e4m3() ? ptx::from_e4m3(byte) : e4m3_value(byte); }

MEGAFP4_INLINE float block_largest(const float (&values)[kBlock]) {
  float largest = 0;
  MEGAFP4_UNROLL
  for (float value : values) largest = ptx::max_keeping_nan(largest, magnitude(value));
  return largest;
}

MEGAFP4_INLINE void unpack_halves(DType dtype, const uint32_t (&pairs)[8], float (&values)[kBlock]) {
  if (dtype == DType::kBFloat16) {
    MEGAFP4_UNROLL
    for (int i = 0; i < kBlock; ++i) values[i] = i & 1 ? high_bfloat16(pairs[i / 2]) : low_bfloat16(pairs[i / 2]);
  } else {
    MEGAFP4_UNROLL
    for (int i = 0; i < kBlock; ++i) values[i] = ptx::from_float16(pairs[i / 2] >> (i % 2 * 16));
  }
}

template <int kWords>
MEGAFP4_INLINE void load_words(const void* aligned_source, uint32_t (&words)[kWords]) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kWords; i += 4) {
    const uint4 vector = static_cast<const uint4*>(aligned_source)[i / 4];
    words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
  }
}

// 16 consecutive elements from a 16-byte boundary.
MEGAFP4_INLINE void load_block(DType dtype, const void* source, float (&values)[kBlock]) {
  if (dtype == DType::kFloat32) {
    uint32_t words[kBlock];
    load_words(source, words);
    MEGAFP4_UNROLL
    for (int i = 0; i < kBlock; ++i) values[i] = from_bits(words[i]);
  } else {
    uint32_t pairs[8];
    load_words(source, pairs);
    unpack_halves(dtype, pairs, values);
  }
}

MEGAFP4_INLINE uint32_t pack_halves(DType dtype, float low, float high) {
  return dtype == DType::kBFloat16 ? ptx::to_bfloat16x2(low, high) : ptx::to_float16x2(low, high);
}

MEGAFP4_INLINE void store_element(const Matrix& out, int64_t index, float value, bool accumulate) {
  if (out.dtype == DType::kFloat32) {
    float& target = static_cast<float*>(out.data)[index];
    target = accumulate ? value + target : value;
    return;
  }
  uint16_t& target = static_cast<uint16_t*>(out.data)[index];
  if (accumulate) value += out.dtype == DType::kBFloat16 ? low_bfloat16(target) : ptx::from_float16(target);
  target = static_cast<uint16_t>(pack_halves(out.dtype, value, 0));
}

// What `decode_pairs` is short of the true values.
constexpr float kDecodedDeficit = 0x1p8f;

// A block scale as the second argument of `decode_pairs`.
MEGAFP4_INLINE uint32_t pair_multiplier(uint32_t scale_byte) {
  const float multiplier = decode_scale(scale_byte) * 0x1p118f;
  return ptx::to_bfloat16x2(multiplier, multiplier);
}

// Eight codes times their scale, as exact bfloat16: pair i holds elements i and i + 4. A code's bits, moved to the
// sign and the low end of the exponent, are a bfloat16 2^126 too small; one multiply copies them to both places.
MEGAFP4_INLINE void decode_pairs(uint32_t codes, uint32_t multiplier, uint32_t (&pairs)[4]) {
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibbles = (codes >> (i / 2 * 8)) & (0x000f000fu << (i % 2 * 4));
    pairs[i] = ptx::multiply_bfloat16x2((nibbles * (0x1040u >> (i % 2 * 4))) & 0x81c081c0u, multiplier);
  }
}

// Eight codes in their order, times both scales.
MEGAFP4_INLINE void decode_floats(uint32_t codes, uint32_t multiplier, float tensor_scale, float (&values)[8]) {
  uint32_t pairs[4];
  decode_pairs(codes, multiplier, pairs);
  MEGAFP4_UNROLL
  for (int i = 0; i < 8; ++i) {
    values[i] = (i < 4 ? low_bfloat16(pairs[i]) : high_bfloat16(pairs[i - 4])) * kDecodedDeficit * tensor_scale;
  }
}

// As `decode_pairs`, for a scale of any size, given as a bfloat16 pair, and with the elements in their order.
MEGAFP4_INLINE uint4 decode_in_order(uint32_t codes, uint32_t scale) {
  constexpr uint32_t kRestore = 0x7e807e80u;  // 2^126
  const auto pair = [&](uint32_t i) {
    const uint32_t nibbles = ptx::pick_bytes(codes & 0x0f0f0f0fu, codes >> 4 & 0x0f0f0f0fu, 0x8480 + 0x101 * i);
    return ptx::multiply_bfloat16x2(ptx::multiply_bfloat16x2(nibbles * 0x1040u & 0x81c081c0u, kRestore), scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace megafp4::cuda
