"""What goes over the wire, and in which order."""

import torch
import torch.distributed as dist
from ranks import run_ranks
from traffic import observe

import megafp4 as mf
from megafp4.moe import MoELayer


def names(events):
    return [event.name.removeprefix("c10d.") for event in events]


def parallel_layer(kind, sequence_parallel, *overrides, recipe="4over6"):
    layer = kind(
        256,
        256,
        bias=False,
        recipe=mf.load_recipe(recipe, overrides),
        tp_group=dist.group.WORLD,
        sequence_parallel=sequence_parallel,
        dtype=torch.bfloat16,
    )
    x = torch.randn(128, layer.weight.shape[1], dtype=torch.bfloat16, requires_grad=True)
    return observe(lambda: layer(x))


def check_traffic():
    column, row = mf.nn.ColumnParallelLinear, mf.nn.RowParallelLinear
    ours, plain = parallel_layer(column, True), parallel_layer(column, True, recipe="none")
    gathered = [[event.bytes for event in run.collectives("allgather")] for run in (ours, plain)]
    assert gathered == [[128 * 256 * 9 // 16] * 2, [128 * 256 * 2] * 2]
    assert ours.saved_bytes <= 0.3 * plain.saved_bytes
    # The reduction of the data gradient starts between the two GEMMs.
    assert names(ours.backward)[-3:] == ["gemm", "reduce_scatter", "gemm"]
    assert names(parallel_layer(column, False).backward)[-3:] == ["gemm", "allreduce", "gemm"]
    assert [event.bytes for event in parallel_layer(row, True).collectives("allgather")] == [64 * 256 * 9 // 16] * 2

    for kind, sequence_parallel, invariant, quick in (
        (column, 0, 2, 0),
        (column, 1, 2, 1),
        (row, 0, 1, 0),
        (row, 1, 2, 1),
    ):
        assert len(parallel_layer(kind, bool(sequence_parallel)).collectives("amax")) == invariant
        assert len(parallel_layer(kind, bool(sequence_parallel), "invariant=false").collectives("amax")) == quick

    for experts in (2, 16):
        layer, x = MoELayer(32, 64, experts, 2, recipe="4over6", tp_group=dist.group.WORLD), torch.ones(40, 32)
        assert len(observe(lambda layer=layer, x=x: layer(x)).collectives("amax")) == 4


def test_collectives_and_their_sizes():
    run_ranks(2, check_traffic)
