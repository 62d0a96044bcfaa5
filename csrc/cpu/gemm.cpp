#include <omp.h>

#include <memory>
#include <vector>

#include "core/gemm_problem.h"
#include "cpu/block_dot.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

// A task owns a tile of the output and unpacks its operands a slab at a time, so that they stay in L2.
constexpr int kTileRows = 512;
constexpr int kTileCols = 256;
constexpr int kSlabBlocks = 32;
constexpr int kStripRows = 8;
constexpr int kTileVectors = kTileCols / kLanes;

struct Tile {
  GemmProblem problem;
  int64_t row, rows, col, cols;
};

struct Scratch {
  ColumnBlock columns[kTileVectors][kSlabBlocks];
  RowBlock strip[kSlabBlocks][kStripRows];
  F32 totals[kTileRows / kStripRows][kTileVectors][kStripRows];
};

void store(const GemmArgs& args, float* out, F32 values, int64_t count) {
  if (count >= kLanes) {
    if (args.accumulate) values += load<F32>(out);
    memcpy(out, &values, sizeof values);
    return;
  }
  for (int lane = 0; lane < count; ++lane) out[lane] = args.accumulate ? values[lane] + out[lane] : values[lane];
}

void unpack_slab(const Packed& b, int group, int64_t col, int cols, int64_t first, int blocks, ColumnBlock* out) {
  constexpr int kStep = kLanes / 2;  // The blocks in one vector's worth of words.
  const int64_t stride = b.codes.row_stride;
  for (int block = 0; block < blocks; block += kStep) {
    const uint8_t* codes = b.codes.at(group, col) + (first + block) * kBlockBytes;
    const uint8_t* scales = b.scales.at(group, col) + first + block;
    const int count = static_cast<int>(smaller(kStep, blocks - block));
    U32 words[kLanes];
    uint32_t scale_bytes[kLanes] = {};
    if (count == kStep && cols == kLanes) {
      load_transposed(codes, stride, words);
      for (int lane = 0; lane < kLanes; ++lane) memcpy(scale_bytes + lane, scales + lane * b.scales.row_stride, kStep);
    } else {
      uint8_t edge[kLanes][kStep * kBlockBytes] = {};
      for (int lane = 0; lane < cols; ++lane) {
        memcpy(edge[lane], codes + lane * stride, count * kBlockBytes);
        memcpy(scale_bytes + lane, scales + lane * b.scales.row_stride, count);
      }
      load_transposed(edge[0], sizeof edge[0], words);
    }
    for (int i = 0; i < count; ++i) {
      unpack_columns(words + 2 * i, e4m3_value((load<U32>(scale_bytes) >> (8 * i)) & 0xffu), out[block + i]);
    }
  }
}

template <int kRows>
__attribute__((noinline)) void multiply_strip(const RowBlock (*strip)[kStripRows], const ColumnBlock* columns,
                                              int blocks, bool first_slab, F32* totals) {
  F32 sums[kRows];
  MEGAFP4_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row] = first_slab ? F32{} : totals[row];
  for (int block = 0; block < blocks; ++block) {
    MEGAFP4_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] = add_block_dot(strip[block][row], columns[block], sums[row]);
  }
  MEGAFP4_UNROLL
  for (int row = 0; row < kRows; ++row) totals[row] = sums[row];
}

constexpr decltype(&multiply_strip<1>) kStripKernels[kStripRows] = {
    multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>,
    multiply_strip<5>, multiply_strip<6>, multiply_strip<7>, multiply_strip<8>};

