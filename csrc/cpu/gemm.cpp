#include <omp.h>

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "core/gemm_problem.h"
#include "core/split_scale.h"
#include "cpu/kernels.h"
#include "cpu/output.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/unpack.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

// A task owns a tile of the output and unpacks its operands a slab at a time, so that they stay in L2.
constexpr int kTileRows = 512;
constexpr int kTileCols = 256;
constexpr int kTileVectors = kTileCols / kLanes;

struct Tile {
  GemmProblem problem;
  int64_t row, rows, col, cols;
};

template <class Product>
struct Scratch {
  using Strip = typename Product::Columns[Product::kSlabBlocks][Product::kStripVectors];
  using Totals = F32[Product::kStripRows][Product::kStripVectors];

  Strip columns[kTileVectors / Product::kStripVectors];
  typename Product::Rows rows[Product::kSlabBlocks];
  Totals totals[kTileRows / Product::kStripRows][kTileVectors / Product::kStripVectors];
};

const float* float_row(const GemmArgs& args, const Tile& tile, int64_t row) {
  return static_cast<const float*>(args.a_float.data) + (tile.problem.out_row + tile.row + row) * args.a_float.cols;
}

// Readies up to kLanes rows of `a`, from the tile's row `band` on.
void load_band(const GemmArgs& args, const Tile& tile, int64_t band, int64_t first, int blocks,
               PackedProduct::Rows* out) {
  unpack_slab<1>(args.a, tile.problem.group, tile.problem.a_row + tile.row + band, tile.rows - band, first, blocks,
                 splat(1.0f), out);
}

void load_band(const GemmArgs& args, const Tile& tile, int64_t band, int64_t first, int blocks,
               FloatProduct::Rows* out) {
  for (int row = 0; row < smaller(kLanes, tile.rows - band); ++row) {
    const float* source = float_row(args, tile, band + row) + first * kBlock;
    for (int block = 0; block < blocks; ++block) {
      for (int i = 0; i < kBlock; i += kLanes)
        memcpy(out[block].values[row] + i, source + block * kBlock + i, sizeof(F32));
    }
  }
}

// `upcoming` is a line of memory to fetch for each block meanwhile.
template <class Product, int kRows>
__attribute__((noinline)) void multiply_strip(const typename Product::Rows* rows, int first_row,
                                              const typename Scratch<Product>::Strip& columns, int blocks,
                                              bool first_slab, typename Scratch<Product>::Totals& totals,
                                              const void* upcoming) {
  constexpr int kVectors = Product::kStripVectors;
  F32 sums[kRows * kVectors];
  MEGAFP4_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i] = first_slab ? F32{} : totals[i / kVectors][i % kVectors];
  for (int block = 0; block < blocks; ++block) {
    if (upcoming) prefetch_ahead(static_cast<const uint8_t*>(upcoming), 1, block * 64);
    Product::template add_block<kRows>(rows[block], first_row, columns[block], sums);
  }
  MEGAFP4_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) totals[i / kVectors][i % kVectors] = sums[i];
}

template <class Product, size_t... kIndex>
constexpr auto strip_kernels(std::index_sequence<kIndex...>) {
  return std::array{multiply_strip<Product, kIndex + 1>...};
}

template <class Product>
void multiply_tile(const GemmArgs& args, const Tile& tile, Scratch<Product>& scratch) {
  constexpr int kRows = Product::kStripRows, kVectors = Product::kStripVectors, kSlab = Product::kSlabBlocks;
  constexpr bool kPacked = std::is_same_v<Product, PackedProduct>;
  static constexpr auto kKernels = strip_kernels<Product>(std::make_index_sequence<kRows>());
  const GemmProblem& problem = tile.problem;
  const int group = problem.group, vectors = static_cast<int>(ceil_div(tile.cols, kLanes));
  const int strips = static_cast<int>(ceil_div(vectors, kVectors));
  F32 b_scales[kTileVectors] = {};
  for (int col = 0; col < tile.cols; ++col) {
    b_scales[col / kLanes][col % kLanes] = *args.b.tensor_scale.at(group, tile.col + col);
  }
  F32 b_rests[kTileVectors];
  for (int v = 0; v < vectors; ++v) b_rests[v] = split_scale(b_scales[v]).rest;
  // An empty contraction still makes one pass, which writes its zeros.
  for (int64_t done = 0; done == 0 || done < problem.blocks; done += kSlab) {
    const int64_t first = problem.first_block + done;
    const int blocks = static_cast<int>(smaller(kSlab, problem.blocks - done));
    const bool last_slab = done + blocks == problem.blocks;
    for (int v = 0; v < strips * kVectors; ++v) {
      unpack_slab<kVectors>(args.b, group, tile.col + v * kLanes, tile.cols - v * kLanes, first, blocks,
                            split_scale(b_scales[v]).power, &scratch.columns[v / kVectors][0][v % kVectors]);
    }
    for (int64_t band = 0; band < tile.rows; band += kLanes) {
      const int rows = static_cast<int>(smaller(kLanes, tile.rows - band));
      const int64_t out_start = (problem.out_row + tile.row + band) * args.n + tile.col;
      // With one slab there is nothing to keep, and the same few totals stay in the cache.
      auto* totals = scratch.totals + (problem.blocks > kSlab ? band / kRows : 0);
      load_band(args, tile, band, first, blocks, scratch.rows);
      for (int strip = 0, call = 0; strip < strips; ++strip) {
        for (int row = 0; row < rows; row += kRows, ++call) {
          // Each call fetches one row: of the next band of a float `a`, or of the output that is about to be written.
          const void* upcoming = nullptr;
          if (!kPacked && call < smaller(kLanes, tile.rows - band - kLanes)) {
            upcoming = float_row(args, tile, band + kLanes + call) + first * kBlock;
          } else if (kPacked && last_slab && call < rows) {
            upcoming =
                static_cast<uint8_t*>(args.out.data) + (out_start + call * args.n) * element_bytes(args.out.dtype);
          }
          kKernels[smaller(kRows, rows - row) - 1](scratch.rows, row, scratch.columns[strip], blocks, done == 0,
                                                   totals[row / kRows][strip], upcoming);
        }
      }
      for (int row = 0; last_slab && row < rows; ++row) {
        const float a_scale = kPacked ? *args.a.tensor_scale.at(group, problem.a_row + tile.row + band + row) : 1.0f;
        F32 results[kTileVectors];
        for (int v = 0; v < vectors; ++v)
          results[v] = totals[row / kRows][v / kVectors][row % kRows][v % kVectors] * a_scale * b_rests[v];
        store_run(results, tile.cols, args.accumulate, args.out, out_start + row * args.n);
      }
    }
  }
}

