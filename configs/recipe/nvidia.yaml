# NVIDIA's pretraining recipe (arXiv 2509.25149).
# docs/recipes.md gives the defaults of what is left out.
name: nvidia

# y = input · weightᵀ
input: {}  # NVFP4 with every option at its default
weight: {block: [16, 16]}

# dx = gradient · weight
gradient: {rounding: stochastic}
weight_t: {block: [16, 16]}

# dW = gradientᵀ · input
gradient_t: {rounding: stochastic, hadamard: true}
input_t: {hadamard: true}
