// What Python hands to a kernel, on any device. Shapes and sizes are checked before they get here.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MEGAFP4_INLINE __device__ __forceinline__
#define MEGAFP4_HOST_DEVICE __host__ __device__ __forceinline__
#elif defined(MEGAFP4_EMULATED)
// Inlining everything would only make the emulator slow to compile.
#define MEGAFP4_INLINE inline
#define MEGAFP4_HOST_DEVICE inline
#else
#define MEGAFP4_INLINE inline __attribute__((always_inline))
#define MEGAFP4_HOST_DEVICE MEGAFP4_INLINE
#endif

namespace megafp4 {

constexpr int kBlock = 16;
constexpr int kBlockBytes = kBlock / 2;

// The order of each enum is that of its names in megafp4/format/spec.py.
enum class DType { kFloat32, kBFloat16, kFloat16 };
enum class Rule { kMax, kFourOverSix, kSearch, kSearchFour };
enum class Error { kSquared, kAbsolute, kInteger };
enum class Rounding { kNearest, kStochastic, kUnbiased, kUnbiasedFast };
enum class Scaling { kTensor, kRow, kNone, kPowerOfTwo };

MEGAFP4_HOST_DEVICE constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

struct Spec {
  Rule rule;
  Error error;
  bool fast_math;
  bool tiled;
  Rounding rounding;
  bool hadamard;
  Scaling scaling;
  float ceiling;

  MEGAFP4_HOST_DEVICE constexpr bool unbiased() const {
    return rounding == Rounding::kUnbiased || rounding == Rounding::kUnbiasedFast;
  }
  MEGAFP4_HOST_DEVICE constexpr bool power_of_two() const { return scaling == Scaling::kPowerOfTwo; }
};

// Contiguous and row-major.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows;
  int64_t cols;
};

// Consecutive groups of rows. `offsets` holds count + 1 starts among the plain rows, then count + 1 among the padded
// rows, which are multiples of 16 for quantized operands. A dense tensor is one group with no offsets.
struct Groups {
  const int64_t* offsets;
  int count;
  int64_t rows;
  int64_t padded_rows;
};

// Where a shard's index i lies in the whole tensor: offset + i / segment * stride + i % segment, or offset + i.
struct Axis {
  uint32_t offset;
  uint32_t segment;
  uint32_t stride;
};

struct Placement {
  Axis rows;
  Axis cols;
  uint32_t first_group;
};

// One layout of a quantized tensor. Row-wise: codes [padded_rows, blocks * 8], and an amax and a tensor scale for each
// group or each padded row. Transposed: codes [cols, blocks * 8], and those for each group or each [group, col].
struct Operand {
  bool wanted;
  Spec spec;
  float* amax;
  uint8_t* codes;
  uint8_t* scales;
  float* tensor_scale;
  uint8_t* swizzled;  // If not null, a second copy of the scales goes here, in the tensor cores' order.
  uint64_t key;
  // With a power-of-two tensor scale, encoding writes these and the amax, and narrow_scales the three kinds of scale.
  uint16_t* wide_scales;
  // The forms of Form in megafp4/format/layout.py, which only the CUDA kernels write. With values, codes may be null.
  void* values;
  bool compact;
};

struct QuantizeArgs {
  Matrix x;
  Groups groups;
  Operand rowwise;
  Operand transposed;
  const int64_t* draw;  // Added to each key. It is in device memory so that a graph replay can change it.
  Placement placement;
};

// The classes of megafp4/format/producers.py, whose docstrings say what they compute.
enum class Produces { kSwiglu, kSwigluGradient, kDraftedRows, kNormalized };
constexpr int kDotCols = 64;

struct DraftedRow {
  const uint8_t* codes;
  const uint16_t* wide_scales;
  const uint32_t* amax_bits;
};

// For kNormalized, `gate` is its input, `up` its one row of gains, and `row_weights` its factors.
struct Producer {
  Produces kind;
  int64_t width;  // The elements in a row of the gate, or of a record.
  int64_t pitch;  // From one row to the next: elements of the gate and of up, or bytes of the records.
  const void* gate;
  const void* up;
  const float* row_weights;
  const void* upstream;
  int64_t first_col;
  float* row_dots;
  const uint8_t* records;
  const int32_t* order;

