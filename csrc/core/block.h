// From a block's 16 values to its scale and codes. megafp4/backends/reference is the readable form of the same steps.
#pragma once

#include "core/minifloat.h"
#include "core/noise.h"
#include "core/power_of_two.h"

namespace megafp4::MEGAFP4_ISA {

struct TensorScale {
  F32 amax;
  F32 encode;
  F32 decode;
  F32 finite_limit;  // A block whose largest magnitude is not at or below this gets the NaN scale.
};

MEGAFP4_INLINE TensorScale tensor_scale(const Spec& spec, F32 amax) {
  const F32 range = splat(kCodeMax * spec.ceiling);
  if (spec.scaling == Scaling::kNone) amax = range;
  const F32 quotient = spec.power_of_two() ? 1.0f / power_at_or_above(maximum(amax, splat(kSmallestAmax)) / range)
                                           : minimum(range / amax, splat(FLT_MAX));
  const F32 encode = amax == 0.0f ? splat(1.0f) : quotient;
  const auto finite = amax <= FLT_MAX;
  return {amax, encode, finite ? 1.0f / encode : from_bits(splat_bits(kNanBits)),
          finite ? splat(FLT_MAX) : splat(-1.0f)};
}

// What blocks are quantized under before their power-of-two tensor scale is known.
MEGAFP4_INLINE TensorScale unit_scale(const Spec& spec) {
  return {splat(kCodeMax * spec.ceiling), splat(1.0f), splat(1.0f), splat(FLT_MAX)};
}

MEGAFP4_INLINE F32 largest_magnitude(const F32 (&values)[kBlock]) {
  F32 largest = magnitude(values[0]);
  MEGAFP4_UNROLL
  for (int i = 1; i < kBlock; ++i) largest = larger_magnitude(largest, magnitude(values[i]));
  return largest;
}

struct BlockScale {
  U32 byte;
  F32 value;
  F32 factor;  // What the block's elements are multiplied by.
};

template <class Convert>
MEGAFP4_INLINE BlockScale block_scale(U32 byte, const TensorScale& tensor) {
  const F32 value = Convert::scale_value(byte);
  return {byte, value, Convert::factor(byte, value, tensor.decode)};
}

// The variance that random rounding would add, which does not depend on the noise drawn.
MEGAFP4_INLINE F32 rounding_variance(const F32 (&values)[kBlock], const BlockScale& scale) {
  F32 sum{};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const F32 scaled = minimum(magnitude(values[i]) * scale.factor, splat(kCodeMax));
    const F32 power = binade(scaled, 1.0f);
    const F32 to_nearer = magnitude(scaled - e2m1_nearest(scaled, power));
    sum += to_nearer * add_exact_product(power, splat(0.5f), -to_nearer);
  }
  return sum * (scale.value * scale.value);
}

template <class Convert, bool kFastMath, Error kError>
MEGAFP4_INLINE F32 nearest_error(const F32 (&values)[kBlock], const BlockScale& scale, const TensorScale& tensor,
                                 float ceiling) {
  [[maybe_unused]] const float range = kCodeMax * ceiling;
  F32 sum{};
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; i += 2) {
    F32 codes[2] = {magnitude(values[i]) * scale.factor, magnitude(values[i + 1]) * scale.factor};
    Convert::round_pair(codes);
    MEGAFP4_UNROLL
    for (int j = 0; j < 2; ++j) {
      const F32 original = magnitude(values[i + j]);
      F32 difference;
      if constexpr (kFastMath) {
        difference = add_exact_product(codes[j], scale.value, -(original * tensor.encode));
      } else if constexpr (kError == Error::kSquared) {
        difference = Convert::divide_before_squaring(codes[j] * scale.value * tensor.amax, range) - original;
      } else {
        difference = codes[j] * scale.value * tensor.amax / range - original;
      }
      sum += kError == Error::kSquared ? difference * difference : magnitude(difference);
    }
  }
  return sum;
}

constexpr float kMostIntegerError = 2048.0f;

