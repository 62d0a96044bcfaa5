#include <algorithm>

#include "core/block.h"
#include "cpu/amax.h"
#include "cpu/batch.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/panels.h"
#include "cpu/screening.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

MEGAFP4_INLINE U32 global_indices(const Axis& axis, U32 indices) {
  if (!axis.segment) return indices + axis.offset;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = global_index(axis, indices[lane]);
  return indices;
}

MEGAFP4_INLINE U32 columns_from(int64_t first, uint32_t step) {
  return lane_indices() * step + static_cast<uint32_t>(first);
}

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
    if (spec.power_of_two()) return unit_scale(spec);
    return tensor_scale(spec, splat(spec.scaling == Scaling::kNone ? 0.0f : operand.amax[index]));
  }

  void start(int64_t scale_count) const {
    if (operand.wanted) prefer_huge_pages(operand.codes, rows * row_blocks * kBlockBytes);
    if (spec.power_of_two()) {
      std::fill_n(operand.amax, scale_count, 0.0f);
    } else {
      for (int64_t i = 0; i < scale_count; ++i) operand.tensor_scale[i] = scale_at(i).decode[0];
    }
  }

  // With a power-of-two tensor scale the amax is an output. This hands over what `largest` has gathered.
  void record_amax(int group, F32& largest) const {
    if (spec.power_of_two()) raise_to(operand.amax + group, largest_lane(largest));
    largest = F32{};
  }

  // Lane l stands at (row_in_group + rows[l], cols[l]) of the input.
  MEGAFP4_INLINE NoisePlace place(const RowSpan& span, U32 rows, U32 cols, bool transposed) const {
    if (spec.rounding == Rounding::kNearest) return {0, 0, U32{}, U32{}};
    rows = global_indices(placement.rows, rows + static_cast<uint32_t>(span.row_in_group));
    cols = global_indices(placement.cols, cols);
    return {key, placement.first_group + span.group, transposed ? cols : rows, (transposed ? rows : cols) / kBlock};
  }

  // Lane l goes to block first + l * step of the output.
  MEGAFP4_INLINE void store(const EncodedBlock& block, int64_t first, int64_t step, int64_t lanes) const {
    uint8_t* codes = operand.codes + first * kBlockBytes;
    if (step == 1 && lanes >= kLanes) {
      store_interleaved(block.codes[0], block.codes[1], codes);
      spec.power_of_two() ? store_shorts(block.scale, operand.wide_scales + first)
                          : store_bytes(block.scale, operand.scales + first);
      return;
    }
    for (int lane = 0; lane < smaller(lanes, kLanes); ++lane) {
      const uint32_t words[2] = {block.codes[0][lane], block.codes[1][lane]};
      memcpy(codes + lane * step * kBlockBytes, words, kBlockBytes);
      if (spec.power_of_two()) {
        operand.wide_scales[first + lane * step] = static_cast<uint16_t>(block.scale[lane]);
      } else {
        operand.scales[first + lane * step] = static_cast<uint8_t>(block.scale[lane]);
      }
    }
  }

  // The same for a task's panels, whose blocks are neighbours in a transposed operand: a lane writes a cache line.
  void store_panels(const EncodedBlock (&blocks)[kTaskPanels], int count, int64_t first, int64_t step,
                    int64_t lanes) const {
    if (count < kTaskPanels || lanes < kLanes) {
      for (int panel = 0; panel < count; ++panel) store(blocks[panel], first + panel, step, lanes);
      return;
    }
    U32 words[2 * kTaskPanels];
    MEGAFP4_UNROLL
    for (int panel = 0; panel < kTaskPanels; ++panel) {
      words[2 * panel] = blocks[panel].codes[0];
      words[2 * panel + 1] = blocks[panel].codes[1];
    }
    for (int lane = 0; lane < kLanes; lane += 4) {
      for (int word = 0; word < 2 * kTaskPanels; word += kLanes) {
        U32 lines[4];
        load_transposed(reinterpret_cast<const uint8_t*>(words + word) + 4 * lane, sizeof(U32), lines);
        MEGAFP4_UNROLL
        for (int i = 0; i < 4; ++i) {
          copy_vector(&lines[i], operand.codes + (first + (lane + i) * step) * kBlockBytes + 4 * word);
        }
      }
    }
    spec.power_of_two() ? store_panel_scales(blocks, operand.wide_scales + first, step)
                        : store_panel_scales(blocks, operand.scales + first, step);
  }

  // Fetches where store_panels will write, for one panel's share of a vector's lines.
  MEGAFP4_INLINE void prefetch_lines(int64_t first_line, int64_t block) const {
    for (int64_t line = first_line; line < smaller(first_line + ceil_div(kLanes, kTaskPanels), rows); ++line) {
      const int64_t index = line * row_blocks + block;
      __builtin_prefetch(operand.codes + index * kBlockBytes, 0, 2);
      __builtin_prefetch(spec.power_of_two() ? static_cast<void*>(operand.wide_scales + index) : operand.scales + index,
                         0, 2);
    }
  }

  template <class Scale>
  static MEGAFP4_INLINE void store_panel_scales(const EncodedBlock (&blocks)[kTaskPanels], Scale* out, int64_t step) {
    constexpr int kPerWord = 4 / sizeof(Scale);
    MEGAFP4_UNROLL
    for (int first = 0; first < kTaskPanels; first += 2 * kPerWord) {
      U32 words[2] = {};
      MEGAFP4_UNROLL
      for (int i = 0; i < 2 * kPerWord; ++i)
        words[i / kPerWord] |= blocks[first + i].scale << (i % kPerWord * 8 * sizeof(Scale));
      uint8_t lines[kLanes][8];
      store_interleaved(words[0], words[1], reinterpret_cast<uint8_t*>(lines));
      for (int lane = 0; lane < kLanes; ++lane) memcpy(out + first + lane * step, lines[lane], sizeof lines[lane]);
    }
  }
};