  MEGAFP4_INLINE DraftedRow drafted_row(int64_t row) const {
    const uint8_t* record = records + order[row] * pitch;
    const uint32_t code_bytes = (static_cast<uint32_t>(width) + kBlock - 1) / kBlock * kBlockBytes;
    return {record, reinterpret_cast<const uint16_t*>(record + code_bytes),
            reinterpret_cast<const uint32_t*>(record + pitch) - 1};
  }
};

// `quantize.x` has the type and the shape of the producer's matrix. Only the kernel that writes that matrix has its
// data.
struct ProducedArgs {
  QuantizeArgs quantize;
  Producer producer;
};

// Makes the records of kDraftedRows from the rows of `x` and their drafts.
struct SealArgs {
  Matrix x;
  const uint8_t* codes;
  const uint16_t* wide_scales;
  uint8_t* records;
  int64_t record_bytes;
};

// Row i of `out` is the sum of the `count` rows that order[i] names. Each is first multiplied by its weight, if there
// are any, and rounded.
struct SumRowsArgs {
  const void* rows;
  const int32_t* order;
  int count;
  const float* weights;
  Matrix out;
};

// In the order of SUMS in megafp4/backends/base.py. The counts come first, and the last is a maximum.
enum Sum {
  kElements,
  kBlocks,
  kUnderflows,
  kClipped,
  kZeroScaleBlocks,
  kRescaledBlocks,
  kSignal,
  kSquaredError,
  kAmax
};
constexpr int kCountedSums = kSignal;
constexpr int kSumCount = kAmax + 1;

// Compares the one wanted operand of `source` with its x. The operand is only read, and its amax is not.
struct StatisticsArgs {
  QuantizeArgs source;
  double* sums;  // [groups, kSumCount]
};

template <class T>
struct Strided {
  const T* data;
  int64_t group_stride;
  int64_t row_stride;

  MEGAFP4_INLINE const T* at(int64_t group, int64_t row) const {
    return data + group * group_stride + row * row_stride;
  }
};

struct Packed {
  Strided<uint8_t> codes;
  Strided<uint8_t> scales;
  Strided<float> tensor_scale;
};

struct DequantizeArgs {
  Packed source;
  Matrix out;
};

// out = a @ b.T. Grouped over rows: the groups split a's rows, each meets its own b, and out is [rows, n].
// Grouped over the contraction: they split the blocks of both, and out is [groups, m, n].
struct GemmArgs {
  Packed a;
  Matrix a_float;  // Stands for `a` where it has data: unpadded rows of blocks * 16 elements.
  Packed b;
  Groups groups;
  bool over_contraction;
  int64_t m;
  int64_t n;
  int64_t blocks;
  Matrix out;
  bool accumulate;
};

// Strides count elements. Depth runs along the contraction, and a row of `b` is a column of the result.
struct FloatOperand {
  const void* data;
  int64_t group_stride;
  int64_t row_stride;
  int64_t depth_stride;
};

// As GemmArgs, for operands of one floating-point type. Nothing is padded, so `groups` holds only the plain starts.
struct FloatGemmArgs {
  FloatOperand a;
  FloatOperand b;
  DType dtype;
  Groups groups;
  bool over_contraction;
  int64_t m;
  int64_t n;
  int64_t depth;
  Matrix out;
  bool accumulate;
};

// Copies rows between the plain and the padded row space. Padding is written as zeros.
struct PadArgs {
  const uint8_t* source;
  uint8_t* out;
  int64_t row_bytes;
  Groups groups;
  bool to_padded;
};

// Fills Groups::offsets. Splits that are negative or do not add up to `rows` make every group empty.
struct OffsetsArgs {
  const int64_t* splits;
  int64_t* offsets;
  int count;
  int64_t rows;
  int64_t capacity;  // Where the last group's padding ends.
  int64_t align;
  int32_t* ends;  // If not null, [2, count]: the offsets after the first, as libraries take them.
};

// The result of one of PyTorch's grouped products, which leaves out an empty group. Over the contraction, that group's
// matrix becomes zero. After bad splits, which leave every group out, all of it becomes NaN.
struct UnwrittenArgs {
  uint8_t* out;
  int64_t bytes;  // Of one group's matrix, or over rows of them all.
  Groups groups;  // Only the starts among the plain rows are read.
  bool over_contraction;
};

struct SwizzleArgs {
  Strided<uint8_t> scales;
  uint8_t* out;
  int count;
  int64_t rows;
  int64_t blocks;
};

}  // namespace megafp4
