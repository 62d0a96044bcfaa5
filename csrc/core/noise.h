// Rounding noise: Philox4x32-7 (Salmon et al., SC 2011), counted by a block's place in the unsharded tensor.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

MEGAFP4_INLINE void philox(U32* counter, uint64_t key) {
  uint32_t key_low = static_cast<uint32_t>(key), key_high = static_cast<uint32_t>(key >> 32);
  MEGAFP4_UNROLL
  for (int round = 0; round < 7; ++round) {
    U32 high0, low0, high2, low2;
    multiply_wide(counter[0], 0xd2511f53u, high0, low0);
    multiply_wide(counter[2], 0xcd9e8d57u, high2, low2);
    counter[0] = high2 ^ counter[1] ^ key_low;
    counter[1] = low2;
    counter[2] = high0 ^ counter[3] ^ key_high;
    counter[3] = low0;
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
}

struct NoisePlace {
  uint64_t key;
  uint32_t group;
  U32 row;
  U32 block;
};

MEGAFP4_INLINE void draw_words(const NoisePlace& place, U32 draw, U32 (&words)[4]) {
  words[0] = draw;
  words[1] = place.row;
  words[2] = splat_bits(place.group);
  words[3] = U32{};
  philox(words, place.key);
}

// 16 bits for each of the eight elements in one half of a block; the even element of a pair takes the low bits.
MEGAFP4_INLINE void draw_noise(const NoisePlace& place, uint32_t half, U32 (&words)[4]) {
  draw_words(place, place.block * 2u + half, words);
}

// Rounding::kUnbiasedFast draws once for a block. This gives elements 2 i and 2 i + 1 nine bits each, in two halves.
MEGAFP4_INLINE U32 pair_noise(const U32 (&words)[4], int i) { return words[i / 2] >> (i % 2 * 7) & 0x01ff01ffu; }

// Uniform on (-1/4, 1/4), which is half a code step either way in the lowest binade.
MEGAFP4_INLINE F32 dither(U32 word, bool odd) {
  const U32 mantissa = (odd ? word >> 9 : word << 7) & 0x007fff80u;
  return from_bits(mantissa | 0x3f000040u) - 0.75f;
}

MEGAFP4_INLINE uint64_t noise_key(const Operand& operand, const int64_t* draw) {
  return operand.key + (draw ? static_cast<uint64_t>(*draw) : 0);
}

}  // namespace megafp4::MEGAFP4_ISA
