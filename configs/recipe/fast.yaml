# Four candidate scales on the forward operands, unbiased gradients, and tensor scales that need no pass of their own.
# docs/recipes.md gives the defaults of what is left out.
name: fast

# y = input · weightᵀ
input: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}
weight: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}

# dx = gradient · weight
gradient: {rounding: unbiased_fast, tensor_scale: pow2}
weight_t: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}

# dW = gradientᵀ · input
gradient_t: {rounding: unbiased_fast, hadamard: true, tensor_scale: pow2}
input_t: {hadamard: true, tensor_scale: pow2}
