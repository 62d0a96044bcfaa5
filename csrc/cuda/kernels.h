// The CUDA kernels' host entry points. None waits for the device, and each throws if its launch fails.
#pragma once

#include <cstdint>

#include "core/args.h"

namespace megafp4::cuda {

struct Target {
  int device;
  void* stream;
  // The quantizers that may run. One is left out if it failed its self-check.
  bool specialised;
  bool general;
  // Zeros that nothing else uses until the kernel ends, or null: see AmaxTally.
  uint32_t* tally;
};

// Quantized groups must start on multiples of 64 padded rows.
void amax(const QuantizeArgs& args, const Target& target);
void encode(const QuantizeArgs& args, const Target& target);
// Only for bfloat16 in aligned pieces of 8 elements, under the fast recipe's specs.
void encode_produced(const ProducedArgs& args, const Target& target);
void produce(const ProducedArgs& args, const Target& target);
void place_rows(const ProducedArgs& args, const Target& target);
// These two take bfloat16 that starts on 16 bytes, in rows of whole blocks and of multiples of 8.
void seal_records(const SealArgs& args, const Target& target);
void sum_rows(const SumRowsArgs& args, const Target& target);
void narrow_scales(const QuantizeArgs& args, const Target& target);
// Fills the values of the one wanted operand, in the dtype of x. They include its tensor scale, unless that is null.
void decode_operand(const QuantizeArgs& args, const Target& target);
void statistics(const StatisticsArgs& args, const Target& target);
void dequantize(const DequantizeArgs& args, const Target& target);
void swizzle_scales(const SwizzleArgs& args, const Target& target);
void pad_rows(const PadArgs& args, const Target& target);
void fill_unwritten(const UnwrittenArgs& args, const Target& target);
void group_offsets(const OffsetsArgs& args, const Target& target);

// Packed times packed on bfloat16 tensor cores, and on the FP4 ones of sm_120 and sm_121.
void gemm_decoding(const GemmArgs& args, const Target& target);
void gemm_block_scaled(const GemmArgs& args, const Target& target);
// Floating point times packed, for few rows in each group.
void gemm_few_rows(const GemmArgs& args, const Target& target);
// Floating point times floating point, in groups.
void gemm_floats(const FloatGemmArgs& args, const Target& target);

}  // namespace megafp4::cuda
