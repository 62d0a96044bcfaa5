// From rows of packed blocks to the GEMM's operands, which hold a row in each lane.
#pragma once

#include "cpu/block_dot.h"

namespace megafp4::MEGAFP4_ISA {

// Unpacks `blocks` blocks of up to kLanes rows, into every kOutStep-th element of `out`. Missing rows are zero.
// Each row is multiplied by its lane of `power`.
template <int kOutStep, class Blocks>
void unpack_slab(const Packed& source, int group, int64_t row, int64_t rows, int64_t first, int blocks, F32 power,
                 Blocks* out) {
  constexpr int kStep = 4;  // The blocks whose scales fill a word.
  const int64_t stride = source.codes.row_stride, scale_stride = source.scales.row_stride;
  for (int block = 0; block < blocks; block += kStep) {
    const int count = static_cast<int>(smaller(kStep, blocks - block));
    U32 words[2 * kStep], scales{};
    const auto load_words = [&](const uint8_t* codes, int64_t row_stride) {
      load_transposed(codes, row_stride, words);
      load_transposed(codes + 16, row_stride, words + 4);
    };
    if (count == kStep && rows >= kLanes) {
      load_words(source.codes.at(group, row) + (first + block) * kBlockBytes, stride);
      const uint8_t* bytes = source.scales.at(group, row) + first + block;
      // Rows lie too far apart for the processor to foresee. These are the same blocks of the next kLanes rows.
      for (int lane = kLanes; block % 8 == 0 && lane < smaller(rows, 2 * kLanes); ++lane) {
        __builtin_prefetch(source.codes.at(group, row + lane) + (first + block) * kBlockBytes);
        if (block == 0) __builtin_prefetch(bytes + lane * scale_stride);
      }
      MEGAFP4_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) scales[lane] = load<uint32_t>(bytes + lane * scale_stride);
    } else {
      uint8_t edge[kLanes][kStep * kBlockBytes] = {}, edge_scales[kLanes][kStep] = {};
      for (int lane = 0; lane < smaller(rows, kLanes); ++lane) {
        const uint8_t* codes = source.codes.at(group, row + lane) + (first + block) * kBlockBytes;
        const uint8_t* bytes = source.scales.at(group, row + lane) + first + block;
        MEGAFP4_UNROLL
        for (int i = 0; i < kStep; ++i) {
          if (i >= count) break;
          memcpy(edge[lane] + i * kBlockBytes, codes + i * kBlockBytes, kBlockBytes);
          edge_scales[lane][i] = bytes[i];
        }
      }
      load_words(edge[0], sizeof edge[0]);
      scales = load<U32>(edge_scales);
    }
    for (int i = 0; i < count; ++i) {
      unpack(words + 2 * i, e4m3_value((scales >> (8 * i)) & 0xffu) * power, out[(block + i) * kOutStep]);
    }
  }
}

}  // namespace megafp4::MEGAFP4_ISA
