"""What nvcc made of the kernels, read from the built binary."""

import itertools
import os
import re
import runpy
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from megafp4.backends.cuda.paths import binary_for

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
CHOSEN = os.environ.get("MEGAFP4_CUDA_ARCHS", "")
report = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/sass_report.py")))

pytestmark = pytest.mark.skipif(not NVCC or CHOSEN == "none", reason="needs a build with nvcc")

DOCS = Path(__file__).parents[2] / "docs/gpu.md"


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"sm_90a", "sm_100a"}, id="H100 and B200"),
        pytest.param(None, id="all", marks=pytest.mark.slow),
    ],
)
def only(request):
    """The architectures to disassemble, at about 8 seconds each, or None for all."""
    return None if CHOSEN else request.param


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    """The binary's files of machine code, each with its architecture."""
    folder = tmp_path_factory.mktemp("cubins")
    report.run("cuobjdump", "--extract-elf", "all", report.built_binary().resolve(), cwd=folder)
    return {path: re.search(r"sm_\d+a?", path.name)[0] for path in folder.iterdir()}


@pytest.fixture(scope="module")
def kernels(only, cubins):
    if only is None:
        return report.read_kernels(report.built_binary())
    return [kernel for path in cubins if cubins[path] in only for kernel in report.read_cubin(path)]


def target(sm):
    return f"sm_{sm}" + "a" * (sm not in (80, 103))


def count(kernel, pattern):
    return sum(bool(re.fullmatch(pattern, opcode)) for opcode in kernel.sequence)


def test_every_kernel_is_built_for_every_architecture(kernels, cubins, only):
    built, read = set(cubins.values()), {kernel.architecture for kernel in kernels}
    assert read == built & (only or built)
    if not CHOSEN:
        known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
        assert built == {"sm_80", "sm_90a"} | {target(sm) for sm in (100, 103, 120, 121) if f"sm_{sm}" in known}
    elif CHOSEN != "native":
        wanted = re.findall(r"\d+", CHOSEN.replace(".", ""))
        assert built == {target(binary_for(int(sm))) for sm in wanted}
    names = {kernel.name for kernel in kernels}
    assert len(kernels) == len(read) * len(names)
    assert len(report.table(kernels).splitlines()) == 2 + len(kernels)


def test_nothing_spills(kernels):
    assert [kernel[:4] for kernel in kernels if kernel.spilled_bytes or count(kernel, r"(LDL|STL)\b.*")] == []


def documented_counts():
    header, _, *rows = re.search(r"^\| Recipe \| sm_80 .*?\n\n", DOCS.read_text(), re.M | re.S)[0].strip().splitlines()
    columns = [re.findall(r"sm_\w+", cell) for cell in header.split("|")[2:-1]]
    return {
        (recipe.strip(" `"), architecture): [float(count) for count in cell.split(",")]
        for recipe, *cells in (row.split("|")[1:-1] for row in rows)
        for architectures, cell in zip(columns, cells, strict=True)
        for architecture in architectures or ["estimate"]
    }


def test_the_documented_counts_hold(kernels):
    """With a margin for other versions of nvcc."""
    documented = documented_counts()
    for key, counts in report.recipe_counts(kernels).items():
        assert counts == pytest.approx(documented[key], rel=0.05), key
        if key[1] == "sm_100a":
            assert [report.estimated_step(key[0], kernels)] == pytest.approx(documented[key[0], "estimate"], rel=0.05)


def test_the_counts_are_of_the_kernels_that_training_launches(kernels):
    counted = {name for tensors in report.LAUNCHES.values() for names in tensors.values() for name in names}
    built = {kernel.name for kernel in kernels if "_squares<" in kernel.name}
    fused = named(kernels, "encode_produced_squares")
    assert built - counted - {kernel.name for kernel in fused} == {"encode_squares<FourOverSixFastMath, Absent>"}
    assert all(len(kernel.fill_loops()) == 1 for kernel in fused)
    # This holds the report's divisor to what a thread really reads: 16 pieces of 16 bytes, in a loop for each layout.
    for kernel in kernels:
        if kernel.name in counted and kernel.name.startswith("encode_squares"):
            assert (count(kernel, r"LDGSTS.*\.128.*") - 1) * 8 == report.SQUARE_ELEMENTS, kernel[:2]
            assert len(kernel.step_loops()) == 2, kernel[:2]


