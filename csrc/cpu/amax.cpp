#include "core/block.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

typedef uint32_t __attribute__((may_alias)) AliasedBits;

void raise_to(float* amax, uint32_t bits) {
  AliasedBits* target = reinterpret_cast<AliasedBits*>(amax);
  uint32_t seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(target, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

uint32_t largest_lane(F32 magnitudes) {
  const U32 bits = to_bits(magnitudes);
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = bits[lane] > largest ? bits[lane] : largest;
  return largest;
}

// Magnitudes order as integers in every float format, so nothing is converted until the end.
template <DType kType>
uint32_t largest_element(const uint8_t* source, int64_t count) {
  using Bits = std::conditional_t<kType == DType::kFloat32, int32_t, int16_t>;
  constexpr Bits kMagnitude = static_cast<Bits>(kType == DType::kFloat32 ? 0x7fffffff : 0x7fff);
  Bits largest = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = load<Bits>(source + i * sizeof(Bits)) & kMagnitude;
    largest = bits > largest ? bits : largest;
  }
  return to_bits(element_value<kType>(splat_bits(largest)))[0];
}

template <DType kType>
void measure_rows(const Task<kType>& task, const Operand& operand) {
  for (const Panel<kType>& panel : task) {
    for (int row = 0; row < panel.real_rows(); ++row) {
      float* amax = operand.amax + (operand.spec.scaling == Scaling::kRow ? panel.padded_row + row : panel.span.group);
      if (!operand.spec.hadamard) {
        raise_to(amax, largest_element<kType>(panel.at(row, task.first_col), task.end_col - task.first_col));
        continue;
      }
      F32 largest{}, values[kBlock];
      for (int64_t col = task.first_col; col < task.end_col; col += kUnitCols) {
        panel.load_row(row, col, true, values);
        largest = larger_magnitude(largest, largest_magnitude(values));
      }
      raise_to(amax, largest_lane(largest));
    }
  }
}

template <DType kType>
void measure_columns(const Task<kType>& task, const Operand& operand) {
  typename Panel<kType>::Unit unit;
  for (const Panel<kType>& panel : task) {
    F32 panel_largest{}, values[kBlock];
    for (int64_t col = task.first_col; col < task.end_col; col += kLanes) {
      if (col % kUnitCols == 0) panel.copy_unit(col, unit);
      panel.load_columns(unit, col % kUnitCols, operand.spec.hadamard, values);
      const F32 largest = largest_magnitude(values);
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
