// How the kernels that pass over a quantized operand share it out. A thread takes the same blocks of 8 lines, each 8
// after the last. 64 lines and 4 blocks never straddle two groups, so it looks its group up once.
#pragma once

#include "cuda/square.cuh"

namespace megafp4::cuda {

constexpr int kWalkThreads = 128;

// `kBlocks` is what a thread takes of each line: 1, or the 4 of a swizzled atom.
template <int kBlocks>
struct OperandWalk {
  static constexpr int kParts = kAtomBlocks / kBlocks;
  static constexpr int kQuadThreads = kParts * kStepLines;

  uint32_t quads;  // Of blocks, in a line.
  uint32_t threads;

  static OperandWalk over(const QuantizeArgs& args, bool transposed) {
    const Operand& operand = transposed ? args.transposed : args.rowwise;
    const int64_t lines = round_up(line_count(args, transposed), operand.swizzled ? kAtomRows : kSide);
    const int64_t quads = ceil_div(blocks_in_line(args, transposed), kAtomBlocks);
    const int64_t threads = operand.wanted ? lines / kSide * quads * kQuadThreads : 0;
    if (threads > INT32_MAX) throw std::invalid_argument("the tensor is too large for one launch");
    return {static_cast<uint32_t>(quads), static_cast<uint32_t>(threads)};
  }

  // Calls `work(BlockPlace)` with the first block of thread `index`.
  template <class Work>
  MEGAFP4_INLINE void visit(const QuantizeArgs& args, bool transposed, uint32_t index, Work work) const {
    if (index >= threads) return;
    const int along = index % kParts * kBlock, line = index / kParts % kStepLines;
    const int64_t first_line = static_cast<int64_t>(index / kQuadThreads / quads) * kSide;
    const int64_t first_along = static_cast<int64_t>(index / kQuadThreads % quads) * kSide;
    const Band band(args.groups, transposed ? first_along : first_line);
    work(BlockPlace(args, transposed, band, transposed ? along : line,
                    transposed ? first_line + line : first_along + along));
  }
};

}  // namespace megafp4::cuda
