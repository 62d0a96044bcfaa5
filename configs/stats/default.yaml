every: 10          # steps between quantization statistics; 0: never
config: null       # a TransformerEngine LogNvfp4TensorStats file, whose layers and steps replace `every`
per_expert: false  # also each expert's own tensor statistics
