// Index arithmetic for groups of rows and for shards.
#pragma once

#include "core/args.h"

namespace megafp4 {

MEGAFP4_HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MEGAFP4_HOST_DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
MEGAFP4_HOST_DEVICE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

struct GroupExtent {
  int64_t start;
  int64_t rows;
  int64_t padded_start;
};

MEGAFP4_INLINE GroupExtent group_extent(const Groups& groups, int group) {
  if (!groups.offsets) return {0, groups.rows, 0};
  const int64_t start = groups.offsets[group];
  return {start, groups.offsets[group + 1] - start, groups.offsets[groups.count + 1 + group]};
}

// The last group that starts at or before `row`, so empty groups are passed over.
template <class StartOf>
MEGAFP4_INLINE int last_at_or_before(int count, int64_t row, StartOf start_of) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (start_of(middle) <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

MEGAFP4_INLINE int find_group(const int64_t* starts, int count, int64_t row) {
  return last_at_or_before(count, row, [=](int group) { return starts[group]; });
}

// False after splits that only the device saw, and that did not add up.
MEGAFP4_INLINE bool splits_valid(const Groups& groups) {
  return !groups.offsets || groups.offsets[groups.count] == groups.rows;
}

// What lies at a padded row.
struct RowSpan {
  int group;
  int64_t row_in_group;
  int64_t source_row;
  int64_t rows_left;  // Real rows of the group from here on; 0 in padding.
};

MEGAFP4_INLINE RowSpan locate(const Groups& groups, int64_t padded_row) {
  const int group = groups.offsets ? find_group(groups.offsets + groups.count + 1, groups.count, padded_row) : 0;
  const GroupExtent extent = group_extent(groups, group);
  const int64_t row = padded_row - extent.padded_start;
  return {group, row, extent.start + smaller(row, extent.rows), larger(extent.rows - row, 0)};
}

MEGAFP4_INLINE uint32_t global_index(const Axis& axis, uint32_t index) {
  return axis.offset + (axis.segment ? index / axis.segment * axis.stride + index % axis.segment : index);
}

// How many amaxes and tensor scales an operand has.
MEGAFP4_HOST_DEVICE int64_t scale_count(const QuantizeArgs& args, bool transposed) {
  const Operand& operand = transposed ? args.transposed : args.rowwise;
  if (!operand.wanted) return 0;
  if (operand.spec.scaling != Scaling::kRow) return args.groups.count;
  return transposed ? args.groups.count * args.x.cols : args.groups.padded_rows;
}

}  // namespace megafp4
