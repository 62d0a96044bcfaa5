// mma.sync and ldmatrix, by where each lane's registers lie in the matrices.
#pragma once

#include "emulator/emulator.h"
#include "emulator/numbers.h"

namespace megafp4::emulator {

// `row` is m in a and c, and n in b. `col` is k in a and b, and n in c.
struct Cell {
  int row;
  int col;
};

// `value` counts a lane's elements from the low end of its first register; a register holds `packed` of them.
constexpr Cell a_cell(int lane, int value, int packed) {
  const int reg = value / packed;
  return {lane / 4 + reg % 2 * 8, (reg / 2 * 4 + lane % 4) * packed + value % packed};
}

constexpr Cell b_cell(int lane, int value, int packed) {
  return {lane / 4, (value / packed * 4 + lane % 4) * packed + value % packed};
}

constexpr Cell c_cell(int lane, int value) { return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2}; }

// The lane whose scale register serves a row, with thread selector 0.
constexpr int a_scale_lane(int row) { return row % 8 * 4 + row / 8; }
constexpr int b_scale_lane(int row) { return row * 4; }

template <int kPacked>
struct Operands {
  static constexpr int kDepth = 8 * kPacked;

  float a[16][kDepth];
  float b[8][kDepth];
  float a_scales[32][4];
  float b_scales[32][4];

  template <class Decode>
  void deposit(const uint32_t (&left)[4], const uint32_t (&right)[2], Decode decode) {
    const int lane = threadIdx.x % 32;
    for (int value = 0; value < 4 * kPacked; ++value) {
      const int shift = value % kPacked * (32 / kPacked);
      const Cell in_a = a_cell(lane, value, kPacked), in_b = b_cell(lane, value, kPacked);
      a[in_a.row][in_a.col] = decode(left[value / kPacked] >> shift);
      if (value < 2 * kPacked) b[in_b.row][in_b.col] = decode(right[value / kPacked] >> shift);
    }
  }

  float dot(Cell cell, int first) const {
    float sum = 0;
    for (int k = first; k < first + 16; ++k) sum += a[cell.row][k] * b[cell.col][k];
    return sum;
  }
};

template <int kPacked>
Operands<kPacked>& warp_operands() {
  static_assert(sizeof(Operands<kPacked>) <= kMailboxBytes);
  return *static_cast<Operands<kPacked>*>(warp_mailbox());
}

template <float (*kDecode)(uint32_t)>
__attribute__((noinline)) void mma_halves(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Operands<2>& operands = warp_operands<2>();
  operands.deposit(a, b, kDecode);
  sync_warp();
  for (int value = 0; value < 4; ++value) c[value] += operands.dot(c_cell(threadIdx.x % 32, value), 0);
}

inline constexpr auto mma_bfloat16 = mma_halves<from_bfloat16>;
inline constexpr auto mma_float16 = mma_halves<from_float16>;

__attribute__((noinline)) inline void mma_block_scaled(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                                                       uint32_t a_scales, uint32_t b_scales) {
  const int lane = threadIdx.x % 32;
  Operands<8>& operands = warp_operands<8>();
  operands.deposit(a, b, from_e2m1);
  for (int block = 0; block < 4; ++block) {
    // The instruction's scales have no sign.
    operands.a_scales[lane][block] = from_e4m3(a_scales >> (8 * block) & 0x7f);
    operands.b_scales[lane][block] = from_e4m3(b_scales >> (8 * block) & 0x7f);
  }
  sync_warp();
  for (int value = 0; value < 4; ++value) {
    const Cell cell = c_cell(lane, value);
    for (int block = 0; block < 4; ++block) {
      c[value] += operands.dot(cell, 16 * block) * operands.a_scales[a_scale_lane(cell.row)][block] *
                  operands.b_scales[b_scale_lane(cell.col)][block];
    }
  }
}

// Each lane copies its row before the warp meets, so a write by another lane that lacks a barrier shows in one order.
__attribute__((noinline)) inline void load_matrices(uint32_t (&words)[4], const void* shared_row, bool transposed) {
  require(reinterpret_cast<uintptr_t>(shared_row) % 16 == 0, "misaligned address in ldmatrix");
  require(is_shared(shared_row, 16), "ldmatrix outside shared memory");
  const int lane = threadIdx.x % 32, row = lane / 4, col = lane % 4 * 2;
  auto* matrices = static_cast<uint16_t (*)[8][8]>(warp_mailbox());
  memcpy(matrices[lane / 8][lane % 8], shared_row, 16);
  sync_warp();
  for (int i = 0; i < 4; ++i) {
    const auto element = [&](int at) -> uint32_t { return transposed ? matrices[i][at][row] : matrices[i][row][at]; };
    words[i] = element(col) | element(col + 1) << 16;
  }
}

}  // namespace megafp4::emulator
