// How the amax, encode and statistics passes walk their input: in panels of 16 padded rows, which never straddle two
// groups.
#pragma once

#include <type_traits>
#include <vector>

#include "core/groups.h"
#include "core/hadamard.h"
#include "cpu/parallel.h"
#include "cpu/produce.h"
#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

// The columns that fill every lane with a block.
constexpr int kUnitCols = kBlock * kLanes;
// Eight panels fill a cache line of transposed codes.
constexpr int kTaskPanels = 8;
constexpr int64_t kTaskCols = 4096;
// A task that computes its own input takes few enough columns to keep that in the cache.
constexpr int64_t kProducedTaskCols = 4 * kUnitCols;

// Consecutive blocks of the input: part of one row, or several whole rows. Zeros follow its `real` elements.
template <DType kType>
struct Run {
  const uint8_t* source;
  int64_t real;
  int64_t blocks;
  int row;  // Where it starts in its panel.

  // Lane l takes block first + l.
  MEGAFP4_INLINE void load(int64_t first, bool hadamard, F32 (&values)[kBlock]) const {
    constexpr int kBytes = element_bytes(kType), kUnitBytes = kUnitCols * kBytes;
    const int64_t left = real - first * kBlock;
    uint8_t edge[kUnitBytes];
    const uint8_t* unit = edge;
    if (left >= kUnitCols) {
      unit = source + first * kBlock * kBytes;
      prefetch_ahead(unit, kUnitBytes);
    } else {
      memset(edge, 0, sizeof edge);
      if (left > 0) memcpy(edge, source + first * kBlock * kBytes, left * kBytes);
    }
    load_blocks<kType>(unit, values);
    if (hadamard) rotate(values, kType);
  }
};

template <DType kType>
struct Panel {
  static constexpr int kBytes = element_bytes(kType);

  // 16 rows of kUnitCols, zero beyond the tensor. Copying also keeps a power-of-two row stride from thrashing L1.
  struct alignas(64) Unit {
    uint8_t rows[kBlock][kUnitCols * kBytes];
  };

  const Matrix* x;
  int64_t padded_row;
  RowSpan span;
  // Where its first row has the column `origin_col`, and the bytes from one row to the next.
  const uint8_t* origin;
  int64_t origin_col;
  int64_t stride;

  int real_rows() const { return static_cast<int>(smaller(span.rows_left, kBlock)); }

  const uint8_t* at(int row, int64_t col) const { return origin + row * stride + (col - origin_col) * kBytes; }

  void copy_unit(int64_t col, Unit& unit) const {
    const int64_t bytes = smaller(kUnitCols, x->cols - col) * kBytes;
    for (int row = 0; row < kBlock; ++row) {
      uint8_t* out = unit.rows[row];
      if (row < span.rows_left && bytes == sizeof unit.rows[row]) {
        const uint8_t* source = at(row, col);
        MEGAFP4_UNROLL
        for (int i = 0; i < kUnitCols * kBytes; i += sizeof(U32)) copy_vector(source + i, out + i);
        continue;
      }
      // Columns are read a whole block at a time.
      memset(out, 0, ceil_div(bytes, kBlock * kBytes) * kBlock * kBytes);
      if (row < span.rows_left) memcpy(out, at(row, col), bytes);
    }
  }

  Run<kType> row_run(int row, int64_t first_col, int64_t end_col) const {
    const bool real = row < span.rows_left;
    return {real ? at(row, first_col) : nullptr, real ? end_col - first_col : 0, ceil_div(end_col - first_col, kBlock),
            row};
  }

  // Lane l takes the block of `row` that starts at col + 16 l.
  MEGAFP4_INLINE void load_row(int row, int64_t col, bool hadamard, F32 (&values)[kBlock]) const {
    row_run(row, col, x->cols).load(0, hadamard, values);
  }

  // Lane l takes column col + l of the unit.
  static MEGAFP4_INLINE void load_columns(const Unit& unit, int col, bool hadamard, F32 (&values)[kBlock]) {
    MEGAFP4_UNROLL
    for (int row = 0; row < kBlock; ++row) values[row] = load_elements<kType>(unit.rows[row] + col * kBytes);
    if (hadamard) rotate(values, kType);
  }

