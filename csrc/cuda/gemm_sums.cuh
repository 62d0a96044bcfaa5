// The sums of a 128x128 output tile, as mma.sync leaves them in registers, and their way to the output.
#pragma once

#include <type_traits>

#include "cuda/gemm_tile.cuh"

namespace megafp4::cuda::wide_tile {

// Four warps, each with a 64x64 quarter of the tile: 4 by 8 products of 16x8.
constexpr int kThreads = 128;
constexpr int kSide = 128;
constexpr int kWarpSide = 64;
constexpr int kDown = kWarpSide / 16;
constexpr int kAcross = kWarpSide / 8;

using Tile = OutputTile<kSide, kSide>;
// sums[i][j][c] lies at row lane_row() + 16 * i + c / 2 * 8 and column lane_col() + 8 * j + c % 2 of the tile.
using Sums = float[kDown][kAcross][4];

MEGAFP4_INLINE int warp_row() { return threadIdx.x / kWarp / 2 * kWarpSide; }
MEGAFP4_INLINE int warp_col() { return threadIdx.x / kWarp % 2 * kWarpSide; }
MEGAFP4_INLINE int lane_row() { return warp_row() + threadIdx.x % kWarp / 4; }
MEGAFP4_INLINE int lane_col() { return warp_col() + threadIdx.x % 4 * 2; }

// 16 rows of a warp's sums pass through shared memory, to be written as whole rows.
struct alignas(16) Strip {
  // The 8 spread a fragment's rows over the banks.
  float values[16][kWarpSide + 8];

  // Swapping neighbouring vectors in a row's second half does the same for lanes that read every other vector.
  MEGAFP4_INLINE float* at(int row, int col) { return &values[row][col ^ (col >> 3 & 4)]; }

  MEGAFP4_INLINE void fill(const float (&fragments)[kAcross][4]) {
    const int lane = threadIdx.x % kWarp;
    MEGAFP4_UNROLL
    for (int n = 0; n < 2 * kAcross; ++n) {
      const float* pair = fragments[n / 2] + n % 2 * 2;
      word_at<uint2>(at(lane / 4 + n % 2 * 8, n / 2 * 8 + lane % 4 * 2)) = {to_bits(pair[0]), to_bits(pair[1])};
    }
  }
};

using Strips = Strip[kThreads / kWarp];

// A float32, or a pair of 16-bit values, plus as many sums. All are given as bits.
template <DType kType>
MEGAFP4_INLINE uint32_t add_sums(uint32_t total, uint32_t low, [[maybe_unused]] uint32_t high = 0) {
  if constexpr (kType == DType::kFloat32) {
    return to_bits(from_bits(low) + from_bits(total));
  } else if constexpr (kType == DType::kBFloat16) {
    return ptx::to_bfloat16x2(from_bits(low) + low_bfloat16(total), from_bits(high) + high_bfloat16(total));
  } else {
    return ptx::to_float16x2(from_bits(low) + ptx::from_float16(total),
                             from_bits(high) + ptx::from_float16(total >> 16));
  }
}

// Adding -0 changes no value, not even a zero's sign, so it stands for an output that is not accumulated into.
template <DType kType>
constexpr uint32_t kNegativeZeros = kType == DType::kFloat32 ? 0x80000000u : 0x80008000u;

// One element of the output at a time, for rows that do not all start on a 16-byte boundary.
template <DType kType>
struct Elements {
  using Word = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;
  static constexpr int kElements = 1;

  static MEGAFP4_INLINE Word nothing() { return static_cast<Word>(kNegativeZeros<kType>); }

  static MEGAFP4_INLINE Word add(Word total, Strip& strip, int row, int col) {
    return static_cast<Word>(add_sums<kType>(total, to_bits(*strip.at(row, col))));
  }
};

// 16 bytes at a time.
template <DType kType>
struct Vectors {
  using Word = uint4;
  static constexpr int kElements = 16 / element_bytes(kType);

  static MEGAFP4_INLINE Word nothing() {
    constexpr uint32_t kZeros = kNegativeZeros<kType>;
    return {kZeros, kZeros, kZeros, kZeros};
  }