// The squared error in whole numbers, whose unit is an eighth of the step from the first candidate to the next scale.
template <class Convert>
MEGAFP4_INLINE F32 integer_error(const F32 (&values)[kBlock], const BlockScale& scale, U32 first_byte,
                                 const TensorScale& tensor) {
  constexpr float kWhole = 0x1p23f;  // Adding it rounds to a whole number.
  const F32 per_unit = from_bits((127u + 13u - (first_byte < 8u ? splat_bits(1) : first_byte >> 3)) << 23);
  const F32 size_of_one = scale.value * per_unit, reciprocal = 1.0f / size_of_one;
  F32 sum = splat(kWhole);
  MEGAFP4_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const F32 size = minimum(magnitude(values[i]) * tensor.encode * per_unit, splat(1023.0f)) + kWhole - kWhole;
    const F32 clamped = minimum(size * reciprocal, splat(kCodeMax));
    const F32 distance = size - e2m1_nearest(clamped, binade(clamped, 1.0f)) * size_of_one;
    sum = add_exact_product(distance, distance * 0x1p-6f, sum);
  }
  return minimum(sum - kWhole, splat(kMostIntegerError));
}

template <class Convert>
MEGAFP4_INLINE F32 block_error(const Spec& spec, const F32 (&values)[kBlock], const BlockScale& scale, U32 first_byte,
                               const TensorScale& tensor) {
  if (spec.unbiased()) return rounding_variance(values, scale);
  if (spec.error == Error::kInteger) return integer_error<Convert>(values, scale, first_byte, tensor);
  const bool squared = spec.error == Error::kSquared;
  if (spec.fast_math) {
    return squared ? nearest_error<Convert, true, Error::kSquared>(values, scale, tensor, spec.ceiling)
                   : nearest_error<Convert, true, Error::kAbsolute>(values, scale, tensor, spec.ceiling);
  }
  return squared ? nearest_error<Convert, false, Error::kSquared>(values, scale, tensor, spec.ceiling)
                 : nearest_error<Convert, false, Error::kAbsolute>(values, scale, tensor, spec.ceiling);
}

constexpr int kSearchBelow = 2;
constexpr int kSearchAbove = 6;
constexpr int kEveryCandidate = kSearchBelow + 1 + kSearchAbove;

// A scale this close below the ideal one misses it by float32 rounding alone, and does not count as clipping.
constexpr float kClipTolerance = 1.0f - 0x1p-20f;

// `error_of(candidate, the first candidate's byte)` gives the error of the block, or of the whole tile. The earliest
// candidate wins a tie. A GPU kernel whose spec is a constant unrolls the loop over them.
template <class Convert, int kUnrolled = 1, class ErrorOf>
MEGAFP4_INLINE BlockScale choose_scale(const Spec& spec, F32 largest, const TensorScale& tensor, ErrorOf error_of) {
  const bool divides = spec.rule == Rule::kFourOverSix || spec.rule == Rule::kSearch;
  const F32 ideal = divides ? largest / kCodeMax * tensor.encode : largest * (tensor.encode * (1.0f / kCodeMax));
  const U32 nearest = Convert::scale_byte(ideal);
  U32 lowest{};
  if (spec.unbiased()) {
    const auto clips = (Convert::scale_value(nearest) < ideal * kClipTolerance) & (nearest < kScaleMaxByte);
    lowest = clips ? nearest + 1u : nearest;
  }
  BlockScale best = block_scale<Convert>(nearest < lowest ? lowest : nearest, tensor);
  if (spec.rule == Rule::kMax) return best;

  const U32 first_byte = best.byte;
  F32 best_error = error_of(best, first_byte);
  // Unbiased rounding would raise the candidates below `nearest` to the first one, so it skips them.
  const bool search = spec.rule != Rule::kFourOverSix;
  const int first = search && !spec.unbiased() ? -kSearchBelow : 1;
#ifdef __CUDACC__
#pragma unroll kUnrolled
#endif
  for (int shift = first; shift <= (search ? kSearchAbove : 1); ++shift) {
    if (shift == 0 || (spec.rule == Rule::kSearchFour && shift != -1 && shift != 4 && shift != 5)) continue;
    U32 byte;
    if (search) {
      const I32 shifted = bit_cast<I32>(nearest) + shift;
      byte = bit_cast<U32>(shifted < 0 ? I32{} : shifted);
      byte = byte > kScaleMaxByte ? splat_bits(kScaleMaxByte) : byte;
    } else {
      byte = Convert::scale_byte(ideal * 1.5f);
    }
    const BlockScale candidate = block_scale<Convert>(byte < lowest ? lowest : byte, tensor);
    const F32 error = error_of(candidate, first_byte);
    const auto better = error < best_error;
    best = {better ? candidate.byte : best.byte, better ? candidate.value : best.value,
            better ? candidate.factor : best.factor};
    best_error = better ? error : best_error;
  }
  return best;
}

