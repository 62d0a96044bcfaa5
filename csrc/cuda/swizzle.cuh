// The order in which Blackwell's tensor cores read block scales: 512-byte atoms of 128 rows by 4 blocks.
#pragma once

#include "core/groups.h"

namespace megafp4::cuda {

constexpr int kAtomRows = 128;
constexpr int kAtomBlocks = 4;

MEGAFP4_HOST_DEVICE int64_t round_up(int64_t size, int64_t multiple) { return ceil_div(size, multiple) * multiple; }

// `padded_blocks` is a multiple of kAtomBlocks.
MEGAFP4_HOST_DEVICE int64_t swizzled_index(uint64_t row, uint32_t block, int64_t padded_blocks) {
  const uint32_t within = row % 32 * 16 + row % kAtomRows / 32 * kAtomBlocks + block % kAtomBlocks;
  return (row / kAtomRows * padded_blocks + block / kAtomBlocks * kAtomBlocks) * kAtomRows + within;
}

// A block's scale, and those of the later lines of its atom. `later` must not carry out of a line's lower 5 bits.
struct SwizzledLines {
  uint8_t* first = nullptr;

  MEGAFP4_INLINE uint8_t* at(int later) const { return first + swizzled_index(later, 0, 0); }
};

}  // namespace megafp4::cuda
