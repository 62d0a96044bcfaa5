"""How a run is spread over ranks, and the checks that the model and the batch fit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megafp4.train.config.schema import Config, ModelConfig

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Layout:
    """How a run is spread over ranks: the `parallel` settings and the batch's split, with every null decided.

    Attributes:
        tp: The number of tensor-parallel ranks, which share each layer's matrices.
        pp: The number of pipeline stages.
        dp: The number of data-parallel copies of the model.
        ep: The number of expert-parallel ranks, which share out an MoE layer's experts.
        expert_tp: The number of ranks that share each expert's matrices.
        sequence_parallel: Whether tensor-parallel ranks split the tokens between linear layers.
        micro_batch_size: The sequences in one microbatch.
        microbatches: The microbatches that each data-parallel rank runs in one step.
    """

    tp: int
    pp: int
    dp: int
    ep: int
    expert_tp: int
    sequence_parallel: bool
    micro_batch_size: int
    microbatches: int


class _Dimension(NamedTuple):
    size: int
    unit: int = 1  # each shard must be a multiple of this


def ranks_needed(config: Config) -> int:
    """Return the fewest ranks that hold `config`'s layout. Experts lie on the same ranks as the dense layers."""
    parallel = config.parallel
    if parallel.dp is not None:
        return parallel.tp * parallel.pp * parallel.dp
    return math.lcm(parallel.tp, (parallel.expert_tp or parallel.tp) * parallel.ep) * parallel.pp


def plan_layout(config: Config, world_size: int, nvfp4: bool) -> Layout:
    """Return the layout of `config` on `world_size` ranks, or raise `ValueError` and say what would fit.

    With `nvfp4`, each rank's part of a linear layer and of a microbatch must also be whole blocks of 16 values.
    """
    model, parallel = config.model, config.parallel
    tp, pp, ep = parallel.tp, parallel.pp, parallel.ep
    expert_tp = parallel.expert_tp or tp
    sequence_parallel = tp > 1 if parallel.sequence_parallel is None else parallel.sequence_parallel

    if parallel.cp > 1:
        raise ValueError("context parallelism is not supported yet: set parallel.cp=1")
    _check_model(model)
    if not model.num_experts and (ep > 1 or expert_tp != tp):
        raise ValueError(f"parallel.ep and parallel.expert_tp need a model with experts, and {model.name} has none")
    if sequence_parallel and tp == 1:
        raise ValueError("parallel.sequence_parallel needs parallel.tp above 1")
    if model.num_experts and tp > 1 and not sequence_parallel:
        raise ValueError("Megatron-Core trains experts at parallel.tp above 1 only with parallel.sequence_parallel")
    _check_shards("parallel.pp", pp, {"model.num_layers": _Dimension(model.num_layers)})
    _check_shards("parallel.ep", ep, {"model.num_experts": _Dimension(model.num_experts)})
    _check_linear_shards(model, tp, expert_tp, BLOCK_SIZE if nvfp4 else 1)

    needed = ranks_needed(config)
    described = f"parallel.tp={tp}, pp={pp}, ep={ep}"
    if parallel.dp is not None and world_size != needed:
        raise ValueError(f"{described}, dp={parallel.dp} needs {needed} ranks, and the job has {world_size}")
    if world_size % needed:
        raise ValueError(f"{described} needs a multiple of {needed} ranks, and the job has {world_size}")
    if world_size % (expert_tp * ep * pp):
        raise ValueError(
            f"expert_tp × ep × pp = {expert_tp * ep * pp} must divide the job's {world_size} ranks: raise parallel.dp"
        )
    dp = world_size // (tp * pp)

    micro_batch_size = _choose_micro_batch_size(config, dp)
    _check_tokens(config.data.sequence_length, micro_batch_size, tp if sequence_parallel else 1, nvfp4)
    microbatches = config.train.global_batch_size // (dp * micro_batch_size)
    return Layout(tp, pp, dp, ep, expert_tp, sequence_parallel, micro_batch_size, microbatches)