// Rounding to nearest after adding up to half a step of noise goes to each neighbour with the right probability.
MEGAFP4_INLINE U32 random_codes(const F32* values, F32 factor, const U32 (&noise)[4]) {
  U32 word{};
  MEGAFP4_UNROLL
  for (int i = 0; i < 8; ++i) {
    const F32 clamped = minimum(magnitude(values[i]) * factor, splat(kCodeMax));
    const F32 power = binade(clamped, 1.0f);
    const U32 code = e2m1_code(add_exact_product(dither(noise[i / 2], i & 1), power, clamped) + e2m1_rounder(power));
    word |= (code | ((to_bits(values[i]) >> 28) & 8u)) << (4 * i);
  }
  return word;
}

// Times 2^-14, the bits of a float16 are an E2M1 code with 9 bits of fraction, which the noise may carry over.
constexpr float kCodeInFloat16 = 0x1p-14f;

MEGAFP4_INLINE U32 fast_random_codes(const F32* values, F32 factor, const U32 (&noise)[4], int half) {
  U32 word{};
  MEGAFP4_UNROLL
  for (int i = 0; i < 8; ++i) {
    const U32 bits = float16_bits(minimum(magnitude(values[i]) * factor, splat(kCodeMax)) * kCodeInFloat16);
    const U32 code = (bits + (pair_noise(noise, 4 * half + i / 2) >> (i % 2 * 16) & 0xffffu)) >> 9;
    word |= (code | ((to_bits(values[i]) >> 28) & 8u)) << (4 * i);
  }
  return word;
}

struct EncodedBlock {
  U32 codes[2];
  U32 scale;  // An E4M3 byte, or a wide scale.
};

template <class Convert>
MEGAFP4_INLINE EncodedBlock encode_block(const Spec& spec, const F32 (&values)[kBlock], F32 largest,
                                         const BlockScale& scale, const TensorScale& tensor, const NoisePlace& place) {
  // E2M1 has no NaN, so non-finite input shows through the scale.
  const auto finite = largest <= tensor.finite_limit;
  EncodedBlock block;
  block.scale = finite ? scale.byte : splat_bits(kScaleNanByte);
  MEGAFP4_UNROLL
  for (int half = 0; half < 2; ++half) {
    U32 codes;
    if (spec.rounding == Rounding::kNearest) {
      codes = Convert::nearest_codes(values + 8 * half, scale.factor);
    } else if (spec.rounding == Rounding::kUnbiasedFast) {
      U32 noise[4];
      draw_words(place, place.block, noise);
      codes = fast_random_codes(values + 8 * half, scale.factor, noise, half);
    } else {
      U32 noise[4];
      draw_noise(place, half, noise);
      codes = random_codes(values + 8 * half, scale.factor, noise);
    }
    block.codes[half] = finite ? codes : U32{};
  }
  return block;
}

// The noise of a block's wide scale. A 16x16 tile takes that of its first row.
MEGAFP4_INLINE U32 scale_noise(const Spec& spec, NoisePlace place) {
  if (spec.rounding == Rounding::kNearest) return U32{};
  if (spec.tiled) place.row &= ~15u;
  U32 words[4];
  draw_words(place, spec.rounding == Rounding::kUnbiasedFast ? place.block : place.block * 2u, words);
  return scale_noise(words);
}

}  // namespace megafp4::MEGAFP4_ISA
