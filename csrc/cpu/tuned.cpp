// The specs of the `fast` recipe on x86. Under a power-of-two tensor scale no block scale is subnormal or saturates,
// so a block needs no normalizing: its scale is a float32 cut to three mantissa bits, here called its scale bits.
#include "cpu/batch.h"

#if defined(MEGAFP4_AVX2) || defined(MEGAFP4_AVX512)

#include "cpu/packed_lanes.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

constexpr int kDroppedBits = 20;
constexpr uint32_t kDroppedMask = (1u << kDroppedBits) - 1;
// Beyond this, a scale's reciprocal times kCodeInFloat16 could be subnormal.
constexpr float kLargestTuned = 0x1p100f;

MEGAFP4_INLINE F32 ideal_scale(F32 largest) { return maximum(largest, splat(kSmallestAmax)) * (1.0f / kCodeMax); }

MEGAFP4_INLINE U32 nearest_scale_bits(F32 largest) {
  const U32 bits = to_bits(ideal_scale(largest));
  return (bits + kDroppedMask / 2 + (bits >> kDroppedBits & 1u)) >> kDroppedBits;
}

MEGAFP4_INLINE U32 unclipped_scale_bits(F32 largest) {
  return (to_bits(ideal_scale(largest) * kClipTolerance) + kDroppedMask) >> kDroppedBits;
}

MEGAFP4_INLINE F32 scale_of(U32 scale_bits) { return from_bits(scale_bits << kDroppedBits); }

// A candidate of search4 in the integer error's unit, by the first candidate's mantissa. Both shorts are alike.
struct Candidate {
  uint32_t step[8];           // What the code 0.5 decodes to, times 16.
  uint32_t per_half_step[8];  // In 65536ths. Rounding it up moves no size past a midpoint, since those are integers.

  constexpr Candidate(int shift) : step(), per_half_step() {
    for (int mantissa = 0; mantissa < 8; ++mantissa) {
      const int shifted = mantissa + shift, size = (8 + (shifted & 7)) * (shifted < 0 ? 2 : shifted < 8 ? 4 : 8);
      step[mantissa] = both_shorts(16 * size);
      per_half_step[mantissa] = both_shorts((2 * 65536 + size - 1) / size);
    }
  }
};

constexpr int kCandidateCount = 4;
constexpr Candidate kCandidates[kCandidateCount] = {0, -1, 4, 5};
constexpr uint32_t kCandidateShifts[8] = {0, -1u, 4, 5};

// The sizes of integer_error in core/block.h, two to a lane.
MEGAFP4_INLINE void integer_sizes(const F32 (&magnitudes)[kBlock], U32 first_bits, U32 (&sizes)[kBlock / 2]) {
  const F32 per_unit = from_bits((2u * 127 + 6 - (first_bits >> 3)) << 23);
  // Adding 2^23 rounds to a whole number. The odd element's addend cancels the even one's exponent bits.
  const F32 even_addend = splat(0x1p23f), odd_addend = splat(0x1p23f + (0x10000 - 0x4b00));
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock / 2; ++i) {
    sizes[i] = to_bits(fused(magnitudes[2 * i], per_unit, even_addend)) +
               (to_bits(fused(magnitudes[2 * i + 1], per_unit, odd_addend)) << 16);
  }
}

// The nearest E2M1 value, in steps, to a size of so many whole half steps. Two shorts are looked up at once.
template <bool kReachesSix>
MEGAFP4_INLINE U32 nearest_steps(U32 half_steps) {
  const U32 last = splat_bits(both_shorts(15));
  if constexpr (kReachesSix) {
    // From four steps on every midpoint is a whole step, which lets 16 entries cover them all.
    const U32 index = smaller_shorts(half_steps, mean_shorts(half_steps, splat_bits(both_shorts(7))));
    return pick_bytes(repeat_bytes(_mm_setr_epi8(0, 1, 1, 2, 2, 3, 3, 4, 4, 6, 6, 8, 8, 8, 12, 12)),
                      smaller_shorts(index, last));
  }
  return pick_bytes(repeat_bytes(_mm_setr_epi8(0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 6, 6, 6, 6, 8, 8)),
                    smaller_shorts(half_steps, last));
}

