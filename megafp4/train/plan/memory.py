"""Estimates the peak of the tensors on each pipeline rank, by kind."""

from typing import NamedTuple

from megafp4.recipe import Recipe
from megafp4.train.config.layout import ParallelLayout
from megafp4.train.config.schema import Config
from megafp4.train.plan.activations import FLOAT32_BYTES, NVFP4_BYTES, Activations
from megafp4.train.plan.sizes import linears, unsharded_parameters


class Memory(NamedTuple):
    """The bytes on one rank at the peak of a step.

    Attributes:
        weights: The model's own, and those of a teacher.
        gradients: Their float32 sums.
        optimizer: Adam's two moments and, in bfloat16, the float32 copy of each weight.
        quantized_weights: The weight cache.
        activations: What the microbatches in flight have saved for their backward passes.
        workspace: What is held only for a moment: logits, one layer's gradients, or Adam's temporary tensors.
    """

    weights: float
    gradients: float
    optimizer: float
    quantized_weights: float
    activations: float
    workspace: float


class Rank(NamedTuple):
    """What each rank of one pipeline stage holds."""

    layers: list[int]
    parameters: int
    memory: Memory


def estimate(config: Config, recipe: Recipe, layout: ParallelLayout, on_gpu: bool = True) -> list[Rank]:
    """Return what the ranks of each pipeline stage will hold, if `config` runs under `recipe` in `layout`."""
    is_float32 = config.train.dtype == "float32" or (config.train.dtype is None and not on_gpu)
    sizes = Activations(config, recipe, layout, 4 if is_float32 else 2, on_gpu)
    return [_estimate_stage(sizes, stage) for stage in range(layout.pp)]


def layers_of(stage: int, layers: int, layout: ParallelLayout) -> list[int]:
    """Return which of the model's `layers` lie on a pipeline `stage`. Virtual stages deal them out in rounds."""
    last = layout.last_stage_layers or layers // layout.pp
    counts = [(layers - last) // max(1, layout.pp - 1)] * (layout.pp - 1) + [last]
    chunks = [count // layout.virtual_stages for count in counts]
    starts = (round_ * sum(chunks) + sum(chunks[:stage]) for round_ in range(layout.virtual_stages))
    return [layer for start in starts for layer in range(start, start + chunks[stage])]


def _microbatches_in_flight(stage: int, layout: ParallelLayout) -> float:
    """Return how many microbatches have passed forward through all of `stage`'s layers before one has gone back."""
    later_stages, chunks = layout.pp - 1 - stage, layout.virtual_stages
    ahead = later_stages + 1 if chunks == 1 else (2 * later_stages + (chunks - 1) * layout.pp + 1) / chunks
    return min(ahead, layout.microbatches)


def _estimate_stage(sizes: Activations, stage: int) -> Rank:
    config, layout, model = sizes.config, sizes.layout, sizes.config.model
    layers, is_first, is_last = layers_of(stage, model.num_layers, layout), stage == 0, stage == layout.pp - 1

    tables = int(is_first or is_last) if model.tie_embeddings else is_first + is_last
    dense_tensors = [sizes.embedding_weights] * tables + [model.hidden_size * is_last]
    expert_tensors: list[float] = []
    quantized = 0.0
    for layer in layers:
        dense_tensors.append(unsharded_parameters(model, layer))
        for linear in linears(model, layer):
            own = linear.parameters / (layout.expert_tp * layout.ep if linear.experts else layout.tp)
            (expert_tensors if linear.experts else dense_tensors).append(own)
            recipe = sizes.recipe_of(layer, linear)
            quantized += own * NVFP4_BYTES * (bool(recipe.weight) + bool(recipe.weight_t))
    parameters = updated = sum(dense_tensors) + sum(expert_tensors)
    if config.optimizer.distributed:
        copies = layout.dp * layout.cp
        expert_copies = copies * layout.tp / (layout.expert_tp * layout.ep)
        updated = sum(dense_tensors) / copies + sum(expert_tensors) / expert_copies

    saved = sum(sizes.saved(layer, config.train.recompute) for layer in layers)
    # A stage also holds on to what it has received and what it has sent.
    saved += 2 * sizes.hidden_state * layout.virtual_stages * (layout.pp > 1)
    activations = saved * _microbatches_in_flight(stage, layout) + sizes.saved_by_loss() * is_last
    # By the time of the layers' backward pass, the loss has let go of its own.
    in_backward = max(map(sizes.in_backward, layers)) - sizes.saved_by_loss() * is_last
    # PyTorch's Adam takes the roots of all second moments at once on a GPU, and two copies of one tensor on a CPU.
    in_adam = FLOAT32_BYTES * (updated if sizes.on_gpu else 2 * min(updated, max(dense_tensors + expert_tensors)))
    workspace = max(sizes.in_loss() * is_last, in_backward, in_adam - activations - quantized, 0)

    memory = Memory(
        weights=parameters * sizes.value_bytes * (2 if config.train.distillation else 1),
        gradients=parameters * FLOAT32_BYTES,
        optimizer=updated * FLOAT32_BYTES * (2 if sizes.value_bytes == FLOAT32_BYTES else 3),
        quantized_weights=quantized,
        activations=activations,
        workspace=workspace,
    )
    return Rank(layers, round(parameters), memory)
