#include <stdexcept>

#include "cpu/kernels.h"

namespace megafp4::cpu {
namespace {

struct InstructionSet {
  std::string name;
  Kernels kernels;
};

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef MEGAFP4_BUILT_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", {avx2::amax, avx2::encode, avx2::statistics, avx2::dequantize, avx2::gemm}});
    }
#endif
    found.push_back(
        {"portable", {portable::amax, portable::encode, portable::statistics, portable::dequantize, portable::gemm}});
    return found;
  }();
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const InstructionSet& set : supported()) {
    if (set.name == instruction_set) return set.kernels;
  }
  throw std::invalid_argument("this processor or build has no instruction set named '" + instruction_set + "'");
}

}  // namespace megafp4::cpu
