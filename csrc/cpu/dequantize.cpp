#include "core/groups.h"
#include "cpu/decode.h"
#include "cpu/kernels.h"
#include "cpu/output.h"
#include "cpu/parallel.h"

namespace megafp4::MEGAFP4_ISA {

void dequantize(const DequantizeArgs& args, int threads) {
  constexpr int64_t kTaskRows = 64, kRunBlocks = 16;
  const float* scale_values = scale_table();
  const int64_t rows = args.out.rows, cols = args.out.cols;
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < smaller((task + 1) * kTaskRows, rows); ++row) {
      const uint8_t *codes = args.source.codes.at(0, row), *scales = args.source.scales.at(0, row);
      const float tensor_scale = *args.source.tensor_scale.at(0, row);
      for (int64_t col = 0; col < cols; col += kRunBlocks * kBlock) {
        const int64_t count = smaller(kRunBlocks * kBlock, cols - col);
        F32 run[kRunBlocks * kBlockVectors];
        for (int64_t block = 0; block * kBlock < count; ++block) {
          F32 values[kBlockVectors];
          decode_block(codes + col / 2 + block * kBlockBytes, scale_values[scales[col / kBlock + block]], values);
          for (int i = 0; i < kBlockVectors; ++i) run[block * kBlockVectors + i] = values[i] * tensor_scale;
        }
        store_run(run, count, false, args.out, row * cols + col);
      }
    }
  });
}

}  // namespace megafp4::MEGAFP4_ISA
