# Four candidate scales on the forward operands, unbiased gradients, and tensor scales that need no pass of their own.
# docs/recipes.md explains an operand's options, and gives the defaults of what is left out.
name: fast  # for logs and the run's folder

input: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}     # x in y = x·Wᵀ; null: high precision
weight: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}    # W in y = x·Wᵀ

gradient: {rounding: unbiased_fast, tensor_scale: pow2}                  # dy in dx = dy·W
weight_t: {scale_rule: search4, error: integer_mse, tensor_scale: pow2}  # W in dx = dy·W

gradient_t: {rounding: unbiased_fast, hadamard: true, tensor_scale: pow2}  # dy in dW = dyᵀ·x
input_t: {hadamard: true, tensor_scale: pow2}                              # x in dW = dyᵀ·x

# A recipe file may leave these out, and then has these values.
# include: []                        # if not empty, only linears that match one of these patterns are quantized
# exclude: []                        # patterns for linears that stay in high precision
# exclude_first: 0                   # this many layers at the start stay in high precision
# exclude_last: 0                    # at least this many at the end do
# exclude_last_fraction: 0.15        # and this share of the layers, rounded down
# invariant: true                    # shards share a tensor scale, so that every layout gives the same bytes
# backward_from: original            # or forward: make weight_t and input_t from the decoded forward operands
# high_precision_forward_from: null  # the step from which the forward product is in high precision
# high_precision_from: null          # the step from which all three products are
