// Writing a Producer's matrix in any type and size, and placing rows that arrive in 4 bits.
#include <type_traits>

#include "cuda/operand_walk.cuh"
#include "cuda/pieces.cuh"
#include "cuda/specialised.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kProduceThreads = 256;

// Two neighbouring elements of a row of `width`, from `col` on. Those beyond it are zero.
MEGAFP4_INLINE Pair load_pair(const void* matrix, DType dtype, int64_t row_start, int64_t col, int64_t width) {
  const auto at = [&](int64_t index) {
    if (index >= width) return 0.0f;
    if (dtype == DType::kFloat32) return static_cast<const float*>(matrix)[row_start + index];
    const uint32_t bits = static_cast<const uint16_t*>(matrix)[row_start + index];
    return dtype == DType::kBFloat16 ? low_bfloat16(bits) : ptx::from_float16(bits);
  };
  return {at(col), at(col + 1)};
}

MEGAFP4_INLINE Pair rounded_to(DType dtype, Pair pair) {
  if (dtype == DType::kFloat32) return pair;
  const uint32_t bits = pack_halves(dtype, pair.low, pair.high);
  if (dtype == DType::kBFloat16) return {low_bfloat16(bits), high_bfloat16(bits)};
  return {ptx::from_float16(bits), ptx::from_float16(bits >> 16)};
}

MEGAFP4_HOST_DEVICE int64_t pieces_in_row(const Producer& producer) {
  return ceil_div(producer.width, kDotCols) * kDotLanes;
}

// A thread takes one piece of the gate, and writes all that follows from it.
__global__ void __launch_bounds__(kProduceThreads) produce_pieces(const __grid_constant__ ProducedArgs args) {
  const Producer& producer = args.producer;
  const Matrix& out = args.quantize.x;
  const int64_t index = static_cast<int64_t>(blockIdx.x) * kProduceThreads + threadIdx.x, width = producer.width;
  const int64_t row = index / pieces_in_row(producer), first = index % pieces_in_row(producer) * kPiece;
  const bool real = row < out.rows && first < width;
  const float weight = real && producer.row_weights ? producer.row_weights[row] : 1.0f;
  Pair dots = {};
  MEGAFP4_KEEP_ROLLED
  for (int64_t col = first; real && col < smaller(first + kPiece, width); col += 2) {
    const auto store = [&](Pair pair, int64_t half_start) {
      for (int i = 0; i < 2; ++i) {
        const int64_t target = half_start + col + i - producer.first_col;
        if (col + i >= width || target < 0 || target >= out.cols) continue;
        store_element(out, row * out.cols + target, i ? pair.high : pair.low, false);
      }
    };
    if (producer.kind == Produces::kDraftedRows) {
      const DraftedRow record = producer.drafted_row(row);
      const uint32_t codes = record.codes[col / 2];
      store(Pair{e2m1_value(codes & 15), e2m1_value(codes >> 4)} *
                ptx::both(wide_value(record.wide_scales[col / kBlock])),
            0);
      continue;
    }
    const Pair gate = load_pair(producer.gate, out.dtype, row * producer.pitch, col, width);
    if (producer.kind == Produces::kNormalized) {
      store(gate * ptx::both(weight) * load_pair(producer.up, out.dtype, 0, col, width), 0);
      continue;
    }
    const Silu<PairMath> silu(gate);
    const Pair up = load_pair(producer.up, out.dtype, row * producer.pitch, col, width);
    if (producer.kind == Produces::kSwiglu) {
      store(rounded_to(out.dtype, rounded_to(out.dtype, silu.value) * up) * ptx::both(weight), 0);
      continue;
    }
    const Pair upstream = load_pair(producer.upstream, out.dtype, row * width, col, width);
    store(gate_gradient(silu, up, upstream, weight, dots), 0);
    store(up_gradient(silu, upstream, weight), width);
  }
  if (producer.row_dots) store_row_dot(producer, row, first, real, dots);
}