void packed_tile(const GemmArgs& args, const Tile& tile, Scratch& scratch) {
  const GemmProblem& problem = tile.problem;
  const int group = problem.group, vectors = static_cast<int>(ceil_div(tile.cols, kLanes));
  const float* scale_values = scale_table();
  F32 b_scales[kTileVectors] = {};
  for (int col = 0; col < tile.cols; ++col) {
    b_scales[col / kLanes][col % kLanes] = *args.b.tensor_scale.at(group, tile.col + col);
  }
  // An empty contraction still makes one pass, which writes its zeros.
  for (int64_t done = 0; done == 0 || done < problem.blocks; done += kSlabBlocks) {
    const int64_t first = problem.first_block + done;
    const int blocks = static_cast<int>(smaller(kSlabBlocks, problem.blocks - done));
    for (int v = 0; v < vectors; ++v) {
      const int cols = static_cast<int>(smaller(kLanes, tile.cols - v * kLanes));
      unpack_slab(args.b, group, tile.col + v * kLanes, cols, first, blocks, scratch.columns[v]);
    }
    for (int64_t strip = 0; strip < tile.rows; strip += kStripRows) {
      const int rows = static_cast<int>(smaller(kStripRows, tile.rows - strip));
      const int64_t a_row = problem.a_row + tile.row + strip;
      auto& totals = scratch.totals[strip / kStripRows];
      for (int row = 0; row < rows; ++row) {
        const uint8_t* codes = args.a.codes.at(group, a_row + row) + first * kBlockBytes;
        const uint8_t* scales = args.a.scales.at(group, a_row + row) + first;
        for (int block = 0; block < blocks; ++block) {
          unpack_row(codes + block * kBlockBytes, scale_values[scales[block]], scratch.strip[block][row]);
        }
      }
      for (int v = 0; v < vectors; ++v) {
        kStripKernels[rows - 1](scratch.strip, scratch.columns[v], blocks, done == 0, totals[v]);
      }
      if (done + blocks < problem.blocks) continue;
      for (int row = 0; row < rows; ++row) {
        const float a_scale = *args.a.tensor_scale.at(group, a_row + row);
        float* out =
            static_cast<float*>(args.out.data) + (problem.out_row + tile.row + strip + row) * args.n + tile.col;
        for (int v = 0; v < vectors; ++v) {
          store(args, out + v * kLanes, totals[v][row] * a_scale * b_scales[v], tile.cols - v * kLanes);
        }
      }
    }
  }
}

// Decodes `b` in registers, which pays for a few rows of `a`.
template <int kRows>
void float_strip(const GemmArgs& args, const Tile& tile, int64_t first_row) {
  const float* scale_values = scale_table();
  const int group = tile.problem.group;
  const int64_t width = args.a_float.cols;
  const float* a = static_cast<const float*>(args.a_float.data) + first_row * width;
  for (int64_t col = tile.col; col < tile.col + tile.cols; ++col) {
    const uint8_t *codes = args.b.codes.at(group, col), *scales = args.b.scales.at(group, col);
    F32 sums[kRows][kBlockVectors] = {};
    for (int64_t block = 0; block < args.blocks; ++block) {
      F32 values[kBlockVectors];
      decode_block(codes + block * kBlockBytes, scale_values[scales[block]], values);
      MEGAFP4_UNROLL
      for (int i = 0; i < kRows * kBlockVectors; ++i) {
        const int row = i / kBlockVectors, part = i % kBlockVectors;
        sums[row][part] += values[part] * load<F32>(a + row * width + block * kBlock + part * kLanes);
      }
    }
    for (int row = 0; row < kRows; ++row) {
      float sum = 0;
      for (int i = 0; i < kBlock; ++i) sum += sums[row][i / kLanes][i % kLanes];
      float* out = static_cast<float*>(args.out.data) + (first_row + row) * args.n + col;
      store(args, out, splat(sum * *args.b.tensor_scale.at(group, col)), 1);
    }
  }
}

void float_tile(const GemmArgs& args, const Tile& tile) {
  int64_t row = tile.problem.out_row + tile.row;
  const int64_t end = row + tile.rows;
  for (; row + 4 <= end; row += 4) float_strip<4>(args, tile, row);
  for (; row < end; ++row) float_strip<1>(args, tile, row);
}

}  // namespace

void gemm(const GemmArgs& args, int threads) {
  std::vector<Tile> tiles;
  for (int group = 0; group < args.groups.count; ++group) {
    const GemmProblem problem = gemm_problem(args, group);
    for (int64_t col = 0; col < args.n; col += kTileCols) {
      for (int64_t row = 0; row < problem.m; row += kTileRows) {
        tiles.push_back({problem, row, smaller(kTileRows, problem.m - row), col, smaller(kTileCols, args.n - col)});
      }
    }
  }
  if (args.a_float.data) {
    return parallel_for(tiles.size(), threads, [&](int64_t index) { float_tile(args, tiles[index]); });
  }
  // Kept between calls, since faulting in fresh pages would cost more than a small GEMM.
  thread_local std::vector<std::unique_ptr<Scratch>> kept;
  while (static_cast<int>(kept.size()) < threads) kept.emplace_back(new Scratch);
  const auto& scratch = kept;
  parallel_for(tiles.size(), threads,
               [&](int64_t index) { packed_tile(args, tiles[index], *scratch[omp_get_thread_num()]); });
}

}  // namespace megafp4::MEGAFP4_ISA
