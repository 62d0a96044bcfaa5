// A bfloat16 block to its codes and wide scale, for the specs of the fast recipe. Nothing is normalized first, as it is
// in core/power_of_two.h: a scale is held as the upper 12 bits of its float32, and only its mantissa is looked up.
#pragma once

#include "cuda/paired_block.cuh"

namespace megafp4::cuda {

constexpr int kCandidates = 4;
constexpr int kMantissas = 8;

// In E4M3 steps from the first candidate: 0, -1, 4 and 5.
MEGAFP4_INLINE constexpr int candidate_shift(int candidate) { return candidate < 2 ? -candidate : candidate + 2; }

// By the mantissa of the first candidate. The float16 pairs hold one number twice.
struct alignas(16) MantissaTables {
  uint32_t to_codes[kMantissas][kCandidates];
  uint32_t from_codes[kMantissas][kCandidates];
  uint32_t reciprocals[kMantissas];  // Biased so that subtracting a scale's own bits gives the reciprocal's.

  MEGAFP4_INLINE void fill() {
    if (threadIdx.x >= kMantissas * kCandidates) return;
    const int mantissa = threadIdx.x / kCandidates, candidate = threadIdx.x % kCandidates;
    // Half a code at this candidate, in the units of the integer error: 32 to 60 for the first one.
    const uint32_t half_code = to_bits(32.0f) + (mantissa + candidate_shift(candidate)) * (1 << 20);
    const float reciprocal = 1.0f / from_bits(half_code);
    to_codes[mantissa][candidate] = ptx::to_float16x2(reciprocal, reciprocal);
    from_codes[mantissa][candidate] = ptx::to_float16x2(-from_bits(half_code), -from_bits(half_code));
    if (candidate == 0) reciprocals[mantissa] = to_bits(reciprocal) + half_code;
  }

  MEGAFP4_INLINE float reciprocal(uint32_t scale) const {
    return from_bits(reciprocals[scale % kMantissas] - (scale << 20));
  }
};

// The candidate with the least integer error. Every step below is exact, or rounds as that error is defined to.
MEGAFP4_INLINE uint32_t best_candidate(const PairedBlock& values, uint32_t first, const MantissaTables& tables) {
  // Sizes round to whole numbers as float16 subnormals. In units of 2^-15, a square then rounds to whole 64s there too.
  const float to_subnormal = from_bits((2 * 127 + 6 - 24 - first / kMantissas) << 23);
  constexpr uint32_t kTimes512 = 0x60006000u, kHalfStep = 0x01000100u, kWholeSteps = 0xfe00fe00u, kSix = 0x0e000e00u;
  uint32_t to_codes[kCandidates], from_codes[kCandidates], errors[kCandidates] = {};
  load_words(tables.to_codes[first % kMantissas], to_codes);
  load_words(tables.from_codes[first % kMantissas], from_codes);
  MEGAFP4_UNROLL
  for (const Pair& pair : values) {
    const Pair scaled = pair * both(to_subnormal);
    const uint32_t sizes = ptx::scale_float16x2(ptx::to_float16x2(scaled.low, scaled.high), kTimes512);
    MEGAFP4_UNROLL
    for (int i = 0; i < kCandidates; ++i) {
      // Times 2^-14, E2M1's values are the float16 whose last 9 bits are zero. Only a lower scale can pass 7.
      uint32_t codes = (ptx::scale_float16x2(sizes, to_codes[i]) + kHalfStep) & kWholeSteps;
      if (candidate_shift(i) < 0) codes = ptx::smaller_float16x2(codes, kSix);
      const uint32_t distances = ptx::fused_float16x2(codes, from_codes[i], sizes);
      errors[i] = ptx::fused_float16x2(distances, distances, errors[i]);
    }
  }
  // The error of the candidate 4 above is always below its limit of 2048, so one that passes that loses as it is.
  uint32_t best = UINT32_MAX;
  MEGAFP4_UNROLL
  for (int i = 0; i < kCandidates; ++i) {
    const uint32_t ranked = ptx::add_halves(errors[i], 32, 8 * i + candidate_shift(i) + 1);
    best = ranked < best ? ranked : best;
  }
  return first + best % 8 - 1;
}

// What `fast_random_codes` gives. Under a scale that does not clip, no size needs clamping.
MEGAFP4_INLINE uint32_t fast_paired_codes(const PairedBlock& values, int half, float factor,
                                          const uint32_t (&noise)[4]) {
  uint32_t sums[4];
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Pair scaled = values[4 * half + i] * both(factor * kCodeInFloat16);
    sums[i] = ptx::to_float16x2(scaled.low, scaled.high) + pair_noise(noise, 4 * half + i);
  }
  // Each byte has the sign in bit 7 and the rest of the code in bits 1 to 3.
  const TopBytes top = top_bytes(sums, false);
  return ptx::pick_bits(0x0f0f0f0fu, ptx::pick_bits(0x07070707u, top.of_even >> 1, top.of_even >> 4),
                        ptx::pick_bits(0x70707070u, top.of_odd << 3, top.of_odd));
}

MEGAFP4_INLINE EncodedBlock encode_wide(const Spec& spec, PackedBlock& words, float largest,
                                        const MantissaTables& tables, const NoisePlace& place) {
  // The factors of a huge block would be subnormal, so it is taken at 2^-32 of its size. A non-finite one becomes
  // zeros.
  uint32_t raise = 0;
  if (__builtin_expect(!(largest <= 0x1p100f), false)) {
    const bool finite = largest <= FLT_MAX;
    MEGAFP4_UNROLL
    for (uint32_t& word : words) word = finite ? ptx::multiply_bfloat16x2(word, 0x2f802f80u) : 0;
    largest = finite ? largest * 0x1p-32f : 0;
    raise = finite ? 32 * kMantissas << kScaleNoiseBits : kWideNan;
  }
  PairedBlock values;
  unpack(words, values);
  const float ideal = maximum(largest, kSmallestAmax) * (1.0f / kCodeMax);
  const uint32_t bits = to_bits(ideal);
  uint32_t scale =
      spec.unbiased() ? (to_bits(ideal * kClipTolerance) + 0xfffffu) >> 20 : (bits + 0x7ffffu + (bits >> 20 & 1)) >> 20;
  if (spec.rule == Rule::kSearchFour) scale = best_candidate(values, scale, tables);

  const float factor = tables.reciprocal(scale);
  uint32_t noise[4] = {};
  if (spec.unbiased()) draw_words(place, place.block, noise);
  const uint32_t wide = (scale << kScaleNoiseBits) + raise + scale_noise(noise);
  EncodedBlock block = {{}, wide < kWideNan ? wide : kWideNan};
  MEGAFP4_UNROLL
  for (int half = 0; half < 2; ++half) {
    block.codes[half] = spec.unbiased() ? fast_paired_codes(values, half, factor, noise)
                                        : paired_codes(spec, words, values, half, factor, place);
  }
  return block;
}

}  // namespace megafp4::cuda
