// Floating point times floating point, grouped, with the group sizes read on the device.
#include "cuda/gemm_sums.cuh"

namespace megafp4::cuda {
namespace {

using namespace wide_tile;

// One operand's part of a tile: `rows` of the tile's rows or columns, each `depth` long in the contraction.
template <class Element>
struct Panel {
  const Element* data;
  int64_t row_stride;
  int64_t depth_stride;
  int rows;
  int64_t depth;

  MEGAFP4_INLINE Panel(const FloatOperand& operand, const GemmProblem& problem, int64_t first_row, int row_count)
      : data(static_cast<const Element*>(operand.data) + problem.group * operand.group_stride +
             first_row * operand.row_stride + problem.first_block * operand.depth_stride),
        row_stride(operand.row_stride),
        depth_stride(operand.depth_stride),
        rows(row_count),
        depth(problem.blocks) {}
};

MEGAFP4_INLINE bool changes_nothing(const FloatGemmArgs& args, const Tile& tile) {
  return tile.empty() || (args.accumulate && tile.problem.blocks == 0);
}

namespace halves {

constexpr int kSlabDepth = 32;
constexpr int kStepDepth = 16;
// All that static shared memory holds, and two thread blocks still fit the 100 KiB of a GeForce multiprocessor.
constexpr int kStages = 3;
// The elements in 16 bytes, which is a copy's size and a row of ldmatrix.
constexpr int kPiece = 8;
constexpr int kCopies = kSide * kSlabDepth / kPiece / kThreads;
constexpr unsigned kSlabBytes = 2 * kSide * kSlabDepth;
constexpr unsigned kStageBytes = 2 * kSlabBytes;

// A stage holds a slab of `a`, then one of `b`. Both are named by their offsets in bytes.
union alignas(128) SharedMemory {
  uint8_t stages[kStages * kStageBytes];
  Strips strips;
};

MEGAFP4_INLINE uint8_t* stage_memory(unsigned offset) { return shared_memory<SharedMemory>().stages + offset; }

// A slab is 128 rows by 32 of the contraction, in global memory's order. A line is what is contiguous there: a row, or
// if kTransposed all rows at one depth.
template <bool kTransposed>
struct Lines {
  static constexpr int kPieces = (kTransposed ? kSide : kSlabDepth) / kPiece;
  static constexpr int kBytes = 16 * kPieces;
  static constexpr int kPerCopy = kThreads / kPieces;

  // Permuting each line's pieces spreads the same piece of any eight lines over all the banks.
  static MEGAFP4_INLINE unsigned offset(unsigned line, unsigned piece) {
    return line * kBytes + (piece ^ (kTransposed ? line % 8 : line / 2 % 4)) * 16;
  }

  // The 16x16 square at [row, depth] of a warp's rows, as four 8x8 matrices in mma.sync's order for `a` or two of `b`.
  template <bool kLeft>
  static MEGAFP4_INLINE void load(unsigned slab, int row, int depth, uint32_t (&words)[4]) {
    const unsigned lane = threadIdx.x % kWarp, matrix = lane / 8;
    const unsigned first_row = kLeft ? warp_row() + matrix % 2 * 8 : warp_col() + matrix / 2 * 8;
    const unsigned first_depth = (kLeft ? matrix / 2 : matrix % 2) * 8;
    // All squares are reached from the first, since a register for each one's offset would spill.
    const unsigned first = slab + (kTransposed ? offset(first_depth + lane % 8, first_row / kPiece)
                                               : offset(first_row + lane % 8, first_depth / kPiece));
    const int lines = kTransposed ? depth : row, pieces = (kTransposed ? row : depth) / kPiece;
    ptx::load_matrices<kTransposed>(words, stage_memory(first ^ pieces * 16) + lines * kBytes);
  }
};

// Copies a panel's slabs to shared memory, one after the other.
template <bool kTransposed>
class SlabLoader {
 public:
  MEGAFP4_INLINE explicit SlabLoader(const Panel<uint16_t>& panel) : panel_(panel) {
    const int first = kTransposed && piece() * kPiece >= panel.rows ? 0 : piece() * kPiece;
    source_ = panel.data + line(0) * line_stride() + first * element_stride();
  }

  MEGAFP4_INLINE bool has_whole_pieces() const { return vectors() && (!kTransposed || panel_.rows % kPiece == 0); }

  // Needs whole pieces, and a slab inside the contraction. The sums of rows beyond the panel are never written, so such
  // rows keep what they held, or if kTransposed repeat the first ones.
  MEGAFP4_INLINE void start_whole(unsigned slab) {
    MEGAFP4_UNROLL
    for (int copy = 0; copy < kCopies; ++copy) {
      if (kTransposed || line(copy) < panel_.rows) ptx::copy_vector_async(target(slab, copy), source(copy));
    }
    source_ += kSlabDepth * panel_.depth_stride;
  }