  static MEGAFP4_INLINE Word add(Word total, Strip& strip, int row, int col) {
    const uint4 first = word_at<uint4>(strip.at(row, col));
    if constexpr (kType == DType::kFloat32) {
      return {add_sums<kType>(total.x, first.x), add_sums<kType>(total.y, first.y), add_sums<kType>(total.z, first.z),
              add_sums<kType>(total.w, first.w)};
    } else {
      const uint4 second = word_at<uint4>(strip.at(row, col + 4));
      return {add_sums<kType>(total.x, first.x, first.y), add_sums<kType>(total.y, first.z, first.w),
              add_sums<kType>(total.z, second.x, second.y), add_sums<kType>(total.w, second.z, second.w)};
    }
  }
};

// Where a strip goes: its first element in the output, and how much of it lies inside.
struct StripPlace {
  int64_t first;
  int rows;
  int cols;
};

// The compiler cannot move a load above a store to the same tensor, so a lane makes all its loads first.
template <class Access>
MEGAFP4_INLINE void write_words(const Matrix& out, const StripPlace& place, bool accumulate, Strip& strip) {
  using Word = typename Access::Word;
  constexpr int kElements = Access::kElements, kRowLanes = kElements == 1 ? kWarp : kWarpSide / kElements;
  constexpr int kRowStep = kWarp / kRowLanes, kBatch = 16 / kRowStep;
  const int lane = threadIdx.x % kWarp, first_row = lane / kRowLanes;
  const int64_t step = kRowStep * out.cols / kElements;
  MEGAFP4_KEEP_ROLLED
  for (int col = lane % kRowLanes * kElements; col < place.cols; col += kRowLanes * kElements) {
    Word* words = static_cast<Word*>(out.data) + (place.first + first_row * out.cols + col) / kElements;
    Word totals[kBatch];
    MEGAFP4_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      totals[n] = Access::nothing();
      if (accumulate && first_row + n * kRowStep < place.rows) totals[n] = words[n * step];
    }
    MEGAFP4_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      const int row = first_row + n * kRowStep;
      const Word result = Access::add(totals[n], strip, row, col);
      if (row < place.rows) words[n * step] = result;
    }
  }
}

template <DType kType>
MEGAFP4_INLINE void write_strip(const Matrix& out, const StripPlace& place, bool accumulate, Strip& strip) {
  if (aligned(out.data, out.cols * element_bytes(kType), 16)) {
    write_words<Vectors<kType>>(out, place, accumulate, strip);
  } else {
    write_words<Elements<kType>>(out, place, accumulate, strip);
  }
}

// Stores the sums, or adds them to the output. No warp may still be using the memory of `strips`.
MEGAFP4_INLINE void write_sums(const Matrix& out, const Tile& tile, const Sums& sums, bool accumulate, Strips& strips) {
  Strip& strip = strips[threadIdx.x / kWarp];
  const int cols = static_cast<int>(smaller(tile.cols - warp_col(), kWarpSide));
  // Rolled, so that the six ways to write are compiled once.
  MEGAFP4_KEEP_ROLLED
  for (int i = 0; i < kDown && warp_row() + 16 * i < tile.rows; ++i) {
    // Registers have no run-time index.
    MEGAFP4_UNROLL
    for (int constant = 0; constant < kDown; ++constant) {
      if (constant == i) strip.fill(sums[constant]);
    }
    __syncwarp();
    const int row = warp_row() + 16 * i;
    const StripPlace place = {tile.out_index(out, row, warp_col()), tile.rows - row, cols};
    if (out.dtype == DType::kFloat32) {
      write_strip<DType::kFloat32>(out, place, accumulate, strip);
    } else if (out.dtype == DType::kBFloat16) {
      write_strip<DType::kBFloat16>(out, place, accumulate, strip);
    } else {
      write_strip<DType::kFloat16>(out, place, accumulate, strip);
    }
    __syncwarp();
  }
}

}  // namespace megafp4::cuda::wide_tile
