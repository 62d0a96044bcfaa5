// The amaxes of any spec.
#include "cuda/amax_tally.cuh"
#include "cuda/specialised.cuh"
#include "cuda/tile.cuh"

namespace megafp4::cuda {
namespace {

struct AmaxStorage {
  InputTile input;
  uint32_t panel_largest[2][kTilePanels];
};

// Magnitudes order as unsigned integers, with NaN on top.
MEGAFP4_INLINE void raise_to(float* amax, uint32_t bits) {
  if (bits) atomicMax(reinterpret_cast<uint32_t*>(amax), bits);
}

__global__ void __launch_bounds__(kTileThreads) amax_tiles(const __grid_constant__ QuantizeArgs args) {
  AmaxStorage& storage = shared_memory<AmaxStorage>();
  const int own_layout = threadIdx.x / kTilePanels, own_panel = threadIdx.x % kTilePanels;
  if (own_layout < 2) storage.panel_largest[own_layout][own_panel] = 0;
  const TileReader reader(args, storage.input);

  for (int transposed = 0; transposed < 2; ++transposed) {
    const Operand& operand = transposed ? args.transposed : args.rowwise;
    if (!operand.wanted) continue;
    const bool per_row = operand.spec.scaling == Scaling::kRow;
    // Rows are cheaper to read, and without the rotation they have the same largest value.
    const bool columns = transposed && (operand.spec.hadamard || per_row);
    for (int index = threadIdx.x; index < 2 * reader.pair_count(); index += kTileThreads) {
      const int second = index >= reader.pair_count();
      const BlockPair pair = reader.pair(index - second * reader.pair_count(), columns);
      const int block = pair.first_block + second, panel = columns ? block : pair.line / kBlock;
      float values[kBlock];
      reader.read(pair.line, block, columns, operand.spec.hadamard, values);
      const float largest = block_largest(values);
      if (per_row) {
        const int64_t slot = reader.line_amax_index(args, pair.line, panel, transposed);
        if (slot >= 0) raise_to(operand.amax + slot, to_bits(largest));
      } else {
        const uint32_t bits = to_bits(square_largest(largest));
        if (threadIdx.x % kBlock == 0) atomicMax(&storage.panel_largest[transposed][panel], bits);
      }
    }
  }
  __syncthreads();

  if (own_layout >= 2) return;
  const Operand& operand = own_layout ? args.transposed : args.rowwise;
  const RowSpan* spans = storage.input.spans;
  const int group = spans[own_panel].group;
  if (!operand.wanted || (own_panel > 0 && spans[own_panel - 1].group == group)) return;
  // One atomic for each group in the tile, since all tiles of a group meet at one address.
  uint32_t largest = 0;
  for (int panel = own_panel; panel < kTilePanels && spans[panel].group == group; ++panel) {
    const uint32_t bits = storage.panel_largest[own_layout][panel];
    largest = bits > largest ? bits : largest;
  }
  if (operand.spec.scaling != Scaling::kRow) raise_to(operand.amax + group, largest);
}

}  // namespace

void clear_amaxes(const QuantizeArgs& args, const Target& target) {
  const auto clear = [&](float* values, int64_t count) {
    if (count) check(cudaMemsetAsync(values, 0, count * sizeof(float), stream_of(target)), "clearing the amax");
  };
  clear(args.rowwise.amax, scale_count(args, false));
  clear(args.transposed.amax, scale_count(args, true));
}

void amax(const QuantizeArgs& args, const Target& target) {
  if (try_amax_specialised(args, target)) return;
  require_general(target);
  clear_amaxes(args, target);
  launch("amax", amax_tiles, tile_count(args), kTileThreads, target, args);
}

}  // namespace megafp4::cuda
