// How the amax, encode and statistics passes walk their input: in panels of 16 padded rows, which never straddle two
// groups.
#pragma once

#include <type_traits>

#include "core/groups.h"
#include "core/hadamard.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

// The columns that fill every lane with a block.
constexpr int kUnitCols = kBlock * kLanes;
// Eight panels fill a cache line of transposed codes.
constexpr int kTaskPanels = 8;
constexpr int64_t kTaskCols = 4096;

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

  int real_rows() const { return static_cast<int>(smaller(span.rows_left, kBlock)); }

  const uint8_t* at(int row, int64_t col) const {
    return static_cast<const uint8_t*>(x->data) + ((span.source_row + row) * x->cols + col) * kBytes;
  }

  MEGAFP4_INLINE void copy_row(int row, int64_t col, uint8_t* out) const {
    if (row < span.rows_left && col + kUnitCols <= x->cols) {
      MEGAFP4_UNROLL
      for (int i = 0; i < kUnitCols * kBytes; i += sizeof(U32)) memcpy(out + i, at(row, col) + i, sizeof(U32));
      return;
    }
    memset(out, 0, kUnitCols * kBytes);
    if (row < span.rows_left) memcpy(out, at(row, col), (x->cols - col) * kBytes);
  }

  void copy_unit(int64_t col, Unit& unit) const {
    for (int row = 0; row < kBlock; ++row) copy_row(row, col, unit.rows[row]);
  }

  // Lane l takes the block of `row` that starts at col + 16 l.
  MEGAFP4_INLINE void load_row(int row, int64_t col, bool hadamard, F32 (&values)[kBlock]) const {
    uint8_t edge[kUnitCols * kBytes];
    const bool whole = row < span.rows_left && col + kUnitCols <= x->cols;
    if (!whole) copy_row(row, col, edge);
    load_blocks<kType>(whole ? at(row, col) : edge, values);
    if (hadamard) rotate(values, kType);
  }

  // Lane l takes column col + l of the unit.
  static MEGAFP4_INLINE void load_columns(const Unit& unit, int col, bool hadamard, F32 (&values)[kBlock]) {
    MEGAFP4_UNROLL
    for (int row = 0; row < kBlock; ++row) values[row] = load_elements<kType>(unit.rows[row] + col * kBytes);
    if (hadamard) rotate(values, kType);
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
};

template <DType kType, class Work>
void for_each_task_of(const QuantizeArgs& args, int threads, const Work& work) {
  const int64_t panels = ceil_div(args.groups.padded_rows, kBlock), chunks = ceil_div(args.x.cols, kTaskCols);
  parallel_for(ceil_div(panels, kTaskPanels) * chunks, threads, [&](int64_t index) {
    const int64_t first_panel = index / chunks * kTaskPanels;
    Task<kType> task;
    task.panel_count = static_cast<int>(smaller(kTaskPanels, panels - first_panel));
    task.first_col = index % chunks * kTaskCols;
    task.end_col = smaller(task.first_col + kTaskCols, args.x.cols);
    for (int i = 0; i < task.panel_count; ++i) {
      const int64_t padded_row = (first_panel + i) * kBlock;
      task.panels[i] = {&args.x, padded_row, locate(args.groups, padded_row)};
    }
    work(task);
  });
}

template <class Work>
void for_each_task(const QuantizeArgs& args, int threads, const Work& work) {
  switch (args.x.dtype) {
    case DType::kFloat32:
      return for_each_task_of<DType::kFloat32>(args, threads, work);
    case DType::kBFloat16:
      return for_each_task_of<DType::kBFloat16>(args, threads, work);
    case DType::kFloat16:
      return for_each_task_of<DType::kFloat16>(args, threads, work);
  }
}

}  // namespace megafp4::MEGAFP4_ISA
