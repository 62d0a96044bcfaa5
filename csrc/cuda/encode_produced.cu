// The fast recipe's kernels for a Producer in bfloat16. A warp computes its square into shared memory, where the other
// specialised kernels would load it, and goes on as they do.
#include "cuda/encode_squares.cuh"
#include "cuda/specialised.cuh"
#include "cuda/swiglu.cuh"

namespace megafp4::cuda {
namespace {

static_assert(kSide == kDotCols, "the lanes of a square's row share a row dot");

using Piece = uint32_t[kPiece / 2];

MEGAFP4_INLINE void load_piece(const void* matrix, int64_t index, Piece& piece) {
  load_words(static_cast<const uint16_t*>(matrix) + index, piece);
}

MEGAFP4_INLINE Pair unpacked(uint32_t word) { return {low_bfloat16(word), high_bfloat16(word)}; }
MEGAFP4_INLINE uint32_t packed(Pair pair) { return ptx::to_bfloat16x2(pair.low, pair.high); }

// Each of these three loads what one piece needs, and then computes it. One that has loaded nothing gives zeros.
// kBatch pieces are loaded before the first is computed, as many as the registers allow.
struct Activation {
  static constexpr int kBatch = 4;

  Piece gate, up;
  float weight;

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    load_piece(producer.gate, row * producer.pitch + col, gate);
    load_piece(producer.up, row * producer.pitch + col, up);
    if (producer.row_weights) weight = producer.row_weights[row];
  }

  MEGAFP4_INLINE uint4 compute(const Producer& producer, int64_t, int64_t, bool) const {
    Piece out;
    MEGAFP4_UNROLL
    for (int i = 0; i < 4; ++i)
      out[i] = ptx::multiply_bfloat16x2(packed(Silu<PairMath>(unpacked(gate[i])).value), up[i]);
    if (producer.row_weights) {
      MEGAFP4_UNROLL
      for (uint32_t& word : out) word = packed(unpacked(word) * ptx::both(weight));
    }
    return {out[0], out[1], out[2], out[3]};
  }
};

struct ActivationGradient {
  static constexpr int kBatch = 2;

  Piece gate, up, upstream;
  float weight;

  static MEGAFP4_INLINE bool is_of_gate(const Producer& producer, int64_t col) {
    return producer.first_col + col < producer.width;
  }

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    const bool of_gate = is_of_gate(producer, col);
    col += producer.first_col - (of_gate ? 0 : producer.width);
    load_piece(producer.gate, row * producer.pitch + col, gate);
    load_piece(producer.upstream, row * producer.width + col, upstream);
    if (of_gate) load_piece(producer.up, row * producer.pitch + col, up);
    weight = producer.row_weights ? producer.row_weights[row] : 1.0f;
  }

  MEGAFP4_INLINE uint4 compute(const Producer& producer, int64_t row, int64_t col, bool real) const {
    const bool of_gate = is_of_gate(producer, col);
    Piece out;
    Pair dots = {};
    if (of_gate) {
      MEGAFP4_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Silu<PairMath> silu(unpacked(gate[i]));
        out[i] = packed(gate_gradient(silu, unpacked(up[i]), unpacked(upstream[i]), weight, dots));
      }
    } else {
      MEGAFP4_UNROLL
      for (int i = 0; i < 4; ++i) {
        out[i] = packed(up_gradient(Silu<PairMath>(unpacked(gate[i])), unpacked(upstream[i]), weight));
      }
    }
    if (producer.row_dots && is_of_gate(producer, col & -kSide))
      store_row_dot(producer, row, col, real && of_gate, dots);
    return {out[0], out[1], out[2], out[3]};
  }
};

struct Decoded {
  static constexpr int kBatch = 8;

  uint32_t codes, wide_scale;

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    const DraftedRow record = producer.drafted_row(row);
    codes = word_at<uint32_t>(record.codes + (col >> 1));
    wide_scale = record.wide_scales[col >> 4];
  }

  MEGAFP4_INLINE uint4 compute(const Producer&, int64_t, int64_t, bool) const {
    return decode_in_order(codes, packed(ptx::both(wide_value(wide_scale))));
  }
};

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

struct ProducedSquareArgs {
  SquareArgs squares;
  Producer producer;
};

template <class Source, class Rowwise, class Transposed>
__global__ void __launch_bounds__(kSquareThreads, kSquareBlocksAtOnce)
    encode_produced_squares(const __grid_constant__ ProducedSquareArgs args) {
  const Square square(args.squares, shared_memory<EncodeSquaresStorage>().squares);
  fill<Source>(square, args.producer, args.squares.quantize.x.cols);
  encode_square<Rowwise, Transposed>(args.squares.quantize, square);
}

template <class Source, class Rowwise, class Transposed>
bool try_produced(const ProducedArgs& args, const Target& target) {
  if (!serves<Rowwise>(args.quantize.rowwise) || !serves<Transposed>(args.quantize.transposed)) return false;
  const SquareArgs squares = SquareArgs::over(args.quantize);
  clear_amaxes(args.quantize, target);
  launch("encode_produced", encode_produced_squares<Source, Rowwise, Transposed>, squares.thread_blocks(),
         kSquareThreads, target, ProducedSquareArgs{squares, args.producer});
  return true;
}

bool try_any(const ProducedArgs& args, const Target& target) {
  switch (args.producer.kind) {
    case Produces::kSwiglu:
      return try_produced<Activation, WideSearch, Rotated<WideMax>>(args, target);
    case Produces::kSwigluGradient:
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