// One copy of the unrolled arithmetic serves every layout and input type.
__attribute__((noinline)) void quantize_batch(const Spec& spec, int count, Batch& batch) {
  const bool screens = (spec.rule == Rule::kFourOverSix || spec.rule == Rule::kSearch) &&
                       spec.rounding == Rounding::kNearest && !spec.fast_math && spec.error == Error::kSquared;
  F32 largest[kBatch], normalizers[kBatch];
  BlockScale scales[kBatch];
  for (int i = 0; i < count; ++i) largest[i] = largest_magnitude(batch.values[i]);
  for (int i = 0; spec.power_of_two() && i < count; ++i) {
    batch.amax = larger_magnitude(batch.amax, largest[i]);
    normalizers[i] = normalize(largest[i]);
    for (F32& value : batch.values[i]) value *= normalizers[i];
  }
  for (int i = 0; i < count; ++i) {
    if (screens && screen_scales(spec, batch.values[i], largest[i], batch.tensors[i], scales[i])) continue;
    scales[i] =
        choose_scale<SoftwareConvert>(spec, largest[i], batch.tensors[i], [&](const BlockScale& candidate, U32 first) {
          return block_error<SoftwareConvert>(spec, batch.values[i], candidate, first, batch.tensors[i]);
        });
  }
  for (int i = 0; i < count; ++i) {
    batch.encoded[i] =
        encode_block<SoftwareConvert>(spec, batch.values[i], largest[i], scales[i], batch.tensors[i], batch.places[i]);
  }
  for (int i = 0; spec.power_of_two() && i < count; ++i) {
    batch.encoded[i].scale = widen(batch.encoded[i].scale, normalizers[i], scale_noise(spec, batch.places[i]));
  }
}