// The candidate's error times 8, plus its index, so that the smallest is that of the earliest best candidate.
template <int kIndex>
MEGAFP4_INLINE I32 ranked_error(const U32 (&sizes)[kBlock / 2], const U32 (&sizes_times_16)[kBlock / 2],
                                U32 first_bits) {
  const U32 step = look_up(kCandidates[kIndex].step, first_bits);
  const U32 per_half_step = look_up(kCandidates[kIndex].per_half_step, first_bits);
  U32 sums{};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock / 2; ++i) {
    // The two larger candidates put a block's largest value below 4.7.
    const U32 steps = nearest_steps<(kIndex < 2)>(high_products(sizes[i], per_half_step));
    const U32 distance = subtract_shorts(sizes_times_16[i], low_products(steps, step));
    const U32 squares = rounded_products(distance, add_shorts(distance, distance));
    sums = i ? add_shorts(sums, squares) : squares;
  }
  return bit_cast<I32>(dot_shorts(sums, splat_bits(both_shorts(8)))) + kIndex;
}

MEGAFP4_INLINE I32 smaller_lanes(I32 a, I32 b) { return a < b ? a : b; }

MEGAFP4_INLINE U32 search_scale_bits(const U32 (&sizes)[kBlock / 2], U32 first_bits) {
  U32 sizes_times_16[kBlock / 2];
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock / 2; ++i) sizes_times_16[i] = sizes[i] << 4;
  // Errors saturate, and if all do the first candidate wins.
  I32 best = I32{} + 8 * static_cast<int>(kMostIntegerError);
  best = smaller_lanes(best, ranked_error<0>(sizes, sizes_times_16, first_bits));
  best = smaller_lanes(best, ranked_error<1>(sizes, sizes_times_16, first_bits));
  best = smaller_lanes(best, ranked_error<2>(sizes, sizes_times_16, first_bits));
  best = smaller_lanes(best, ranked_error<3>(sizes, sizes_times_16, first_bits));
  return first_bits + look_up(kCandidateShifts, bit_cast<U32>(best));
}

// The sign bits of eight elements' codes, in the order that packing leaves.
MEGAFP4_INLINE U32 packed_signs(const F32* values) {
  const auto every_other = [](const F32* from) {
    return pack_to_bytes(pack_to_shorts(to_bits(from[0]), to_bits(from[2])),
                         pack_to_shorts(to_bits(from[4]), to_bits(from[6])));
  };
  return (every_other(values) & 0x80808080u) >> 4 | (every_other(values + 1) & 0x80808080u);
}

// The code nearest to a magnitude below 16, times 64 and then 2^kShift. From 7 on it is too large.
template <int kShift>
MEGAFP4_INLINE U32 shifted_code(F32 scaled) {
  // As in e2m1_rounder, the sum has the steps within the binade in its low short, and the binade in its high one.
  // What is added to 2^22 puts minus twice the lowest binade's exponent in the low short too.
  constexpr float kRounder = 0x1p22f + (0x10000 - 2 * (127 + 22)) * 0.5f;
  const F32 power = larger_magnitude(from_bits(to_bits(scaled) & 0x7f800000u), splat(1.0f));
  return dot_shorts(to_bits(fused(power, splat(kRounder), scaled)), splat_bits((1u << 16 | 64u) << kShift));
}

template <bool kMayClip>
MEGAFP4_INLINE U32 nearest_codes(const F32* magnitudes, F32 factor, U32 signs) {
  U32 pairs[2];
  MEGAFP4_UNROLL
  for (int i = 0; i < 2; ++i) {
    const F32* four = magnitudes + 4 * i;
    U32 even = pack_to_shorts(shifted_code<0>(four[0] * factor), shifted_code<0>(four[2] * factor));
    U32 odd = pack_to_shorts(shifted_code<4>(four[1] * factor), shifted_code<4>(four[3] * factor));
    if (kMayClip) {
      even = smaller_shorts(even, splat_bits(both_shorts(7 * 64)));
      odd = smaller_shorts(odd, splat_bits(both_shorts(7 * 64 << 4)));
    }
    pairs[i] = (even | odd) >> 6;
  }
  return return_to_lanes(pack_to_unsigned_bytes(pairs[0], pairs[1]) | signs);
}

