// Both of our sets of conversions against NVIDIA's host implementations.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "checks.h"
#include "core/minifloat.h"
#include "emulator/numbers.h"

namespace {

using namespace megafp4;
using scalar::from_bits;
using scalar::SoftwareConvert;
using scalar::to_bits;

// Every format here keeps at most 10 mantissa bits, so these hold each tie and the floats on both sides of it.
template <class Visit>
void each_float(Visit visit) {
  for (uint32_t high = 0; high < 1u << 20; ++high) {
    for (uint32_t low : {0u, 1u, 0xfffu}) visit(high << 12 | low, from_bits(high << 12 | low));
  }
}

void expect_same_float(const char* what, uint32_t input, float found, float expected) {
  const auto canonical = [](float value) { return std::isnan(value) ? scalar::kNanBits : to_bits(value); };
  expect_equal(what, input, canonical(found), canonical(expected));
}

uint32_t nvidia_e2m1(float value) { return __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest); }
float nvidia_from_e2m1(uint32_t code) { return __half2float(__nv_cvt_fp4_to_halfraw(code, __NV_E2M1)); }

void e2m1() {
  for (uint32_t code = 0; code < 16; ++code) {
    expect_same_float("from_e2m1", code, emulator::from_e2m1(code), nvidia_from_e2m1(code));
    expect_same_float("e2m1_value", code, scalar::e2m1_value(code), nvidia_from_e2m1(code));
  }
  each_float([](uint32_t bits, float value) {
    const uint32_t expected = nvidia_e2m1(value);
    expect_equal("to_e2m1", bits, emulator::to_e2m1(value), expected);
    // A NaN shows in its block's scale, not in the codes.
    if (std::isnan(value)) return;
    float values[8] = {}, pair[2] = {std::fabs(value), std::fabs(value)};
    const uint32_t place = (bits >> 12) % 8;
    values[place] = value;
    expect_equal("nearest_codes", bits, SoftwareConvert::nearest_codes(values, 1.0f), expected << (4 * place));
    SoftwareConvert::round_pair(pair);
    for (float rounded : pair) expect_same_float("round_pair", bits, rounded, nvidia_from_e2m1(expected & 7));
  });
}

void e4m3() {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const float expected = __half2float(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3));
    expect_same_float("from_e4m3", byte, emulator::from_e4m3(byte), expected);
    expect_same_float("e4m3_value", byte, scalar::e4m3_value(byte), expected);
  }
  each_float([](uint32_t bits, float value) {
    const uint32_t expected = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
    expect_equal("to_e4m3", bits, emulator::to_e4m3(value), expected);
    if (bits <= 0x7f800000u) expect_equal("scale_byte", bits, SoftwareConvert::scale_byte(value), expected);
  });
}

void float16() {
  for (uint32_t bits = 0; bits < 1u << 16; ++bits) {
    const float expected = __half2float(__half_raw{static_cast<unsigned short>(bits)});
    expect_same_float("from_float16", bits, emulator::from_float16(bits), expected);
    expect_same_float("float16_value", bits, scalar::float16_value(bits), expected);
  }
  each_float([](uint32_t bits, float value) {
    expect_equal("to_float16", bits, emulator::to_float16(value), __half_raw(__float2half_rn(value)).x);
  });
}

void bfloat16() {
  for (uint32_t bits = 0; bits < 1u << 16; ++bits) {
    const float expected = __bfloat162float(__nv_bfloat16_raw{static_cast<unsigned short>(bits)});
    expect_same_float("from_bfloat16", bits, emulator::from_bfloat16(bits), expected);
  }
  each_float([](uint32_t bits, float value) {
    const __nv_bfloat16 expected = __float2bfloat16_rn(value);
    expect_equal("to_bfloat16", bits, emulator::to_bfloat16(value), __nv_bfloat16_raw(expected).x);
    // The CPU's rounding only meets NaNs with no low mantissa bits.
    if (std::isnan(value) && (bits & 0xffff)) return;
    float pair[2] = {value, value};
    SoftwareConvert::round_pair_to_bfloat16(pair);
    for (float rounded : pair) expect_same_float("round_pair_to_bfloat16", bits, rounded, __bfloat162float(expected));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return run_check(argc, argv, {{"e2m1", e2m1}, {"e4m3", e4m3}, {"float16", float16}, {"bfloat16", bfloat16}});
}
