# NVFP4 in the forward pass only, as a server runs it. Weights are quantized offline, so any rule can serve.
name: qat
include: []
exclude: []
exclude_first: 0
exclude_last: 0
exclude_last_fraction: 0.15
high_precision_forward_from: null
high_precision_from: null
backward_from: forward
invariant: true

# y = input · weightᵀ
input:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null
weight:
  scale_rule: search
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null

# dx = gradient · weight
gradient: null
weight_t: null

# dW = gradientᵀ · input
gradient_t: null
input_t: null
