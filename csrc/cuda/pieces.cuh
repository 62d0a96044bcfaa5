// What each Producer computes in bfloat16, a piece of 8 aligned elements at a time.
#pragma once

#include "cuda/paired_block.cuh"
#include "cuda/swiglu.cuh"

namespace megafp4::cuda {

using Piece = uint32_t[kPiece / 2];

MEGAFP4_INLINE void load_piece(const void* matrix, int64_t index, Piece& piece) {
  load_words(static_cast<const uint16_t*>(matrix) + index, piece);
}

// Each of these loads what one piece needs, and then computes it. One that has loaded nothing gives zeros.
// kBatch pieces are loaded before the first is computed, as many as the registers allow.
struct Activation {
  static constexpr int kBatch = 4;

  Piece gate, up;
  float weight;

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    load_piece(producer.gate, row * producer.pitch + col, gate);
    load_piece(producer.up, row * producer.pitch + col, up);
    if (producer.row_weights) weight = producer.row_weights[row];
  }

  MEGAFP4_INLINE uint4 compute(const Producer& producer, int64_t, int64_t, bool) const {
    Piece out;
    MEGAFP4_UNROLL
    for (int i = 0; i < 4; ++i)
      out[i] = ptx::multiply_bfloat16x2(packed(Silu<PairMath>(unpacked(gate[i])).value), up[i]);
    if (producer.row_weights) {
      MEGAFP4_UNROLL
      for (uint32_t& word : out) word = packed(unpacked(word) * ptx::both(weight));
    }
    return {out[0], out[1], out[2], out[3]};
  }
};

struct ActivationGradient {
  static constexpr int kBatch = 2;

  Piece gate, up, upstream;
  float weight;

  static MEGAFP4_INLINE bool is_of_gate(const Producer& producer, int64_t col) {
    return producer.first_col + col < producer.width;
  }

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    const bool of_gate = is_of_gate(producer, col);
    col += producer.first_col - (of_gate ? 0 : producer.width);
    load_piece(producer.gate, row * producer.pitch + col, gate);
    load_piece(producer.upstream, row * producer.width + col, upstream);
    if (of_gate) load_piece(producer.up, row * producer.pitch + col, up);
    weight = producer.row_weights ? producer.row_weights[row] : 1.0f;
  }

  MEGAFP4_INLINE uint4 compute(const Producer& producer, int64_t row, int64_t col, bool real) const {
    const bool of_gate = is_of_gate(producer, col);
    Piece out;
    Pair dots = {};
    if (of_gate) {
      MEGAFP4_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Silu<PairMath> silu(unpacked(gate[i]));
        out[i] = packed(gate_gradient(silu, unpacked(up[i]), unpacked(upstream[i]), weight, dots));
      }
    } else {
      MEGAFP4_UNROLL
      for (int i = 0; i < 4; ++i) {
        out[i] = packed(up_gradient(Silu<PairMath>(unpacked(gate[i])), unpacked(upstream[i]), weight));
      }
    }
    if (producer.row_dots && is_of_gate(producer, col & -kSide))
      store_row_dot(producer, row, col, real && of_gate, dots);
    return {out[0], out[1], out[2], out[3]};
  }
};

// The gradients of the gate and of up together, which then share their loads and their SiLU.
struct BothGradients : ActivationGradient {
  MEGAFP4_INLINE void compute(const Producer& producer, int64_t row, int64_t col, bool real, uint4& of_gate,
                              uint4& of_up) const {
    Piece first, second;
    Pair dots = {};
    MEGAFP4_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Silu<PairMath> silu(unpacked(gate[i]));
      first[i] = packed(gate_gradient(silu, unpacked(up[i]), unpacked(upstream[i]), weight, dots));
      second[i] = packed(up_gradient(silu, unpacked(upstream[i]), weight));
    }
    if (producer.row_dots) store_row_dot(producer, row, col, real, dots);
    of_gate = {first[0], first[1], first[2], first[3]};
    of_up = {second[0], second[1], second[2], second[3]};
  }

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    load_piece(producer.gate, row * producer.pitch + col, gate);
    load_piece(producer.up, row * producer.pitch + col, up);
    load_piece(producer.upstream, row * producer.width + col, upstream);
    weight = producer.row_weights ? producer.row_weights[row] : 1.0f;
  }
};

struct Normalized {
  static constexpr int kBatch = 4;

  Piece x, gain;
  float factor;

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    load_piece(producer.gate, row * producer.pitch + col, x);
    load_piece(producer.up, col, gain);
    factor = producer.row_weights[row];
  }

  MEGAFP4_INLINE uint4 compute(const Producer&, int64_t, int64_t, bool) const {
    Piece out;
    MEGAFP4_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = packed(unpacked(x[i]) * ptx::both(factor) * unpacked(gain[i]));
    return {out[0], out[1], out[2], out[3]};
  }
};

struct Decoded {
  static constexpr int kBatch = 8;

  uint32_t codes, wide_scale;

  MEGAFP4_INLINE void load(const Producer& producer, int64_t row, int64_t col) {
    const DraftedRow record = producer.drafted_row(row);
    codes = word_at<uint32_t>(record.codes + (col >> 1));
    wide_scale = record.wide_scales[col >> 4];
  }

  MEGAFP4_INLINE uint4 compute(const Producer&, int64_t, int64_t, bool) const {
    return decode_in_order(codes, packed(ptx::both(wide_value(wide_scale))));
  }
};

}  // namespace megafp4::cuda