// fast_random_codes of core/block.h. The scale does not clip, so no value rounds to a float16 above that of 6.
MEGAFP4_INLINE U32 random_codes(const F32* values, F32 factor, const U32 (&noise)[4], int half) {
  U32 pairs[2];
  MEGAFP4_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto rounded = [&](int pair) {
      const U32 halves = float16_pairs(values[2 * pair] * factor, values[2 * pair + 1] * factor);
      return shift_shorts_right(halves + pair_noise(noise, 4 * half + pair), 9);
    };
    // A negative value's byte is its code plus 0xc0, which the exclusive or turns into its code plus 8.
    const U32 bytes = pack_to_bytes(rounded(2 * i), rounded(2 * i + 1));
    pairs[i] = dot_bytes(smaller_bytes(bytes, bytes ^ 0xc8c8c8c8u), splat_bits(both_shorts(16 << 8 | 1)));
  }
  return return_to_lanes(pack_to_unsigned_bytes(pairs[0], pairs[1]));
}

// Four chains, since one would wait for each maximum.
MEGAFP4_INLINE F32 largest_of(const F32 (&values)[kBlock], F32* magnitudes) {
  F32 parts[4];
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const F32 size = magnitude(values[i]);
    if (magnitudes) magnitudes[i] = size;
    parts[i % 4] = i < 4 ? size : larger_magnitude(parts[i % 4], size);
  }
  return larger_magnitude(larger_magnitude(parts[0], parts[1]), larger_magnitude(parts[2], parts[3]));
}

template <bool kSearch>
bool quantize_nearest(int count, Batch& batch) {
  F32 magnitudes[kBatch][kBlock], amax{};
  U32 scale_bits[kBatch], signs[kBatch][2];
  for (int i = 0; i < count; ++i) {
    const F32 largest = largest_of(batch.values[i], magnitudes[i]);
    amax = larger_magnitude(amax, largest);
    scale_bits[i] = nearest_scale_bits(largest);
    for (int half = 0; half < 2; ++half) signs[i][half] = packed_signs(batch.values[i] + 8 * half);
  }
  if (!all_lanes(amax <= kLargestTuned)) return false;
  batch.amax = larger_magnitude(batch.amax, amax);
  if constexpr (kSearch) {
    U32 sizes[kBatch][kBlock / 2];
    for (int i = 0; i < count; ++i) integer_sizes(magnitudes[i], scale_bits[i], sizes[i]);
    for (int i = 0; i < count; ++i) scale_bits[i] = search_scale_bits(sizes[i], scale_bits[i]);
  }
  F32 factors[kBatch];
  for (int i = 0; i < count; ++i) factors[i] = 1.0f / scale_of(scale_bits[i]);
  for (int i = 0; i < count; ++i) {
    EncodedBlock& block = batch.encoded[i];
    block.scale = scale_bits[i] << kScaleNoiseBits;
    for (int half = 0; half < 2; ++half) {
      block.codes[half] = nearest_codes<kSearch>(magnitudes[i] + 8 * half, factors[i], signs[i][half]);
    }
  }
  return true;
}

bool quantize_randomly(int count, Batch& batch) {
  F32 factors[kBatch], amax{};
  U32 scale_bits[kBatch], noise[kBatch][4];
  for (int i = 0; i < count; ++i) {
    const F32 largest = largest_of(batch.values[i], nullptr);
    amax = larger_magnitude(amax, largest);
    scale_bits[i] = unclipped_scale_bits(largest);
    factors[i] = kCodeInFloat16 / scale_of(scale_bits[i]);
  }
  if (!all_lanes(amax <= kLargestTuned)) return false;
  batch.amax = larger_magnitude(batch.amax, amax);
  for (int i = 0; i < count; ++i) draw_words(batch.places[i], batch.places[i].block, noise[i]);
  for (int i = 0; i < count; ++i) {
    EncodedBlock& block = batch.encoded[i];
    block.scale = scale_bits[i] << kScaleNoiseBits | scale_noise(noise[i]);
    MEGAFP4_UNROLL
    for (int half = 0; half < 2; ++half) {
      block.codes[half] = random_codes(batch.values[i] + 8 * half, factors[i], noise[i], half);
    }
  }
  return true;
}

}  // namespace

bool quantize_tuned(const Spec& spec, int count, Batch& batch) {
  if (!spec.power_of_two()) return false;
  if (spec.rounding == Rounding::kUnbiasedFast) return spec.rule == Rule::kMax && quantize_randomly(count, batch);
  if (spec.rounding != Rounding::kNearest) return false;
  if (spec.rule == Rule::kMax) return quantize_nearest<false>(count, batch);
  return spec.rule == Rule::kSearchFour && spec.error == Error::kInteger && quantize_nearest<true>(count, batch);
}

}  // namespace megafp4::MEGAFP4_ISA

#else

bool megafp4::MEGAFP4_ISA::quantize_tuned(const Spec&, int, Batch&) { return false; }

#endif
