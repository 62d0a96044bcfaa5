#include "core/block.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

// One operand, with what every block of it needs.
struct Encoder {
  const Operand& operand;
  const Spec spec;
  const Placement& placement;
  const uint64_t key;
  const int64_t rows;
  const int64_t row_blocks;

  Encoder(const QuantizeArgs& args, bool transposed)
      : operand(transposed ? args.transposed : args.rowwise),
        spec(operand.spec),
        placement(args.placement),
        key(noise_key(operand, args.draw)),
        rows(transposed ? args.x.cols : args.groups.padded_rows),
        row_blocks(ceil_div(transposed ? args.groups.padded_rows : args.x.cols, kBlock)) {}

  TensorScale scale_at(int64_t index) const {
    return tensor_scale(spec, splat(spec.scaling == Scaling::kNone ? 0.0f : operand.amax[index]));
  }

  // Lane l stands at (row_in_group + row, col + l * col_step) of the input.
  MEGAFP4_INLINE NoisePlace place(const RowSpan& span, int row, int64_t col, uint32_t col_step, bool transposed) const {
    if (spec.rounding == Rounding::kNearest) return {0, 0, U32{}, U32{}};
    U32 cols = lane_indices() * col_step + static_cast<uint32_t>(col);
    if (placement.cols.segment) {
      for (int lane = 0; lane < kLanes; ++lane) cols[lane] = global_index(placement.cols, cols[lane]);
    } else {
      cols += placement.cols.offset;
    }
    const U32 rows = splat_bits(global_index(placement.rows, static_cast<uint32_t>(span.row_in_group + row)));
    return {key, placement.first_group + span.group, transposed ? cols : rows, (transposed ? rows : cols) / kBlock};
  }

  // Lane l goes to block first + l * step of the output.
  MEGAFP4_INLINE void store(const EncodedBlock& block, int64_t first, int64_t step, int64_t lanes) const {
    uint8_t *codes = operand.codes + first * kBlockBytes, *scales = operand.scales + first;
#ifdef MEGAFP4_AVX2
    if (step == 1 && lanes >= kLanes) {
      const __m256i first_words = _mm256_permute4x64_epi64((__m256i)block.codes[0], 0xd8);
      const __m256i second_words = _mm256_permute4x64_epi64((__m256i)block.codes[1], 0xd8);
      const __m256i low = _mm256_unpacklo_epi32(first_words, second_words);
      const __m256i high = _mm256_unpackhi_epi32(first_words, second_words);
      memcpy(codes, &low, sizeof low);
      memcpy(codes + sizeof low, &high, sizeof high);
      const __m256i bytes = (__m256i)block.scale;
      const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
      _mm_storel_epi64(reinterpret_cast<__m128i*>(scales), _mm_packus_epi16(shorts, shorts));
      return;
    }
#endif
    for (int lane = 0; lane < smaller(lanes, kLanes); ++lane) {
      const uint32_t words[2] = {block.codes[0][lane], block.codes[1][lane]};
      memcpy(codes + lane * step * kBlockBytes, words, kBlockBytes);
      scales[lane * step] = static_cast<uint8_t>(block.scale[lane]);
    }
  }
};

// One copy of the unrolled arithmetic serves every layout and input type.
__attribute__((noinline)) EncodedBlock quantize_lanes(const Spec& spec, const F32 (&values)[kBlock],
                                                      const TensorScale& tensor, const NoisePlace& place) {
  return quantize_block(spec, values, largest_magnitude(values), tensor, place);
}

template <DType kType>
void encode_rows(const Task<kType>& task, const Encoder& out) {
  for (const Panel<kType>& panel : task) {
    for (int row = 0; row < smaller(kBlock, out.rows - panel.padded_row); ++row) {
      const int64_t out_row = panel.padded_row + row;
      const TensorScale tensor = out.scale_at(out.spec.scaling == Scaling::kRow ? out_row : panel.span.group);
      for (int64_t col = task.first_col; col < task.end_col; col += kUnitCols) {
        F32 values[kBlock];
        panel.load_row(row, col, out.spec.hadamard, values);
        out.store(quantize_lanes(out.spec, values, tensor, out.place(panel.span, row, col, kBlock, false)),
                  out_row * out.row_blocks + col / kBlock, 1, out.row_blocks - col / kBlock);
      }
    }
  }
}

template <DType kType>
void encode_columns(const Task<kType>& task, const Encoder& out) {
  typename Panel<kType>::Unit unit;
  for (int64_t unit_col = task.first_col; unit_col < task.end_col; unit_col += kUnitCols) {
    for (const Panel<kType>& panel : task) {
      panel.copy_unit(unit_col, unit);
      TensorScale tensor = out.scale_at(panel.span.group);
      for (int64_t col = unit_col; col < smaller(unit_col + kUnitCols, task.end_col); col += kLanes) {
        if (out.spec.scaling == Scaling::kRow) {
          F32 amax{};
          memcpy(&amax, out.operand.amax + panel.span.group * out.rows + col, smaller(kLanes, out.rows - col) * 4);
          tensor = tensor_scale(out.spec, amax);
        }
        F32 values[kBlock];
        panel.load_columns(unit, static_cast<int>(col - unit_col), out.spec.hadamard, values);
        out.store(quantize_lanes(out.spec, values, tensor, out.place(panel.span, 0, col, 1, true)),
                  col * out.row_blocks + panel.padded_row / kBlock, out.row_blocks, out.rows - col);
      }
    }
  }
}

