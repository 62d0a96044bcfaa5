# 1×16 scale search on every operand, with unbiased rounding on the gradients.
# docs/recipes.md gives the defaults of what is left out.
name: search

# y = input · weightᵀ
input: {scale_rule: search}
weight: {scale_rule: search}

# dx = gradient · weight
gradient: {scale_rule: search, rounding: unbiased}
weight_t: {scale_rule: search}

# dW = gradientᵀ · input
gradient_t: {scale_rule: search, rounding: unbiased, hadamard: true}
input_t: {scale_rule: search, hadamard: true}
