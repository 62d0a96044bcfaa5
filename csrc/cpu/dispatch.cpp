#include <stdexcept>

#include "cpu/kernels.h"

#ifdef MEGAFP4_BUILT_X86
#include <cpuid.h>
#endif

namespace megafp4::cpu {
namespace {

struct InstructionSet {
  std::string name;
  Kernels kernels;
};

#define MEGAFP4_INSTRUCTION_SET(isa)                                                                                  \
  InstructionSet {                                                                                                    \
    #isa, {                                                                                                           \
      isa::amax, isa::encode, isa::encode_produced, isa::produce, isa::place_rows, isa::sum_rows, isa::narrow_scales, \
          isa::statistics, isa::dequantize, isa::gemm                                                                 \
    }                                                                                                                 \
  }

#ifdef MEGAFP4_BUILT_X86
// Older Clangs do not know this feature by name.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef MEGAFP4_BUILT_X86
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(MEGAFP4_INSTRUCTION_SET(avx512));
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
      found.push_back(MEGAFP4_INSTRUCTION_SET(avx2));
    }
#endif
    found.push_back(MEGAFP4_INSTRUCTION_SET(portable));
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
