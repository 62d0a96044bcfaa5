// The block arithmetic of core/block.h and core/hadamard.h for bfloat16, two elements at a time. The bytes are the
// same.
#pragma once

#include "core/hadamard.h"
#include "cuda/square.cuh"

namespace megafp4::cuda {

MEGAFP4_INLINE ptx::Pair unpacked(uint32_t word) { return {low_bfloat16(word), high_bfloat16(word)}; }
MEGAFP4_INLINE uint32_t packed(ptx::Pair pair) { return ptx::to_bfloat16x2(pair.low, pair.high); }

using ptx::both;
using ptx::Pair;

constexpr int kPairs = kBlock / 2;
using PairedBlock = Pair[kPairs];

MEGAFP4_INLINE void unpack(const PackedBlock& words, PairedBlock& values) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kPairs; ++i) values[i] = {low_bfloat16(words[i]), high_bfloat16(words[i])};
}

// The largest magnitude among the words' lower halves, and among their upper ones. The signs mean nothing.
template <int kWords>
MEGAFP4_INLINE uint32_t largest_halves(const uint32_t (&words)[kWords]) {
  uint32_t largest = words[0];
  MEGAFP4_UNROLL
  for (int i = 1; i < kWords; ++i) largest = ptx::larger_bfloat16x2(largest, words[i]);
  return largest;
}

MEGAFP4_INLINE float larger_half(uint32_t halves) {
  return from_bits(ptx::larger_bfloat16x2(halves, ptx::pick_bytes(halves, 0, 0x1032)) & 0x7fff0000u);
}

MEGAFP4_INLINE void rotate_unscaled(const PackedBlock& words, PairedBlock& values) {
  MEGAFP4_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    const float first = kHadamardSigns >> (2 * i) & 1 ? -low_bfloat16(words[i]) : low_bfloat16(words[i]);
    const float second = kHadamardSigns >> (2 * i + 1) & 1 ? -high_bfloat16(words[i]) : high_bfloat16(words[i]);
    values[i] = ptx::fused(both(second), {1.0f, -1.0f}, both(first));
  }
  MEGAFP4_UNROLL
  for (int distance = 1; distance < kPairs; distance *= 2) {
    MEGAFP4_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      if (i & distance) continue;
      const Pair sum = values[i] + values[i + distance];
      values[i + distance] = values[i] + -values[i + distance];
      values[i] = sum;
    }
  }
}

MEGAFP4_INLINE void rotate(PackedBlock& words) {
  PairedBlock values;
  rotate_unscaled(words, values);
  MEGAFP4_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    const Pair scaled = values[i] * both(0.25f);
    words[i] = ptx::to_bfloat16x2(scaled.low, scaled.high);
  }
}

MEGAFP4_INLINE Pair binades(Pair sizes) {
  const auto binade = [](float size) { return from_bits(to_bits(maximum(size, 1.0f)) & 0x7f800000u); };
  return {binade(sizes.low), binade(sizes.high)};
}

MEGAFP4_INLINE Pair clamp_to_codes(Pair scaled) {
  return {minimum(magnitude(scaled.low), kCodeMax), minimum(magnitude(scaled.high), kCodeMax)};
}

// Adding this many times its binade rounds a size to E2M1's step there. The half keeps a size below 0 on that step.
constexpr float kRounder = 0x1.8p22f;

MEGAFP4_INLINE Pair round_within(Pair sizes, Pair powers) {
  return ptx::fused(powers, both(-kRounder), ptx::fused(powers, both(kRounder), sizes));
}

MEGAFP4_INLINE Pair nearest_sizes(Pair scaled) {
  if (ptx::has_e2m1()) {
    float pair[2] = {scaled.low, scaled.high};
    ptx::round_to_e2m1(pair);
    return {pair[0], pair[1]};
  }
  const Pair sizes = clamp_to_codes(scaled);
  return round_within(sizes, binades(sizes));
}

// The error that `block_error` gives, for the mean squared error and for unbiased rounding.
MEGAFP4_INLINE float paired_error(const Spec& spec, const PairedBlock& values, const BlockScale& scale,
                                  const TensorScale& tensor) {
  const Reciprocal per_range = reciprocal_of(kCodeMax * spec.ceiling);
  float sum = 0;
  MEGAFP4_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    const Pair original = ptx::magnitudes(values[i]), scaled = original * both(scale.factor);
    Pair terms;
    if (spec.unbiased()) {
      const Pair sizes = clamp_to_codes(scaled), powers = binades(sizes);
      const Pair to_nearer = ptx::magnitudes(sizes + -round_within(sizes, powers));
      terms = to_nearer * ptx::fused(powers, both(0.5f), -to_nearer);
    } else if (spec.fast_math) {
      const Pair difference = ptx::fused(nearest_sizes(scaled), both(scale.value), -(original * both(tensor.encode)));
      terms = difference * difference;
    } else {
      const Pair decoded = nearest_sizes(scaled) * both(scale.value) * both(tensor.amax);
      const Pair difference = ptx::fused(decoded, both(per_range.high), decoded * both(per_range.low)) + -original;
      terms = difference * difference;
    }
    sum = (i ? sum + terms.low : terms.low) + terms.high;
  }
  return spec.unbiased() ? sum * (scale.value * scale.value) : sum;
}

