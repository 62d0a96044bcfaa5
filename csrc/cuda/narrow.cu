// The second pass under a power-of-two tensor scale, over the scales alone: from wide ones to E4M3.
#include "cuda/operand_walk.cuh"

namespace megafp4::cuda {
namespace {

struct NarrowArgs {
  QuantizeArgs quantize;
  OperandWalk<kAtomBlocks> walks[2];
  uint32_t rowwise_blocks;  // The thread blocks after these take the transposed layout.
};

MEGAFP4_INLINE uint32_t scale_bytes(float low, float high) {
  if (ptx::has_e4m3()) return ptx::to_e4m3x2(low, high);
  const auto byte = [](float value) { return value != value ? kScaleNanByte : SoftwareConvert::scale_byte(value); };
  return byte(low) | byte(high) << 8;
}

// The values were made with the wide scale. Few blocks end with another: the tiny ones, or all if the amax is NaN.
MEGAFP4_INLINE void correct_values(BlockValues& values, float before, float after) {
  const float reciprocal = 1.0f / before;
  const uint32_t multiplier = ptx::to_bfloat16x2(after, after);
  uint32_t words[kBlock / 2];
  load_words(&values, words);
  MEGAFP4_UNROLL
  for (uint32_t& word : words) {
    // A code has two bits, so rounding the quotient to bfloat16 gives it back.
    const uint32_t codes = ptx::to_bfloat16x2(low_bfloat16(word) * reciprocal, high_bfloat16(word) * reciprocal);
    word = ptx::multiply_bfloat16x2(codes, multiplier);
  }
  values = {{{words[0], words[1], words[2], words[3]}, {words[4], words[5], words[6], words[7]}}};
}

// `kWhole` says that every line is whole quads of blocks, which can be read and written as one word.
template <bool kWhole>
MEGAFP4_INLINE uint2 load_quad(const uint16_t* first, int count) {
  if (kWhole) return word_at<uint2>(first);
  const auto at = [&](int i) -> uint32_t { return i < count ? first[i] : 0; };
  return {at(0) | at(1) << 16, at(2) | at(3) << 16};
}

template <bool kWhole, bool kRandom>
MEGAFP4_INLINE void narrow_lines(const BlockPlace& place) {
  const Operand& operand = place.operand;
  const Lines<uint16_t> wide = place.padded<uint16_t>(operand.wide_scales);
  const Lines<uint8_t> scales = place.padded<uint8_t>(operand.scales);
  const Lines<BlockValues> values = ptx::has_e2m1() ? Lines<BlockValues>() : place.values();
  const SwizzledLines swizzled = place.swizzled();
  const int count = kWhole ? kAtomBlocks : static_cast<int>(smaller(wide.pitch - place.block, kAtomBlocks));
  Spec spec = operand.spec;
  spec.scaling = Scaling::kPowerOfTwo;
  const TensorScale tensor = tensor_scale(spec, operand.amax[place.band.span.group]);
  const float encode = tensor.finite_limit > 0 ? tensor.encode : tensor.decode;

  // All loads start before the first store, which they could not pass.
  uint2 quads[kSide / kStepLines] = {};
  MEGAFP4_UNROLL
  for (int later = 0; later < kSide; later += kStepLines) {
    if (wide.has(later)) quads[later / kStepLines] = load_quad<kWhole>(&wide[later], count);
  }
  uint32_t changed = 0;
  MEGAFP4_UNROLL
  for (int later = 0; later < kSide; later += kStepLines) {
    const uint2 quad = quads[later / kStepLines];
    const uint32_t each[kAtomBlocks] = {quad.x & 0xffffu, quad.x >> 16, quad.y & 0xffffu, quad.y >> 16};
    float narrowed[kAtomBlocks];
    MEGAFP4_UNROLL
    for (int i = 0; i < kAtomBlocks; ++i) narrowed[i] = narrowed_value(each[i], encode, kRandom);
    uint32_t bytes = scale_bytes(narrowed[0], narrowed[1]) | scale_bytes(narrowed[2], narrowed[3]) << 16;
    if (!kWhole) bytes &= UINT32_MAX >> (32 - 8 * count);
    if (swizzled.first) word_at<uint32_t>(swizzled.at(later)) = wide.has(later) ? bytes : 0;
    if (!wide.has(later)) continue;
    if (kWhole) word_at<uint32_t>(&scales[later]) = bytes;
    for (int i = 0; !kWhole && i < count; ++i) (&scales[later])[i] = static_cast<uint8_t>(bytes >> (8 * i));
    // A byte from 9 to 125 has the value that it had. Adding 119 sets the top bit of those, and adding 2 does not.
    if (values.has(later) && ((bytes + 0x77777777u) & ~(bytes + 0x02020202u) & 0x80808080u) != 0x80808080u) {
      changed |= 1u << (later / kStepLines);
    }
  }
  MEGAFP4_KEEP_ROLLED
  for (int index = 0; changed >> (index / kAtomBlocks); ++index) {
    const int later = index / kAtomBlocks * kStepLines, i = index % kAtomBlocks;
    if (!(changed >> (index / kAtomBlocks) & 1) || i >= count) continue;
    const float before = wide_value((&wide[later])[i]), after = decode_scale((&scales[later])[i]) * tensor.decode;
    if (before != after) correct_values((&values[later])[i], before, after);
  }
}

template <bool kWhole, bool kRandom>
__global__ void __launch_bounds__(kWalkThreads) narrow_quads(const __grid_constant__ NarrowArgs args) {
  const QuantizeArgs& quantize = args.quantize;
  const bool transposed = blockIdx.x >= args.rowwise_blocks;
  const Operand& operand = transposed ? quantize.transposed : quantize.rowwise;
  const uint32_t index = (blockIdx.x - transposed * args.rowwise_blocks) * kWalkThreads + threadIdx.x;
  MEGAFP4_KEEP_ROLLED
  for (int group = index; index < kWalkThreads && group < quantize.groups.count; group += kWalkThreads) {
    operand.tensor_scale[group] = tensor_scale(operand.spec, operand.amax[group]).decode;
  }
  args.walks[transposed].visit(quantize, transposed, index,
                               [](const BlockPlace& place) { narrow_lines<kWhole, kRandom>(place); });
}

}  // namespace

void narrow_scales(const QuantizeArgs& args, const Target& target) {
  const auto random = [](const Operand& operand) {
    return operand.wanted && operand.spec.rounding != Rounding::kNearest;
  };
  if (args.rowwise.wanted && args.transposed.wanted && random(args.rowwise) != random(args.transposed)) {
    QuantizeArgs rowwise = args, transposed = args;
    rowwise.transposed.wanted = transposed.rowwise.wanted = false;
    narrow_scales(rowwise, target);
    return narrow_scales(transposed, target);
  }
  NarrowArgs narrow = {args, {}, 0};
  int64_t blocks[2] = {};
  bool whole = true;
  for (const bool transposed : {false, true}) {
    if (!(transposed ? args.transposed : args.rowwise).wanted) continue;
    narrow.walks[transposed] = OperandWalk<kAtomBlocks>::over(args, transposed);
    // An empty tensor still has tensor scales to write.
    blocks[transposed] = larger(ceil_div(narrow.walks[transposed].threads, kWalkThreads), 1);
    whole &= blocks_in_line(args, transposed) % kAtomBlocks == 0;
  }
  narrow.rowwise_blocks = static_cast<uint32_t>(blocks[0]);
  const auto kernel = random(args.rowwise) || random(args.transposed)
                          ? (whole ? narrow_quads<true, true> : narrow_quads<false, true>)
                          : (whole ? narrow_quads<true, false> : narrow_quads<false, false>);
  launch("narrow_scales", kernel, blocks[0] + blocks[1], kWalkThreads, target, narrow);
}

}  // namespace megafp4::cuda