// The same for SwiGLU and for all of its gradient, in whole pieces of bfloat16.
template <bool kGradient>
__global__ void __launch_bounds__(kProduceThreads) produce_vectors(const __grid_constant__ ProducedArgs args) {
  const Producer& producer = args.producer;
  const Matrix& out = args.quantize.x;
  const uint32_t index = blockIdx.x * kProduceThreads + threadIdx.x, across = pieces_in_row(producer);
  const int64_t row = index / across, col = index % across * kPiece;
  const bool real = row < out.rows && col < producer.width;
  std::conditional_t<kGradient, BothGradients, Activation> source = {};
  if (real) source.load(producer, row, col);
  uint4 first, second;
  if constexpr (kGradient) {
    source.compute(producer, row, col, real, first, second);
  } else {
    first = source.compute(producer, row, col, real);
  }
  if (!real) return;
  uint16_t* target = static_cast<uint16_t*>(out.data) + row * out.cols + col;
  word_at<uint4>(target) = first;
  if constexpr (kGradient) word_at<uint4>(target + producer.width) = second;
}

auto produce_kernel(const ProducedArgs& args, int64_t threads, const Target& target) {
  const Producer& producer = args.producer;
  const Matrix& out = args.quantize.x;
  const auto whole = [&](const void* matrix) { return aligned(matrix, 2 * (producer.pitch | producer.width), 16); };
  const bool fits = target.specialised && out.dtype == DType::kBFloat16 && threads <= INT32_MAX && whole(out.data) &&
                    whole(producer.gate) && whole(producer.up) && whole(producer.upstream);
  if (fits && producer.kind == Produces::kSwiglu) return produce_vectors<false>;
  if (fits && producer.kind == Produces::kSwigluGradient && out.cols == 2 * producer.width)
    return produce_vectors<true>;
  return produce_pieces;
}

struct PlaceArgs {
  ProducedArgs produced;
  OperandWalk<1> walk;
  AmaxTally tally;
};

MEGAFP4_INLINE void place_lines(const Producer& producer, const BlockPlace& place, const AmaxTally& tally) {
  constexpr int kSteps = kSide / kStepLines;
  const RowSpan& span = place.band.span;
  const bool in_row = place.block < blocks_in_line(place.args, false);
  // All loads start before the first store, which they could not pass.
  EncodedBlock blocks[kSteps] = {};
  uint32_t amax = 0;
  MEGAFP4_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int row = place.down + step * kStepLines;
    if (!in_row || row >= span.rows_left) continue;
    const DraftedRow record = producer.drafted_row(span.source_row + row);
    const uint2 codes = word_at<uint2>(record.codes + place.block * kBlockBytes);
    blocks[step] = {{codes.x, codes.y}, record.wide_scales[place.block]};
    if (place.block == 0) amax = *record.amax_bits > amax ? *record.amax_bits : amax;
  }
  const Destination<uint16_t> out(place);
  MEGAFP4_UNROLL
  for (int step = 0; step < kSteps; ++step) out.store(step * kStepLines, blocks[step]);
  tally.raise(place.args, false, span.group, amax);
}

__global__ void __launch_bounds__(kWalkThreads) place_blocks(const __grid_constant__ PlaceArgs args) {
  args.walk.visit(args.produced.quantize, false, blockIdx.x * kWalkThreads + threadIdx.x,
                  [&](const BlockPlace& place) { place_lines(args.produced.producer, place, args.tally); });
  __syncthreads();
  if (threadIdx.x < kWarp) args.tally.finish(args.produced.quantize);
}

}  // namespace

void produce(const ProducedArgs& args, const Target& target) {
  const int64_t threads = args.quantize.x.rows * pieces_in_row(args.producer);
  launch("produce", produce_kernel(args, threads, target), ceil_div(threads, kProduceThreads), kProduceThreads, target,
         args);
}

void place_rows(const ProducedArgs& args, const Target& target) {
  const auto walk = OperandWalk<1>::over(args.quantize, false);
  if (walk.threads == 0) return clear_amaxes(args.quantize, target);
  const PlaceArgs place = {args, walk, AmaxTally::prepared(args.quantize, target)};
  launch("place_rows", place_blocks, ceil_div(walk.threads, kWalkThreads), kWalkThreads, target, place);
}

}  // namespace megafp4::cuda
