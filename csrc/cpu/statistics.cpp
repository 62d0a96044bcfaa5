#include "core/statistics.h"

#include <cmath>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/panels.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

struct Partial {
  int group;
  double sums[kSumCount];
};

void merge(const double* from, double* into) {
  for (int sum = 0; sum < kAmax; ++sum) into[sum] += from[sum];
  if (from[kAmax] > into[kAmax] || std::isnan(from[kAmax])) into[kAmax] = from[kAmax];
}

void add_lanes(const Tally& tally, double* into) {
  for (int lane = 0; lane < kLanes; ++lane) {
    double sums[kSumCount];
    for (int sum = 0; sum < kCountedSums; ++sum) sums[sum] = tally.counts[sum][lane];
    sums[kSignal] = tally.signal[lane];
    sums[kSquaredError] = tally.squared_error[lane];
    sums[kAmax] = tally.amax[lane];
    merge(sums, into);
  }
}

// Lane l takes block first + l * step of the operand.
EncodedBlock load_encoded(const Operand& operand, int64_t first, int64_t step, int64_t lanes) {
  EncodedBlock block{};
  for (int lane = 0; lane < smaller(lanes, kLanes); ++lane) {
    const int64_t index = first + lane * step;
    block.codes[0][lane] = load<uint32_t>(operand.codes + index * kBlockBytes);
    block.codes[1][lane] = load<uint32_t>(operand.codes + index * kBlockBytes + 4);
    block.scale[lane] = operand.scales[index];
  }
  return block;
}

// One copy of the unrolled arithmetic serves both layouts and every input type.
__attribute__((noinline)) void tally_lanes(const F32 (&values)[kBlock], F32 largest, U32 real,
                                           const EncodedBlock& block, F32 tensor_scale, Tally& tally) {
  tally_block(values, largest, real, block, tensor_scale, tally);
}

template <DType kType>
void tally_rows(const Task<kType>& task, const Panel<kType>& panel, const Operand& operand, Tally& tally) {
  const Spec& spec = operand.spec;
  const int64_t cols = panel.x->cols, row_blocks = ceil_div(cols, kBlock);
  for (int64_t col = task.first_col; col < task.end_col; col += kUnitCols) {
    U32 real{};
    for (int lane = 0; lane < kLanes; ++lane) real[lane] = larger(smaller(cols - col - lane * kBlock, kBlock), 0);
    F32 values[kBlock][kBlock], largest[kBlock], of_tile{};
    for (int row = 0; row < panel.real_rows(); ++row) {
      panel.load_row(row, col, spec.hadamard, values[row]);
      largest[row] = largest_magnitude(values[row]);
      of_tile = larger_magnitude(of_tile, largest[row]);
    }
    for (int row = 0; row < panel.real_rows(); ++row) {
      const int64_t line = panel.padded_row + row, block = col / kBlock;
      const float tensor_scale = operand.tensor_scale[spec.scaling == Scaling::kRow ? line : panel.span.group];
      tally_lanes(values[row], spec.tiled ? of_tile : largest[row], real,
                  load_encoded(operand, line * row_blocks + block, 1, row_blocks - block), splat(tensor_scale), tally);
    }
  }
}

template <DType kType>
void tally_columns(const Task<kType>& task, const Panel<kType>& panel, const Operand& operand, int64_t row_blocks,
                   Tally& tally) {
  constexpr int kParts = kBlock / kLanes;
  const Spec& spec = operand.spec;
  const int64_t cols = panel.x->cols;
  typename Panel<kType>::Unit unit;
  for (int64_t tile_col = task.first_col; tile_col < task.end_col; tile_col += kBlock) {
    if (tile_col % kUnitCols == 0) panel.copy_unit(tile_col, unit);
    F32 values[kParts][kBlock], largest[kParts], of_tile{};
    for (int part = 0; part < kParts; ++part) {
      panel.load_columns(unit, tile_col % kUnitCols + part * kLanes, spec.hadamard, values[part]);
      largest[part] = largest_magnitude(values[part]);
      for (int lane = 0; spec.tiled && lane < kLanes; ++lane) {
        of_tile = larger_magnitude(of_tile, splat(largest[part][lane]));
      }
    }
    for (int part = 0; part < kParts; ++part) {
      const int64_t col = tile_col + part * kLanes;
      U32 real{};
      F32 tensor_scale{};
      for (int lane = 0; lane < smaller(cols - col, kLanes); ++lane) {
        const int64_t group = panel.span.group;
        real[lane] = panel.real_rows();
        tensor_scale[lane] = operand.tensor_scale[spec.scaling == Scaling::kRow ? group * cols + col + lane : group];
      }
      tally_lanes(values[part], spec.tiled ? of_tile : largest[part], real,
                  load_encoded(operand, col * row_blocks + panel.padded_row / kBlock, row_blocks, cols - col),
                  tensor_scale, tally);
    }
  }
}

}  // namespace

void statistics(const StatisticsArgs& args, int threads) {
  const QuantizeArgs& source = args.source;
  const int64_t panels = ceil_div(source.groups.padded_rows, kBlock), chunks = ceil_div(source.x.cols, kTaskCols);
  // Added in order afterwards, so that the result does not depend on the threads.
  std::vector<Partial> partials(panels * chunks);
  for_each_task(source, threads, [&](const auto& task) {
    for (const auto& panel : task) {
      if (panel.real_rows() == 0) continue;
      Tally tally{};
      source.rowwise.wanted ? tally_rows(task, panel, source.rowwise, tally)
                            : tally_columns(task, panel, source.transposed, panels, tally);
      Partial& partial = partials[panel.padded_row / kBlock * chunks + task.first_col / kTaskCols];
      partial.group = panel.span.group;
      add_lanes(tally, partial.sums);
    }
  });
  memset(args.sums, 0, source.groups.count * kSumCount * sizeof(double));
  for (const Partial& partial : partials) merge(partial.sums, args.sums + partial.group * kSumCount);
}

}  // namespace megafp4::MEGAFP4_ISA
