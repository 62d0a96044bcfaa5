"""What nvcc made of the GEMMs with 128x128 tiles, read from the built binary."""

import itertools
import os
import re
import runpy
import shutil
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
CHOSEN = os.environ.get("MEGAFP4_CUDA_ARCHS", "")
report = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/sass_report.py")))

pytestmark = pytest.mark.skipif(not NVCC or CHOSEN == "none", reason="needs a build with nvcc")


@pytest.fixture(scope="module")
def kernels() -> list[Any]:
    return report.read_kernels(report.built_binary())


def named(kernels: list[Any], pattern: str) -> list[Any]:
    found = [kernel for kernel in kernels if re.match(pattern, kernel.name)]
    assert found, f"no kernel is named {pattern}"
    return found


def count(opcodes: Iterable[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)


def stretches(kernel: Any, separator: str) -> list[list[str]]:
    """The runs of instructions between those that match `separator`."""
    runs = itertools.groupby(kernel.sequence, lambda opcode: bool(re.match(separator, opcode)))
    return [list(run) for separates, run in runs if not separates]


def loads_between_stores(kernel: Any, load: str) -> list[int]:
    """The size of each batch of such loads. A thread waits for memory once for each."""
    return sorted(filter(None, (count(stretch, load) for stretch in stretches(kernel, "STG"))))


@pytest.mark.parametrize("name", ["gemm_tiles", "gemm_halves", "gemm_singles"])
def test_results_are_added_in_batches(kernels: list[Any], name: str) -> None:
    for kernel in named(kernels, name):
        # A lane's share of 16 rows is 4 vectors of bfloat16 or of float16, or 8 of float32.
        assert loads_between_stores(kernel, r"LDG\..*128") == [4, 4, 8], kernel[:2]
        assert count(kernel.sequence, r"STG\..*128") == 16, kernel[:2]
        # A batch for each of the three types, aligned or not, and the offsets and scales before them.
        assert len(loads_between_stores(kernel, r"LDG\.")) <= 8, kernel[:2]


@pytest.mark.parametrize("product", [r"HMMA\.16816\.F32\.BF16", r"HMMA\.16816\.F32$"], ids=["bfloat16", "float16"])
def test_a_slab_of_halves_takes_no_branch(kernels: list[Any], product: str) -> None:
    expected = {product: 64, r"LDSM\..*\.4": 16, r"LDGSTS\..*128": 8, "BAR": 1}
    for kernel in named(kernels, "gemm_halves"):
        found = [{pattern: count(stretch, pattern) for pattern in expected} for stretch in stretches(kernel, "BRA")]
        assert expected in found, kernel[:2]
