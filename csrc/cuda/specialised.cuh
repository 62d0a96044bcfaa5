// Each `try_` launches a kernel that is specialised for the specs of a shipped recipe, and returns true, if one serves.
#pragma once

#include <stdexcept>

#include "cuda/kernels.h"

namespace megafp4::cuda {

inline void require_general(const Target& target) {
  if (!target.general) {
    throw std::runtime_error(
        "the general quantizer failed its self-check on this GPU, so only bfloat16 under a shipped recipe's specs can "
        "be quantized: python -m megafp4.doctor says more");
  }
}

bool try_amax_specialised(const QuantizeArgs& args, const Target& target);
bool try_encode_specialised(const QuantizeArgs& args, const Target& target);
// For power-of-two tensor scales. It fills the amaxes too.
bool try_draft_specialised(const QuantizeArgs& args, const Target& target);

}  // namespace megafp4::cuda
