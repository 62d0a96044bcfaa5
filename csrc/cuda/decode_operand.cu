// An operand that was kept in 4 bits, to the bfloat16 values that the quantizer writes for one that is used at once.
#include "cuda/operand_walk.cuh"

namespace megafp4::cuda {
namespace {

struct DecodeArgs {
  QuantizeArgs quantize;
  OperandWalk<1> walk;
};

MEGAFP4_INLINE uint4 decode_half(uint32_t codes, uint32_t multiplier, float tensor_scale) {
  const auto scale = [&](uint32_t pair) {
    return ptx::to_bfloat16x2(low_bfloat16(pair) * tensor_scale, high_bfloat16(pair) * tensor_scale);
  };
  const uint4 exact = decode_in_order(codes, multiplier);
  return {scale(exact.x), scale(exact.y), scale(exact.z), scale(exact.w)};
}

MEGAFP4_INLINE void decode_lines(const BlockPlace& place) {
  constexpr int kSteps = kSide / kStepLines;
  const Operand& operand = place.operand;
  const Lines<uint2> codes = place.codes();
  const Lines<uint8_t> scales = place.padded<uint8_t>(operand.scales);
  const Lines<BlockValues> values = place.values();
  const bool per_row = operand.spec.scaling == Scaling::kRow;
  const int64_t group = place.band.span.group;
  const int64_t first_scale = per_row ? place.transposed * group * place.args.x.cols + place.line : group;

  // All loads start before the first store, which they could not pass.
  uint2 words[kSteps] = {};
  uint32_t bytes[kSteps] = {};
  float tensor_scales[kSteps] = {};
  MEGAFP4_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int later = step * kStepLines;
    if (!values.has(later)) continue;
    words[step] = codes[later];
    bytes[step] = scales[later];
    tensor_scales[step] = operand.tensor_scale ? operand.tensor_scale[first_scale + per_row * later] : 1.0f;
  }
  MEGAFP4_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    if (!values.has(step * kStepLines)) continue;
    const float scale = decode_scale(bytes[step]);
    const uint32_t multiplier = ptx::to_bfloat16x2(scale, scale);
    values[step * kStepLines] = {{decode_half(words[step].x, multiplier, tensor_scales[step]),
                                  decode_half(words[step].y, multiplier, tensor_scales[step])}};
  }
}

__global__ void __launch_bounds__(kWalkThreads) decode_blocks(const __grid_constant__ DecodeArgs args) {
  args.walk.visit(args.quantize, args.quantize.transposed.wanted, blockIdx.x * kWalkThreads + threadIdx.x,
                  [](const BlockPlace& place) { decode_lines(place); });
}

}  // namespace

void decode_operand(const QuantizeArgs& args, const Target& target) {
  const auto walk = OperandWalk<1>::over(args, args.transposed.wanted);
  launch("decode_operand", decode_blocks, ceil_div(walk.threads, kWalkThreads), kWalkThreads, target,
         DecodeArgs{args, walk});
}

}  // namespace megafp4::cuda
