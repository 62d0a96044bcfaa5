# Four candidate scales on the forward operands, unbiased gradients, and tensor scales that need no pass of their own.
name: fast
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
  scale_rule: search4
  error: integer_mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: pow2
  scale_ceiling: null
weight:
  scale_rule: search4
  error: integer_mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: pow2
  scale_ceiling: null

# dx = gradient · weight
gradient:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: unbiased_fast
  hadamard: false
  tensor_scale: pow2
  scale_ceiling: null
weight_t:
  scale_rule: search4
  error: integer_mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: pow2
  scale_ceiling: null

# dW = gradientᵀ · input
gradient_t:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: unbiased_fast
  hadamard: true
  tensor_scale: pow2
  scale_ceiling: null
input_t:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: true
  tensor_scale: pow2
  scale_ceiling: null
