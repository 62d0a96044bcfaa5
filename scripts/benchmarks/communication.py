"""Collectives, bytes sent and bytes saved for backward, for each layer on 2 ranks, beside the same layer in bfloat16.

Run it with `torchrun --standalone --nproc-per-node 2`. The counts are exact, and the same on any device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from traffic import Traffic, observe

import megafp4 as mf
from megafp4.moe import MoELayer

TOKENS, HIDDEN, FFN, EXPERTS = 2048, 512, 1024, 8


def one_microbatch(build: Callable[..., torch.nn.Module], recipe: mf.Recipe, shape: Any, *args: Any) -> Traffic:
    """The weights are quantized once a step, and so count for no microbatch."""
    torch.manual_seed(0)
    layer = build(recipe=recipe, dtype=torch.bfloat16)
    x = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    with mf.step(0, microbatch=1), mf.hold_weights(layer):
        return observe(lambda: layer(x, *args))


def main() -> None:
    dist.init_process_group("gloo")
    world, ranks = dist.group.WORLD, dist.get_world_size()
    column = functools.partial(mf.nn.ColumnParallelLinear, HIDDEN, FFN, False, tp_group=world)
    row = functools.partial(mf.nn.RowParallelLinear, FFN, HIDDEN, False, tp_group=world)
    grouped = functools.partial(mf.nn.GroupedLinear, EXPERTS, HIDDEN, FFN)
    moe = functools.partial(MoELayer, HIDDEN, FFN // 4, EXPERTS, 2)
    layers: dict[str, tuple[Any, ...]] = {
        "Column": (column, (TOKENS, HIDDEN)),
        "Column, sequence parallel": (functools.partial(column, sequence_parallel=True), (TOKENS // ranks, HIDDEN)),
        "Row": (row, (TOKENS, FFN // ranks)),
        "Row, sequence parallel": (functools.partial(row, sequence_parallel=True), (TOKENS, FFN // ranks)),
        "`GroupedLinear`, uneven groups": (grouped, (TOKENS, HIDDEN), [1, 0, 77, 130, 255, 300, 485, 800]),
        "`MoELayer`, expert parallel": (functools.partial(moe, ep_group=world), (TOKENS // ranks, HIDDEN)),
        "`MoELayer`, tensor parallel": (functools.partial(moe, tp_group=world), (TOKENS, HIDDEN)),
    }
    recipes = [mf.load_recipe("none"), mf.load_recipe("fast"), mf.load_recipe("fast", ["invariant=false"])]
    lines = [
        "| Layer | Collectives | For amaxes; with `invariant=false` | KiB gathered | KiB sent in all | KiB saved |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, (build, *inputs) in layers.items():
        plain, ours, quick = (one_microbatch(build, recipe, *inputs) for recipe in recipes)
        sizes = [[sum(e.bytes for e in run.collectives(kind)) for run in (ours, plain)] for kind in ("allgather", "")]
        sizes.append([ours.saved_bytes, plain.saved_bytes])
        cells = [
            f"{len(ours.collectives())} ({len(plain.collectives())})",
            f"{len(ours.collectives('amax'))}; {len(quick.collectives('amax'))}",
            *(f"{size / 1024:,.0f} ({size / base:.1%})" if base >= 1024 else "0" for size, base in sizes),
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    if dist.get_rank() == 0:
        print("For each rank, forward and backward. In brackets: bfloat16's count, or the share of its bytes.\n")
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
