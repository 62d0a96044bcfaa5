// An operand against its input, in one pass. Each warp takes one panel of the tile, and so stays within one group.
#include "core/statistics.h"
#include "cuda/tile.cuh"

namespace megafp4::cuda {
namespace {

static_assert(kTileThreads == kTilePanels * kWarp);

struct StatisticsStorage {
  InputTile input;
  double panel_sums[kTilePanels][kSumCount];
};

template <class Value, class Combine>
MEGAFP4_INLINE Value over_warp(Value value, Combine combine) {
  MEGAFP4_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

MEGAFP4_INLINE void tally_panel(const QuantizeArgs& args, const TileReader& reader, int panel, Tally& tally) {
  const bool transposed = args.transposed.wanted;
  const Operand& operand = transposed ? args.transposed : args.rowwise;
  const RowSpan& span = reader.tile.spans[panel];
  const int64_t row_blocks = ceil_div(transposed ? args.groups.padded_rows : args.x.cols, kBlock);
  const int64_t cols_left = args.x.cols - reader.first_col;
  // A panel has as many blocks as the tile has columns. Each 16 lanes hold one 16x16 square.
  MEGAFP4_KEEP_ROLLED
  for (int index = threadIdx.x % kWarp; index < reader.cols; index += kWarp) {
    const int line = transposed ? index : panel * kBlock + index % kBlock, block = transposed ? panel : index / kBlock;
    float values[kBlock];
    reader.read(line, block, transposed, operand.spec.hadamard, values);
    float largest = block_largest(values);
    if (operand.spec.tiled) largest = square_largest(largest);

    const bool real_line = transposed ? line < cols_left : index % kBlock < span.rows_left;
    const int64_t real = smaller(transposed ? span.rows_left : cols_left - block * kBlock, kBlock);
    if (!real_line || real <= 0) continue;
    const int64_t at = ((transposed ? reader.first_col : reader.first_row) + line) * row_blocks +
                       (transposed ? reader.first_row : reader.first_col) / kBlock + block;
    const uint2 codes = word_at<uint2>(operand.codes + at * kBlockBytes);
    const int64_t slot =
        operand.spec.scaling == Scaling::kRow ? reader.line_amax_index(args, line, panel, transposed) : span.group;
    tally_block(values, largest, static_cast<uint32_t>(real), {{codes.x, codes.y}, operand.scales[at]},
                operand.tensor_scale[slot], tally);
  }
}

MEGAFP4_INLINE void store_warp_sums(const Tally& tally, double (&sums)[kSumCount]) {
  const auto add = [](auto a, auto b) { return a + b; };
  const bool first = threadIdx.x % kWarp == 0;
  MEGAFP4_UNROLL
  for (int sum = 0; sum < kCountedSums; ++sum) {
    const uint32_t count = over_warp(tally.counts[sum], add);
    if (first) sums[sum] = count;
  }
  const double signal = over_warp(tally.signal, add), squared_error = over_warp(tally.squared_error, add);
  const float amax = over_warp(tally.amax, [](float a, float b) { return larger_magnitude(a, b); });
  if (!first) return;
  sums[kSignal] = signal;
  sums[kSquaredError] = squared_error;
  sums[kAmax] = amax;
}

__global__ void __launch_bounds__(kTileThreads, 2) statistics_tiles(const __grid_constant__ StatisticsArgs args) {
  StatisticsStorage& storage = shared_memory<StatisticsStorage>();
  const TileReader reader(args.source, storage.input);
  const int own_panel = threadIdx.x / kWarp, sum = threadIdx.x % kWarp;
  Tally tally = {};
  tally_panel(args.source, reader, own_panel, tally);
  store_warp_sums(tally, storage.panel_sums[own_panel]);
  __syncthreads();

  const RowSpan* spans = storage.input.spans;
  const int group = spans[own_panel].group;
  if (sum >= kSumCount || (own_panel > 0 && spans[own_panel - 1].group == group)) return;
  // One atomic for each sum and each group in the tile. Magnitudes order as unsigned integers, with NaN on top.
  double total = 0;
  unsigned long long largest = 0;
  for (int panel = own_panel; panel < kTilePanels && spans[panel].group == group; ++panel) {
    const double value = storage.panel_sums[panel][sum];
    const auto bits = bit_cast<unsigned long long>(value) << 1 >> 1;
    total += value;
    largest = bits > largest ? bits : largest;
  }
  if (largest == 0) return;
  double* target = args.sums + group * kSumCount + sum;
  if (sum == kAmax) {
    atomicMax(reinterpret_cast<unsigned long long*>(target), largest);
  } else {
    atomicAdd(target, total);
  }
}

}  // namespace

void statistics(const StatisticsArgs& args, const Target& target) {
  const size_t bytes = args.source.groups.count * kSumCount * sizeof(double);
  check(cudaMemsetAsync(args.sums, 0, bytes, stream_of(target)), "clearing the sums");
  launch("statistics", statistics_tiles, tile_count(args.source), kTileThreads, target, args);
}

}  // namespace megafp4::cuda
