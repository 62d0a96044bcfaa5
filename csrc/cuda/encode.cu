// Any spec, both layouts and any number of groups, in one pass over the input.
#include "cuda/destination.cuh"
#include "cuda/specialised.cuh"
#include "cuda/tile.cuh"

namespace megafp4::cuda {
namespace {

static_assert(kTileRows == kAtomRows, "the tiles must cover the padding of swizzled scales");

struct EncodeStorage {
  InputTile input;
  TensorScale panel_scales[2][kTilePanels];
};

MEGAFP4_INLINE TensorScale scale_at(const Operand& operand, int64_t index) {
  if (operand.spec.power_of_two()) return unit_scale(operand.spec);
  return tensor_scale(operand.spec, operand.spec.scaling == Scaling::kNone || index < 0 ? 0.0f : operand.amax[index]);
}

// Transposes the 16x16 nibbles that 16 lanes hold, by swapping ever smaller off-diagonal squares.
MEGAFP4_INLINE void transpose_codes(uint32_t (&codes)[2]) {
  const bool bottom = threadIdx.x & 8;
  const uint32_t received = __shfl_xor_sync(kAllLanes, bottom ? codes[0] : codes[1], 8);
  codes[0] = bottom ? received : codes[0];
  codes[1] = bottom ? codes[1] : received;
  uint32_t left = 0x0000ffff;
  MEGAFP4_UNROLL
  for (int size = 4; size > 0; size /= 2) {
    MEGAFP4_UNROLL
    for (uint32_t& word : codes) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, word, size);
      word = threadIdx.x & size ? (word & ~left) | (other >> (4 * size) & left)
                                : (word & left) | (other & left) << (4 * size);
    }
    left ^= left << (2 * size);
  }
}

MEGAFP4_INLINE EncodedBlock encode_one(const QuantizeArgs& args, const EncodeStorage& storage, const TileReader& reader,
                                       bool transposed, int line, int block) {
  const Operand& operand = transposed ? args.transposed : args.rowwise;
  const Spec& spec = operand.spec;
  // Without the rotation both layouts hold the same 16x16 tile, so it is quantized by rows and its codes are turned.
  const bool turn_codes = transposed && spec.tiled && !spec.hadamard, column = transposed && !turn_codes;
  const int read_line = turn_codes ? block * kBlock + line % kBlock : line;
  const int read_block = turn_codes ? line / kBlock : block;
  const int panel = transposed ? block : line / kBlock;
  float values[kBlock];
  reader.read(read_line, read_block, column, spec.hadamard, values);

  NoisePlace place = {};
  if (spec.rounding != Rounding::kNearest) {
    const RowSpan& span = storage.input.spans[panel];
    const uint32_t row = global_index(args.placement.rows, span.row_in_group + (column ? 0 : read_line % kBlock));
    const uint32_t col =
        global_index(args.placement.cols, reader.first_col + (column ? read_line : read_block * kBlock));
    place = {noise_key(operand, args.draw), args.placement.first_group + span.group, column ? col : row,
             (column ? row : col) / kBlock};
  }
  const TensorScale tensor = spec.scaling == Scaling::kRow
                                 ? scale_at(operand, reader.line_amax_index(args, line, panel, transposed))
                                 : storage.panel_scales[transposed][panel];
  float largest = block_largest(values);
  if (spec.tiled) largest = square_largest(largest);
  const float normalizer = spec.power_of_two() ? normalize(largest) : 1.0f;
  MEGAFP4_UNROLL
  for (float& value : values) value *= normalizer;
  const BlockScale scale =
      choose_scale<DeviceConvert>(spec, largest, tensor, [&](const BlockScale& candidate, uint32_t first) {
        const float error = block_error<DeviceConvert>(spec, values, candidate, first, tensor);
        return spec.tiled ? over_square(error, [](float a, float b) { return a + b; }) : error;
      });
  EncodedBlock encoded = encode_block<DeviceConvert>(spec, values, largest, scale, tensor, place);
  if (spec.power_of_two()) encoded.scale = widen(encoded.scale, normalizer, scale_noise(spec, place));
  if (turn_codes) transpose_codes(encoded.codes);
  return encoded;
}

MEGAFP4_INLINE void store(const QuantizeArgs& args, const TileReader& reader, bool transposed, int line, int block,
                          const EncodedBlock& encoded) {
  const int panel = transposed ? block : line / kBlock, down = transposed ? 0 : line % kBlock;
  const Band band(reader.first_row + panel * kBlock, reader.tile.spans[panel]);
  const int64_t col = reader.first_col + (transposed ? line : block * kBlock);
  const BlockPlace place(args, transposed, band, down, col);
  if (place.operand.spec.power_of_two()) return Destination<uint16_t>(place).store(0, encoded);
  Destination<uint8_t>(place).store(0, encoded);
  // A float32 tile is half an atom wide, so the last one may have to clear the other half.
  if (transposed && reader.cols < kAtomRows && reader.first_col + reader.cols >= args.x.cols) {
    if (uint8_t* beyond = BlockPlace(args, true, band, 0, col + reader.cols).swizzled().first) *beyond = 0;
  }
}

__global__ void __launch_bounds__(kTileThreads, 2) encode_tiles(const __grid_constant__ QuantizeArgs args) {
  EncodeStorage& storage = shared_memory<EncodeStorage>();
  const TileReader reader(args, storage.input);
  for (int transposed = 0; transposed < 2; ++transposed) {
    const Operand& operand = transposed ? args.transposed : args.rowwise;
    const int64_t stride = static_cast<int64_t>(gridDim.x) * kTileThreads;
    for (int64_t i = static_cast<int64_t>(blockIdx.x) * kTileThreads + threadIdx.x; i < scale_count(args, transposed);
         i += stride) {
      if (!operand.spec.power_of_two()) operand.tensor_scale[i] = scale_at(operand, i).decode;
    }
    if (operand.wanted && operand.spec.scaling != Scaling::kRow && threadIdx.x < kTilePanels) {
      storage.panel_scales[transposed][threadIdx.x] = scale_at(operand, storage.input.spans[threadIdx.x].group);
    }
  }
  __syncthreads();

  // The loops stay rolled, so that the block arithmetic is compiled once.
  MEGAFP4_KEEP_ROLLED
  for (int transposed = 0; transposed < 2; ++transposed) {
    if (!(transposed ? args.transposed : args.rowwise).wanted) continue;
    MEGAFP4_KEEP_ROLLED
    for (int index = threadIdx.x; index < reader.pair_count(); index += kTileThreads) {
      const BlockPair pair = reader.pair(index, transposed);
      MEGAFP4_KEEP_ROLLED
      for (int block = pair.first_block; block < pair.first_block + 2; ++block) {
        store(args, reader, transposed, pair.line, block,
              encode_one(args, storage, reader, transposed, pair.line, block));
      }
    }
  }
}

}  // namespace

void encode(const QuantizeArgs& args, const Target& target) {
  const bool drafts = (args.rowwise.wanted ? args.rowwise : args.transposed).spec.power_of_two();
  if (drafts ? try_draft_specialised(args, target) : try_encode_specialised(args, target)) return;
  require_general(target);
  if (drafts) amax(args, target);
  // An empty tensor still has tensor scales to write.
  launch("encode", encode_tiles, larger(tile_count(args), 1), kTileThreads, target, args);
}

}  // namespace megafp4::cuda