template <DType kType>
void encode_rows(const Task<kType>& task, const Encoder& out) {
  const uint32_t task_blocks = static_cast<uint32_t>(ceil_div(task.end_col - task.first_col, kBlock));
  const float per_block = 1.0f / task_blocks;
  Batch batch;
  for (const Panel<kType>& panel : task) {
    const int rows = static_cast<int>(smaller(kBlock, out.rows - panel.padded_row));
    task.for_each_run(panel, rows, out.spec, [&](const Run<kType>& run) {
      const int64_t out_row = panel.padded_row + run.row;
      std::fill_n(batch.tensors, kBatch, out.scale_at(out.spec.scaling == Scaling::kRow ? out_row : panel.span.group));
      for (int64_t first = 0; first < run.blocks; first += kBatch * kLanes) {
        const int count = static_cast<int>(smaller(kBatch, ceil_div(run.blocks - first, kLanes)));
        for (int i = 0; i < count; ++i) {
          run.load(first + i * kLanes, out.spec.hadamard, batch.values[i]);
          if (out.spec.rounding == Rounding::kNearest) continue;
          // A run has at most 4096 blocks, so this float quotient truncates to the integer one.
          const U32 blocks = columns_from(first + i * kLanes, 1);
          const U32 later_rows =
              bit_cast<U32>(__builtin_convertvector((to_float(bit_cast<I32>(blocks)) + 0.5f) * per_block, I32));
          const U32 cols = (blocks - later_rows * task_blocks) * kBlock + static_cast<uint32_t>(task.first_col);
          batch.places[i] = out.place(panel.span, later_rows + run.row, cols, false);
        }
        if (!quantize_tuned(out.spec, count, batch)) quantize_batch(out.spec, count, batch);
        for (int i = 0; i < count; ++i) {
          const int64_t block = first + i * kLanes;
          out.store(batch.encoded[i], out_row * out.row_blocks + task.first_col / kBlock + block, 1,
                    run.blocks - block);
        }
      }
    });
    out.record_amax(panel.span.group, batch.amax);
  }
}

template <DType kType>
void encode_columns(const Task<kType>& task, const Encoder& out) {
  typename Panel<kType>::Unit unit;
  EncodedBlock encoded[kBlock][kTaskPanels];
  Batch batch;
  for (int64_t unit_col = task.first_col; unit_col < task.end_col; unit_col += kUnitCols) {
    const int vectors = static_cast<int>(ceil_div(smaller(kUnitCols, task.end_col - unit_col), kLanes));
    for (int index = 0; index < task.panel_count; ++index) {
      const Panel<kType>& panel = task.panels[index];
      const bool whole = panel.real_rows() == kBlock && unit_col + kUnitCols <= task.end_col;
      if (!whole) panel.copy_unit(unit_col, unit);
      std::fill_n(batch.tensors, kBatch, out.scale_at(panel.span.group));
      for (int first = 0; first < vectors; first += kBatch) {
        const int count = static_cast<int>(smaller(kBatch, vectors - first));
        if (whole) panel.load_whole_columns(unit_col + first * kLanes, batch.values);
        for (int i = 0; i < count; ++i) {
          const int64_t col = unit_col + (first + i) * kLanes;
          task.prefetch_next_unit(index, first + i, unit_col);
          out.prefetch_lines(col + index * kLanes / kTaskPanels, task.panels[0].padded_row / kBlock);
          if (out.spec.scaling == Scaling::kRow) {
            F32 amax{};
            memcpy(&amax, out.operand.amax + panel.span.group * out.rows + col, smaller(kLanes, out.rows - col) * 4);
            batch.tensors[i] = tensor_scale(out.spec, amax);
          }
          if (!whole) panel.load_columns(unit, (first + i) * kLanes, false, batch.values[i]);
          if (out.spec.hadamard) rotate(batch.values[i], kType);
          batch.places[i] = out.place(panel.span, U32{}, columns_from(col, 1), true);
        }
        if (!quantize_tuned(out.spec, count, batch)) quantize_batch(out.spec, count, batch);
        for (int i = 0; i < count; ++i) encoded[first + i][index] = batch.encoded[i];
      }
      out.record_amax(panel.span.group, batch.amax);
    }
    for (int vector = 0; vector < vectors; ++vector) {
      const int64_t col = unit_col + vector * kLanes;
      out.store_panels(encoded[vector], task.panel_count, col * out.row_blocks + task.panels[0].padded_row / kBlock,
                       out.row_blocks, out.rows - col);
    }
  }
}

