// The blocks that the encoder's walks hand to its arithmetic.
#pragma once

#include "core/block.h"

namespace megafp4::MEGAFP4_ISA {

// A block's way to its scale is one long chain. Taking each step for several vectors lets their chains overlap.
constexpr int kBatch = 4;

struct Batch {
  F32 values[kBatch][kBlock];
  TensorScale tensors[kBatch];
  NoisePlace places[kBatch];
  EncodedBlock encoded[kBatch];
  F32 amax{};  // Gathered only for a power-of-two tensor scale.
};

// Encodes the batch as the general arithmetic would, but cheaply. False, with nothing done, if it has no way to.
bool quantize_tuned(const Spec& spec, int count, Batch& batch);

}  // namespace megafp4::MEGAFP4_ISA
