// The tile of the kernels that pass over an input: 128 padded rows by 256 bytes, read once and used for both layouts.
#pragma once

#include "core/hadamard.h"
#include "cuda/convert.cuh"

namespace megafp4::cuda {

constexpr int kTileThreads = 256;
constexpr int kTileRows = 128;
constexpr int kTileBytes = 256;
constexpr int kTilePanels = kTileRows / kBlock;

MEGAFP4_HOST_DEVICE int tile_cols(const Matrix& x) { return kTileBytes / element_bytes(x.dtype); }

inline int64_t tile_count(const QuantizeArgs& args) {
  return ceil_div(args.groups.padded_rows, kTileRows) * ceil_div(args.x.cols, tile_cols(args.x));
}

// A thread's work: two neighbouring blocks of one row or column of the tile. Each 16 lanes hold the 16 lines of the
// same 16x16 squares, and the two halves of a warp fill a 32-byte sector of codes.
struct BlockPair {
  int line;
  int first_block;
};

struct alignas(16) InputTile {
  // Rows are skewed so that neither a row read nor a column read meets a bank conflict.
  static constexpr int kPitch = kTileBytes + 16;
  static constexpr int kBandSkew = 32;

  uint8_t bytes[kTileRows * kPitch + kTileRows / 32 * kBandSkew];
  RowSpan spans[kTilePanels];  // A panel of 16 padded rows lies within one group.

  MEGAFP4_INLINE uint8_t* row(int index) { return bytes + index * kPitch + index / 32 * kBandSkew; }
};

struct TileReader {
  InputTile& tile;
  DType dtype;
  int cols;
  int64_t first_row;
  int64_t first_col;

  // Loads this thread block's tile, with zeros wherever the tensor has nothing.
  MEGAFP4_INLINE TileReader(const QuantizeArgs& args, InputTile& storage)
      : tile(storage), dtype(args.x.dtype), cols(tile_cols(args.x)) {
    const uint32_t across = static_cast<uint32_t>(larger(ceil_div(args.x.cols, cols), 1));
    first_row = static_cast<int64_t>(blockIdx.x / across) * kTileRows;
    first_col = static_cast<int64_t>(blockIdx.x % across) * cols;
    if (threadIdx.x < kTilePanels) tile.spans[threadIdx.x] = locate(args.groups, first_row + threadIdx.x * kBlock);
    __syncthreads();

    const uint8_t* x = static_cast<const uint8_t*>(args.x.data);
    const int64_t row_bytes = args.x.cols * element_bytes(dtype);
    const int offset = threadIdx.x % kBlock * 16, line = threadIdx.x / kBlock;
    const int64_t start = first_col * element_bytes(dtype) + offset;
    for (int panel = 0; panel < kTilePanels; ++panel) {
      const RowSpan& span = tile.spans[panel];
      const int count = line < span.rows_left ? static_cast<int>(smaller(row_bytes - start, 16)) : 0;
      uint8_t* target = tile.row(panel * kBlock + line) + offset;
      const int64_t source = (span.source_row + line) * row_bytes + start;
      if (count > 0 && aligned(x, row_bytes, 16)) {
        ptx::copy_async<16>(target, x + source, 16);
        continue;
      }
      word_at<uint4>(target) = uint4{0, 0, 0, 0};
      for (int i = 0; i < count; i += 2) word_at<uint16_t>(target + i) = word_at<uint16_t>(x + source + i);
    }
    ptx::wait_for_copies();
    __syncthreads();
  }

  // The same for both layouts, and a multiple of kTileThreads.
  MEGAFP4_INLINE int pair_count() const { return kTileRows * cols / (2 * kBlock); }

  MEGAFP4_INLINE BlockPair pair(int index, bool transposed) const {
    const int pair_bits = transposed || dtype != DType::kFloat32 ? 2 : 1, squares = index / kBlock;
    return {(squares >> pair_bits) * kBlock + index % kBlock, (squares & ((1 << pair_bits) - 1)) * 2};
  }

  MEGAFP4_INLINE void read(int line, int block, bool column, bool hadamard, float (&values)[kBlock]) const {
    if (!column) {
      load_block(dtype, tile.row(line) + block * kBlock * element_bytes(dtype), values);
    } else if (dtype == DType::kFloat32) {
      const uint8_t* top = tile.row(block * kBlock) + line * 4;
      MEGAFP4_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] = word_at<float>(top + i * InputTile::kPitch);
    } else {
      const uint8_t* top = tile.row(block * kBlock) + line * 2;
      MEGAFP4_UNROLL
      for (int i = 0; i < kBlock; ++i) {
        const uint32_t bits = word_at<uint16_t>(top + i * InputTile::kPitch);
        values[i] = dtype == DType::kBFloat16 ? low_bfloat16(bits) : ptx::from_float16(bits);
      }
    }
    if (hadamard) rotate<DeviceConvert>(values, dtype);
  }

  // Where the amax of one line is kept under row scaling, or -1 for a line beyond the operand.
  MEGAFP4_INLINE int64_t line_amax_index(const QuantizeArgs& args, int line, int panel, bool transposed) const {
    if (!transposed) return first_row + line < args.groups.padded_rows ? first_row + line : -1;
    return first_col + line < args.x.cols ? tile.spans[panel].group * args.x.cols + first_col + line : -1;
  }
};

// Over each 16 lanes, by halves, which is the order in which a 16x16 tile adds its errors.
template <class Combine>
MEGAFP4_INLINE float over_square(float value, Combine combine) {
  MEGAFP4_UNROLL
  for (int distance = kBlock / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

MEGAFP4_INLINE float square_largest(float largest) {
  return over_square(largest, [](float a, float b) { return ptx::max_keeping_nan(a, b); });
}

}  // namespace megafp4::cuda
