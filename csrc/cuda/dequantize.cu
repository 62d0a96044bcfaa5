#include "cuda/convert.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kThreads = 256;
// Half a block: one word of codes, and one 16-byte store of 16-bit results.
constexpr int kThreadCols = 8;

__global__ void __launch_bounds__(kThreads) dequantize_words(const __grid_constant__ DequantizeArgs args) {
  const Matrix& out = args.out;
  const int64_t row_words = ceil_div(out.cols, kThreadCols);
  const int64_t thread = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t row = thread / row_words, word = thread - row * row_words;
  if (row >= out.rows) return;

  const uint32_t codes = word_at<uint32_t>(args.source.codes.at(0, row) + word * 4);
  float v[kThreadCols];
  decode_floats(codes, pair_multiplier(args.source.scales.at(0, row)[word / 2]), *args.source.tensor_scale.at(0, row),
                v);

  const int64_t col = word * kThreadCols, index = row * out.cols + col;
  if (out.cols % kThreadCols != 0) {
    MEGAFP4_UNROLL
    for (int i = 0; i < kThreadCols; ++i) {
      if (col + i < out.cols) store_element(out, index + i, v[i], false);
    }
  } else if (out.dtype == DType::kFloat32) {
    uint4* target = static_cast<uint4*>(out.data) + index / 4;
    target[0] = uint4{to_bits(v[0]), to_bits(v[1]), to_bits(v[2]), to_bits(v[3])};
    target[1] = uint4{to_bits(v[4]), to_bits(v[5]), to_bits(v[6]), to_bits(v[7])};
  } else {
    static_cast<uint4*>(out.data)[index / kThreadCols] =
        uint4{pack_halves(out.dtype, v[0], v[1]), pack_halves(out.dtype, v[2], v[3]),
              pack_halves(out.dtype, v[4], v[5]), pack_halves(out.dtype, v[6], v[7])};
  }
}

}  // namespace

void dequantize(const DequantizeArgs& args, const Target& target) {
  const int64_t threads = args.out.rows * ceil_div(args.out.cols, kThreadCols);
  launch("dequantize", dequantize_words, ceil_div(threads, kThreads), kThreads, target, args);
}

}  // namespace megafp4::cuda
