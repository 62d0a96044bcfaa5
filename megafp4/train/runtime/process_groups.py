"""Joins the job's process groups: NCCL on GPUs, and gloo on the CPU."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megafp4.machine.gpus import usable_gpus
from megafp4.megatron import compat, run_megatron_on_cpu
from megafp4.train.config.layout import ParallelLayout
from megafp4.train.runtime.chores import connect_hosts

_runs_of_this_process = itertools.count()


def choose_device() -> torch.device:
    """Return this rank's device: its GPU, which becomes the current one, or the CPU if there are no GPUs."""
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), usable_gpus()
    if not gpus:
        return torch.device("cpu")
    if local_ranks > gpus:
        raise ValueError(
            f"this node has {local_ranks} ranks but {gpus} GPUs: use fewer, or CUDA_VISIBLE_DEVICES= for the CPU"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def barrier() -> None:
    """Wait for all ranks. Unless told, NCCL guesses a rank's GPU from its number, and hangs if it guesses wrong."""
    dist.barrier(device_ids=[torch.cuda.current_device()] if dist.get_backend() == "nccl" else None)


def start_model_parallel(layout: ParallelLayout, device: torch.device, seed: int, timeout: timedelta) -> None:
    """Make Megatron's process groups and random generators, within a default process group that exists.

    Args:
        layout: The sizes of the groups.
        device: This rank's device. For the CPU, Megatron is first patched to run there.
        seed: The generators' seed.
        timeout: How long a collective may wait.
    """
    if device.type == "cpu":
        run_megatron_on_cpu()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.virtual_stages if layout.virtual_stages > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.expert_tp,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )
    connect_hosts(timeout)
    compat.forget_router_losses()
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


@contextlib.contextmanager
def process_groups(layout: ParallelLayout, device: torch.device, seed: int, timeout: timedelta) -> Iterator[None]:
    """Join the job's default process group and Megatron's groups for the length of a `with` block.

    The arguments are those of `start_model_parallel`. Without torchrun, the job is this one process.
    """
    # No `device_id`: with one, NCCL connects every group as it is made, which is slow and can hang.
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        # The runs of a sweep meet in one store, where each must not find the addresses of the one before.
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        attempt = f"megafp4/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs_of_this_process)}"
        store = dist.PrefixStore(attempt, store)
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks)
    else:  # started without torchrun
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    start_model_parallel(layout, device, seed, timeout)
    yield
    # Not after an error: the other ranks may be waiting in a collective, and tearing down would wait for them.
    barrier()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
