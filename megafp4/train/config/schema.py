"""The types of the trainer's settings. Their values are in configs/, and docs/training.md describes them."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ModelConfig:
    name: str
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    head_dim: int
    qk_norm: bool
    vocab_size: int
    rope_base: int
    norm_eps: float
    init_std: float
    num_experts: int
    top_k: int
    load_balancing_weight: float
    shared_expert_hidden_size: int
    tie_embeddings: bool = False
    rope_scaling_factor: float | None = None
    normalize_top_k: bool | None = None
    context_length: int | None = None

    @property
    def normalizes_top_k(self) -> bool:
        # A softmax over one chosen expert is constant, and would leave the router without a gradient.
        return self.top_k > 1 if self.normalize_top_k is None else self.normalize_top_k


@dataclass
class ParallelConfig:
    tp: int
    pp: int
    ep: int
    cp: int
    dp: int | None
    expert_tp: int | None
    sequence_parallel: bool | None
    timeout_seconds: int


@dataclass
class DataConfig:
    path: str | None
    text_field: str
    tokenizer: str | None
    cache_dir: str | None
    sequence_length: int
    validation_share: float


@dataclass
class OptimizerConfig:
    lr: float
    warmup_share: float
    final_lr_share: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_norm: float
    distributed: bool


@dataclass
class StatsConfig:
    every: int
    config: str | None
    per_expert: bool


@dataclass
class TrainConfig:
    steps: int
    seed: int
    global_batch_size: int
    micro_batch_size: int | None
    dtype: str | None
    backend: str | None
    recompute: str
    max_skipped_steps: int
    from_pretrained: str | None


@dataclass
class ValidationConfig:
    every: int
    batches: int


@dataclass
class CheckpointConfig:
    every: int
    keep: int


@dataclass
class RunConfig:
    dir: str | None
    print_every: int


@dataclass
class WandbConfig:
    mode: str
    project: str
    entity: str | None


@dataclass
class Config:
    model: ModelConfig
    recipe: Any  # checked by megafp4.recipe, which owns its keys
    parallel: ParallelConfig
    data: DataConfig
    optimizer: OptimizerConfig
    stats: StatsConfig
    train: TrainConfig
    validation: ValidationConfig
    checkpoint: CheckpointConfig
    run: RunConfig
    wandb: WandbConfig
