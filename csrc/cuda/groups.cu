// Group offsets from splits that stay on the device, and moving rows in and out of the padded row space.
#include "cuda/launch.cuh"

namespace megafp4::cuda {
namespace {

MEGAFP4_INLINE long long running_sum(long long value) {
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const long long below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x >= distance) value += below;
  }
  return value;
}

MEGAFP4_INLINE long long last_lane(long long value) { return __shfl_sync(kAllLanes, value, kWarp - 1); }

// One warp. Every later kernel trusts these offsets, so this is where bad splits are bounded.
__global__ void __launch_bounds__(kWarp) scan_splits(const __grid_constant__ OffsetsArgs args) {
  long long total = 0;
  for (int group = threadIdx.x; group < args.count; group += kWarp) {
    const int64_t size = args.splits[group];
    total += size >= 0 && size <= args.rows ? size : args.rows + 1;
  }
  const bool valid = last_lane(running_sum(total)) == args.rows;

  int64_t *plain = args.offsets, *padded = args.offsets + args.count + 1;
  if (threadIdx.x == 0) plain[0] = padded[0] = 0;
  long long plain_end = 0, padded_end = 0;
  for (int first = 0; first < args.count; first += kWarp) {
    const int group = first + threadIdx.x;
    const int64_t size = valid && group < args.count ? args.splits[group] : 0;
    plain_end = last_lane(plain_end) + running_sum(size);
    padded_end = last_lane(padded_end) + running_sum(ceil_div(size, args.align) * args.align);
    if (group >= args.count) continue;
    plain[group + 1] = plain_end;
    padded[group + 1] = group == args.count - 1 ? args.capacity : padded_end;
    if (!args.ends) continue;
    args.ends[group] = static_cast<int32_t>(plain[group + 1]);
    args.ends[args.count + group] = static_cast<int32_t>(padded[group + 1]);
  }
}

constexpr int kCopyThreads = 256;

// A warp writes one row of the output.
template <class Word>
__global__ void __launch_bounds__(kCopyThreads) copy_rows(const __grid_constant__ PadArgs args) {
  const Groups& groups = args.groups;
  const int64_t row = (static_cast<int64_t>(blockIdx.x) * kCopyThreads + threadIdx.x) / kWarp;
  if (row >= (args.to_padded ? groups.padded_rows : groups.rows)) return;
  int64_t source_row = -1;
  if (args.to_padded) {
    const RowSpan span = locate(groups, row);
    if (span.rows_left > 0) source_row = span.source_row;
  } else if (splits_valid(groups)) {
    const GroupExtent extent = group_extent(groups, find_group(groups.offsets, groups.count, row));
    source_row = extent.padded_start + row - extent.start;
  }
  // Bad splits fill the output with bytes that are NaN in every float format.
  Word filler;
  memset(&filler, splits_valid(groups) ? 0 : 0xff, sizeof filler);
  const int64_t words = args.row_bytes / sizeof(Word);
  const Word* source = reinterpret_cast<const Word*>(args.source);
  Word* out = reinterpret_cast<Word*>(args.out) + row * words;
  if (source_row < 0) {
    for (int64_t i = threadIdx.x % kWarp; i < words; i += kWarp) out[i] = filler;
  } else {
    for (int64_t i = threadIdx.x % kWarp; i < words; i += kWarp) out[i] = source[source_row * words + i];
  }
}

constexpr int kFillBlocks = 8;

// Nearly every thread block has nothing to do. PyTorch's results have rows of whole 16-byte words.
__global__ void __launch_bounds__(kCopyThreads) fill_groups(const __grid_constant__ UnwrittenArgs args) {
  const int group = blockIdx.x / kFillBlocks;
  const int64_t* starts = args.groups.offsets + group;
  const bool valid = splits_valid(args.groups);
  if (valid && (!args.over_contraction || starts[1] > starts[0])) return;
  const uint32_t filler = valid ? 0 : UINT32_MAX;
  uint4* out = reinterpret_cast<uint4*>(args.out + group * args.bytes);
  for (int64_t i = blockIdx.x % kFillBlocks * kCopyThreads + threadIdx.x; i < args.bytes / 16;
       i += kFillBlocks * kCopyThreads) {
    out[i] = uint4{filler, filler, filler, filler};
  }
}

}  // namespace

void fill_unwritten(const UnwrittenArgs& args, const Target& target) {
  const int64_t matrices = args.over_contraction ? args.groups.count : 1;
  launch("fill_unwritten", fill_groups, matrices * kFillBlocks, kCopyThreads, target, args);
}

void group_offsets(const OffsetsArgs& args, const Target& target) {
  launch("group_offsets", scan_splits, 1, kWarp, target, args);
}

void pad_rows(const PadArgs& args, const Target& target) {
  const auto fits = [&](int bytes) {
    return aligned(args.source, args.row_bytes, bytes) && aligned(args.out, 0, bytes);
  };
  const auto kernel = fits(16) ? copy_rows<uint4> : fits(4) ? copy_rows<uint32_t> : copy_rows<uint8_t>;
  const int64_t rows = args.to_padded ? args.groups.padded_rows : args.groups.rows;
  launch("pad_rows", kernel, ceil_div(rows * kWarp, kCopyThreads), kCopyThreads, target, args);
}

}  // namespace megafp4::cuda
