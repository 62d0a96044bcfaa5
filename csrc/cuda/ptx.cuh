// The inline PTX beside that of ptx_pairs.cuh, each instruction beside what the emulator runs in its place.
#pragma once

#include <cuda_runtime.h>

#include "core/lanes.h"
#ifdef MEGAFP4_EMULATED
#include "emulator/fragments.h"
#include "emulator/numbers.h"
#endif

#ifdef __CUDA_ARCH__
#define MEGAFP4_SM (__CUDA_ARCH__ / 10)
#else
#define MEGAFP4_SM 0
#endif

namespace megafp4::ptx {

// The architecture that this code runs on, as in 90 or 120: a constant on a GPU, a setting in the emulator.
MEGAFP4_INLINE int sm() {
#ifdef MEGAFP4_EMULATED
  return emulator::settings().sm;
#else
  return MEGAFP4_SM;
#endif
}

MEGAFP4_INLINE bool has_e4m3() { return sm() >= 89; }
MEGAFP4_INLINE bool has_e2m1() { return sm() >= 100; }

// The same number, but nvcc cannot see where it came from, and so does not work it out again inside a loop.
MEGAFP4_INLINE int64_t kept(int64_t value) {
#ifndef MEGAFP4_EMULATED
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// Eight values to E2M1, the first in the lowest nibble.
MEGAFP4_INLINE uint32_t to_e2m1x8([[maybe_unused]] const float (&v)[8]) {
  uint32_t word = 0;
#ifdef MEGAFP4_EMULATED
  emulator::require(has_e2m1(), "cvt.e2m1x2 needs sm_100");
  for (int i = 0; i < 8; ++i) word |= emulator::to_e2m1(v[i]) << (4 * i);
#elif MEGAFP4_SM >= 100
  asm("{ .reg .b8 p0, p1, p2, p3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 p0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 p1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 p2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 p3, %8, %7;\n"
      "mov.b32 %0, {p0, p1, p2, p3}; }"
      : "=r"(word)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
#else
  __trap();
#endif
  return word;
}

// Two values to E2M1 and back.
MEGAFP4_INLINE void round_to_e2m1([[maybe_unused]] float (&pair)[2]) {
#ifdef MEGAFP4_EMULATED
  emulator::require(has_e2m1(), "cvt.e2m1x2 needs sm_100");
  for (float& value : pair) value = emulator::from_e2m1(emulator::to_e2m1(value));
#elif MEGAFP4_SM >= 100
  asm("{ .reg .b8 codes; .reg .b32 halves; .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e2m1x2.f32 codes, %1, %0;\n"
      "cvt.rn.f16x2.e2m1x2 halves, codes;\n"
      "mov.b32 {low, high}, halves;\n"
      "cvt.f32.f16 %0, low;\n"
      "cvt.f32.f16 %1, high; }"
      : "+f"(pair[0]), "+f"(pair[1]));
#else
  __trap();
#endif
}

MEGAFP4_INLINE uint32_t to_e4m3x2([[maybe_unused]] float low, [[maybe_unused]] float high) {
  uint16_t pair = 0;
#ifdef MEGAFP4_EMULATED
  emulator::require(has_e4m3(), "cvt.e4m3x2 needs sm_89");
  pair = static_cast<uint16_t>(emulator::to_e4m3(low) | emulator::to_e4m3(high) << 8);
#elif MEGAFP4_SM >= 89
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
#else
  __trap();
#endif
  return pair;
}

MEGAFP4_INLINE float from_e4m3([[maybe_unused]] uint32_t byte) {
  float value = 0;
#ifdef MEGAFP4_EMULATED
  emulator::require(has_e4m3(), "cvt.e4m3x2 needs sm_89");
  value = emulator::from_e4m3(byte);
#elif MEGAFP4_SM >= 89
  asm("{ .reg .b32 halves; .reg .b16 low, high;\n"
      "cvt.rn.f16x2.e4m3x2 halves, %1;\n"
      "mov.b32 {low, high}, halves;\n"
      "cvt.f32.f16 %0, low; }"
      : "=f"(value)
      : "h"(static_cast<uint16_t>(byte)));
#else
  __trap();
#endif
  return value;
}

MEGAFP4_INLINE uint32_t to_bfloat16x2(float low, float high) {
#ifdef MEGAFP4_EMULATED
  return emulator::to_bfloat16(low) | emulator::to_bfloat16(high) << 16;
#else
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#endif
}

MEGAFP4_INLINE uint32_t to_float16x2(float low, float high) {
#ifdef MEGAFP4_EMULATED
  return emulator::to_float16(low) | emulator::to_float16(high) << 16;
#else
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#endif
}

MEGAFP4_INLINE float from_float16(uint32_t bits) {
#ifdef MEGAFP4_EMULATED
  return emulator::from_float16(bits & 0xffff);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
#endif
}

// The maximum, or NaN if either is.
MEGAFP4_INLINE float max_keeping_nan(float a, float b) {
#ifdef MEGAFP4_EMULATED
  return a != a || b != b ? emulator::from_bfloat16(0x7fff) : (a > b ? a : b);
#else
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#endif
}

// For each half, the larger magnitude or NaN. The sign is arbitrary.
MEGAFP4_INLINE uint32_t larger_bfloat16x2(uint32_t a, uint32_t b) {
  uint32_t larger = 0;
#ifdef MEGAFP4_EMULATED
  for (int shift : {0, 16}) {
    const float x = emulator::from_bfloat16(a >> shift & 0x7fff), y = emulator::from_bfloat16(b >> shift & 0x7fff);
    larger |= emulator::to_bfloat16(max_keeping_nan(x, y)) << shift;
  }
  if (sm() >= 86) larger |= (a ^ b) & 0x80008000u;
#elif MEGAFP4_SM >= 86
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7fff7fffu), "r"(b & 0x7fff7fffu));
#endif
  return larger;
}

// Subnormal inputs count. Ampere has no plain bfloat16 multiply, so this adds -0.
MEGAFP4_INLINE uint32_t multiply_bfloat16x2(uint32_t a, uint32_t b) {
#ifdef MEGAFP4_EMULATED
  // In double, since a float32 subnormal is slow on some hosts.
  const auto half = [&](int shift) {
    return static_cast<float>(double{emulator::from_bfloat16(a >> shift)} * emulator::from_bfloat16(b >> shift));
  };
  return to_bfloat16x2(half(0), half(16));
#else
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
#endif
}

// Starts copying `bytes` from global to shared memory, and fills the rest of the kSize with zeros.
template <int kSize>
MEGAFP4_INLINE void copy_async(void* shared, const void* global, int bytes) {
#ifdef MEGAFP4_EMULATED
  emulator::start_copy(shared, global, kSize, bytes);
#else
  const uint32_t target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const size_t source = __cvta_generic_to_global(global);
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source), "r"(bytes), "n"(kSize)
                 : "memory");
  }
