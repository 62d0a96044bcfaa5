"""A GPU in host memory, on which the trainer takes the route that it takes on a real one.

    python -m simulated_gpu [--sm 100] [--report FOLDER] [hydra overrides]     # with tests/ on PYTHONPATH

Megatron-Core runs without the patches of `megafp4.megatron.cpu`, and `GpuBackend` launches the emulator's kernels.
The device holds real values and runs backward passes on a thread of its own. As CUDA and NCCL do, it refuses host
tensors in operators, kernels and collectives, and it notes each point where the host would wait for it.

Its CUDA graphs are the emulator's, and its compiler traces as the real one does but generates no kernels. It cannot
show speed, streams, NCCL itself, apex, TransformerEngine, or PyTorch's own CUDA kernels.

    memory        the device, and tensors on it that share their memory with host tensors
    operators     PyTorch's operators for it
    disguise      what makes it answer to the name "cuda"
    collectives   NCCL's part, played by gloo
    kernels       megafp4's CUDA extension, and PyTorch's GPU-only products
    syncs         where the host waits
"""

import importlib


def install(sm: int = 90) -> None:
    """Give this process GPUs of compute capability `sm`, for good. Call it before importing megafp4 or Megatron."""
    # Imported only now, since PyTorch cannot take a device's registration back.
    operators, disguise, collectives, kernels = (
        importlib.import_module(f"{__name__}.{name}") for name in ("operators", "disguise", "collectives", "kernels")
    )
    operators.install()
    disguise.install(sm)
    collectives.install()
    kernels.install(sm)
