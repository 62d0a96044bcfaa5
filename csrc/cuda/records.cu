// Rows on their way to and from experts: packing a token's 4 bits into a record, and adding up its experts' results.
#include "cuda/paired_block.cuh"

namespace megafp4::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kVector = 8;

// A warp writes one record.
__global__ void __launch_bounds__(kRowThreads) seal_rows(const __grid_constant__ SealArgs args) {
  const int64_t row = (static_cast<int64_t>(blockIdx.x) * kRowThreads + threadIdx.x) / kWarp;
  if (row >= args.x.rows) return;
  const int lane = threadIdx.x % kWarp, blocks = static_cast<int>(args.x.cols / kBlock);
  uint8_t* record = args.records + row * args.record_bytes;
  uint16_t* wide_scales = reinterpret_cast<uint16_t*>(record + blocks * kBlockBytes);
  uint32_t halves = 0;
  for (int block = lane; block < blocks; block += kWarp) {
    const int64_t index = row * blocks + block;
    PackedBlock words;
    load_words(static_cast<const uint16_t*>(args.x.data) + index * kBlock, words);
    halves = ptx::larger_bfloat16x2(halves, largest_halves(words));
    word_at<uint2>(record + block * kBlockBytes) = word_at<uint2>(args.codes + index * kBlockBytes);
    wide_scales[block] = args.wide_scales[index];
  }
  const uint32_t amax = __reduce_max_sync(kAllLanes, to_bits(larger_half(halves)));
  uint32_t* last_word = reinterpret_cast<uint32_t*>(record + args.record_bytes) - 1;
  if (wide_scales + blocks + lane < reinterpret_cast<uint16_t*>(last_word)) wide_scales[blocks + lane] = 0;
  if (lane == 0) *last_word = amax;
}

// A thread adds up 8 neighbouring elements of one result.
__global__ void __launch_bounds__(kRowThreads) sum_vectors(const __grid_constant__ SumRowsArgs args) {
  constexpr int kAtOnce = 4;
  const uint32_t index = blockIdx.x * kRowThreads + threadIdx.x,
                 across = static_cast<uint32_t>(args.out.cols / kVector);
  const int64_t result = index / across;
  if (result >= args.out.rows) return;
  const uint4* source = static_cast<const uint4*>(args.rows) + index % across;
  ptx::Pair sums[kVector / 2] = {};
  MEGAFP4_KEEP_ROLLED
  for (int first = 0; first < args.count; first += kAtOnce) {
    uint32_t words[kAtOnce][kVector / 2];
    float weights[kAtOnce];
    MEGAFP4_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= args.count) continue;
      const int64_t row = args.order[result * args.count + first + i];
      load_words(source + row * across, words[i]);
      weights[i] = args.weights ? args.weights[row] : 1.0f;
    }
    MEGAFP4_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= args.count) continue;
      MEGAFP4_UNROLL
      for (int j = 0; j < kVector / 2; ++j) {
        const uint32_t word = args.weights ? packed(unpacked(words[i][j]) * ptx::both(weights[i])) : words[i][j];
        sums[j] = sums[j] + unpacked(word);
      }
    }
  }
  static_cast<uint4*>(args.out.data)[index] = {packed(sums[0]), packed(sums[1]), packed(sums[2]), packed(sums[3])};
}

}  // namespace

void seal_records(const SealArgs& args, const Target& target) {
  launch("seal_records", seal_rows, ceil_div(args.x.rows * kWarp, kRowThreads), kRowThreads, target, args);
}

void sum_rows(const SumRowsArgs& args, const Target& target) {
  const int64_t threads = args.out.rows * (args.out.cols / kVector);
  if (threads > INT32_MAX) throw std::invalid_argument("the tensor is too large for one launch");
  launch("sum_rows", sum_vectors, ceil_div(threads, kRowThreads), kRowThreads, target, args);
}

}  // namespace megafp4::cuda