// Each lane holds one 16x16 tile.
using Tiles = F32[kBlock][kBlock];
using EncodedTiles = EncodedBlock[kBlock];

void quantize_tiles(const Encoder& out, const Tiles& tiles, const TensorScale& tensor, const RowSpan& span, int64_t col,
                    bool transposed, EncodedTiles& encoded) {
  F32 largest{};
  for (const auto& row : tiles) largest = larger_magnitude(largest, largest_magnitude(row));
  const BlockScale scale = choose_scale<SoftwareConvert>(out.spec, largest, tensor, [&](const BlockScale& candidate) {
    F32 errors[kBlock];
    for (int row = 0; row < kBlock; ++row) {
      errors[row] = block_error<SoftwareConvert>(out.spec, tiles[row], candidate, tensor);
    }
    for (int half = kBlock / 2; half > 0; half /= 2) {
      for (int row = 0; row < half; ++row) errors[row] += errors[row + half];
    }
    return errors[0];
  });
  for (int row = 0; row < kBlock; ++row) {
    const NoisePlace place =
        transposed ? out.place(span, 0, col + row, kBlock, true) : out.place(span, row, col, kBlock, false);
    encoded[row] = encode_block<SoftwareConvert>(out.spec, tiles[row], largest, scale, tensor, place);
  }
}

// Transposes the 16x16 nibbles of each tile, by swapping ever smaller off-diagonal squares.
void transpose_codes(EncodedTiles& rows) {
  for (int row = 0; row < 8; ++row) {
    const U32 upper_right = rows[row].codes[1];
    rows[row].codes[1] = rows[row + 8].codes[0];
    rows[row + 8].codes[0] = upper_right;
  }
  uint32_t left = 0x0000ffff;
  for (int size = 4; size > 0; size /= 2, left ^= left << (4 * size)) {
    for (int row = 0; row < kBlock; ++row) {
      if (row & size) continue;
      for (int half = 0; half < 2; ++half) {
        U32 &upper = rows[row].codes[half], &lower = rows[row + size].codes[half];
        const U32 changed = ((upper >> (4 * size)) ^ lower) & left;
        lower ^= changed;
        upper ^= changed << (4 * size);
      }
    }
  }
}

template <DType kType>
void encode_tiles(const Task<kType>& task, const Encoder& out, bool transposed) {
  // Without the rotation both layouts hold the same tile, so it is quantized as it lies and its codes are turned.
  const bool turn_values = transposed && out.spec.hadamard;
  for (int64_t col = task.first_col; col < task.end_col; col += kUnitCols) {
    for (const Panel<kType>& panel : task) {
      Tiles tiles, turned;
      for (int row = 0; row < kBlock; ++row) panel.load_row(row, col, out.spec.hadamard && !transposed, tiles[row]);
      for (int row = 0; turn_values && row < kBlock; ++row) {
        for (int i = 0; i < kBlock; ++i) turned[row][i] = tiles[i][row];
        rotate(turned[row], kType);
      }
      EncodedTiles encoded;
      quantize_tiles(out, turn_values ? turned : tiles, out.scale_at(panel.span.group), panel.span, col, turn_values,
                     encoded);
      if (transposed && !turn_values) transpose_codes(encoded);
      for (int row = 0; row < kBlock; ++row) {
        if (transposed) {
          out.store(encoded[row], (col + row) * out.row_blocks + panel.padded_row / kBlock, kBlock * out.row_blocks,
                    ceil_div(out.rows - col - row, kBlock));
        } else if (panel.padded_row + row < out.rows) {
          out.store(encoded[row], (panel.padded_row + row) * out.row_blocks + col / kBlock, 1,
                    out.row_blocks - col / kBlock);
        }
      }
    }
  }
}

}  // namespace

void encode(const QuantizeArgs& args, int threads) {
  const Encoder rows(args, false), columns(args, true);
  for (int64_t i = 0; i < scale_count(args, false); ++i) args.rowwise.tensor_scale[i] = rows.scale_at(i).decode[0];
  for (int64_t i = 0; i < scale_count(args, true); ++i) args.transposed.tensor_scale[i] = columns.scale_at(i).decode[0];
  for_each_task(args, threads, [&](const auto& task) {
    if (args.rowwise.wanted) rows.spec.tiled ? encode_tiles(task, rows, false) : encode_rows(task, rows);
    if (args.transposed.wanted) columns.spec.tiled ? encode_tiles(task, columns, true) : encode_columns(task, columns);
  });
}

}  // namespace megafp4::MEGAFP4_ISA
