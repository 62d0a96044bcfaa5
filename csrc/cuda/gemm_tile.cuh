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

  static int64_t count(const GemmArgs& args) {
    const int64_t slots = args.over_contraction ? args.groups.count * ceil_div(args.m, kRows)
                          : args.groups.offsets ? args.m / kRows + args.groups.count
                                                : ceil_div(args.m, kRows);
    return slots * ceil_div(args.n, kCols);
  }

  MEGAFP4_INLINE explicit OutputTile(const GemmArgs& args) {
    const uint32_t across = static_cast<uint32_t>(ceil_div(args.n, kCols));
    int64_t slot = blockIdx.x / across;
    col = static_cast<int64_t>(blockIdx.x % across) * kCols;
    cols = static_cast<int>(smaller(args.n - col, kCols));
    int group = 0;
    if (args.over_contraction) {
      const uint32_t down = static_cast<uint32_t>(ceil_div(args.m, kRows));
      group = static_cast<uint32_t>(slot) / down;
      slot -= group * down;
    } else if (!splits_valid(args.groups)) {
      // All groups are empty then. The output shows it.
      for (int i = threadIdx.x; i < kRows * kCols; i += blockDim.x) {
        const int64_t out_row = slot * kRows + i / kCols;
        if (out_row < args.m && i % kCols < cols) {
          store_element(args.out, out_row * args.n + col + i % kCols, from_bits(kNanBits), false);
        }
      }
    } else if (args.groups.offsets) {
      const auto first_slot = [&](int index) { return args.groups.offsets[index] / kRows + index; };
      group = last_at_or_before(args.groups.count, slot, first_slot);
      slot -= first_slot(group);
    }
    problem = gemm_problem(args, group);
    row = slot * kRows;
    rows = static_cast<int>(smaller(problem.m - row, kRows));
  }

  MEGAFP4_INLINE bool empty() const { return rows <= 0; }

  MEGAFP4_INLINE int64_t out_index(const Matrix& out, int tile_row, int tile_col) const {
    return (problem.out_row + row + tile_row) * out.cols + col + tile_col;
  }
};

}  // namespace megafp4::cuda