// Each lane holds one 16x16 tile.
using Tiles = F32[kBlock][kBlock];
using EncodedTiles = EncodedBlock[kBlock];

void quantize_tiles(const Encoder& out, Tiles& tiles, const TensorScale& tensor, const RowSpan& span, int64_t col,
                    bool transposed, EncodedTiles& encoded) {
  F32 largest{};
  for (const auto& row : tiles) largest = larger_magnitude(largest, largest_magnitude(row));
  F32 normalizer{};
  if (out.spec.power_of_two()) {
    raise_to(out.operand.amax + span.group, largest_lane(largest));
    normalizer = normalize(largest);
    for (auto& row : tiles) {
      for (F32& value : row) value *= normalizer;
    }
  }
  const BlockScale scale =
      choose_scale<SoftwareConvert>(out.spec, largest, tensor, [&](const BlockScale& candidate, U32 first) {
        F32 errors[kBlock];
        for (int row = 0; row < kBlock; ++row) {
          errors[row] = block_error<SoftwareConvert>(out.spec, tiles[row], candidate, first, tensor);
        }
        for (int half = kBlock / 2; half > 0; half /= 2) {
          for (int row = 0; row < half; ++row) errors[row] += errors[row + half];
        }
        return errors[0];
      });
  U32 noise{};
  for (int row = 0; row < kBlock; ++row) {
    const NoisePlace place = transposed ? out.place(span, U32{}, columns_from(col + row, kBlock), true)
                                        : out.place(span, splat_bits(row), columns_from(col, kBlock), false);
    encoded[row] = encode_block<SoftwareConvert>(out.spec, tiles[row], largest, scale, tensor, place);
    if (!out.spec.power_of_two()) continue;
    if (row == 0) noise = scale_noise(out.spec, place);
    encoded[row].scale = widen(encoded[row].scale, normalizer, noise);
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
  EncodedBlock columns[kBlock][kTaskPanels];
  for (int64_t col = task.first_col; col < task.end_col; col += kUnitCols) {
    for (int index = 0; index < task.panel_count; ++index) {
      const Panel<kType>& panel = task.panels[index];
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
          columns[row][index] = encoded[row];
        } else if (panel.padded_row + row < out.rows) {
          out.store(encoded[row], (panel.padded_row + row) * out.row_blocks + col / kBlock, 1,
                    out.row_blocks - col / kBlock);
        }
      }
    }
    for (int row = 0; transposed && row < smaller(kBlock, out.rows - col); ++row) {
      out.store_panels(columns[row], task.panel_count,
                       (col + row) * out.row_blocks + task.panels[0].padded_row / kBlock, kBlock * out.row_blocks,
                       ceil_div(out.rows - col - row, kBlock));
    }
  }
}

void encode_input(const QuantizeArgs& args, const Producer* producer, int threads) {
  const Encoder rows(args, false), columns(args, true);
  rows.start(scale_count(args, false));
  columns.start(scale_count(args, true));
  const auto encode_task = [&](const auto& task) {
    if (args.rowwise.wanted) rows.spec.tiled ? encode_tiles(task, rows, false) : encode_rows(task, rows);
    if (args.transposed.wanted) columns.spec.tiled ? encode_tiles(task, columns, true) : encode_columns(task, columns);
  };
  for_each_task(args, threads, encode_task, producer);
}

}  // namespace

void encode(const QuantizeArgs& args, int threads) { encode_input(args, nullptr, threads); }

void encode_produced(const ProducedArgs& args, int threads) { encode_input(args.quantize, &args.producer, threads); }

}  // namespace megafp4::MEGAFP4_ISA
