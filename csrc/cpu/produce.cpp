// SwiGLU, its gradient, a norm, rows that arrive in 4 bits, and the sums of those that return.
#include "cpu/produce.h"

#include <algorithm>

#include "core/groups.h"
#include "core/power_of_two.h"
#include "core/swiglu.h"
#include "cpu/amax.h"
#include "cpu/decode.h"
#include "cpu/kernels.h"
#include "cpu/output.h"
#include "cpu/parallel.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

constexpr int64_t kTaskRows = 64;

struct LaneMath {
  using Values = F32;

  static MEGAFP4_INLINE F32 all(float value) { return splat(value); }
  static MEGAFP4_INLINE F32 at_least_keeping_nan(F32 values, float limit) { return maximum(splat(limit), values); }
  static MEGAFP4_INLINE F32 at_most(F32 values, float limit) { return minimum(values, splat(limit)); }
  static MEGAFP4_INLINE F32 exponent_from_last_bits(F32 values) { return from_bits(to_bits(values) << 23); }
  static MEGAFP4_INLINE F32 reciprocal(F32 values) { return 1.0f / values; }
};

// Up to kLanes neighbouring elements of a row, from `col` on. The lanes after them read zeros.
template <DType kType>
struct Span {
  static constexpr int kBytes = element_bytes(kType);

  int64_t col;
  int count;

  MEGAFP4_INLINE F32 read(const void* matrix, int64_t row_start) const {
    const uint8_t* source = static_cast<const uint8_t*>(matrix) + (row_start + col) * kBytes;
    if (count == kLanes) return load_elements<kType>(source);
    uint8_t edge[kLanes * kBytes] = {};
    memcpy(edge, source, count * kBytes);
    return load_elements<kType>(edge);
  }

  // `out` is where column `first` goes.
  MEGAFP4_INLINE void write(F32 values, uint8_t* out, int64_t first) const {
    out += (col - first) * kBytes;
    count == kLanes ? store_elements<kType>(values, false, out) : store_run_of<kType>(&values, count, false, out);
  }
};

template <DType kType, class Work>
MEGAFP4_INLINE void for_each_span(int64_t first, int64_t end, const Work& work) {
  for (; first + kLanes <= end; first += kLanes) work(Span<kType>{first, kLanes});
  if (first < end) work(Span<kType>{first, static_cast<int>(end - first)});
}

template <DType kType>
MEGAFP4_INLINE F32 rounded_to(F32 values) {
  if (kType == DType::kFloat32) return values;
  return element_value<kType>(kType == DType::kFloat16 ? float16_bits(values) : bfloat16_bits(values));
}

// The producer comes by value, so that the compiler knows that no store changes it.
template <DType kType>
void activation_row(const Producer producer, int64_t row, int64_t first, int64_t end, uint8_t* out) {
  const int64_t start = row * producer.pitch;
  const float weight = producer.row_weights ? producer.row_weights[row] : 1.0f;
  for_each_span<kType>(first, end, [&](const Span<kType>& span) __attribute__((always_inline)) {
    const Silu<LaneMath> silu(span.read(producer.gate, start));
    const F32 product = rounded_to<kType>(silu.value) * span.read(producer.up, start);
    span.write(producer.row_weights ? rounded_to<kType>(product) * weight : product, out, first);
  });
}

template <DType kType>
void gradient_row(const Producer producer, int64_t row, int64_t first, int64_t end, uint8_t* out) {
  const int64_t width = producer.width, start = row * producer.pitch, upstream_start = row * width;
  const float weight = producer.row_weights ? producer.row_weights[row] : 1.0f;
  first += producer.first_col;
  end += producer.first_col;
  for (int64_t col = first; col < smaller(end, width); col += kDotCols) {
    F32 dots{};
    const auto of_gate = [&](const Span<kType>& span) __attribute__((always_inline)) {
      const Silu<LaneMath> silu(span.read(producer.gate, start));
      const F32 through_up = span.read(producer.upstream, upstream_start) * span.read(producer.up, start);
      dots = multiply_add(through_up, silu.value, dots);
      span.write(through_up * silu.slope() * weight, out, first);
    };
    for_each_span<kType>(col, std::min({col + kDotCols, end, width}), of_gate);
    if (!producer.row_dots) continue;
    float dot = 0;
    for (int lane = 0; lane < kLanes; ++lane) dot += dots[lane];
    producer.row_dots[row * ceil_div(width, kDotCols) + col / kDotCols] = dot;
  }
  const auto of_up = [&](const Span<kType>& span) __attribute__((always_inline)) {
    const Silu<LaneMath> silu(span.read(producer.gate, start));
    span.write(span.read(producer.upstream, upstream_start) * silu.value * weight, out, first - width);
  };
  for_each_span<kType>(larger(first - width, 0), end - width, of_up);
}

