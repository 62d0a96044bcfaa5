// A few floating-point rows times a packed weight. Reading the weight is the cost, so it takes the wide side of the
// tensor core, and a thread block's warps share out the contraction.
#include "core/split_scale.h"
#include "cuda/gemm_tile.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kTokens = 16;
constexpr int kFeatures = 32;
// A warp's step takes four blocks, one for each lane of a fragment's row. Several steps' loads are in flight at once.
constexpr int kRoundBlocks = 4 * kWarps;
constexpr int kStepsInFlight = 4;

using Tile = OutputTile<kTokens, kFeatures>;
using Sums = float[kTokens / 8][kFeatures / 16][4];

struct Partials {
  float of_warp[kWarps][kTokens][kFeatures + 4];
};

struct WeightBlock {
  uint2 codes;
  uint32_t scale;
};

// A float16 is exactly the sum of two bfloat16 terms, and a float32 of three.
template <DType kType>
constexpr int kTerms = kType == DType::kBFloat16 ? 1 : (kType == DType::kFloat16 ? 2 : 3);

// As `pair_multiplier`, for values times a power of two. Above 1 / kDecodedDeficit, that could overflow it.
MEGAFP4_INLINE uint32_t multiplier_with_power(uint32_t scale_byte, float power) {
  const float multiplier = decode_scale(scale_byte) * (0x1p126f * power);
  return ptx::to_bfloat16x2(multiplier, multiplier);
}

template <DType kType>
MEGAFP4_INLINE void multiply_step(const GemmArgs& args, const Tile& tile, int64_t block,
                                  const WeightBlock (&weights)[kFeatures / 8], const float (&powers)[kFeatures / 8],
                                  Sums& sums) {
  uint32_t w[kFeatures / 8][2][4];
  MEGAFP4_UNROLL
  for (int i = 0; i < kFeatures / 8; ++i) {
    const uint32_t multiplier = multiplier_with_power(weights[i].scale, powers[i]);
    decode_pairs(weights[i].codes.x, multiplier, w[i][0]);
    decode_pairs(weights[i].codes.y, multiplier, w[i][1]);
  }
  MEGAFP4_UNROLL
  for (int j = 0; j < kTokens / 8; ++j) {
    if (8 * j >= tile.rows) continue;
    const int token = 8 * j + threadIdx.x % kWarp / 4;
    float values[kBlock] = {};
    if (token < tile.rows && block < args.blocks) {
      const int64_t first = (tile.problem.out_row + tile.row + token) * args.a_float.cols + block * kBlock;
      load_block(kType, static_cast<const uint8_t*>(args.a_float.data) + first * element_bytes(kType), values);
    }
    MEGAFP4_UNROLL
    for (int quarter = 0; quarter < 4 * kTerms<kType>; ++quarter) {
      const int half = quarter % 4 / 2, k = quarter % 2 * 2;
      uint32_t x[2];
      MEGAFP4_UNROLL
      for (int p = 0; p < 2; ++p) {
        // Paired as decode_pairs pairs the weight. Truncating cannot overflow, and leaves an exact rest.
        float &low = values[8 * half + k + p], &high = values[8 * half + k + p + 4];
        x[p] = to_bits(low) >> 16 | (to_bits(high) & 0xffff0000u);
        low -= low_bfloat16(x[p]);
        high -= high_bfloat16(x[p]);
      }
      MEGAFP4_UNROLL
      for (int i = 0; i < kFeatures / 16; ++i) {
        const uint32_t *top = w[2 * i][half] + k, *bottom = w[2 * i + 1][half] + k;
        ptx::mma_bfloat16(sums[j][i], {top[0], bottom[0], top[1], bottom[1]}, x);
      }
    }
  }
}

// The thread blocks that ptxas must fit on a multiprocessor; 0 leaves the choice to it. Unless told to fit two, it
// spills the bfloat16 kernel on sm_120, and fits one of the others before Blackwell. On Blackwell those spill with two.
template <DType kType>
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 1000
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = kType == DType::kBFloat16 ? 2 : 0;
#endif

template <DType kType>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks<kType>)
    gemm_few_rows_tiles(const __grid_constant__ GemmArgs args) {
  const Tile tile(args);
  if (tile.empty()) return;
  const int warp = threadIdx.x / kWarp, line = threadIdx.x % kWarp / 4, part = threadIdx.x % 4;
  const int group = tile.problem.group;
  // The weights take as much of their tensor scale's power as they can, or the sum of large rows would overflow.
  float powers[kFeatures / 8];
  MEGAFP4_UNROLL
  for (int i = 0; i < kFeatures / 8; ++i) {
    const float scale = *args.b.tensor_scale.at(group, smaller(tile.col + 8 * i + line, args.n - 1));
    powers[i] = minimum(split_scale(scale).power, 1 / kDecodedDeficit);
  }
  Sums sums = {};
  for (int64_t first = 4 * warp; first < args.blocks; first += kStepsInFlight * kRoundBlocks) {
    WeightBlock weights[kStepsInFlight][kFeatures / 8] = {};
    MEGAFP4_UNROLL
    for (int n = 0; n < kStepsInFlight * kFeatures / 8; ++n) {
      const int step = n / (kFeatures / 8), i = n % (kFeatures / 8);
      const int64_t block = first + step * kRoundBlocks + part, feature = tile.col + 8 * i + line;
      if (block >= args.blocks || feature >= args.n) continue;
      weights[step][i] = {word_at<uint2>(args.b.codes.at(group, feature) + block * kBlockBytes),
                          args.b.scales.at(group, feature)[block]};
    }
    MEGAFP4_UNROLL
    for (int step = 0; step < kStepsInFlight; ++step) {
      const int64_t block = first + step * kRoundBlocks;
      if (block < args.blocks) multiply_step<kType>(args, tile, block + part, weights[step], powers, sums);
    }
  }

  Partials& partials = shared_memory<Partials>();
  MEGAFP4_UNROLL
  for (int n = 0; n < kTokens * kFeatures / kWarp; ++n) {
    const int j = n / 8, i = n / 4 % 2, c = n % 4;
    partials.of_warp[warp][8 * j + 2 * part + c % 2][16 * i + line + c / 2 * 8] = sums[j][i][c];
  }
  __syncthreads();
  const int feature = threadIdx.x % kFeatures;
  for (int token = threadIdx.x / kFeatures; token < tile.rows && feature < tile.cols; token += kWarps) {
    float sum = 0;
    for (int source = 0; source < kWarps; ++source) sum += partials.of_warp[source][token][feature];
    const SplitScale scale = split_scale(*args.b.tensor_scale.at(group, tile.col + feature));
    const float missing_power = maximum(scale.power * kDecodedDeficit, 1.0f);
    store_element(args.out, tile.out_index(args.out, token, feature), sum * missing_power * scale.rest,
                  args.accumulate);
  }
}

}  // namespace

void gemm_few_rows(const GemmArgs& args, const Target& target) {
  const auto kernel = args.a_float.dtype == DType::kBFloat16  ? gemm_few_rows_tiles<DType::kBFloat16>
                      : args.a_float.dtype == DType::kFloat16 ? gemm_few_rows_tiles<DType::kFloat16>
                                                              : gemm_few_rows_tiles<DType::kFloat32>;
  launch("gemm_few_rows", kernel, Tile::count(args), kWarps * kWarp, target, args);
}

}  // namespace megafp4::cuda
