# High precision everywhere.
name: none
exclude: []
exclude_last_fraction: 0.15
invariant: true

# y = input · weightᵀ
input: null
weight: null

# dx = gradient · weight
gradient: null
weight_t: null

# dW = gradientᵀ · input
gradient_t: null
input_t: null
