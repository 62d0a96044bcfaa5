"""Tells a machine without GPUs from one whose GPUs PyTorch cannot use. Run as a script, it prints their number.

It imports nothing of megafp4, so that scripts/gpu_check.sh can run it before the build.
"""

from __future__ import annotations

import os
import re
import sys
import warnings

import torch

# For each major version of CUDA, the oldest driver that runs all of its releases.
_OLDEST_DRIVERS = {12: 525, 13: 580}


def usable_gpus() -> int:
    """Return how many GPUs PyTorch can use. It is 0 only if there are none, or if CUDA_VISIBLE_DEVICES hides them all.

    If the machine has GPUs that PyTorch cannot use, this raises a ValueError with the cause. PyTorch itself would just
    report that there is no GPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="CUDA initialization")  # the error below says it
        available = torch.cuda.is_available()
    if not available:
        if driver := driver_version():
            raise _unusable(_why_unavailable(driver))
        return 0
    if cause := _missing_kernels():
        raise _unusable(cause)
    return torch.cuda.device_count()


def driver_version() -> str | None:
    """Return the version of NVIDIA's driver, such as "580.65.06", or None if it is not installed or has no GPU.

    Raises:
        ValueError: If it is installed and does not answer.
    """
    import pynvml  # here, since a machine whose GPUs work need not ask

    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetDriverVersion() if pynvml.nvmlDeviceGetCount() else None
        pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except pynvml.NVMLError as error:
        raise _unusable(f"NVIDIA's driver is installed, but answers: {error}") from None
    return version


def _unusable(cause: str) -> ValueError:
    return ValueError(f"PyTorch cannot use this machine's GPUs: {cause}. For the CPU, set CUDA_VISIBLE_DEVICES=")


def _why_unavailable(driver: str) -> str:
    cuda, pytorch = torch.version.cuda, f"PyTorch {torch.__version__}"
    release = int(driver.partition(".")[0])
    runs = max((major for major, oldest in _OLDEST_DRIVERS.items() if release >= oldest), default=None)
    has = f"this machine has {driver}"
    if cuda is None:
        if runs is not None:
            return f"{pytorch} was built without CUDA. Install a build for CUDA {runs}, which driver {driver} runs"
        major, oldest = min(_OLDEST_DRIVERS.items())
        return f"{pytorch} was built without CUDA. A build for CUDA {major} needs driver {oldest} or later, and {has}"

    needed = _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]))
    wanted = f"driver {needed} or later" if needed else f"a driver for CUDA {cuda}"
    facts = f"{pytorch}, built for CUDA {cuda}, needs {wanted}, and {has}"
    if needed and release < needed:
        return f"{facts}. Update the driver" + (f", or use a PyTorch and an nvcc for CUDA {runs}" if runs else "")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"CUDA does not start{f' with CUDA_VISIBLE_DEVICES={chosen}' if chosen else ''} ({_start_error()}). {facts}"


def _start_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return "PyTorch finds no device"


def _missing_kernels() -> str | None:
    """Return a message if PyTorch has no kernels for one of the GPUs, and None otherwise.

    Machine code runs on later GPUs of its major version, and PTX on all later ones.
    """
    built = torch.cuda.get_arch_list()
    targets = [(kind, int(sm)) for kind, sm in re.findall(r"(sm|compute)_(\d+)", " ".join(built))]
    for index in range(torch.cuda.device_count() if targets else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(sm <= 10 * major + minor and (kind == "compute" or sm // 10 == major) for kind, sm in targets):
            return (
                f"PyTorch {torch.__version__} has no kernels for compute capability {major}.{minor}, only for "
                f"{', '.join(built)}. Install a build that has them"
            )
    return None


if __name__ == "__main__":
    try:
        print(usable_gpus())
    except ValueError as error:
        sys.exit(f"error: {error}")