  // Takes any slab, of which `depth` lies inside the contraction. What lies beyond the panel becomes zero.
  MEGAFP4_INLINE void start_any(unsigned slab, int depth) {
    const int lines = kTransposed ? depth : panel_.rows, rest = (kTransposed ? panel_.rows : depth) - piece() * kPiece;
    MEGAFP4_KEEP_ROLLED
    for (int copy = 0; copy < kCopies; ++copy) {
      const int count = line(copy) >= lines || rest < 0 ? 0 : (rest < kPiece ? rest : kPiece);
      if (vectors() && count > 0) {
        ptx::copy_async<16>(target(slab, copy), source(copy), 2 * count);
        continue;
      }
      uint32_t pairs[kPiece / 2] = {};
      const uint16_t* element = source(copy);
      MEGAFP4_UNROLL
      for (int i = 0; i < kPiece; ++i, element += element_stride()) {
        if (i < count) pairs[i / 2] |= uint32_t{*element} << (i % 2 * 16);
      }
      word_at<uint4>(target(slab, copy)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    source_ += kSlabDepth * panel_.depth_stride;
  }

 private:
  using Layout = Lines<kTransposed>;

  static MEGAFP4_INLINE int piece() { return threadIdx.x % Layout::kPieces; }
  static MEGAFP4_INLINE int line(int copy) { return threadIdx.x / Layout::kPieces + copy * Layout::kPerCopy; }

  static MEGAFP4_INLINE uint8_t* target(unsigned slab, int copy) {
    return stage_memory(slab + Layout::offset(line(0), piece())) + copy * Layout::kPerCopy * Layout::kBytes;
  }

  MEGAFP4_INLINE const uint16_t* source(int copy) const { return source_ + copy * Layout::kPerCopy * line_stride(); }
  MEGAFP4_INLINE int64_t line_stride() const { return kTransposed ? panel_.depth_stride : panel_.row_stride; }
  MEGAFP4_INLINE int64_t element_stride() const { return kTransposed ? panel_.row_stride : panel_.depth_stride; }
  MEGAFP4_INLINE bool vectors() const { return element_stride() == 1 && aligned(panel_.data, 2 * line_stride(), 16); }

  Panel<uint16_t> panel_;
  const uint16_t* source_;  // This thread's first piece of the next slab.
};

// A warp's operands for 16 of the contraction.
template <bool kTransposedA, bool kTransposedB>
struct Fragments {
  uint32_t a[kDown][4];
  uint32_t b[kAcross / 2][4];

  MEGAFP4_INLINE void load(unsigned stage, int depth) {
    static_assert(kDown == kAcross / 2);
    MEGAFP4_UNROLL
    for (int i = 0; i < kDown; ++i) {
      Lines<kTransposedA>::template load<true>(stage, 16 * i, depth, a[i]);
      Lines<kTransposedB>::template load<false>(stage + kSlabBytes, 16 * i, depth, b[i]);
    }
  }

  MEGAFP4_INLINE void multiply(DType dtype, Sums& sums) const {
    const auto each_product = [&](auto mma) {
      MEGAFP4_UNROLL
      for (int n = 0; n < kDown * kAcross; ++n) {
        const int i = n / kAcross, j = n % kAcross;
        const uint32_t right[2] = {b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]};
        mma(sums[i][j], a[i], right);
      }
    };
    if (dtype == DType::kBFloat16) {
      each_product([](auto&... operands) { ptx::mma_bfloat16(operands...); });
    } else {
      each_product([](auto&... operands) { ptx::mma_float16(operands...); });
    }
  }
};

template <bool kTransposedA, bool kTransposedB>
__global__ void __launch_bounds__(kThreads) gemm_halves(const __grid_constant__ FloatGemmArgs args) {
  const Tile tile(args);
  if (changes_nothing(args, tile)) return;
  const GemmProblem& problem = tile.problem;
  SlabLoader<kTransposedA> a({args.a, problem, problem.a_row + tile.row, tile.rows});
  SlabLoader<kTransposedB> b({args.b, problem, tile.col, tile.cols});
  const int slabs = static_cast<int>(ceil_div(problem.blocks, kSlabDepth));
  const int whole_slabs = a.has_whole_pieces() && b.has_whole_pieces() ? problem.blocks / kSlabDepth : 0;

  const auto start_whole = [&](unsigned stage, int) {
    a.start_whole(stage);
    b.start_whole(stage + kSlabBytes);
  };
  const auto start_any = [&](unsigned stage, int slab) {
    if (slab >= slabs) return;
    const int depth = static_cast<int>(smaller(problem.blocks - int64_t{slab} * kSlabDepth, kSlabDepth));
    a.start_any(stage, depth);
    b.start_any(stage + kSlabBytes, depth);
  };
  MEGAFP4_KEEP_ROLLED
  for (int slab = 0; slab < kStages; ++slab) {
    slab < whole_slabs ? start_whole(slab * kStageBytes, slab) : start_any(slab * kStageBytes, slab);
    ptx::commit_copies();
  }
  ptx::wait_for_older_copies<kStages - 1>();
  __syncthreads();

  // Each step's fragments are loaded during the step before. So a slab's stage is free half-way through its round, and
  // one barrier both releases it and shows the next slab.
  Sums sums = {};
  Fragments<kTransposedA, kTransposedB> first_step, second_step;
  int slab = 0;
  unsigned stage = 0;
  first_step.load(stage, 0);
  const auto rounds_until = [&](int end, DType dtype, auto start) {
    MEGAFP4_KEEP_ROLLED
    for (; slab < end; ++slab) {
      const unsigned next_stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
      second_step.load(stage, kStepDepth);
      first_step.multiply(dtype, sums);
      ptx::wait_for_older_copies<kStages - 2>();
      __syncthreads();
      first_step.load(next_stage, 0);
      second_step.multiply(dtype, sums);
      start(stage, slab + kStages);
      ptx::commit_copies();
      stage = next_stage;
    }
  };
  // Most rounds run in a loop with no branch inside, so that copies and loads can be issued between the products.
  if (args.dtype == DType::kBFloat16) {
    rounds_until(whole_slabs - kStages, DType::kBFloat16, start_whole);
  } else {
    rounds_until(whole_slabs - kStages, DType::kFloat16, start_whole);
  }
  rounds_until(slabs, args.dtype, start_any);
  // The last round loads fragments that nobody uses. Even so, compute-sanitizer would report a race with the strips.
  __syncthreads();
  write_sums(args.out, tile, sums, args.accumulate, shared_memory<SharedMemory>().strips);
}

}  // namespace halves

// Tensor cores would drop bits of a float32, so these are plain fused multiply-adds, in the contraction's order.
namespace singles {

constexpr int kSlabDepth = 8;

struct alignas(16) Slab {
  // The 4 spread one row's values over the banks.
  float at_depth[kSlabDepth][kSide + 4];

