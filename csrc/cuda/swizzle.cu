// For scales that did not come straight from the quantizer, such as gathered or loaded ones.
#include "cuda/launch.cuh"
#include "cuda/swizzle.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes one row of one atom.
__global__ void __launch_bounds__(kThreads) swizzle_words(const __grid_constant__ SwizzleArgs args) {
  const int64_t rows = round_up(args.rows, kAtomRows), blocks = round_up(args.blocks, kAtomBlocks);
  const int64_t first = (static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x) * kAtomBlocks;
  const int64_t block = first % blocks, row = first / blocks % rows, group = first / blocks / rows;
  if (group >= args.count) return;
  uint32_t word = 0;
  for (int i = 0; i < kAtomBlocks && row < args.rows && block + i < args.blocks; ++i) {
    word |= static_cast<uint32_t>(args.scales.at(group, row)[block + i]) << (8 * i);
  }
  word_at<uint32_t>(args.out + group * rows * blocks + swizzled_index(row, block, blocks)) = word;
}

}  // namespace

void swizzle_scales(const SwizzleArgs& args, const Target& target) {
  const int64_t threads = args.count * round_up(args.rows, kAtomRows) * ceil_div(args.blocks, kAtomBlocks);
  launch("swizzle_scales", swizzle_words, ceil_div(threads, kThreads), kThreads, target, args);
}

}  // namespace megafp4::cuda
