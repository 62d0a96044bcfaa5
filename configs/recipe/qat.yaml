# NVFP4 in the forward pass only, as a server runs it. Weights are quantized offline, so any rule can serve.
# docs/recipes.md gives the defaults of what is left out.
name: qat
backward_from: forward

# y = input · weightᵀ
input: {}  # NVFP4 with every option at its default
weight: {scale_rule: search}
