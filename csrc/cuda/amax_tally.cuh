// Amaxes that need no memset before their kernel. Thread blocks raise them in a tally that is all zeros between
// kernels, and the last block to finish moves them out.
#pragma once

#include "core/lanes.h"
#include "cuda/launch.cuh"

namespace megafp4::cuda {

void clear_amaxes(const QuantizeArgs& args, const Target& target);

struct AmaxTally {
  // The number of finished thread blocks, and then each group's amax in both layouts. If it is null, the operands' own
  // amaxes have been cleared, and are raised in place.
  uint32_t* words;

  static AmaxTally prepared(const QuantizeArgs& args, const Target& target) {
    if (!target.tally) clear_amaxes(args, target);
    return {target.tally};
  }

  // Magnitudes order as integers, with NaN on top.
  MEGAFP4_INLINE void raise(const QuantizeArgs& args, int transposed, int group, uint32_t bits) const {
    const Operand& operand = transposed ? args.transposed : args.rowwise;
    if (!operand.wanted || !bits) return;
    atomicMax(words ? words + 1 + 2 * group + transposed : reinterpret_cast<uint32_t*>(operand.amax + group), bits);
    __threadfence();
  }

  // The first warp of every thread block must call it, once all of that block's raises are done.
  MEGAFP4_INLINE void finish(const QuantizeArgs& args) const {
    const Operand& operand = threadIdx.x % 2 ? args.transposed : args.rowwise;
    if (words) move_out_if_last(words, operand.wanted ? operand.amax : nullptr, args.groups.count);
  }

 private:
  // Inlined, it makes the largest kernels spill registers.
  static __device__ __attribute__((noinline)) void move_out_if_last(uint32_t* words, float* amaxes, int groups) {
    // The count wraps to zero by itself.
    const uint32_t last = gridDim.x - 1, before = threadIdx.x ? 0 : atomicInc(words, last);
    if (__shfl_sync(kAllLanes, before, 0) != last) return;
    __threadfence();
    MEGAFP4_KEEP_ROLLED
    for (int index = threadIdx.x; amaxes && index < 2 * groups; index += kWarp) {
      word_at<uint32_t>(amaxes + index / 2) = atomicExch(words + 1 + index, 0u);
    }
  }
};

}  // namespace megafp4::cuda
