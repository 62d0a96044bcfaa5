# 1×16 scale search on every operand, with unbiased rounding on the gradients.
name: search
include: []
exclude: []
exclude_first: 0
exclude_last: 0
exclude_last_fraction: 0.15
high_precision_forward_from: null
high_precision_from: null
backward_from: original
invariant: true

# y = input · weightᵀ
input:
  scale_rule: search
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
gradient:
  scale_rule: search
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: unbiased
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null
weight_t:
  scale_rule: search
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null

# dW = gradientᵀ · input
gradient_t:
  scale_rule: search
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: unbiased
  hadamard: true
  tensor_scale: tensor
  scale_ceiling: null
input_t:
  scale_rule: search
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: true
  tensor_scale: tensor
  scale_ceiling: null
