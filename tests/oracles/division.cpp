// The product with a two-part reciprocal against IEEE division.
#include "checks.h"
#include "cuda/convert.cuh"

namespace {

using namespace megafp4::cuda;

template <int kRange>
void division() {
  const auto quotient = [](uint32_t bits) { return DeviceConvert::divide_before_squaring(from_bits(bits), kRange); };
  const auto compare = [&](uint32_t bits) {
    const float found = quotient(bits), expected = from_bits(bits) / kRange;
    if (expected >= 0x1p-120f) return expect_equal("quotient", bits, to_bits(found), to_bits(expected));
    expect_equal("tiny quotient within a step", bits, to_bits(found) + 1 - to_bits(expected) <= 2, true);
  };
  // Away from the subnormals, the exponent scales every step exactly.
  for (uint32_t exponent : {127u, 254u}) {
    for (uint32_t mantissa = 0; mantissa < 1u << 23; ++mantissa) compare(exponent << 23 | mantissa);
  }
  // Sampled, since arithmetic on subnormals is slow.
  for (uint32_t bits = 0; bits < 0x7f800000u; bits += 1021) compare(bits);
  compare(0x7f800000u);
}

}  // namespace

int main(int argc, char** argv) { return run_check(argc, argv, {{"1536", division<1536>}, {"2688", division<2688>}}); }
