// Arithmetic on two numbers at a time, each instruction beside what the emulator runs in its place.
#pragma once

#include "cuda/ptx.cuh"

namespace megafp4::ptx {

// Two floats. sm_100 and sm_103 work on both with one instruction, which rounds as two would.
struct Pair {
  float low;
  float high;
};

MEGAFP4_INLINE Pair both(float value) { return {value, value}; }
MEGAFP4_INLINE Pair operator-(Pair a) { return {-a.low, -a.high}; }
MEGAFP4_INLINE Pair magnitudes(Pair a) { return {fabsf(a.low), fabsf(a.high)}; }

#if MEGAFP4_SM / 10 == 10
MEGAFP4_INLINE float2 as_float2(Pair a) { return {a.low, a.high}; }
MEGAFP4_INLINE Pair as_pair(float2 a) { return {a.x, a.y}; }
// ptxas may fuse a product with the sum that it goes into, whatever the flags say. So add a product's halves singly.
MEGAFP4_INLINE Pair operator+(Pair a, Pair b) { return as_pair(__fadd2_rn(as_float2(a), as_float2(b))); }
MEGAFP4_INLINE Pair operator*(Pair a, Pair b) { return as_pair(__fmul2_rn(as_float2(a), as_float2(b))); }
MEGAFP4_INLINE Pair fused(Pair a, Pair b, Pair c) {
  return as_pair(__ffma2_rn(as_float2(a), as_float2(b), as_float2(c)));
}
#else
MEGAFP4_INLINE Pair operator+(Pair a, Pair b) { return {a.low + b.low, a.high + b.high}; }
MEGAFP4_INLINE Pair operator*(Pair a, Pair b) { return {a.low * b.low, a.high * b.high}; }
MEGAFP4_INLINE Pair fused(Pair a, Pair b, Pair c) {
  return {__fmaf_rn(a.low, b.low, c.low), __fmaf_rn(a.high, b.high, c.high)};
}
#endif

// 1 / x, correctly rounded, for x from 1 to 2^125. These are nvcc's own steps, without its check of the range.
MEGAFP4_INLINE Pair normal_reciprocals(Pair x) {
#ifdef MEGAFP4_EMULATED
  return {1.0f / x.low, 1.0f / x.high};
#else
  Pair guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess.low) : "f"(x.low));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess.high) : "f"(x.high));
  return fused(guess, fused(-x, guess, both(1.0f)), guess);
#endif
}

// a * b + c on two float16, rounded once. Subnormals count.
MEGAFP4_INLINE uint32_t fused_float16x2(uint32_t a, uint32_t b, uint32_t c) {
#ifdef MEGAFP4_EMULATED
  return emulator::fused_float16(a, b, c) | emulator::fused_float16(a >> 16, b >> 16, c >> 16) << 16;
#else
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#endif
}

// |a| * b on two float16.
MEGAFP4_INLINE uint32_t scale_float16x2(uint32_t a, uint32_t b) {
#ifdef MEGAFP4_EMULATED
  return fused_float16x2(a & 0x7fff7fffu, b, 0x80008000u);
#else
  uint32_t product;
  asm("{ .reg .b32 size; abs.f16x2 size, %1; mul.rn.f16x2 %0, size, %2; }" : "=r"(product) : "r"(a), "r"(b));
  return product;
#endif
}

// For each half, the smaller of two finite float16 without a sign.
MEGAFP4_INLINE uint32_t smaller_float16x2(uint32_t a, uint32_t b) {
#ifdef MEGAFP4_EMULATED
  return std::min(a & 0xffffu, b & 0xffffu) | std::min(a >> 16, b >> 16) << 16;
#else
  uint32_t smaller;
  asm("min.f16x2 %0, %1, %2;" : "=r"(smaller) : "r"(a), "r"(b));
  return smaller;
#endif
}

// The sum of two unsigned 16-bit halves, times a weight below 256, plus `rest`.
MEGAFP4_INLINE uint32_t add_halves(uint32_t halves, uint32_t weight, uint32_t rest) {
#ifdef MEGAFP4_EMULATED
  return ((halves & 0xffffu) + (halves >> 16)) * weight + rest;
#else
  return __dp2a_lo(halves, weight * 0x101u, rest);
#endif
}

// Byte i is the one of `low` and `high` that nibble i of `choices` counts to. With 8 added, its top bit eight times.
MEGAFP4_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t picked = 0;
#ifdef MEGAFP4_EMULATED
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const uint32_t byte = (choices & 4 ? high : low) >> (choices % 4 * 8) & 0xffu;
    picked |= (choices & 8 ? byte / 128 * 0xffu : byte) << (8 * i);
  }
#else
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(choices));
#endif
  return picked;
}

// The bits of `a` where `mask` has ones, and of `b` elsewhere. With a constant mask, nvcc would take two instructions.
MEGAFP4_INLINE uint32_t pick_bits(uint32_t mask, uint32_t a, uint32_t b) {
#ifdef MEGAFP4_EMULATED
  return (a & mask) | (b & ~mask);
#else
  uint32_t picked;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(picked) : "r"(a), "r"(b), "r"(mask));
  return picked;
#endif
}

}  // namespace megafp4::ptx
