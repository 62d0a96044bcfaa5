lr: 3.0e-3
warmup_share: 0.1    # of train.steps
final_lr_share: 0.1  # of lr, where the cosine decay ends
beta1: 0.9
beta2: 0.95
eps: 1.0e-8
weight_decay: 0.1
max_grad_norm: 1.0   # 0: no clipping
distributed: false   # true: each data-parallel rank keeps and updates a share of the optimizer state
