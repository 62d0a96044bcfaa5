// The fast recipe's kernels for a Producer in bfloat16. A warp computes its square into shared memory, where the other
// specialised kernels would load it, and goes on as they do.
#include "cuda/encode_squares.cuh"
#include "cuda/pieces.cuh"
#include "cuda/specialised.cuh"

namespace megafp4::cuda {
namespace {

static_assert(kSide == kDotCols, "the lanes of a square's row share a row dot");

template <class Source>
MEGAFP4_INLINE void fill(const Square& square, const Producer& producer, int64_t cols) {
  constexpr int kRowsAtOnce = kWarp / kDotLanes;
  if (!square.exists) return;
  const int piece = threadIdx.x % kDotLanes;
  const int64_t col = square.first_col + kPiece * piece, top = square.band.span.source_row;
  const int real_rows = col < cols ? static_cast<int>(smaller(square.band.span.rows_left, kSide)) : 0;
  MEGAFP4_KEEP_ROLLED
  for (int batch = 0; batch < kSide; batch += Source::kBatch * kRowsAtOnce) {
    const int first = batch + threadIdx.x % kWarp / kDotLanes;
    Source sources[Source::kBatch] = {};
    MEGAFP4_UNROLL
    for (int i = 0; i < Source::kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      if (row < real_rows) sources[i].load(producer, top + row, col);
    }
    MEGAFP4_UNROLL
    for (int i = 0; i < Source::kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      word_at<uint4>(square.bytes + Square::offset(row, piece)) =
          sources[i].compute(producer, top + row, col, row < real_rows);
    }
  }
}

// Warps 0 and 1 take two squares of the gate's gradient, and warps 2 and 3 the same two of up's.
constexpr int kSquarePairs = kSquareWarps / 2;

MEGAFP4_INLINE int64_t paired_col(const SquareArgs& args) {
  return static_cast<int64_t>(blockIdx.x % args.across * kSquarePairs + threadIdx.x / kWarp % kSquarePairs) * kSide;
}

// Each warp of a pair fills half of the rows of both their squares.
MEGAFP4_INLINE void fill_pair(const SquareArgs& args, const RowSpan& span, const Producer& producer) {
  constexpr int kRowsAtOnce = kWarp / kDotLanes, kBatch = BothGradients::kBatch;
  const int piece = threadIdx.x % kDotLanes, warp = threadIdx.x / kWarp;
  SquareStorage* squares = shared_memory<EncodeSquaresStorage>().squares + warp % kSquarePairs;
  const int64_t col = paired_col(args) + kPiece * piece;
  const int real_rows = static_cast<int>(smaller(span.rows_left, kSide));
  MEGAFP4_KEEP_ROLLED
  for (int batch = 0; batch < kSide / 2; batch += kBatch * kRowsAtOnce) {
    const int first = warp / kSquarePairs * (kSide / 2) + batch + threadIdx.x % kWarp / kDotLanes;
    BothGradients sources[kBatch] = {};
    MEGAFP4_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      if (row < real_rows) sources[i].load(producer, span.source_row + row, col);
    }
    MEGAFP4_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsAtOnce, at = Square::offset(row, piece);
      sources[i].compute(producer, span.source_row + row, col, row < real_rows, word_at<uint4>(squares[0].bytes + at),
                         word_at<uint4>(squares[kSquarePairs].bytes + at));
    }
  }
}

struct ProducedSquareArgs {
  SquareArgs squares;
  Producer producer;
};

template <class Source, class Rowwise, class Transposed>
__global__ void __launch_bounds__(kSquareThreads, kSquareBlocksAtOnce)
    encode_produced_squares(const __grid_constant__ ProducedSquareArgs args) {
  Square square(args.squares, shared_memory<EncodeSquaresStorage>().squares);
  if constexpr (std::is_same_v<Source, BothGradients>) {
    square.first_col = paired_col(args.squares) + threadIdx.x / kWarp / kSquarePairs * args.producer.width;
    fill_pair(args.squares, square.band.span, args.producer);
  } else {
    fill<Source>(square, args.producer, args.squares.quantize.x.cols);
  }
  encode_square<Rowwise, Transposed>(args.squares, square);
}

template <class Source, class Rowwise, class Transposed>
bool try_produced(const ProducedArgs& args, const Target& target) {
  if (!serves<Rowwise>(args.quantize.rowwise) || !serves<Transposed>(args.quantize.transposed)) return false;
  const SquareArgs squares = SquareArgs::over(args.quantize, AmaxTally::prepared(args.quantize, target));
  launch("encode_produced", encode_produced_squares<Source, Rowwise, Transposed>, squares.thread_blocks(),
         kSquareThreads, target, ProducedSquareArgs{squares, args.producer});
  return true;
}

bool try_any(const ProducedArgs& args, const Target& target) {
  switch (args.producer.kind) {
    case Produces::kSwiglu:
      return try_produced<Activation, WideSearch, Rotated<WideMax>>(args, target);
    case Produces::kNormalized:
      return try_produced<Normalized, WideSearch, Rotated<WideMax>>(args, target);
    case Produces::kSwigluGradient:
      if (args.quantize.x.cols == 2 * args.producer.width && args.producer.width % (kSquarePairs * kSide) == 0) {
        return try_produced<BothGradients, WideUnbiased, Rotated<WideUnbiased>>(args, target);
      }
      return try_produced<ActivationGradient, WideUnbiased, Rotated<WideUnbiased>>(args, target);
    default:
      return try_produced<Decoded, Absent, Rotated<WideMax>>(args, target) ||
             try_produced<Decoded, Absent, Rotated<WideUnbiased>>(args, target);
  }
}

}  // namespace

void encode_produced(const ProducedArgs& args, const Target& target) {
  if (!fits_squares(args.quantize, target) || !try_any(args, target)) {
    throw std::invalid_argument("no kernel both computes and quantizes this matrix");
  }
}

}  // namespace megafp4::cuda
