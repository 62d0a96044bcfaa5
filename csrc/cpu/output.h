// Writing float32 results in the output's own type.
#pragma once

#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {

template <DType kType>
MEGAFP4_INLINE void store_elements(F32 values, bool accumulate, uint8_t* out) {
  if (accumulate) values += load_elements<kType>(out);
  if constexpr (kType == DType::kFloat32) {
    memcpy(out, &values, sizeof values);
  } else {
    store_shorts(kType == DType::kFloat16 ? float16_bits(values) : bfloat16_bits(values), out);
  }
}

template <DType kType>
void store_run_of(const F32* values, int64_t count, bool accumulate, uint8_t* out) {
  constexpr int kBytes = element_bytes(kType);
  for (; count >= kLanes; count -= kLanes, out += kLanes * kBytes) store_elements<kType>(*values++, accumulate, out);
  if (count == 0) return;
  uint8_t edge[kLanes * kBytes] = {};
  if (accumulate) memcpy(edge, out, count * kBytes);
  store_elements<kType>(*values, accumulate, edge);
  memcpy(out, edge, count * kBytes);
}

// Writes or adds `count` values to `out`, from its element `first` on.
inline void store_run(const F32* values, int64_t count, bool accumulate, const Matrix& out, int64_t first) {
  uint8_t* target = static_cast<uint8_t*>(out.data) + first * element_bytes(out.dtype);
  switch (out.dtype) {
    case DType::kFloat32:
      return store_run_of<DType::kFloat32>(values, count, accumulate, target);
    case DType::kBFloat16:
      return store_run_of<DType::kBFloat16>(values, count, accumulate, target);
    case DType::kFloat16:
      return store_run_of<DType::kFloat16>(values, count, accumulate, target);
  }
}

}  // namespace megafp4::MEGAFP4_ISA
