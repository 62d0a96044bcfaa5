// Dense and both kinds of grouped GEMM, each as a list of plain products.
#pragma once

#include "core/groups.h"

namespace megafp4 {

struct GemmProblem {
  int group;
  int64_t m;
  int64_t a_row;    // The first row of packed `a`.
  int64_t out_row;  // The first row of `out`, and of a floating-point `a`.
  int64_t first_block;
  int64_t blocks;
};

MEGAFP4_INLINE GemmProblem gemm_problem(const GemmArgs& args, int group) {
  const GroupExtent extent = group_extent(args.groups, group);
  if (args.over_contraction) {
    return {group, args.m, 0, group * args.m, extent.padded_start / kBlock, ceil_div(extent.rows, kBlock)};
  }
  return {group, extent.rows, extent.padded_start, extent.start, 0, args.blocks};
}

// A block is one element here.
MEGAFP4_INLINE GemmProblem gemm_problem(const FloatGemmArgs& args, int group) {
  const int64_t start = args.groups.offsets[group], size = args.groups.offsets[group + 1] - start;
  if (args.over_contraction) return {group, args.m, 0, group * args.m, start, size};
  return {group, size, start, start, 0, args.depth};
}

}  // namespace megafp4