def test_the_quantizers_leave_room_for_16_to_24_warps(kernels):
    """On the 64K registers and 228 KiB of shared memory of an H100's or a B200's multiprocessor."""
    for kernel in kernels:
        if "_squares<" in kernel.name:
            blocks = min(2**16 // (kernel.registers * report.SQUARE_THREADS), 228 * 1024 // kernel.shared_bytes)
            assert blocks >= (4 if "<Search" in kernel.name else 5 if "FourOverSix" in kernel.name else 6), kernel[:2]


def test_silu_divides_without_a_branch(kernels):
    for kernel in named(kernels, "encode_produced_squares<Activation"):
        ((_, loop),) = kernel.fill_loops()
        inside = kernel.sequence[loop.start : loop.stop]
        # Of the 32 reciprocals, the compiler may move a few ahead of the loop.
        assert matching(inside, "MUFU.RCP") >= 24 and not matching(inside, "CALL|FCHK"), kernel[:2]


def test_blackwell_converts_to_fp4_in_hardware(kernels):
    for kernel in kernels:
        if kernel.name.startswith("encode_") and "WideUnbiased" not in kernel.name:
            blackwell = kernel.architecture not in ("sm_80", "sm_90a")
            assert bool(count(kernel, r"F2FP.*\.E2M1\.F32.*")) == blackwell, kernel[:2]


def test_the_gemms_use_tensor_cores(kernels):
    for architecture in {kernel.architecture for kernel in kernels}:
        gemms = [kernel for kernel in kernels if kernel.architecture == architecture and "gemm_tiles" in kernel.name]
        assert sum(bool(count(kernel, r"HMMA\.16816\.F32\.BF16")) for kernel in gemms) == 1, architecture
        block_scaled = sum(bool(count(kernel, r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X")) for kernel in gemms)
        assert block_scaled == architecture.startswith("sm_12"), architecture


def named(kernels: list[Any], pattern: str) -> list[Any]:
    found = [kernel for kernel in kernels if re.match(pattern, kernel.name)]
    assert found, f"no kernel is named {pattern}"
    return found


def matching(opcodes: Iterable[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)


def stretches(kernel: Any, separator: str) -> list[list[str]]:
    """The runs of instructions between those that match `separator`."""
    runs = itertools.groupby(kernel.sequence, lambda opcode: bool(re.match(separator, opcode)))
    return [list(run) for separates, run in runs if not separates]


def loads_between_stores(kernel: Any, load: str) -> list[int]:
    """The size of each batch of such loads. A thread waits for memory once for each."""
    return sorted(filter(None, (matching(stretch, load) for stretch in stretches(kernel, "STG"))))


@pytest.mark.parametrize("name", ["gemm_tiles", "gemm_halves", "gemm_singles"])
def test_results_are_added_in_batches(kernels: list[Any], name: str) -> None:
    for kernel in named(kernels, name):
        # A lane's share of 16 rows is 4 vectors of bfloat16 or of float16, or 8 of float32.
        assert loads_between_stores(kernel, r"LDG\..*128") == [4, 4, 8], kernel[:2]
        assert matching(kernel.sequence, r"STG\..*128") == 16, kernel[:2]
        # A batch for each of the three types, aligned or not, and the offsets and scales before them.
        assert len(loads_between_stores(kernel, r"LDG\.")) <= 8, kernel[:2]


@pytest.mark.parametrize("product", [r"HMMA\.16816\.F32\.BF16", r"HMMA\.16816\.F32$"], ids=["bfloat16", "float16"])
def test_a_slab_of_halves_takes_no_branch(kernels: list[Any], product: str) -> None:
    expected = {product: 64, r"LDSM\..*\.4": 16, r"LDGSTS\..*128": 8, "BAR": 1}
    for kernel in named(kernels, "gemm_halves"):
        found = [{pattern: matching(stretch, pattern) for pattern in expected} for stretch in stretches(kernel, "BRA")]
        assert expected in found, kernel[:2]
