#include "cpu/amax.h"

#include "core/block.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

MEGAFP4_INLINE F32 largest_rotated(F32 (&values)[kBlock], DType source) {
  rotate_unscaled(values);
  F32 pair[2] = {largest_magnitude(values)};
  finish_rotation(pair, source);
  return pair[0];
}

// Magnitudes order as integers in every float format, so nothing is converted until the end.
template <DType kType>
uint32_t largest_element(const uint8_t* source, int64_t count) {
  using Bits = std::conditional_t<kType == DType::kFloat32, int32_t, int16_t>;
  constexpr Bits kMagnitude = static_cast<Bits>(kType == DType::kFloat32 ? 0x7fffffff : 0x7fff);
  typedef Bits Vector __attribute__((vector_size(sizeof(U32))));
  constexpr int kStepBytes = 256, kStep = kStepBytes / sizeof(Bits);
  Vector parts[2] = {};
  int64_t done = 0;
  for (; done + kStep <= count; done += kStep) {
    const uint8_t* step = source + done * sizeof(Bits);
    prefetch_ahead(step, kStepBytes);
    MEGAFP4_UNROLL
    for (size_t i = 0; i < kStepBytes / sizeof(Vector); ++i) {
      const Vector bits = load<Vector>(step + i * sizeof(Vector)) & kMagnitude;
      parts[i % 2] = bits > parts[i % 2] ? bits : parts[i % 2];
    }
  }
  Bits largest = 0, lanes[2 * sizeof(U32) / sizeof(Bits)];
  memcpy(lanes, parts, sizeof parts);
  for (const Bits bits : lanes) largest = bits > largest ? bits : largest;
  for (; done < count; ++done) {
    const Bits bits = load<Bits>(source + done * sizeof(Bits)) & kMagnitude;
    largest = bits > largest ? bits : largest;
  }
  return to_bits(element_value<kType>(splat_bits(largest)))[0];
}

template <DType kType>
void measure_rows(const Task<kType>& task, const Operand& operand) {
  for (const Panel<kType>& panel : task) {
    task.for_each_run(panel, panel.real_rows(), operand.spec, [&](const Run<kType>& run) {
      float* amax =
          operand.amax + (operand.spec.scaling == Scaling::kRow ? panel.padded_row + run.row : panel.span.group);
      if (!operand.spec.hadamard) return raise_to(amax, largest_element<kType>(run.source, run.real));
      F32 largest{}, values[kBlock];
      for (int64_t block = 0; block < run.blocks; block += kLanes) {
        run.load(block, false, values);
        largest = larger_magnitude(largest, largest_rotated(values, kType));
      }
      raise_to(amax, largest_lane(largest));
    });
  }
}

template <DType kType>
void measure_columns(const Task<kType>& task, const Operand& operand) {
  typename Panel<kType>::Unit unit;
  for (const Panel<kType>& panel : task) {
    F32 panel_largest{}, values[kBlock];
    for (int64_t col = task.first_col; col < task.end_col; col += kLanes) {
      if (col % kUnitCols == 0) panel.copy_unit(col, unit);
      panel.load_columns(unit, col % kUnitCols, false, values);
      const F32 largest = operand.spec.hadamard ? largest_rotated(values, kType) : largest_magnitude(values);
      panel_largest = larger_magnitude(panel_largest, largest);
      if (operand.spec.scaling != Scaling::kRow) continue;
      for (int lane = 0; lane < smaller(kLanes, task.end_col - col); ++lane) {
        raise_to(operand.amax + panel.span.group * panel.x->cols + col + lane, to_bits(largest)[lane]);
      }
    }
    if (operand.spec.scaling != Scaling::kRow) raise_to(operand.amax + panel.span.group, largest_lane(panel_largest));
  }
}

}  // namespace

void amax(const QuantizeArgs& args, int threads) {
  for (int64_t i = 0; i < scale_count(args, false); ++i) args.rowwise.amax[i] = 0;
  for (int64_t i = 0; i < scale_count(args, true); ++i) args.transposed.amax[i] = 0;
  const Spec& across = args.transposed.spec;
  const bool needs_columns = across.hadamard || across.scaling == Scaling::kRow;
  for_each_task(args, threads, [&](const auto& task) {
    if (args.rowwise.wanted) measure_rows(task, args.rowwise);
    if (args.transposed.wanted) {
      needs_columns ? measure_columns(task, args.transposed) : measure_rows(task, args.transposed);
    }
  });
}

}  // namespace megafp4::MEGAFP4_ISA