#endif
}

// Starts copying 16 bytes, and has L2 fetch the 128 around them, for a caller that wants those next.
MEGAFP4_INLINE void copy_vector_async(void* shared, const void* global) {
#ifdef MEGAFP4_EMULATED
  emulator::start_copy(shared, global, 16, 16);
#else
  const uint32_t target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const size_t source = __cvta_generic_to_global(global);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
#endif
}

// Makes a batch of the copies that this thread has started since its last one. It may be empty.
MEGAFP4_INLINE void commit_copies() {
#ifdef MEGAFP4_EMULATED
  emulator::commit_copies();
#else
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's batches of copies, except the kPending latest.
template <int kPending>
MEGAFP4_INLINE void wait_for_older_copies() {
#ifdef MEGAFP4_EMULATED
  emulator::finish_older_copies(kPending);
#else
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Waits for this thread's copies. Other threads see them only after a barrier.
MEGAFP4_INLINE void wait_for_copies() {
#ifdef MEGAFP4_EMULATED
  emulator::finish_copies();
#else
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Four 8x8 matrices of 16-bit elements for a warp. Lane 8 * i + r names row r of matrix i, 16 aligned bytes. In
// words[i] lane l gets elements 2 * (l % 4) and the next of row l / 4 of matrix i, or of its transpose.
template <bool kTransposed>
MEGAFP4_INLINE void load_matrices(uint32_t (&words)[4], const void* shared_row) {
#ifdef MEGAFP4_EMULATED
  emulator::load_matrices(words, shared_row, kTransposed);
#else
  const uint32_t source = static_cast<uint32_t>(__cvta_generic_to_shared(shared_row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(source)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(source)
                 : "memory");
  }
#endif
}

// c += a * b for a warp: 16x16 by 16x8 bfloat16.
MEGAFP4_INLINE void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#ifdef MEGAFP4_EMULATED
  emulator::mma_bfloat16(c, a, b);
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

// The same for float16.
MEGAFP4_INLINE void mma_float16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#ifdef MEGAFP4_EMULATED
  emulator::mma_float16(c, a, b);
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

// c += a * b for a warp: 16x64 by 64x8 E2M1, with four E4M3 scales for each row of both.
MEGAFP4_INLINE void mma_block_scaled([[maybe_unused]] float (&c)[4], [[maybe_unused]] const uint32_t (&a)[4],
                                     [[maybe_unused]] const uint32_t (&b)[2], [[maybe_unused]] uint32_t a_scales,
                                     [[maybe_unused]] uint32_t b_scales) {
#ifdef MEGAFP4_EMULATED
  emulator::require(sm() / 10 == 12, "block-scaled mma.sync needs sm_120 or sm_121");
  emulator::mma_block_scaled(c, a, b, a_scales, b_scales);
#elif MEGAFP4_SM / 10 == 12
  asm volatile(
      "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales));
#else
  __trap();
#endif
}

}  // namespace megafp4::ptx