  // The same for kVectors vectors, straight from a panel that has all their elements. Each cache line is read once.
  template <int kVectors>
  MEGAFP4_INLINE void load_whole_columns(int64_t col, F32 (&values)[kVectors][kBlock]) const {
    const uint8_t* source = at(0, col);
    for (int row = 0; row < kBlock; ++row) {
      MEGAFP4_UNROLL
      for (int i = 0; i < kVectors; ++i)
        values[i][row] = load_elements<kType>(source + row * stride + i * kLanes * kBytes);
    }
  }
};

template <DType kType>
struct Task {
  Panel<kType> panels[kTaskPanels];
  int panel_count;
  int64_t first_col;
  int64_t end_col;

  const Panel<kType>* begin() const { return panels; }
  const Panel<kType>* end() const { return panels + panel_count; }

  // Computes the input into a buffer of this thread, and has the panels read it there.
  void produce(const Producer& producer) {
    thread_local std::vector<uint8_t> buffer(kTaskPanels * kBlock * kProducedTaskCols * element_bytes(kType));
    for (int i = 0; i < panel_count; ++i) {
      Panel<kType>& panel = panels[i];
      panel.stride = (end_col - first_col) * element_bytes(kType);
      uint8_t* rows = buffer.data() + i * kBlock * panel.stride;
      panel.origin = rows;
      panel.origin_col = first_col;
      for (int row = 0; row < panel.real_rows(); ++row) {
        produce_row(producer, kType, panel.span.source_row + row, first_col, end_col, rows + row * panel.stride);
      }
    }
  }

  // One row of the unit that a walk down the panels, and then across, comes to next.
  MEGAFP4_INLINE void prefetch_next_unit(int panel, int row, int64_t col) const {
    constexpr int kUnitBytes = kUnitCols * element_bytes(kType);
    const bool last = panel + 1 == panel_count;
    const Panel<kType>& next = panels[last ? 0 : panel + 1];
    if (row < next.span.rows_left) prefetch_ahead(next.at(row, col), kUnitBytes, last ? kUnitBytes : 0);
  }

  // Covers the first `rows` rows of a panel. Rows that share a tensor scale join, so that narrow ones fill the lanes.
  template <class Work>
  MEGAFP4_INLINE void for_each_run(const Panel<kType>& panel, int rows, const Spec& spec, const Work& work) const {
    const int64_t cols = panel.x->cols;
    const bool joined = end_col - first_col == cols && cols % kBlock == 0 && spec.scaling != Scaling::kRow;
    for (int row = 0; row < rows; row += joined ? rows : 1) {
      Run<kType> run = panel.row_run(row, first_col, end_col);
      if (joined) run = {run.source, run.real * panel.real_rows(), run.blocks * rows, 0};
      work(run);
    }
  }
};

template <DType kType, class Work>
void for_each_task_of(const QuantizeArgs& args, int threads, const Work& work, const Producer* producer) {
  const int64_t task_cols = producer ? kProducedTaskCols : kTaskCols, stride = args.x.cols * element_bytes(kType);
  const int64_t panels = ceil_div(args.groups.padded_rows, kBlock), chunks = ceil_div(args.x.cols, task_cols);
  const uint8_t* data = static_cast<const uint8_t*>(args.x.data);
  parallel_for(ceil_div(panels, kTaskPanels) * chunks, threads, [&](int64_t index) {
    const int64_t first_panel = index / chunks * kTaskPanels;
    Task<kType> task;
    task.panel_count = static_cast<int>(smaller(kTaskPanels, panels - first_panel));
    task.first_col = index % chunks * task_cols;
    task.end_col = smaller(task.first_col + task_cols, args.x.cols);
    for (int i = 0; i < task.panel_count; ++i) {
      const int64_t padded_row = (first_panel + i) * kBlock;
      const RowSpan span = locate(args.groups, padded_row);
      task.panels[i] = {&args.x, padded_row, span, producer ? nullptr : data + span.source_row * stride, 0, stride};
    }
    if (producer) task.produce(*producer);
    work(task);
  });
}

// The input is `args.x`, or what `producer` computes.
template <class Work>
void for_each_task(const QuantizeArgs& args, int threads, const Work& work, const Producer* producer = nullptr) {
  switch (args.x.dtype) {
    case DType::kFloat32:
      return for_each_task_of<DType::kFloat32>(args, threads, work, producer);
    case DType::kBFloat16:
      return for_each_task_of<DType::kBFloat16>(args, threads, work, producer);
    case DType::kFloat16:
      return for_each_task_of<DType::kFloat16>(args, threads, work, producer);
  }
}

}  // namespace megafp4::MEGAFP4_ISA
