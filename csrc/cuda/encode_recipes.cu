// The specialised kernels for the recipes whose amax is measured first.
#include "cuda/encode_squares.cuh"
#include "cuda/specialised.cuh"

namespace megafp4::cuda {
namespace {

struct Max : Fixed<Rule::kMax> {};
struct Tiled : Fixed<Rule::kMax, Rounding::kNearest, Scaling::kTensor, Error::kSquared, false, true> {};
struct Stochastic : Fixed<Rule::kMax, Rounding::kStochastic> {};
struct FourOverSix : Fixed<Rule::kFourOverSix> {};
struct FourOverSixUnbiased : Fixed<Rule::kFourOverSix, Rounding::kUnbiased> {};
struct FourOverSixFastMath : Fixed<Rule::kFourOverSix, Rounding::kNearest, Scaling::kTensor, Error::kSquared, true> {};
struct Search : Fixed<Rule::kSearch> {};
struct SearchUnbiased : Fixed<Rule::kSearch, Rounding::kUnbiased> {};

template <class Input, class Weight, class Gradient>
bool try_recipe(const QuantizeArgs& args, const Target& target) {
  return try_squares<Input, Rotated<Input>>(args, target) || try_squares<Weight, Weight>(args, target) ||
         try_squares<Gradient, Rotated<Gradient>>(args, target);
}

}  // namespace

bool try_encode_specialised(const QuantizeArgs& args, const Target& target) {
  return fits_squares(args, target) && (try_recipe<Max, Tiled, Stochastic>(args, target) ||
                                        try_recipe<FourOverSix, FourOverSix, FourOverSixUnbiased>(args, target) ||
                                        try_recipe<Search, Search, SearchUnbiased>(args, target) ||
                                        try_squares<FourOverSixFastMath, Absent>(args, target));
}

}  // namespace megafp4::cuda
