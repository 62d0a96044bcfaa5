// The emulator's mma.sync and ldmatrix against CuTe's layouts, and the scale swizzle against CUTLASS's.
#include <cute/tensor.hpp>
// CuTe's other headers need that one first.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm120.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <random>

#include "checks.h"
#include "cuda/swizzle.cuh"
#include "emulator/fragments.h"

namespace {

namespace emulator = megafp4::emulator;

// Column-major, as CuTe's layouts count. The values are small enough for exact sums in any order.
template <class Element>
std::vector<Element> random_matrix(int size, std::vector<float> choices) {
  static std::mt19937 generator;
  std::vector<Element> matrix(size);
  for (Element& element : matrix) element = Element(choices[generator() % choices.size()]);
  return matrix;
}

template <class Layout, class Element, int kRegisters>
void fill(uint32_t (&registers)[kRegisters], const std::vector<Element>& matrix, int lane) {
  constexpr int kBits = cute::sizeof_bits_v<Element>, kPacked = 32 / kBits;
  static_assert(cute::size<1>(Layout{}) == kRegisters * kPacked);
  for (int value = 0; value < kRegisters * kPacked; ++value) {
    registers[value / kPacked] |= uint32_t{matrix[Layout{}(lane, value)].raw()} << (value % kPacked * kBits);
  }
}

template <class Traits, class Element, bool kScaled>
void product() {
  constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK{});
  const std::vector<float> codes = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.5f, -1, -1.5f, -2, -3, -4, -6};
  const std::vector<float> scales = kScaled ? std::vector<float>{0.5f, 0.75f, 1, 1.5f, 2, 3} : std::vector<float>{1};
  const auto a = random_matrix<Element>(16 * kDepth, codes), b = random_matrix<Element>(8 * kDepth, codes);
  const auto a_scales = random_matrix<cute::float_ue4m3_t>(16 * 4, scales);
  const auto b_scales = random_matrix<cute::float_ue4m3_t>(8 * 4, scales);
  const auto start = random_matrix<float>(16 * 8, codes);
  std::vector<float> found(16 * 8, NAN);

  const char* error = emulator::run(1, 32, [&] {
    const int lane = emulator::threadIdx.x;
    const typename Traits::CLayout c_layout;
    uint32_t left[4] = {}, right[2] = {};
    fill<typename Traits::ALayout>(left, a, lane);
    fill<typename Traits::BLayout>(right, b, lane);
    float c[4];
    for (int value = 0; value < 4; ++value) c[value] = start[c_layout(lane, value)];
    if constexpr (kScaled) {
      const auto word = [&](auto layout, const auto& matrix, int rows) {
        uint32_t bytes = 0;
        for (int block = 0; block < 4; ++block) {
          const int index = layout(lane, 16 * block);
          bytes |= uint32_t{matrix[index % rows + index / rows / 16 * rows].raw()} << (8 * block);
        }
        return bytes;
      };
      // CuTe repeats scales within a quad. Thread selector 0 reads the first copy, so the others get NaN.
      constexpr uint32_t kNans = 0x7f7f7f7f;
      emulator::mma_block_scaled(c, left, right,
                                 lane % 4 < 2 ? word(typename Traits::SFALayout{}, a_scales, 16) : kNans,
                                 lane % 4 < 1 ? word(typename Traits::SFBLayout{}, b_scales, 8) : kNans);
    } else if constexpr (std::is_same_v<Element, cute::half_t>) {
      emulator::mma_float16(c, left, right);
    } else {
      emulator::mma_bfloat16(c, left, right);
    }
    for (int value = 0; value < 4; ++value) found[c_layout(lane, value)] = c[value];
  });
  expect_equal("launch failed", 0, error != nullptr, false);

  for (int index = 0; index < 16 * 8; ++index) {
    const int m = index % 16, n = index / 16;
    float expected = start[index];
    for (int k = 0; k < kDepth; ++k) {
      expected += float(a[m + 16 * k]) * float(a_scales[m + k / 16 * 16]) * float(b[n + 8 * k]) *
                  float(b_scales[n + k / 16 * 8]);
    }
    expect_equal("product matches", index, found[index] == expected, true);
  }
}

// CuTe maps a lane and a bit to a place among the 256 elements, on both sides. Each element holds its own place.
template <class Instruction, bool kTransposed>
void matrix_load() {
  using Traits = cute::Copy_Traits<Instruction>;
  const char* error = emulator::run(1, 32, [] {
    const int lane = emulator::threadIdx.x;
    uint16_t* row = static_cast<uint16_t*>(emulator::shared_memory(32 * 16)) + (lane * 5 % 32) * 8;
    for (int value = 0; value < 8; ++value) row[value] = typename Traits::SrcLayout{}(lane, 16 * value) / 16;
    uint32_t words[4];
    emulator::load_matrices(words, row, kTransposed);
    for (int value = 0; value < 8; ++value) {
      expect_equal("element", 8 * lane + value, words[value / 2] >> (value % 2 * 16) & 0xffff,
                   typename Traits::DstLayout{}(lane, 16 * value) / 16);
    }
  });
  expect_equal("launch failed", 0, error != nullptr, false);
}

void swizzle() {
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<16>;
  for (int rows : {1, 128, 300}) {
    for (int blocks : {1, 4, 10, 33}) {
      const auto a = Config::tile_atom_to_shape_SFA(cute::make_shape(rows, 1, 16 * blocks, 1));
      const auto b = Config::tile_atom_to_shape_SFB(cute::make_shape(1, rows, 16 * blocks, 1));
      const int64_t padded_blocks = megafp4::cuda::round_up(blocks, megafp4::cuda::kAtomBlocks);
      for (int index = 0; index < rows * blocks; ++index) {
        const int row = index / blocks, block = index % blocks;
        const int64_t found = megafp4::cuda::swizzled_index(row, block, padded_blocks);
        expect_equal("swizzled_index of a", index, found, a(row, 16 * block, 0));
        expect_equal("swizzled_index of b", index, found, b(row, 16 * block, 0));
      }
    }
  }
}

using Bfloat16 = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
using Float16 = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
using BlockScaled =
    cute::MMA_Traits<cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<cute::float_e2m1_t, cute::float_e2m1_t, float,
                                                                   cute::float_ue4m3_t, 16>>;

}  // namespace

int main(int argc, char** argv) {
  return run_check(argc, argv,
                   {{"bfloat16_mma", product<Bfloat16, cute::bfloat16_t, false>},
                    {"float16_mma", product<Float16, cute::half_t, false>},
                    {"block_scaled_mma", product<BlockScaled, cute::float_e2m1_t, true>},
                    {"ldmatrix", matrix_load<cute::SM75_U32x4_LDSM_N, false>},
                    {"ldmatrix_trans", matrix_load<cute::SM75_U16x8_LDSM_T, true>},
                    {"swizzle", swizzle}});
}
