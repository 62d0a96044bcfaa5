"""What nvcc made of the kernels, read from the built binary."""

import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
CHOSEN = os.environ.get("MEGAFP4_CUDA_ARCHS", "")
report = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/sass_report.py")))

pytestmark = pytest.mark.skipif(not NVCC or CHOSEN == "none", reason="needs a build with nvcc")

RULES = ("max", "4over6 fast", "4over6 exact")
# Instructions an element for each rule, a little above what nvcc 13.0 reaches.
LIMITS = {
    "sm_80": (17.9, 42.0, 53.4),
    "sm_90a": (16.6, 40.0, 51.5),
    **dict.fromkeys(("sm_100a", "sm_103a", "sm_120a", "sm_121a"), (7.0, 22.0, 33.5)),
}


@pytest.fixture(scope="module")
def kernels():
    return report.read_kernels(report.built_binary())


def count(kernel, pattern):
    return sum(number for opcode, number in kernel.opcodes.items() if re.fullmatch(pattern, opcode))


def test_every_kernel_is_built_for_every_architecture(kernels):
    built = {kernel.architecture for kernel in kernels}
    if not CHOSEN:
        known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
        assert built == {"sm_80", "sm_90a"} | {f"sm_{sm}a" for sm in (100, 103, 120, 121) if f"sm_{sm}" in known}
    elif CHOSEN != "native":
        wanted = re.findall(r"\d+", CHOSEN.replace(".", ""))
        assert built == {"sm_80" if sm.startswith("8") else f"sm_{sm}a" for sm in wanted}
    names = {kernel.name for kernel in kernels}
    assert names > {f"encode_rows {rule}" for rule in RULES}
    assert len(kernels) == len(built) * len(names)
    assert len(report.table(kernels).splitlines()) == 2 + len(kernels)


def test_nothing_spills(kernels):
    assert [kernel[:4] for kernel in kernels if kernel.spilled_bytes or count(kernel, r"(LDL|STL)\b.*")] == []


def test_instructions_an_element(kernels):
    for kernel in kernels:
        if kernel.name.startswith("encode_rows"):
            limit = LIMITS[kernel.architecture][RULES.index(kernel.name.removeprefix("encode_rows "))]
            assert kernel.per_element <= limit, kernel[:2]


def test_the_row_kernels_move_16_bytes_at_a_time(kernels):
    # This also holds the report's divisor to what a thread really reads and writes.
    for kernel in kernels:
        if kernel.name.startswith("encode_rows"):
            assert count(kernel, r"LDG.*\.128.*") * 8 == report.ROW_ELEMENTS, kernel[:2]
            assert count(kernel, r"STG.*\.128.*") * 32 == report.ROW_ELEMENTS, kernel[:2]


def test_blackwell_converts_to_fp4_in_hardware(kernels):
    for kernel in kernels:
        if kernel.name.startswith("encode_"):
            blackwell = kernel.architecture not in ("sm_80", "sm_90a")
            assert bool(count(kernel, r"F2FP.*\.E2M1\.F32.*")) == blackwell, kernel[:2]


def test_the_gemms_use_tensor_cores(kernels):
    for architecture in {kernel.architecture for kernel in kernels}:
        gemms = [kernel for kernel in kernels if kernel.architecture == architecture and "gemm_tiles" in kernel.name]
        assert sum(bool(count(kernel, r"HMMA\.16816\.F32\.BF16")) for kernel in gemms) == 1, architecture
        block_scaled = sum(bool(count(kernel, r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X")) for kernel in gemms)
        assert block_scaled == architecture.startswith("sm_12"), architecture