template <DType kType>
void normalized_row(const Producer producer, int64_t row, int64_t first, int64_t end, uint8_t* out) {
  const float factor = producer.row_weights[row];
  for_each_span<kType>(first, end, [&](const Span<kType>& span) __attribute__((always_inline)) {
    span.write(span.read(producer.gate, row * producer.pitch) * factor * span.read(producer.up, 0), out, first);
  });
}

void decoded_row(const Producer producer, int64_t row, int64_t first, int64_t end, uint8_t* out) {
  const DraftedRow record = producer.drafted_row(row);
  for (int64_t col = first; col < end; col += kBlock, out += 2 * kBlock) {
    F32 values[kBlockVectors];
    decode_block(record.codes + col / 2, wide_value(splat_bits(record.wide_scales[col / kBlock]))[0], values);
    // The values are exact in bfloat16, so they need no rounding.
    uint8_t edge[2 * kBlock], *target = col + kBlock <= end ? out : edge;
    MEGAFP4_UNROLL
    for (int i = 0; i < kBlockVectors; ++i) store_shorts(to_bits(values[i]) >> 16, target + 2 * i * kLanes);
    if (target == edge) memcpy(out, edge, 2 * (end - col));
  }
}

template <DType kType>
void sum_row(const SumRowsArgs args, int64_t result) {
  const int64_t cols = args.out.cols;
  uint8_t* out = static_cast<uint8_t*>(args.out.data) + result * cols * element_bytes(kType);
  for_each_span<kType>(0, cols, [&](const Span<kType>& span) __attribute__((always_inline)) {
    F32 sum{};
    for (int i = 0; i < args.count; ++i) {
      const int64_t row = args.order[result * args.count + i];
      const F32 term = span.read(args.rows, row * cols);
      sum += args.weights ? rounded_to<kType>(term * args.weights[row]) : term;
    }
    span.write(sum, out, 0);
  });
}

template <class Work>
void for_each_row(int64_t rows, int threads, const Work& work) {
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < smaller((task + 1) * kTaskRows, rows); ++row) work(row);
  });
}

}  // namespace

void produce_row(const Producer& producer, DType dtype, int64_t row, int64_t first, int64_t end, uint8_t* out) {
  static constexpr decltype(&decoded_row) kByKindAndType[][3] = {
      {activation_row<DType::kFloat32>, activation_row<DType::kBFloat16>, activation_row<DType::kFloat16>},
      {gradient_row<DType::kFloat32>, gradient_row<DType::kBFloat16>, gradient_row<DType::kFloat16>},
      {decoded_row, decoded_row, decoded_row},
      {normalized_row<DType::kFloat32>, normalized_row<DType::kBFloat16>, normalized_row<DType::kFloat16>}};
  kByKindAndType[static_cast<int>(producer.kind)][static_cast<int>(dtype)](producer, row, first, end, out);
}

void produce(const ProducedArgs& args, int threads) {
  const Matrix& x = args.quantize.x;
  for_each_row(x.rows, threads, [&](int64_t row) {
    uint8_t* out = static_cast<uint8_t*>(x.data) + row * x.cols * element_bytes(x.dtype);
    produce_row(args.producer, x.dtype, row, 0, x.cols, out);
  });
}

void sum_rows(const SumRowsArgs& args, int threads) {
  static constexpr decltype(&sum_row<DType::kFloat32>) kByType[] = {sum_row<DType::kFloat32>, sum_row<DType::kBFloat16>,
                                                                    sum_row<DType::kFloat16>};
  for_each_row(args.out.rows, threads, [&](int64_t row) { kByType[static_cast<int>(args.out.dtype)](args, row); });
}

void place_rows(const ProducedArgs& args, int threads) {
  const Groups& groups = args.quantize.groups;
  const Operand& operand = args.quantize.rowwise;
  const int64_t blocks = ceil_div(args.quantize.x.cols, kBlock);
  std::fill_n(operand.amax, groups.count, 0.0f);
  for_each_row(groups.padded_rows, threads, [&](int64_t row) {
    const RowSpan span = locate(groups, row);
    uint8_t* codes = operand.codes + row * blocks * kBlockBytes;
    uint16_t* wide_scales = operand.wide_scales + row * blocks;
    if (span.rows_left == 0) {
      std::fill_n(codes, blocks * kBlockBytes, 0);
      std::fill_n(wide_scales, blocks, 0);
      return;
    }
    const DraftedRow record = args.producer.drafted_row(span.source_row);
    std::copy_n(record.codes, blocks * kBlockBytes, codes);
    std::copy_n(record.wide_scales, blocks, wide_scales);
    raise_to(operand.amax + span.group, *record.amax_bits);
  });
}

}  // namespace megafp4::MEGAFP4_ISA
