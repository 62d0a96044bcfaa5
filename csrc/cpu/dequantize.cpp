#include "core/groups.h"
#include "cpu/decode.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace megafp4::MEGAFP4_ISA {

void dequantize(const DequantizeArgs& args, int threads) {
  constexpr int64_t kTaskRows = 64;
  const float* scale_values = scale_table();
  const int64_t rows = args.out.rows, cols = args.out.cols;
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < smaller((task + 1) * kTaskRows, rows); ++row) {
      const uint8_t *codes = args.source.codes.at(0, row), *scales = args.source.scales.at(0, row);
      const float tensor_scale = *args.source.tensor_scale.at(0, row);
      float* out = static_cast<float*>(args.out.data) + row * cols;
      for (int64_t col = 0; col < cols; col += kBlock) {
        F32 values[kBlockVectors];
        decode_block(codes + col / 2, scale_values[scales[col / kBlock]], values);
        for (F32& value : values) value *= tensor_scale;
        if (col + kBlock <= cols) {
          for (int i = 0; i < kBlockVectors; ++i) memcpy(out + col + i * kLanes, &values[i], sizeof(F32));
        } else {
          memcpy(out + col, values, (cols - col) * sizeof(float));
        }
      }
    }
  });
}

}  // namespace megafp4::MEGAFP4_ISA
