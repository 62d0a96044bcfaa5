// What the conversion instructions do, written apart from core/minifloat.h so that each checks the other.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace megafp4::emulator {

// The magnitude's bits in a format with that mantissa width and exponent bias: nearest, ties to even, no upper limit.
inline uint32_t round_magnitude(float magnitude, int mantissa_bits, int bias) {
  uint32_t bits;
  memcpy(&bits, &magnitude, sizeof bits);
  const int exponent = static_cast<int>(bits >> 23 ? bits >> 23 : 1) - 127 + bias;
  const uint32_t significand = (bits & 0x7fffff) | (bits >> 23 ? 0x800000 : 0);
  const int dropped = 23 - mantissa_bits + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 25) return 0;
  const uint32_t rounded = (significand + (1u << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  return rounded + (exponent > 1 ? static_cast<uint32_t>(exponent - 1) << mantissa_bits : 0);
}

inline float magnitude_of(uint32_t bits, int mantissa_bits, int bias) {
  const int exponent = static_cast<int>(bits >> mantissa_bits);
  const uint32_t significand = (bits & ((1u << mantissa_bits) - 1)) | (exponent ? 1u << mantissa_bits : 0);
  return static_cast<float>(significand) * static_cast<float>(1ull << (exponent ? exponent : 1)) /
         static_cast<float>(1ull << (bias + mantissa_bits));
}

inline uint32_t encode(float value, int mantissa_bits, int bias, uint32_t largest, uint32_t sign, uint32_t nan) {
  if (std::isnan(value)) return nan;
  const uint32_t bits = round_magnitude(std::fabs(value), mantissa_bits, bias);
  return (bits < largest ? bits : largest) | (std::signbit(value) ? sign : 0);
}

// The first two saturate, and E2M1 takes NaN to its largest value.
inline uint32_t to_e2m1(float value) { return encode(value, 1, 1, 7, 8, 7); }
inline uint32_t to_e4m3(float value) { return encode(value, 3, 7, 0x7e, 0x80, 0x7f); }
inline uint32_t to_float16(float value) { return encode(value, 10, 15, 0x7c00, 0x8000, 0x7fff); }
inline uint32_t to_bfloat16(float value) { return encode(value, 7, 127, 0x7f80, 0x8000, 0x7fff); }

inline float from_e2m1(uint32_t code) {
  static constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

inline float from_e4m3(uint32_t byte) {
  const float size = (byte & 0x7f) == 0x7f ? NAN : magnitude_of(byte & 0x7f, 3, 7);
  return byte & 0x80 ? -size : size;
}

inline float from_float16(uint32_t bits) {
  const uint32_t low = bits & 0x7fff;
  const float size = low > 0x7c00 ? NAN : (low == 0x7c00 ? INFINITY : magnitude_of(low, 10, 15));
  return bits & 0x8000 ? -size : size;
}

// a * b + c on the lower 16 bits of each. In double the product is exact, and a sum that is not is far from any tie.
inline uint32_t fused_float16(uint32_t a, uint32_t b, uint32_t c) {
  const double sum = double{from_float16(a & 0xffff)} * from_float16(b & 0xffff) + from_float16(c & 0xffff);
  // Rounding to odd on the way keeps the second rounding right.
  float near = static_cast<float>(sum);
  uint32_t bits;
  memcpy(&bits, &near, sizeof bits);
  if (near != sum && bits % 2 == 0) near = std::nextafter(near, near < sum ? INFINITY : -INFINITY);
  return to_float16(near);
}

inline float from_bfloat16(uint32_t bits) {
  float value;
  bits <<= 16;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace megafp4::emulator
