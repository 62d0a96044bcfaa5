// Each `try_` launches a kernel that is specialised for the specs of a shipped recipe, and returns true, if one serves.
#pragma once

#include "cuda/kernels.h"

namespace megafp4::cuda {

void clear_amaxes(const QuantizeArgs& args, const Target& target);

// The amaxes must be clear.
bool try_amax_specialised(const QuantizeArgs& args, const Target& target);
bool try_encode_specialised(const QuantizeArgs& args, const Target& target);
// For power-of-two tensor scales. It fills the amaxes too.
bool try_draft_specialised(const QuantizeArgs& args, const Target& target);

}  // namespace megafp4::cuda
