// The specialised kernels for the fast recipe, which find the amax as they encode: input, weight, gradient.
#include "cuda/encode_squares.cuh"
#include "cuda/specialised.cuh"

namespace megafp4::cuda {

bool try_draft_specialised(const QuantizeArgs& args, const Target& target) {
  if (!fits_squares(args, target)) return false;
  return try_squares<WideSearch, Rotated<WideMax>>(args, target) || try_squares<WideSearch, WideSearch>(args, target) ||
         try_squares<WideUnbiased, Rotated<WideUnbiased>>(args, target);
}

}  // namespace megafp4::cuda
