#pragma once

#include "cuda/kernels.h"

namespace megafp4::cuda {

// Launches a specialised kernel and returns true, if `args` ask for one of the common row-wise quantizations.
bool try_encode_rows(const QuantizeArgs& args, const Target& target);

}  // namespace megafp4::cuda
