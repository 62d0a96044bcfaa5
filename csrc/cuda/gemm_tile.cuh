// Which part of which product a thread block computes, without the host knowing the group sizes.
#pragma once

#include "core/gemm_problem.h"
#include "cuda/convert.cuh"

namespace megafp4::cuda {

// Over rows, group g's tiles start at slot offsets[g] / kRows + g, which leaves each group enough slots.
template <int kRows, int kCols>
struct OutputTile {
  GemmProblem problem;
  int64_t row;  // Within the problem.
  int64_t col;
  int rows;
  int cols;

  template <class Args>
  static int64_t count(const Args& args) {
    const int64_t slots = args.over_contraction ? args.groups.count * ceil_div(args.m, kRows)
                          : args.groups.offsets ? args.m / kRows + args.groups.count
                                                : ceil_div(args.m, kRows);
    return slots * ceil_div(args.n, kCols);
  }

  template <class Args>
  MEGAFP4_INLINE explicit OutputTile(const Args& args) {
    // Thread blocks go down a band of slots before they go across, so those that run together share both operands in
    // L2.
    constexpr uint32_t kBand = 8;
    const uint32_t across = static_cast<uint32_t>(ceil_div(args.n, kCols));
    const uint32_t band_start = blockIdx.x / across / kBand * kBand, in_band = blockIdx.x - band_start * across;
    const uint32_t band_height = static_cast<uint32_t>(smaller(gridDim.x / across - band_start, kBand));
    int64_t slot = band_start + in_band % band_height;
    col = static_cast<int64_t>(in_band / band_height) * kCols;
    cols = static_cast<int>(smaller(args.n - col, kCols));
    const bool valid = splits_valid(args.groups);
    int group = 0;
    if (args.over_contraction) {
      const uint32_t down = static_cast<uint32_t>(ceil_div(args.m, kRows));
      group = static_cast<uint32_t>(slot) / down;
      slot -= group * down;
    } else if (valid && args.groups.offsets) {
      const auto first_slot = [&](int index) { return args.groups.offsets[index] / kRows + index; };
      group = last_at_or_before(args.groups.count, slot, first_slot);
      slot -= first_slot(group);
    }
    problem = gemm_problem(args, group);
    row = slot * kRows;
    rows = valid ? static_cast<int>(smaller(problem.m - row, kRows)) : 0;
    if (valid) return;
    // Nothing is computed then. The output shows it.
    MEGAFP4_KEEP_ROLLED
    for (int i = threadIdx.x; i < kRows * kCols; i += blockDim.x) {
      if (row + i / kCols < args.m && i % kCols < cols) {
        const int64_t out_row = group * args.m + row + i / kCols;
        store_element(args.out, out_row * args.n + col + i % kCols, from_bits(kNanBits), false);
      }
    }
  }

  MEGAFP4_INLINE bool empty() const { return rows <= 0; }

  MEGAFP4_INLINE int64_t out_index(const Matrix& out, int tile_row, int tile_col) const {
    return (problem.out_row + row + tile_row) * out.cols + col + tile_col;
  }
};

}  // namespace megafp4::cuda
