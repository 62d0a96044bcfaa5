"""Prints what is installed and which paths each device takes, and checks those paths against the reference."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from collections.abc import Sequence

import torch

import megafp4
from megafp4.backends import get_backend
from megafp4.backends.cuda import built_architectures
from megafp4.backends.cuda.backend import CudaBackend
from megafp4.backends.cuda.paths import FEW_ROWS, LARGE_GROUP, LARGE_SIDE, Gemm
from megafp4.machine.apex import find_apex
from megafp4.machine.gpus import driver_version, usable_gpus


def _print_row(label: str, value: object) -> None:
    print(f"{label:<25} {value}", flush=True)


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _apex_version() -> str:
    apex = find_apex()
    if apex is None:
        return "not installed"
    parts = {"FusedAdam": apex.fused_adam, "fused norms": apex.fused_norms}
    return ", ".join([apex.version, *(f"{name} {'built' if built else 'not built'}" for name, built in parts.items())])


def _print_versions() -> None:
    _print_row("megafp4", megafp4.__version__)
    _print_row("Python", platform.python_version())
    _print_row(
        "PyTorch", f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA")
    )
    _print_row("Megatron-Core", _version("megatron-core"))
    _print_row("NVIDIA apex", _apex_version())
    _print_row("TransformerEngine", _version("transformer-engine"))
    _print_row("CUDA kernels built for", ", ".join(f"sm_{sm}" for sm in built_architectures()) or "none")
    try:
        _print_row("NVIDIA driver", driver_version() or "none")
    except (ValueError, ModuleNotFoundError) as error:
        _print_row("NVIDIA driver", f"unknown: {error}")


def _count_gpus() -> tuple[int, bool]:
    """Print how many GPUs PyTorch can use. Return that number, and False if the machine has GPUs that it cannot."""
    try:
        count = usable_gpus()
    except ValueError as error:
        _print_row("GPUs", f"FAILED: {error}")
        return 0, False
    except ModuleNotFoundError:
        _print_row("GPUs", "none for PyTorch; nvidia-ml-py would tell whether the machine has any")
        return 0, True
    _print_row("GPUs", count)
    return count, True


def _devices(backend: str | None, gpu_count: int) -> list[torch.device]:
    cpu, gpus = torch.device("cpu"), [torch.device("cuda", index) for index in range(gpu_count)]
    if backend is None or backend == "reference":
        return [cpu, *gpus]
    return gpus if backend.partition(":")[0] == "cuda" else [cpu]


def _examine(device: torch.device, name: str | None) -> bool:
    """Print the paths and self-checks of the backend `name` on `device`, and return whether all checks passed."""
    backend = get_backend(device, name or "")
    _print_row("  backend", backend.describe(device))
    if not isinstance(backend, CudaBackend):
        return True
    findings = backend.findings(device)
    paths, outcomes = findings.paths, findings.outcomes
    _print_row("  quantizers", "specialised for the shipped recipes" if paths.specialised else "general")
    _print_row(f"  GEMM, a side < {LARGE_SIDE}", paths.small_dense.value)
    _print_row("  GEMM, larger", paths.large_dense.value)
    _print_row("  grouped GEMM", paths.grouped.value)
    if paths.writes_values and paths.grouped_floats is Gemm.GROUPED_MM:
        _print_row(f"  groups of >= {LARGE_GROUP} rows", paths.grouped_floats.value)
    _print_row("  experts in bfloat16", paths.grouped_floats.value)
    _print_row(f"  nvfp4_gemm, <= {FEW_ROWS} rows", Gemm.FEW_ROWS.value)
    _print_row("  nvfp4_gemm, more rows", paths.many_float_rows.value)
    for outcome in outcomes:
        _print_row("  FAILED", outcome) if outcome.problem else _print_row("  passed", outcome.name)
    return all(outcome.problem is None for outcome in outcomes)


def main(arguments: Sequence[str] | None = None, program: str = "python -m megafp4.doctor") -> int:
    """Run the command with `arguments`, by default those of the command line. Return 0 if all is well, and else 1."""
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("--backend", metavar="NAME", help="examine this one instead of each device's own, as cuda:safe")
    name = parser.parse_args(arguments).backend
    _print_versions()
    gpu_count, healthy = _count_gpus()
    devices = _devices(name, gpu_count)
    if not devices:
        _print_row("FAILED", f"the {name!r} backend needs a GPU, and PyTorch sees none")
        return 1
    for device in devices:
        print(f"\ndevice {device}", flush=True)
        try:
            healthy &= _examine(device, name)
        except (RuntimeError, ValueError, ImportError) as error:
            _print_row("  FAILED", error)
            healthy = False
    return 0 if healthy else 1
