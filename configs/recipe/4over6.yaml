# NVIDIA's recipe with 1×16 4over6 on weights and inputs.
name: 4over6
exclude: []
exclude_last_fraction: 0.15
invariant: true

# y = input · weightᵀ
input:
  scale_rule: 4over6
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null
weight:
  scale_rule: 4over6
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null

# dx = gradient · weight
gradient:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: stochastic
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null
weight_t:
  scale_rule: 4over6
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: false
  tensor_scale: tensor
  scale_ceiling: null

# dW = gradientᵀ · input
gradient_t:
  scale_rule: max
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: stochastic
  hadamard: true
  tensor_scale: tensor
  scale_ceiling: null
input_t:
  scale_rule: 4over6
  error: mse
  fast_math: false
  block: [1, 16]
  rounding: nearest
  hadamard: true
  tensor_scale: tensor
  scale_ceiling: null
