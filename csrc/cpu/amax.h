// Merging the largest magnitudes that lanes and threads have seen.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

inline void raise_to(float* amax, uint32_t bits) {
  typedef uint32_t __attribute__((may_alias)) AliasedBits;
  AliasedBits* target = reinterpret_cast<AliasedBits*>(amax);
  uint32_t seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(target, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

inline uint32_t largest_lane(F32 magnitudes) {
  const U32 bits = to_bits(magnitudes);
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = bits[lane] > largest ? bits[lane] : largest;
  return largest;
}

}  // namespace megafp4::MEGAFP4_ISA
