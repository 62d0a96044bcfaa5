#include <vector>

#include "core/block.h"
#include "core/groups.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace megafp4::MEGAFP4_ISA {
namespace {

// A multiple of a panel's 16 rows, which share a group.
constexpr int64_t kTaskLines = 256;

// `encode_at(i)` gives the reciprocal tensor scales of the kLanes blocks from block i on.
template <class EncodeAt>
void narrow_run(const Operand& operand, int64_t first, int64_t count, EncodeAt encode_at) {
  const bool random = operand.spec.rounding != Rounding::kNearest;
  const auto narrow = [&](const uint16_t* wide, F32 encode, uint8_t* out) {
    const F32 scale = narrowed_value(load_shorts(wide), encode, random);
    store_bytes(scale != scale ? splat_bits(kScaleNanByte) : SoftwareConvert::scale_byte(scale), out);
  };
  const uint16_t* wide = operand.wide_scales + first;
  uint8_t* out = operand.scales + first;
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) narrow(wide + done, encode_at(done), out + done);
  if (done == count) return;
  uint16_t edge[kLanes] = {};
  uint8_t edge_out[kLanes];
  memcpy(edge, wide + done, (count - done) * sizeof *wide);
  narrow(edge, encode_at(done), edge_out);
  memcpy(out + done, edge_out, count - done);
}

void narrow_operand(const QuantizeArgs& args, bool transposed, int threads) {
  const Operand& operand = transposed ? args.transposed : args.rowwise;
  const Groups& groups = args.groups;
  if (!operand.wanted) return;
  for (int group = 0; group < groups.count; ++group) {
    operand.tensor_scale[group] = tensor_scale(operand.spec, splat(operand.amax[group])).decode[0];
  }
  const int64_t panels = ceil_div(groups.padded_rows, kBlock);
  std::vector<float> panel_encodes(panels + kLanes);
  for (int64_t panel = 0; panel < panels; ++panel) {
    panel_encodes[panel] = 1.0f / operand.tensor_scale[locate(groups, panel * kBlock).group];
  }
  const int64_t lines = transposed ? args.x.cols : groups.padded_rows;
  const int64_t blocks = transposed ? panels : ceil_div(args.x.cols, kBlock);
  // A panel is 16 lines of a row-wise operand, and one block in every line of a transposed one.
  const bool mixed_lines = transposed && groups.count > 1;
  parallel_for(ceil_div(lines, kTaskLines), threads, [&](int64_t task) {
    const int64_t end = smaller((task + 1) * kTaskLines, lines), step = mixed_lines ? 1 : kBlock;
    for (int64_t line = task * kTaskLines; line < end; line += step) {
      if (mixed_lines) {
        narrow_run(operand, line * blocks, blocks, [&](int64_t block) { return load<F32>(&panel_encodes[block]); });
      } else {
        const F32 encode = splat(panel_encodes[transposed ? 0 : line / kBlock]);
        narrow_run(operand, line * blocks, smaller(step, end - line) * blocks, [&](int64_t) { return encode; });
      }
    }
  });
}

}  // namespace

void narrow_scales(const QuantizeArgs& args, int threads) {
  narrow_operand(args, false, threads);
  narrow_operand(args, true, threads);
}

}  // namespace megafp4::MEGAFP4_ISA
