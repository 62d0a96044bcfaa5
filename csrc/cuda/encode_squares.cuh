// The encoding kernel for bfloat16, specialised at compile time for a spec in each layout.
#pragma once

#include <type_traits>

#include "cuda/wide_block.cuh"

namespace megafp4::cuda {

// A spec but for its ceiling. The types derived from it name the kernels.
template <Rule kRule, Rounding kRounding = Rounding::kNearest, Scaling kScaling = Scaling::kTensor,
          Error kError = Error::kSquared, bool kFastMath = false, bool kTiled = false>
struct Fixed {
  // Judging candidates in float32 takes more registers than six thread blocks would leave.
  static constexpr int kBlocksAtOnce = kRule == Rule::kSearch        ? 4
                                       : kRule == Rule::kFourOverSix ? 5
                                                                     : kSquareBlocksAtOnce;
  static constexpr bool kWide = kScaling == Scaling::kPowerOfTwo;

  static MEGAFP4_HOST_DEVICE Spec spec(float ceiling) {
    return {kRule, kError, kFastMath, kTiled, kRounding, false, kScaling, ceiling};
  }
};

template <class Plain>
struct Rotated : Plain {
  static MEGAFP4_HOST_DEVICE Spec spec(float ceiling) {
    Spec rotated = Plain::spec(ceiling);
    rotated.hadamard = true;
    return rotated;
  }
};

// The specs of the fast recipe.
struct WideMax : Fixed<Rule::kMax, Rounding::kNearest, Scaling::kPowerOfTwo> {};
struct WideSearch : Fixed<Rule::kSearchFour, Rounding::kNearest, Scaling::kPowerOfTwo, Error::kInteger> {};
struct WideUnbiased : Fixed<Rule::kMax, Rounding::kUnbiasedFast, Scaling::kPowerOfTwo> {};

// For a layout that a kernel does not make.
struct Absent {};

struct EncodeSquaresStorage {
  SquareStorage squares[kSquareWarps];
  union {
    // With one tensor scale, an element's factor depends on the scale byte alone. Each thread works out one.
    float factors[2][kSquareThreads];
    MantissaTables mantissas;
  };
  uint32_t largest[2][kSquareWarps];
};

static_assert(kSquareThreads > kScaleNanByte);

template <bool kTransposed>
struct TableConvert : DeviceConvert {
  static MEGAFP4_INLINE F32 factor(U32 byte, F32, F32) {
    return shared_memory<EncodeSquaresStorage>().factors[kTransposed][byte];
  }
};

template <class Kind, bool kTransposed>
struct LayoutEncoder {
  const QuantizeArgs& args;
  const Square& square;
  const Operand& operand = kTransposed ? args.transposed : args.rowwise;
  const Spec spec = Kind::spec(operand.spec.ceiling);
  TensorScale tensor = {};

  // A barrier must follow.
  MEGAFP4_INLINE void prepare() {
    if (Kind::kWide || !operand.wanted) return;
    tensor = tensor_scale(spec, operand.amax[square.band.span.group]);
    shared_memory<EncodeSquaresStorage>().factors[kTransposed][threadIdx.x] =
        block_scale<DeviceConvert>(threadIdx.x, tensor).factor;
    // An empty group has no thread block of its own, so the first one writes every tensor scale.
    MEGAFP4_KEEP_ROLLED
    for (int group = threadIdx.x; blockIdx.x == 0 && group < args.groups.count; group += kSquareThreads) {
      operand.tensor_scale[group] = tensor_scale(spec, operand.amax[group]).decode;
    }
  }

  // This lane's block, and as its row the unsharded index of the first line of step `lane % 8`.
  MEGAFP4_INLINE NoisePlace first_places() const {
    const Placement& placement = args.placement;
    const uint32_t row = square.band.span.row_in_group, col = square.first_col;
    const uint32_t step_line = threadIdx.x % 8 * kStepLines, along = square.block * kBlock;
    return {
        noise_key(operand, args.draw), placement.first_group + square.band.span.group,
        kTransposed ? global_index(placement.cols, col + step_line) : global_index(placement.rows, row + step_line),
        (kTransposed ? global_index(placement.rows, row + along) : global_index(placement.cols, col + along)) / kBlock};
  }

  // Over the 16x16 tile, whose lines lie in 8 lanes of two steps.
  MEGAFP4_INLINE uint32_t over_tile(uint32_t halves, int first_line) const {
    PackedBlock others;
    square.read<kTransposed>(first_line ^ kStepLines, others);
    halves = ptx::larger_bfloat16x2(halves, largest_halves(others));
    MEGAFP4_UNROLL
    for (int distance = 4; distance < kWarp; distance *= 2) {
      halves = ptx::larger_bfloat16x2(halves, __shfl_xor_sync(kAllLanes, halves, distance));
    }
    return halves;
  }

