// Dense row-wise bfloat16 with nearest rounding, straight from global memory to registers. This is the inference path.
#include "cuda/convert.cuh"
#include "cuda/encode_rows.cuh"
#include "cuda/swizzle.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kThreads = kScaleNanByte + 1;
// A thread takes two blocks, for one 16-byte store, in each of four rows. scripts/sass_report.py divides by this.
constexpr int kThreadRows = 4;
constexpr int kThreadCols = 2 * kBlock;

struct RowsArgs {
  const uint4* x;
  Operand out;
  uint32_t rows;
  uint32_t row_pairs;
  uint32_t padded_rows;  // What the threads cover, which includes the padding of swizzled scales.
};

// With one tensor scale, an element's factor depends on the scale byte alone. Each thread works out one.
struct FactorTable {
  float of_byte[kThreads];
};

struct TableConvert : DeviceConvert {
  static MEGAFP4_INLINE F32 factor(U32 byte, F32, F32) { return shared_memory<FactorTable>().of_byte[byte]; }
};

MEGAFP4_INLINE float packed_largest(const uint32_t (&pairs)[8]) {
  uint32_t largest = pairs[0];
  MEGAFP4_UNROLL
  for (int i = 1; i < 8; ++i) largest = ptx::larger_bfloat16x2(largest, pairs[i]);
  return magnitude(low_bfloat16(ptx::larger_bfloat16x2(largest, largest >> 16)));
}

template <Rule kRule, bool kFastMath>
__global__ void __launch_bounds__(kThreads) encode_rows(const __grid_constant__ RowsArgs args) {
  const Spec spec = {
      kRule, Error::kSquared, kFastMath, false, Rounding::kNearest, false, Scaling::kTensor, args.out.spec.ceiling};
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t pair = thread % args.row_pairs, first_row = thread / args.row_pairs * kThreadRows;

  // Beyond the last row a thread reads that row again and stores nothing, which keeps the arithmetic free of branches.
  uint32_t inputs[kThreadRows][2][8];
  uint64_t indices[kThreadRows];
  MEGAFP4_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    indices[row] =
        static_cast<uint64_t>(first_row + row < args.rows ? first_row + row : args.rows - 1) * args.row_pairs + pair;
    load_words(args.x + 4 * indices[row], inputs[row][0]);
    load_words(args.x + 4 * indices[row] + 2, inputs[row][1]);
  }

  const TensorScale tensor = tensor_scale(spec, *args.out.amax);
  if (thread == 0) *args.out.tensor_scale = tensor.decode;
  shared_memory<FactorTable>().of_byte[threadIdx.x] = block_scale<DeviceConvert>(threadIdx.x, tensor).factor;
  __syncthreads();

  uint4 codes[kThreadRows];
  uint16_t scales[kThreadRows];
  MEGAFP4_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    EncodedBlock blocks[2];
    MEGAFP4_UNROLL
    for (int i = 0; i < 2; ++i) {
      float values[kBlock];
      unpack_halves(DType::kBFloat16, inputs[row][i], values);
      blocks[i] = quantize_block<TableConvert>(spec, values, packed_largest(inputs[row][i]), tensor, NoisePlace{});
    }
    codes[row] = uint4{blocks[0].codes[0], blocks[0].codes[1], blocks[1].codes[0], blocks[1].codes[1]};
    scales[row] = first_row + row < args.rows ? static_cast<uint16_t>(blocks[0].scale | blocks[1].scale << 8) : 0;
  }

  MEGAFP4_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    if (first_row + row >= args.rows) break;
    reinterpret_cast<uint4*>(args.out.codes)[indices[row]] = codes[row];
    reinterpret_cast<uint16_t*>(args.out.scales)[indices[row]] = scales[row];
  }
  if (!args.out.swizzled || first_row >= args.padded_rows) return;
  uint8_t* swizzled = args.out.swizzled + swizzled_index(first_row, 2 * pair, 2 * args.row_pairs);
  MEGAFP4_UNROLL
  for (int row = 0; row < kThreadRows; ++row) word_at<uint16_t>(swizzled + swizzled_index(row, 0, 0)) = scales[row];
}

}  // namespace

bool try_encode_rows(const QuantizeArgs& args, const Target& target) {
  const Spec& spec = args.rowwise.spec;
  const bool common_rule =
      spec.rule == Rule::kMax || (spec.rule == Rule::kFourOverSix && spec.error == Error::kSquared);
  const bool plain =
      !spec.tiled && !spec.hadamard && spec.rounding == Rounding::kNearest && spec.scaling == Scaling::kTensor;
  const bool whole_atoms = args.x.cols > 0 && args.x.cols % (kAtomBlocks * kBlock) == 0 && aligned(args.x.data, 0, 16);
  const bool dense = !args.groups.offsets && args.x.rows > 0 && args.x.dtype == DType::kBFloat16;
  if (args.transposed.wanted || !dense || !common_rule || !plain || !whole_atoms) return false;

  const int64_t rows = round_up(args.x.rows, args.rowwise.swizzled ? kAtomRows : kThreadRows);
  const int64_t row_pairs = args.x.cols / kThreadCols, threads = rows / kThreadRows * row_pairs;
  if (larger(threads, rows) > INT32_MAX) return false;
  const auto kernel = spec.rule == Rule::kMax ? encode_rows<Rule::kMax, false>
                      : spec.fast_math        ? encode_rows<Rule::kFourOverSix, true>
                                              : encode_rows<Rule::kFourOverSix, false>;
  launch("encode_rows", kernel, ceil_div(threads, kThreads), kThreads, target,
         RowsArgs{static_cast<const uint4*>(args.x.data), args.rowwise, static_cast<uint32_t>(args.x.rows),
                  static_cast<uint32_t>(row_pairs), static_cast<uint32_t>(rows)});
  return true;
}

}  // namespace megafp4::cuda
