lr: 3.0e-3
schedule: cosine     # after the warm-up. Or wsd (stable, then a linear decay), linear, constant
warmup_share: 0.1    # of train.steps
decay_share: 0.2     # of train.steps, for the decay of wsd
final_lr_share: 0.1  # of lr, where the decay ends
beta1: 0.9
beta2: 0.95
eps: 1.0e-8
weight_decay: 0.1
max_grad_norm: 1.0   # 0: no clipping
distributed: false   # true: each data-parallel rank keeps and updates a share of the optimizer state
