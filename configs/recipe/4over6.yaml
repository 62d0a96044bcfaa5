# 1×16 4over6 on every operand, with unbiased rounding on the gradients.
# docs/recipes.md gives the defaults of what is left out.
name: 4over6

# y = input · weightᵀ
input: {scale_rule: 4over6}
weight: {scale_rule: 4over6}

# dx = gradient · weight
gradient: {scale_rule: 4over6, rounding: unbiased}
weight_t: {scale_rule: 4over6}

# dW = gradientᵀ · input
gradient_t: {scale_rule: 4over6, rounding: unbiased, hadamard: true}
input_t: {scale_rule: 4over6, hadamard: true}