struct TopBytes {
  uint32_t of_even;
  uint32_t of_odd;
};

// The upper bytes of the eight 16-bit elements in four words, or with `signs_only` each one's top bit eight times.
MEGAFP4_INLINE TopBytes top_bytes(const uint32_t* words, bool signs_only) {
  const uint32_t first = ptx::pick_bytes(words[0], words[1], 0x7351), spread = signs_only ? 0x8888 : 0;
  const uint32_t second = ptx::pick_bytes(words[2], words[3], 0x7351);
  return {ptx::pick_bytes(first, second, 0x5410 | spread), ptx::pick_bytes(first, second, 0x7632 | spread)};
}

MEGAFP4_INLINE uint32_t with_signs(uint32_t codes, const uint32_t* words) {
  const TopBytes signs = top_bytes(words, true);
  return ptx::pick_bits(0x88888888u, ptx::pick_bits(0x0f0f0f0fu, signs.of_even, signs.of_odd), codes);
}

MEGAFP4_INLINE uint32_t convert_to_codes(const Pair (&pairs)[4]) {
  return ptx::to_e2m1x8({pairs[0].low, pairs[0].high, pairs[1].low, pairs[1].high, pairs[2].low, pairs[2].high,
                         pairs[3].low, pairs[3].high});
}

// The codes of eight sizes, each rounded to the step of its binade in `powers`. Their sign bits mean nothing.
MEGAFP4_INLINE uint32_t size_codes(const Pair (&sizes)[4], const Pair (&powers)[4]) {
  Pair rounded[4];
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    rounded[i] = ptx::has_e2m1() ? round_within(sizes[i], powers[i]) : ptx::fused(powers[i], both(kRounder), sizes[i]);
  }
  if (ptx::has_e2m1()) return convert_to_codes(rounded);
  // The sum's last bits count steps, and its exponent gives the binade's first code, plus a constant. Only the lower
  // 16 bits of four such terms are clean.
  constexpr uint32_t kOffset = 2 * (127 + 22) + 1;
  uint32_t quads[2] = {};
  MEGAFP4_UNROLL
  for (int i = 7; i >= 0; --i) {
    const uint32_t bits = to_bits(i % 2 ? rounded[i / 2].high : rounded[i / 2].low);
    quads[i / 4] = quads[i / 4] * 16 + (bits + (bits >> 22));
  }
  return ptx::pick_bytes(quads[0] - kOffset * 0x1111u, quads[1] - kOffset * 0x1111u, 0x5410);
}

// What `dither` gives for both halves of a word. As a subnormal float, 16 bits and a half count evenly.
MEGAFP4_INLINE Pair dithers(uint32_t word) {
  const Pair counts = {from_bits(ptx::pick_bytes(word, 0x80, 0x5104)), from_bits(ptx::pick_bytes(word, 0x80, 0x5324))};
  return ptx::fused(counts, both(0x1p124f), both(-0.25f));
}

// The codes of one half of a block. `place` is used only for stochastic and unbiased rounding.
MEGAFP4_INLINE uint32_t paired_codes(const Spec& spec, const PackedBlock& words, const PairedBlock& values, int half,
                                     float factor, const NoisePlace& place) {
  Pair sizes[4], powers[4];
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) sizes[i] = values[4 * half + i] * both(factor);
  const bool random = spec.rounding != Rounding::kNearest;
  if (!random && ptx::has_e2m1()) return convert_to_codes(sizes);
  uint32_t noise[4];
  if (random) draw_noise(place, half, noise);
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    // The hardware's conversion saturates, and noise cannot take a size above 6 down to another code.
    sizes[i] = ptx::has_e2m1() ? ptx::magnitudes(sizes[i]) : clamp_to_codes(sizes[i]);
    powers[i] = binades(sizes[i]);
    if (random) sizes[i] = ptx::fused(dithers(noise[i]), powers[i], sizes[i]);
  }
  return with_signs(size_codes(sizes, powers), words + 4 * half);
}

}  // namespace megafp4::cuda
