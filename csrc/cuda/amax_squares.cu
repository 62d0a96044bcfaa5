// The amaxes of bfloat16 for the shipped recipes: one for each group, and the rotation only in the transposed layout.
#include "cuda/paired_block.cuh"
#include "cuda/specialised.cuh"

namespace megafp4::cuda {
namespace {

struct AmaxSquaresStorage {
  SquareStorage squares[kSquareWarps];
  uint32_t largest[2][kSquareWarps];
};

// The order does not matter, so each lane reads pieces that lie side by side with its neighbours'.
MEGAFP4_INLINE float largest_element(const Square& square) {
  uint32_t halves = 0;
  MEGAFP4_UNROLL
  for (int piece = 0; piece < kSide * kSide / 8; piece += kWarp) {
    uint32_t words[4];
    load_words(square.bytes + (piece + threadIdx.x % kWarp) * 16, words);
    halves = ptx::larger_bfloat16x2(halves, largest_halves(words));
  }
  return larger_half(halves);
}

MEGAFP4_INLINE float largest_rotated(const Square& square) {
  float largest[2] = {};
  MEGAFP4_KEEP_ROLLED
  for (int first_line = 0; first_line < kSide; first_line += kStepLines) {
    PackedBlock words;
    PairedBlock values;
    square.read<true>(first_line, words);
    rotate_unscaled(words, values);
    MEGAFP4_UNROLL
    for (const Pair& pair : values) {
      largest[0] = ptx::max_keeping_nan(ptx::max_keeping_nan(largest[0], magnitude(pair.low)), magnitude(pair.high));
    }
  }
  finish_rotation<DeviceConvert>(largest, DType::kBFloat16);
  return largest[0];
}

template <bool kRotates>
__global__ void __launch_bounds__(kSquareThreads, kSquareBlocksAtOnce)
    amax_squares(const __grid_constant__ SquareArgs args) {
  AmaxSquaresStorage& storage = shared_memory<AmaxSquaresStorage>();
  const Square square(args, storage.squares);
  square.load(args.quantize.x);
  ptx::wait_for_copies();
  __syncwarp();
  uint32_t largest[2] = {};
  if (square.exists) {
    largest[0] = to_bits(largest_element(square));
    largest[1] = kRotates ? to_bits(largest_rotated(square)) : largest[0];
  }
  raise_amaxes(args, square.band.span.group, largest, storage.largest);
}

}  // namespace

bool try_amax_specialised(const QuantizeArgs& args, const Target& target) {
  const Operand &rowwise = args.rowwise, &transposed = args.transposed;
  const auto per_row = [](const Operand& operand) { return operand.wanted && operand.spec.scaling == Scaling::kRow; };
  if (!fits_squares(args, target) || per_row(rowwise) || per_row(transposed)) return false;
  if (rowwise.wanted && rowwise.spec.hadamard) return false;
  const bool rotates = transposed.wanted && transposed.spec.hadamard;
  launch_squares("amax_squares", rotates ? amax_squares<true> : amax_squares<false>, args, target, true);
  return true;
}

}  // namespace megafp4::cuda