def _check_model(model: ModelConfig) -> None:
    if model.num_attention_heads % model.num_query_groups:
        raise ValueError(
            f"model.num_query_groups={model.num_query_groups} must divide "
            f"model.num_attention_heads={model.num_attention_heads}"
        )
    if model.head_dim % 2:
        raise ValueError(f"model.head_dim must be even for rotary embeddings, not {model.head_dim}")
    if model.num_experts and not 1 <= model.top_k <= model.num_experts:
        raise ValueError(f"model.top_k must be from 1 to model.num_experts={model.num_experts}, not {model.top_k}")
    if model.top_k == 1 and model.normalizes_top_k:
        raise ValueError("model.normalize_top_k with model.top_k=1 leaves the router no gradient: set it to false")
    if model.shared_expert_hidden_size and not model.num_experts:
        raise ValueError(f"model.shared_expert_hidden_size needs a model with experts, and {model.name} has none")


def _check_linear_shards(model: ModelConfig, tp: int, expert_tp: int, block: int) -> None:
    _check_shards("parallel.tp", 1, {"model.hidden_size": _Dimension(model.hidden_size, block)})
    heads, groups = model.num_attention_heads, model.num_query_groups
    qkv_rows = (heads + 2 * groups) * model.head_dim
    sizes = {
        "model.num_query_groups": _Dimension(groups),
        "model.vocab_size": _Dimension(model.vocab_size),
        "model.num_attention_heads × head_dim": _Dimension(heads * model.head_dim, block),
        "(model.num_attention_heads + 2 × num_query_groups) × head_dim": _Dimension(qkv_rows, block),
        # Sharded like a dense MLP, whatever expert_tp is.
        "model.shared_expert_hidden_size": _Dimension(model.shared_expert_hidden_size, block),
    }
    ffn = {"model.ffn_hidden_size": _Dimension(model.ffn_hidden_size, block)}
    if expert_tp == tp:
        _check_shards("parallel.tp", tp, sizes | ffn)
    else:
        _check_shards("parallel.tp", tp, sizes)
        _check_shards("parallel.expert_tp", expert_tp, ffn)


def _check_shards(key: str, ranks: int, sizes: dict[str, _Dimension]) -> None:
    """Check that each of `sizes` splits into `ranks` shards of whole units. `key` is the setting behind `ranks`."""
    for name, (size, unit) in sizes.items():
        multiple = ranks * unit
        if size % multiple == 0:
            continue
        reason = f" at {key}={ranks}" if ranks > 1 else ""
        if unit > 1:
            reason += f", so that no NVFP4 block of {unit} is cut"
        advice = f"use {_nearest_multiples(size, multiple)}"
        if fitting := [n for n in range(1, min(size, 4096) + 1) if all(s % (n * u) == 0 for s, u in sizes.values())]:
            advice += f", or set {key} to one of {fitting}"
        raise ValueError(f"{name} is {size} but must be a multiple of {multiple}{reason}: {advice}")


def _nearest_multiples(size: int, multiple: int) -> str:
    below = size // multiple * multiple
    return f"{below} or {below + multiple}" if below else str(multiple)


def _choose_micro_batch_size(config: Config, dp: int) -> int:
    batch, chosen = config.train.global_batch_size, config.train.micro_batch_size
    multiple = dp * (chosen or 1)
    if batch % multiple:
        raise ValueError(
            f"train.global_batch_size is {batch} but must be a multiple of {multiple} ({dp} data-parallel ranks × "
            f"microbatches of {chosen or 1}): use {_nearest_multiples(batch, multiple)}"
        )
    share = batch // dp
    return chosen or share // math.gcd(share, config.parallel.pp)


def _check_tokens(sequence_length: int, micro_batch_size: int, sequence_ranks: int, nvfp4: bool) -> None:
    # The weight gradient's blocks run along the tokens, so a rank's share of a microbatch must be whole blocks.
    multiple = sequence_ranks * (BLOCK_SIZE // math.gcd(BLOCK_SIZE, micro_batch_size) if nvfp4 else 1)
    if sequence_length % multiple:
        each_rank = f"each of {sequence_ranks} sequence-parallel ranks" if sequence_ranks > 1 else "a rank"
        share = f"whole NVFP4 blocks of {BLOCK_SIZE} tokens" if nvfp4 else "an equal share"
        raise ValueError(
            f"data.sequence_length is {sequence_length} but must be a multiple of {multiple}, so that {each_rank} gets "
            f"{share} from a microbatch of {micro_batch_size}: use {_nearest_multiples(sequence_length, multiple)}"
        )
