# High precision everywhere.
name: none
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
input: null
weight: null

# dx = gradient · weight
gradient: null
weight_t: null

# dW = gradientᵀ · input
gradient_t: null
input_t: null
