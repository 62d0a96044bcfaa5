// Packed times packed, dense or grouped. The operands stay in 4 bits until they are in registers.
#include "core/split_scale.h"
#include "cuda/gemm_sums.cuh"

namespace megafp4::cuda {
namespace {

using namespace wide_tile;

constexpr int kSlabBlocks = 8;
// One step of either tensor core path takes four blocks.
constexpr int kStepBlocks = 4;

// 128 rows by 8 blocks of one operand.
struct alignas(16) Slab {
  uint8_t codes[kSide * kSlabBlocks * kBlockBytes];
  uint8_t scales[kSide][kSlabBlocks];

  // Permuting each row's 16-byte pieces keeps both paths' fragment loads free of bank conflicts.
  static MEGAFP4_INLINE int offset(int row, int byte) {
    return row * kSlabBlocks * kBlockBytes + (byte ^ (((row & 2) | (row >> 2 & 1)) << 4));
  }

  template <class Word>
  MEGAFP4_INLINE Word code_word(int row, int byte) const {
    return word_at<Word>(codes + offset(row, byte));
  }
};

union SharedMemory {
  Slab stages[2][2];
  Strips strips;
};

struct SlabLoader {
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t code_stride;
  int64_t scale_stride;
  int rows;

  MEGAFP4_INLINE SlabLoader(const Packed& operand, const GemmProblem& problem, int64_t first_row, int row_count)
      : codes(operand.codes.at(problem.group, first_row) + problem.first_block * kBlockBytes),
        scales(operand.scales.at(problem.group, first_row) + problem.first_block),
        code_stride(operand.codes.row_stride),
        scale_stride(operand.scales.row_stride),
        rows(row_count) {}

  // Copies pieces of kSize bytes; what lies beyond the operand becomes zero.
  template <int kSize, int kRowBytes, class Target>
  MEGAFP4_INLINE void copy(const uint8_t* source, int64_t stride, int row_bytes, Target target) const {
    constexpr int kPieces = kRowBytes / kSize;
    const int byte = threadIdx.x % kPieces * kSize;
    const int size = row_bytes - byte < kSize ? (row_bytes < byte ? 0 : row_bytes - byte) : kSize;
    for (int row = threadIdx.x / kPieces; row < kSide; row += kThreads / kPieces) {
      const bool real = row < rows && size > 0;
      if constexpr (kSize == 1) {
        *target(row, byte) = real ? source[row * stride + byte] : 0;
      } else {
        ptx::copy_async<kSize>(target(row, byte), real ? source + row * stride + byte : source, real ? size : 0);
      }
    }
  }

  MEGAFP4_INLINE void start(Slab& slab, int64_t first_block, int64_t end_block) const {
    constexpr int kCodeBytes = kSlabBlocks * kBlockBytes;
    const int blocks = static_cast<int>(smaller(end_block - first_block, kSlabBlocks));
    const auto to_codes = [&](int row, int byte) { return slab.codes + Slab::offset(row, byte); };
    const auto to_scales = [&](int row, int byte) { return &slab.scales[row][byte]; };
    if (aligned(codes, code_stride, 16)) {
      copy<16, kCodeBytes>(codes + first_block * kBlockBytes, code_stride, blocks * kBlockBytes, to_codes);
    } else {
      copy<8, kCodeBytes>(codes + first_block * kBlockBytes, code_stride, blocks * kBlockBytes, to_codes);
    }
    if (aligned(scales, scale_stride, 4)) {
      copy<4, kSlabBlocks>(scales + first_block, scale_stride, blocks, to_scales);
    } else {
      copy<1, kSlabBlocks>(scales + first_block, scale_stride, blocks, to_scales);
    }
  }
};

// A lane's place in its warp's quarter. In a fragment, each four lanes share a row.
struct Lane {
  int a_row;
  int b_row;
  int part;
  int rows_left;  // Of the warp's quarter, so the same for all its lanes.
};

// bfloat16 tensor cores. The order of the contraction is free as long as both operands agree, so each lane decodes
// one whole block of a row and needs one scale.
struct Decoding {
  static constexpr float kDeficit = kDecodedDeficit * kDecodedDeficit;

  static MEGAFP4_INLINE void decode(const Slab& slab, int row, int block, int half, uint32_t (&pairs)[4]) {
    const uint2 codes = slab.code_word<uint2>(row, block * kBlockBytes);
    decode_pairs(half ? codes.y : codes.x, pair_multiplier(slab.scales[row][block]), pairs);
  }

  static MEGAFP4_INLINE void step(const Slab& a, const Slab& b, int first_block, const Lane& lane, Sums& sums) {
    const int block = first_block + lane.part;
    MEGAFP4_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t right[kAcross][4];
      MEGAFP4_UNROLL
      for (int j = 0; j < kAcross; ++j) decode(b, lane.b_row + 8 * j, block, half, right[j]);
      MEGAFP4_UNROLL
      for (int i = 0; i < kDown; ++i) {
        if (16 * i >= lane.rows_left) continue;
        uint32_t top[4], bottom[4];
        decode(a, lane.a_row + 16 * i, block, half, top);
        decode(a, lane.a_row + 16 * i + 8, block, half, bottom);
        MEGAFP4_UNROLL
        for (int n = 0; n < 2 * kAcross; ++n) {
          const int k = n / kAcross * 2, j = n % kAcross;
          ptx::mma_bfloat16(sums[i][j], {top[k], bottom[k], top[k + 1], bottom[k + 1]}, {right[j][k], right[j][k + 1]});
        }
      }
    }
  }
};

// FP4 tensor cores, which take the codes and scales as they are.
struct BlockScaled {
  static constexpr float kDeficit = 1;