// A lone float row is not worth unpacking `b` for, so this decodes it in registers. A lane takes a word of codes.
// Its sums carry no part of the tensor scale, so if one leaves float32's range it writes nothing and returns false.
bool multiply_row(const GemmArgs& args, const Tile& tile) {
  constexpr int kStepBlocks = kLanes / 2;
  const int64_t steps = ceil_div(args.blocks, kStepBlocks), whole_steps = args.blocks / kStepBlocks;
  std::vector<float> by_nibble(steps * 8 * kLanes);
  const float* a = float_row(args, tile, 0);
  for (int64_t i = 0; i < args.blocks * kBlock; ++i) {
    by_nibble[(i / (8 * kLanes) * 8 + i % 8) * kLanes + i / 8 % kLanes] = a[i];
  }
  const int group = tile.problem.group;
  F32 results[kTileVectors] = {};
  for (int64_t col = 0; col < tile.cols; ++col) {
    const uint8_t *codes = args.b.codes.at(group, tile.col + col), *scales = args.b.scales.at(group, tile.col + col);
    F32 sums{};
    const auto add_step = [&](int64_t step, const uint8_t* step_codes, const uint8_t* step_scales) {
      F32 values[8], parts[2] = {};
      const float unit = decode_nibbles(load<U32>(step_codes), values);
      MEGAFP4_UNROLL
      for (int i = 0; i < 8; ++i) {
        parts[i % 2] = multiply_add(values[i], load<F32>(&by_nibble[(step * 8 + i) * kLanes]), parts[i % 2]);
      }
      sums = multiply_add(parts[0] + parts[1], e4m3_value(load_bytes_twice(step_scales)) * unit, sums);
    };
    for (int64_t step = 0; step < whole_steps; ++step) {
      add_step(step, codes + step * sizeof(U32), scales + step * kStepBlocks);
    }
    if (const int64_t left = args.blocks % kStepBlocks) {
      uint8_t last_codes[sizeof(U32)] = {}, last_scales[kStepBlocks] = {};
      memcpy(last_codes, codes + whole_steps * sizeof(U32), left * kBlockBytes);
      memcpy(last_scales, scales + whole_steps * kStepBlocks, left);
      add_step(whole_steps, last_codes, last_scales);
    }
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    const float scale = *args.b.tensor_scale.at(group, tile.col + col);
    if (!std::isfinite(sum) || (std::abs(sum) < 0x1p-100f && std::abs(scale) > 1)) return false;
    results[col / kLanes][col % kLanes] = sum * scale;
  }
  store_run(results, tile.cols, args.accumulate, args.out, (tile.problem.out_row + tile.row) * args.n + tile.col);
  return true;
}

template <class Product>
void multiply_tiles(const GemmArgs& args, const std::vector<Tile>& tiles, int threads) {
  // Kept between calls, since faulting in fresh pages would cost more than a small GEMM.
  thread_local std::vector<std::unique_ptr<Scratch<Product>>> kept;
  while (static_cast<int>(kept.size()) < threads) kept.emplace_back(new Scratch<Product>);
  const auto& scratch = kept;
  parallel_for(tiles.size(), threads, [&](int64_t index) {
    const Tile& tile = tiles[index];
    if (args.a_float.data && tile.problem.m == 1 && multiply_row(args, tile)) return;
    multiply_tile(args, tile, *scratch[omp_get_thread_num()]);
  });
}

}  // namespace

void gemm(const GemmArgs& args, int threads) {
  if (!args.accumulate) prefer_huge_pages(args.out.data, args.out.rows * args.out.cols * element_bytes(args.out.dtype));
  std::vector<Tile> tiles;
  for (int group = 0; group < args.groups.count; ++group) {
    const GemmProblem problem = gemm_problem(args, group);
    for (int64_t col = 0; col < args.n; col += kTileCols) {
      for (int64_t row = 0; row < problem.m; row += kTileRows) {
        tiles.push_back({problem, row, smaller(kTileRows, problem.m - row), col, smaller(kTileCols, args.n - col)});
      }
    }
  }
  args.a_float.data ? multiply_tiles<FloatProduct>(args, tiles, threads)
                    : multiply_tiles<PackedProduct>(args, tiles, threads);
}

}  // namespace megafp4::MEGAFP4_ISA
