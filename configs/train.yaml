# The trainer's settings. Each is described in docs/training.md.
defaults:
  - model: tiny_moe
  - recipe: fast
  - parallel: default
  - data: bytes
  - optimizer: adamw
  - stats: default
  - _self_

train:
  steps: 200
  seed: 0
  global_batch_size: 8    # sequences a step, over all ranks
  micro_batch_size: null  # null: a data-parallel rank's share, cut into one microbatch a pipeline stage
  dtype: null             # null: bfloat16 on a GPU, float32 on a CPU
  backend: null           # null: the device's own. Or a name, such as cuda:safe or reference
  fusions: true           # on a GPU, Megatron's compiled SwiGLU, residual add and cross-entropy
  recompute: none         # or selective (attention, and the MLP or MoE), or full (each layer)
  max_skipped_steps: 10   # stop after this many non-finite steps in a row
  from_pretrained: null   # a Hugging Face Llama, Qwen3, Qwen3-MoE or DeepSeek-V3 to start from; it sets the model's sizes
  calibrate: false        # balance that model's channels for NVFP4 first, on calibration_tokens of the training data
  calibration_tokens: 4096
  distillation: 0.0       # the share of the loss that is the KL divergence from that model, in high precision

validation:
  every: 100  # and after the last step; 0: never
  batches: 16
  at_start: null  # also validate before the first update; null: where the run starts from a pretrained model

checkpoint:
  every: 100  # and after the last step; 0: never
  keep: 3

run:
  dir: null  # null: runs/<model>-<recipe>-<digest of the settings>
  print_every: 10

wandb:
  mode: auto  # auto: online with a login, else offline. Or online, offline, disabled
  project: megafp4
  entity: null
