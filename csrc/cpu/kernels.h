// The CPU kernels of one instruction set, and the choice among the sets.
#pragma once

#include <string>
#include <vector>

#include "core/args.h"

namespace megafp4::cpu {

// Every kernel takes its thread count, since OpenMP's own setting is not shared between Python threads.
struct Kernels {
  void (*amax)(const QuantizeArgs&, int threads);
  void (*encode)(const QuantizeArgs&, int threads);
  void (*encode_produced)(const ProducedArgs&, int threads);
  void (*produce)(const ProducedArgs&, int threads);
  void (*place_rows)(const ProducedArgs&, int threads);
  void (*sum_rows)(const SumRowsArgs&, int threads);
  void (*narrow_scales)(const QuantizeArgs&, int threads);
  void (*statistics)(const StatisticsArgs&, int threads);
  void (*dequantize)(const DequantizeArgs&, int threads);
  void (*gemm)(const GemmArgs&, int threads);  // An `a` that is not packed must be float32.
};

// The instruction sets that this processor can run, the fastest first.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

void pad_rows(const PadArgs& args, int threads);

}  // namespace megafp4::cpu

#define MEGAFP4_DECLARE_KERNELS(isa)                      \
  namespace megafp4::isa {                                \
  void amax(const QuantizeArgs&, int threads);            \
  void encode(const QuantizeArgs&, int threads);          \
  void encode_produced(const ProducedArgs&, int threads); \
  void produce(const ProducedArgs&, int threads);         \
  void place_rows(const ProducedArgs&, int threads);      \
  void sum_rows(const SumRowsArgs&, int threads);         \
  void narrow_scales(const QuantizeArgs&, int threads);   \
  void statistics(const StatisticsArgs&, int threads);    \
  void dequantize(const DequantizeArgs&, int threads);    \
  void gemm(const GemmArgs&, int threads);                \
  }

MEGAFP4_DECLARE_KERNELS(portable)
MEGAFP4_DECLARE_KERNELS(avx2)
MEGAFP4_DECLARE_KERNELS(avx512)
