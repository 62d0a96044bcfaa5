// Where a block of an operand lies in each of the operand's buffers, and the same block of the lines after it.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/swizzle.cuh"

namespace megafp4::cuda {

// A run of padded rows that lies within one group.
struct Band {
  int64_t first_row;
  RowSpan span;

  MEGAFP4_INLINE Band(const Groups& groups, int64_t row) : first_row(row), span(locate(groups, row)) {}
  MEGAFP4_INLINE Band(int64_t row, const RowSpan& located) : first_row(row), span(located) {}
};

// A line is a row of the input, or for a transposed operand a column.
MEGAFP4_HOST_DEVICE int64_t line_count(const QuantizeArgs& args, bool transposed) {
  return transposed ? args.x.cols : args.groups.padded_rows;
}

MEGAFP4_HOST_DEVICE int64_t blocks_in_line(const QuantizeArgs& args, bool transposed) {
  return static_cast<uint64_t>(line_count(args, !transposed) + kBlock - 1) / kBlock;
}

// One buffer's entry for a block, the distance to the next line's, and how many lines it has from here on.
template <class Entry>
struct Lines {
  Entry* first = nullptr;
  uint32_t pitch = 0;
  int count = 0;

  Lines() = default;

  MEGAFP4_INLINE Lines(void* buffer, int64_t line, int64_t block, int64_t blocks, int64_t lines_left)
      : first(static_cast<Entry*>(buffer) + ptx::kept(buffer ? line * blocks + block : 0)),
        pitch(static_cast<uint32_t>(blocks)),
        count(buffer && block < blocks ? static_cast<int>(smaller(lines_left, kAtomRows)) : 0) {}

  MEGAFP4_INLINE bool has(int later) const { return later < count; }
  MEGAFP4_INLINE Entry& operator[](int later) const {
    return word_at<Entry>(reinterpret_cast<uint8_t*>(first) +
                          uint64_t{pitch} * static_cast<uint32_t>(later * sizeof(Entry)));
  }
};

struct BlockValues {
  uint4 halves[2];
};

// The block that starts `down` rows into a band, at column `col` of the input.
struct BlockPlace {
  const QuantizeArgs& args;
  const Operand& operand;
  bool transposed;
  const Band& band;
  int down;
  int64_t line;
  int64_t block;

  MEGAFP4_INLINE BlockPlace(const QuantizeArgs& all, bool is_transposed, const Band& rows, int row, int64_t col)
      : args(all),
        operand(is_transposed ? all.transposed : all.rowwise),
        transposed(is_transposed),
        band(rows),
        down(row),
        line(transposed ? col : band.first_row + down),
        block(static_cast<uint64_t>(transposed ? band.first_row + down : col) / kBlock) {}

  template <class Entry>
  MEGAFP4_INLINE Lines<Entry> padded(void* buffer) const {
    return {buffer, line, block, blocks_in_line(args, transposed), line_count(args, transposed) - line};
  }

  template <class Entry>
  MEGAFP4_INLINE Lines<Entry> unpadded_rows(void* buffer) const {
    return {buffer, band.span.source_row + down, block, blocks_in_line(args, false), band.span.rows_left - down};
  }

  MEGAFP4_INLINE Lines<uint2> codes() const {
    if (!operand.compact) return padded<uint2>(operand.codes);
    if (!transposed) return unpadded_rows<uint2>(operand.codes);
    const int64_t group_blocks = ceil_div(band.span.row_in_group + band.span.rows_left, kBlock);
    const int64_t lines_left = band.span.rows_left > 0 ? args.x.cols - line : 0;
    return {operand.codes, band.span.group * args.x.cols + line, (band.span.row_in_group + down) / kBlock, group_blocks,
            lines_left};
  }

  template <class Entry = BlockValues>
  MEGAFP4_INLINE Lines<Entry> values() const {
    return transposed ? padded<Entry>(operand.values) : unpadded_rows<Entry>(operand.values);
  }

  // The padding of whole atoms counts too. Each group of a transposed operand is swizzled by itself.
  MEGAFP4_INLINE SwizzledLines swizzled() const {
    if (!operand.swizzled) return {};
    const int64_t lines = round_up(line_count(args, transposed), kAtomRows);
    int64_t first = 0, end = round_up(blocks_in_line(args, transposed), kAtomBlocks);
    if (transposed && args.groups.offsets) {
      const int64_t* starts = args.groups.offsets + args.groups.count + 1;
      first = static_cast<uint64_t>(starts[band.span.group]) / kBlock;
      end = static_cast<uint64_t>(starts[band.span.group + 1]) / kBlock;
    }
    if (line >= lines || block >= end) return {};
    return {operand.swizzled + ptx::kept(first * lines + swizzled_index(line, block - first, end - first))};
  }
};

// Writes encoded blocks. `Scale` is a byte, or 16 bits for wide scales.
template <class Scale>
struct Destination {
  static constexpr bool kWide = sizeof(Scale) == 2;

  Lines<uint2> codes;
  Lines<Scale> scales;
  Lines<BlockValues> values;
  SwizzledLines swizzled;

  MEGAFP4_INLINE explicit Destination(const BlockPlace& place)
      : codes(place.codes()),
        scales(place.padded<Scale>(kWide ? static_cast<void*>(place.operand.wide_scales) : place.operand.scales)),
        // A GPU with FP4 tensor cores has no use for values.
        values(ptx::has_e2m1() ? Lines<BlockValues>() : place.values()),
        swizzled(kWide ? SwizzledLines() : place.swizzled()) {}

  MEGAFP4_INLINE void store(int later, const EncodedBlock& block) const {
    if (codes.has(later)) codes[later] = uint2{block.codes[0], block.codes[1]};
    if (scales.has(later)) scales[later] = static_cast<Scale>(block.scale);
    if (swizzled.first) *swizzled.at(later) = static_cast<uint8_t>(scales.has(later) ? block.scale : 0);
    if (!values.has(later)) return;
    const float scale = kWide ? wide_value(block.scale) : decode_scale(block.scale);
    const uint32_t multiplier = ptx::to_bfloat16x2(scale, scale);
    values[later] = {{decode_in_order(block.codes[0], multiplier), decode_in_order(block.codes[1], multiplier)}};
  }
};

}  // namespace megafp4::cuda