  // Neighbouring threads copy what is contiguous in global memory. What lies beyond the panel becomes zero.
  MEGAFP4_INLINE void start(const Panel<float>& panel, int64_t first_depth) {
    const bool along_depth = panel.depth_stride == 1;
    const int row_step = along_depth ? kThreads / kSlabDepth : 0, depth_step = along_depth ? 0 : 1;
    const int depth_left = static_cast<int>(smaller(panel.depth - first_depth, kSlabDepth));
    int row = along_depth ? threadIdx.x / kSlabDepth : threadIdx.x, depth = along_depth ? threadIdx.x % kSlabDepth : 0;
    int64_t index = row * panel.row_stride + (first_depth + depth) * panel.depth_stride;
    MEGAFP4_KEEP_ROLLED
    for (int copy = 0; copy < kSlabDepth * kSide / kThreads; ++copy, row += row_step, depth += depth_step) {
      const bool real = row < panel.rows && depth < depth_left;
      ptx::copy_async<4>(&at_depth[depth][row], panel.data + (real ? index : 0), real ? 4 : 0);
      index += row_step * panel.row_stride + depth_step * panel.depth_stride;
    }
  }
};

union SharedMemory {
  Slab stages[2][2];
  Strips strips;
};

MEGAFP4_INLINE void multiply(const Slab& a, const Slab& b, Sums& sums) {
  MEGAFP4_UNROLL
  for (int depth = 0; depth < kSlabDepth; ++depth) {
    MEGAFP4_UNROLL
    for (int j = 0; j < kAcross; ++j) {
      const uint2 right = word_at<uint2>(&b.at_depth[depth][lane_col() + 8 * j]);
      MEGAFP4_UNROLL
      for (int n = 0; n < 4 * kDown; ++n) {
        float& sum = sums[n / 4][j][n % 4];
        sum = __fmaf_rn(a.at_depth[depth][lane_row() + n / 2 * 8], from_bits(n % 2 ? right.y : right.x), sum);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads) gemm_singles(const __grid_constant__ FloatGemmArgs args) {
  const Tile tile(args);
  if (changes_nothing(args, tile)) return;
  SharedMemory& shared = shared_memory<SharedMemory>();
  const GemmProblem& problem = tile.problem;
  const Panel<float> a(args.a, problem, problem.a_row + tile.row, tile.rows), b(args.b, problem, tile.col, tile.cols);

  // Each round starts loading the next slab, then multiplies the one that has arrived.
  Sums sums = {};
  int stage = 0;
  for (int64_t next = 0; next < problem.blocks + kSlabDepth; next += kSlabDepth, stage ^= 1) {
    if (next < problem.blocks) {
      shared.stages[stage][0].start(a, next);
      shared.stages[stage][1].start(b, next);
    }
    if (next > 0 && warp_row() < tile.rows && warp_col() < tile.cols) {
      multiply(shared.stages[stage ^ 1][0], shared.stages[stage ^ 1][1], sums);
    }
    ptx::wait_for_copies();
    __syncthreads();
  }
  write_sums(args.out, tile, sums, args.accumulate, shared.strips);
}

}  // namespace singles
}  // namespace

void gemm_floats(const FloatGemmArgs& args, const Target& target) {
  const auto kernel = args.dtype == DType::kFloat32 ? singles::gemm_singles
                      : args.over_contraction       ? halves::gemm_halves<true, true>
                      : args.b.depth_stride == 1    ? halves::gemm_halves<false, false>
                                                    : halves::gemm_halves<false, true>;
  launch("gemm_floats", kernel, Tile::count(args), kThreads, target, args);
}

}  // namespace megafp4::cuda
