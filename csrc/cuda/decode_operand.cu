// An operand that was kept in 4 bits, to values laid out as the quantizer writes them for one that is used at once.
#include <type_traits>

#include "cuda/operand_walk.cuh"

namespace megafp4::cuda {
namespace {

struct DecodeArgs {
  QuantizeArgs quantize;
  OperandWalk<1> walk;
};

struct FloatBlock {
  uint4 quarters[4];
};

MEGAFP4_INLINE void store_block(BlockValues& out, const float (&v)[kBlock], DType dtype) {
  const auto pair = [&](int i) { return pack_halves(dtype, v[2 * i], v[2 * i + 1]); };
  out = {{{pair(0), pair(1), pair(2), pair(3)}, {pair(4), pair(5), pair(6), pair(7)}}};
}

MEGAFP4_INLINE void store_block(FloatBlock& out, const float (&v)[kBlock], DType) {
  MEGAFP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    out.quarters[i] = {to_bits(v[4 * i]), to_bits(v[4 * i + 1]), to_bits(v[4 * i + 2]), to_bits(v[4 * i + 3])};
  }
}

template <DType kType>
MEGAFP4_INLINE void decode_lines(const BlockPlace& place) {
  constexpr int kSteps = kSide / kStepLines;
  const Operand& operand = place.operand;
  const Lines<uint2> codes = place.codes();
  const Lines<uint8_t> scales = place.padded<uint8_t>(operand.scales);
  const auto values = place.values<std::conditional_t<kType == DType::kFloat32, FloatBlock, BlockValues>>();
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
    const uint32_t multiplier = pair_multiplier(bytes[step]);
    float decoded[kBlock];
    MEGAFP4_UNROLL
    for (int half = 0; half < 2; ++half) {
      float eight[8];
      decode_floats(half ? words[step].y : words[step].x, multiplier, tensor_scales[step], eight);
      MEGAFP4_UNROLL
      for (int i = 0; i < 8; ++i) decoded[8 * half + i] = eight[i];
    }
    store_block(values[step * kStepLines], decoded, kType);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kWalkThreads) decode_blocks(const __grid_constant__ DecodeArgs args) {
  args.walk.visit(args.quantize, args.quantize.transposed.wanted, blockIdx.x * kWalkThreads + threadIdx.x,
                  [](const BlockPlace& place) { decode_lines<kType>(place); });
}

}  // namespace

void decode_operand(const QuantizeArgs& args, const Target& target) {
  const auto walk = OperandWalk<1>::over(args, args.transposed.wanted);
  const auto kernel = args.x.dtype == DType::kBFloat16  ? decode_blocks<DType::kBFloat16>
                      : args.x.dtype == DType::kFloat16 ? decode_blocks<DType::kFloat16>
                                                        : decode_blocks<DType::kFloat32>;
  launch("decode_operand", kernel, ceil_div(walk.threads, kWalkThreads), kWalkThreads, target, DecodeArgs{args, walk});
}

}  // namespace megafp4::cuda