  MEGAFP4_INLINE EncodedBlock encode(PackedBlock& words, float largest, const NoisePlace& place) const {
    if constexpr (Kind::kWide) {
      return encode_wide(spec, words, largest, shared_memory<EncodeSquaresStorage>().mantissas, place);
    } else {
      PairedBlock values;
      unpack(words, values);
      const BlockScale scale = choose_scale<TableConvert<kTransposed>, kEveryCandidate>(
          spec, largest, tensor,
          [&](const BlockScale& candidate, uint32_t) { return paired_error(spec, values, candidate, tensor); });
      const EncodedBlock block = {{paired_codes(spec, words, values, 0, scale.factor, place),
                                   paired_codes(spec, words, values, 1, scale.factor, place)},
                                  scale.byte};
      return largest <= tensor.finite_limit ? block : EncodedBlock{{0, 0}, kScaleNanByte};
    }
  }

  // Returns the bits of the largest magnitude that this lane met.
  MEGAFP4_INLINE uint32_t run() const {
    if (!operand.wanted || !square.exists) return 0;
    const Destination<std::conditional_t<Kind::kWide, uint16_t, uint8_t>> out(square.place(args, kTransposed));
    const bool random = spec.rounding != Rounding::kNearest;
    const NoisePlace places = random ? first_places() : NoisePlace{};
    uint32_t amax = 0;
    MEGAFP4_KEEP_ROLLED
    for (int first_line = 0; first_line < kSide; first_line += kStepLines) {
      PackedBlock words;
      square.read<kTransposed>(first_line, words);
      if (spec.hadamard) rotate(words);
      uint32_t halves = largest_halves(words);
      if (spec.tiled) halves = over_tile(halves, first_line);
      const float largest = larger_half(halves);
      amax = to_bits(larger_magnitude(from_bits(amax), largest));
      NoisePlace place = places;
      if (random) place.row = __shfl_sync(kAllLanes, places.row, first_line / kStepLines) + square.line;
      out.store(first_line, encode(words, largest, place));
    }
    return amax;
  }
};

// Encodes a square that is on its way into shared memory. The whole thread block must call it.
template <class Rowwise, class Transposed>
MEGAFP4_INLINE void encode_square(const SquareArgs& args, const Square& square) {
  constexpr bool kRows = !std::is_same_v<Rowwise, Absent>, kColumns = !std::is_same_v<Transposed, Absent>;
  using Either = std::conditional_t<kRows, Rowwise, Transposed>;
  EncodeSquaresStorage& storage = shared_memory<EncodeSquaresStorage>();
  LayoutEncoder<Either, false> rows = {args.quantize, square};
  LayoutEncoder<std::conditional_t<kColumns, Transposed, Either>, true> columns = {args.quantize, square};
  if (kRows) rows.prepare();
  if (kColumns) columns.prepare();
  if (Either::kWide) storage.mantissas.fill();
  ptx::wait_for_copies();
  __syncthreads();
  const uint32_t largest[2] = {kRows ? rows.run() : 0, kColumns ? columns.run() : 0};
  if (Either::kWide) raise_amaxes(args, square.band.span.group, largest, storage.largest);
}

template <class Rowwise, class Transposed>
__global__ void __launch_bounds__(kSquareThreads, Rowwise::kBlocksAtOnce)
    encode_squares(const __grid_constant__ SquareArgs args) {
  const Square square(args, shared_memory<EncodeSquaresStorage>().squares);
  square.load(args.quantize.x);
  encode_square<Rowwise, Transposed>(args, square);
}

template <class Kind>
bool serves(const Operand& operand) {
  if constexpr (std::is_same_v<Kind, Absent>) {
    return !operand.wanted;
  } else {
    const Spec &a = operand.spec, b = Kind::spec(a.ceiling);
    const bool judges = a.rule != Rule::kMax && a.rounding == Rounding::kNearest;
    return !operand.wanted ||
           (a.rule == b.rule && a.tiled == b.tiled && a.rounding == b.rounding && a.hadamard == b.hadamard &&
            a.scaling == b.scaling && (!judges || (a.error == b.error && a.fast_math == b.fast_math)));
  }
}

// Launches this kernel and returns true, if it serves each layout that is wanted.
template <class Rowwise, class Transposed>
bool try_squares(const QuantizeArgs& args, const Target& target) {
  if (!serves<Rowwise>(args.rowwise) || !serves<Transposed>(args.transposed)) return false;
  launch_squares("encode_squares", encode_squares<Rowwise, Transposed>, args, target, Rowwise::kWide);
  return true;
}

}  // namespace megafp4::cuda
