// How the specialised kernels read bfloat16. A thread block takes 64 padded rows, which lie within one group, and each
// of its warps a square of 64 columns. A warp walks its square in 8 steps of 8 lines by 4 blocks, in either layout.
#pragma once

#include "cuda/amax_tally.cuh"
#include "cuda/destination.cuh"

namespace megafp4::cuda {

constexpr int kSide = 64;
constexpr int kSquareWarps = 4;
constexpr int kSquareThreads = kSquareWarps * kWarp;
constexpr int kStepLines = 8;
// What shared memory leaves room for on sm_90 and sm_100. Asking for it keeps the registers within that too.
constexpr int kSquareBlocksAtOnce = 6;

// A block as it lies in memory: word i holds elements 2 i and 2 i + 1.
using PackedBlock = uint32_t[kBlock / 2];

struct SquareArgs {
  QuantizeArgs quantize;
  uint32_t across;  // Thread blocks side by side.
  int64_t cols;     // What they cover, which may include the padding of swizzled scales.
  int64_t rows;
  AmaxTally tally;

  static SquareArgs over(const QuantizeArgs& args, AmaxTally tally) {
    const int64_t rows = round_up(args.groups.padded_rows, args.rowwise.swizzled ? kAtomRows : kSide);
    const int64_t cols = round_up(args.x.cols, args.transposed.swizzled ? kAtomRows : kSide);
    return {args, static_cast<uint32_t>(ceil_div(cols, kSquareWarps * kSide)), cols, rows, tally};
  }

  int64_t thread_blocks() const { return rows / kSide * across; }
};

inline bool fits_squares(const QuantizeArgs& args, const Target& target) {
  const Matrix& x = args.x;
  const bool whole_steps = args.placement.rows.segment % kBlock == 0 && args.placement.cols.segment % kBlock == 0;
  return target.specialised && x.dtype == DType::kBFloat16 && x.rows > 0 && x.cols > 0 && x.cols % 8 == 0 &&
         aligned(x.data, 0, 16) && whole_steps;
}

inline void launch_squares(const char* name, void (*kernel)(SquareArgs), const QuantizeArgs& args, const Target& target,
                           bool measures) {
  const SquareArgs squares = SquareArgs::over(args, measures ? AmaxTally::prepared(args, target) : AmaxTally{});
  launch(name, kernel, squares.thread_blocks(), kSquareThreads, target, squares);
}

struct alignas(16) SquareStorage {
  uint8_t bytes[kSide * kSide * 2];
};

struct Square {
  static constexpr int kRowBytes = 2 * kSide;

  uint8_t* bytes;
  Band band;
  int64_t first_col;
  bool exists;
  // This lane's place in a step.
  int line = threadIdx.x % kWarp / 4;
  int block = threadIdx.x % 4;

  // Permuting each row's 16-byte pieces keeps the reads of both layouts free of bank conflicts.
  static MEGAFP4_INLINE int offset(int row, int piece) {
    return row * kRowBytes + (piece ^ (row / kBlock * 2 + row % 2)) * 16;
  }

  MEGAFP4_INLINE Square(const SquareArgs& args, SquareStorage (&storage)[kSquareWarps])
      : bytes(storage[threadIdx.x / kWarp].bytes),
        band(args.quantize.groups, static_cast<int64_t>(blockIdx.x / args.across) * kSide),
        first_col(static_cast<int64_t>(blockIdx.x % args.across * kSquareWarps + threadIdx.x / kWarp) * kSide),
        exists(first_col < args.cols) {}

  // Starts loading the square, with zeros wherever the tensor has nothing.
  MEGAFP4_INLINE void load(const Matrix& x) const {
    if (!exists) return;
    const int piece = threadIdx.x % 8, first = threadIdx.x % kWarp / 8;
    const int64_t col = first_col + 8 * piece;
    const uint16_t* data = static_cast<const uint16_t*>(x.data);
    const int64_t start = (band.span.source_row + first) * x.cols + col;
    if (band.span.rows_left >= kSide && first_col + kSide <= x.cols) {
      const uint16_t* source = data + start;
      MEGAFP4_UNROLL
      for (int row = 0; row < kSide; row += 4) {
        const int target = row * kRowBytes + (offset(first, piece) ^ row / kBlock * 32);
        ptx::copy_async<16>(bytes + target, source + row * x.cols, 16);
      }
      return;
    }
    MEGAFP4_KEEP_ROLLED
    for (int row = 0; row < kSide; row += 4) {
      const bool real = first + row < band.span.rows_left && col < x.cols;
      ptx::copy_async<16>(bytes + offset(first + row, piece), real ? data + start + row * x.cols : data, real ? 16 : 0);
    }
  }

  // This lane's block of the step that starts at `first_line`. The whole warp must call it.
  template <bool kTransposed>
  MEGAFP4_INLINE void read(int first_line, PackedBlock& words) const {
    MEGAFP4_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t part[4];
      if constexpr (kTransposed) {
        // Matrix i is made of rows 2 i and 2 i + 1 of all four blocks, so that a lane gets the words of one.
        const int lane = threadIdx.x % kWarp, row = lane % 8 / 2 * kBlock + lane / 8 * 2 + lane % 2;
        ptx::load_matrices<true>(part, bytes + (offset(row, 0) ^ first_line * 2) + 8 * half * kRowBytes);
      } else {
        load_words(bytes + (offset(line, 2 * block + half) ^ first_line / kBlock * 32) + first_line * kRowBytes, part);
      }
      MEGAFP4_UNROLL
      for (int i = 0; i < 4; ++i) words[4 * half + i] = part[i];
    }
  }

  // Where this lane's block of the first step goes.
  MEGAFP4_INLINE BlockPlace place(const QuantizeArgs& args, bool transposed) const {
    return {args, transposed, band, transposed ? block * kBlock : line,
            first_col + (transposed ? line : block * kBlock)};
  }
};

// Raises the amax of each wanted layout to the threads' largest bits.
// All thread blocks of a group meet at one address, so each makes one atomic.
MEGAFP4_INLINE void raise_amaxes(const SquareArgs& args, int group, const uint32_t (&largest)[2],
                                 uint32_t (&of_warps)[2][kSquareWarps]) {
  MEGAFP4_UNROLL
  for (int layout = 0; layout < 2; ++layout) {
    const uint32_t of_warp = __reduce_max_sync(kAllLanes, largest[layout]);
    if (threadIdx.x % kWarp == 0) of_warps[layout][threadIdx.x / kWarp] = of_warp;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  if (threadIdx.x < 2) {
    uint32_t bits = 0;
    MEGAFP4_UNROLL
    for (uint32_t of_warp : of_warps[threadIdx.x]) bits = of_warp > bits ? of_warp : bits;
    args.tally.raise(args.quantize, threadIdx.x, group, bits);
  }
  __syncwarp();
  args.tally.finish(args.quantize);
}

}  // namespace megafp4::cuda