  static MEGAFP4_INLINE void step(const Slab& a, const Slab& b, int first_block, const Lane& lane, Sums& sums) {
    const int low = first_block * kBlockBytes + 4 * lane.part, high = low + 16;
    uint32_t right[kAcross][2], right_scales[kAcross];
    MEGAFP4_UNROLL
    for (int j = 0; j < kAcross; ++j) {
      const int row = lane.b_row + 8 * j;
      right[j][0] = b.code_word<uint32_t>(row, low);
      right[j][1] = b.code_word<uint32_t>(row, high);
      right_scales[j] = word_at<uint32_t>(&b.scales[row][first_block]);
    }
    MEGAFP4_UNROLL
    for (int i = 0; i < kDown; ++i) {
      if (16 * i >= lane.rows_left) continue;
      const int row = lane.a_row + 16 * i;
      const uint32_t left[4] = {a.code_word<uint32_t>(row, low), a.code_word<uint32_t>(row + 8, low),
                                a.code_word<uint32_t>(row, high), a.code_word<uint32_t>(row + 8, high)};
      const uint32_t left_scales = word_at<uint32_t>(&a.scales[row + lane.part % 2 * 8][first_block]);
      MEGAFP4_UNROLL
      for (int j = 0; j < kAcross; ++j) ptx::mma_block_scaled(sums[i][j], left, right[j], left_scales, right_scales[j]);
    }
  }
};

// Places beyond the tile take its last row's or column's scale, and are never written.
MEGAFP4_INLINE void apply_tensor_scales(const GemmArgs& args, const Tile& tile, float deficit, Sums& sums) {
  const auto scale_at = [&](const Packed& operand, int64_t first, int index, int count) {
    return *operand.tensor_scale.at(tile.problem.group, first + (index < count ? index : count - 1));
  };
  float a_scales[2 * kDown];
  SplitScale b_scales[2 * kAcross];
  MEGAFP4_UNROLL
  for (int n = 0; n < 2 * kDown; ++n) {
    a_scales[n] = scale_at(args.a, tile.problem.a_row + tile.row, lane_row() + 8 * n, tile.rows);
  }
  MEGAFP4_UNROLL
  for (int n = 0; n < 2 * kAcross; ++n) {
    b_scales[n] = split_scale(scale_at(args.b, tile.col, lane_col() + n / 2 * 8 + n % 2, tile.cols));
  }
  MEGAFP4_UNROLL
  for (int n = 0; n < kDown * kAcross * 4; ++n) {
    const int i = n / 4 / kAcross, j = n / 4 % kAcross, c = n % 4;
    const SplitScale& b_scale = b_scales[2 * j + c % 2];
    sums[i][j][c] = sums[i][j][c] * (deficit * b_scale.power) * a_scales[2 * i + c / 2] * b_scale.rest;
  }
}

template <class TensorCores>
__global__ void __launch_bounds__(kThreads) gemm_tiles(const __grid_constant__ GemmArgs args) {
  const Tile tile(args);
  if (tile.empty()) return;
  SharedMemory& shared = shared_memory<SharedMemory>();
  const GemmProblem& problem = tile.problem;
  const SlabLoader a(args.a, problem, problem.a_row + tile.row, tile.rows), b(args.b, problem, tile.col, tile.cols);
  const int index = threadIdx.x % kWarp;
  const Lane lane = {lane_row(), warp_col() + index / 4, index % 4,
                     warp_col() < tile.cols ? tile.rows - warp_row() : 0};

  // Each round starts loading the next slab, then multiplies the one that has arrived.
  Sums sums = {};
  int stage = 0;
  for (int64_t next = 0; next < problem.blocks + kSlabBlocks; next += kSlabBlocks, stage ^= 1) {
    if (next < problem.blocks) {
      a.start(shared.stages[stage][0], next, problem.blocks);
      b.start(shared.stages[stage][1], next, problem.blocks);
    }
    const int arrived = next == 0 ? 0 : static_cast<int>(smaller(problem.blocks - next, 0)) + kSlabBlocks;
    MEGAFP4_KEEP_ROLLED
    for (int block = 0; block < arrived && lane.rows_left > 0; block += kStepBlocks) {
      TensorCores::step(shared.stages[stage ^ 1][0], shared.stages[stage ^ 1][1], block, lane, sums);
    }
    ptx::wait_for_copies();
    __syncthreads();
  }
  apply_tensor_scales(args, tile, TensorCores::kDeficit, sums);
  write_sums(args.out, tile, sums, args.accumulate, shared.strips);
}

}  // namespace

void gemm_decoding(const GemmArgs& args, const Target& target) {
  launch("gemm_decoding", gemm_tiles<Decoding>, Tile::count(args), kThreads, target, args);
}

void gemm_block_scaled(const GemmArgs& args, const Target& target) {
  launch("gemm_block_scaled", gemm_tiles<BlockScaled>, Tile::count(args), kThreads, target, args);
}

}  // namespace megafp4::cuda
