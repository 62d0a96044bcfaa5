// SiLU from steps that round alike on every device. megafp4/backends/reference/producers.py is its readable form.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

// Beyond this, the sigmoid is taken as constant, which keeps every step a normal float.
constexpr float kGateLimit = 80.0f;

// `Math` gives the type of the values, a CPU's vector or a GPU's pair, and the steps that are no operators.
template <class Math>
struct Silu {
  using Values = typename Math::Values;

  Values sigmoid;
  Values value;

  MEGAFP4_INLINE explicit Silu(Values gate) {
    // Adding kRounder rounds to a whole number, and leaves that number plus the exponent's bias in the last bits.
    constexpr float kLog2E = 0x1.715476p0f, kRounder = 0x1.8p23f + 127;
    constexpr float kPowerOfTwo[] = {0x1.3cea88p-7f, 0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1.0f};
    gate = Math::at_least_keeping_nan(gate, -kGateLimit);
    const Values limited = Math::at_most(gate, kGateLimit);
    const Values rounded = fused(limited, Math::all(-kLog2E), Math::all(kRounder));
    const Values fraction = fused(limited, Math::all(-kLog2E), Math::all(kRounder) + -rounded);
    Values power = Math::all(0x1.5bba14p-10f);
    MEGAFP4_UNROLL
    for (const float coefficient : kPowerOfTwo) power = fused(power, fraction, Math::all(coefficient));
    sigmoid = Math::reciprocal(fused(power, Math::exponent_from_last_bits(rounded), Math::all(1.0f)));
    value = gate * sigmoid;
  }

  MEGAFP4_INLINE Values slope() const { return fused(value, Math::all(1.0f) + -sigmoid, sigmoid); }
};

}  // namespace megafp4::MEGAFP4_ISA
