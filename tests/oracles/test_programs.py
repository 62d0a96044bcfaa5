"""The C++ programs beside this file, which hold csrc against NVIDIA's headers and IEEE arithmetic."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
EMULATOR = CSRC / "emulator/emulator.cpp"
EMULATED = ("-DMEGAFP4_EMULATED", f"-I{CSRC / 'emulator/include'}")


@pytest.fixture(scope="module")
def cuda_headers():
    nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc")
    if not nvcc:
        pytest.skip("needs the headers that come with nvcc")
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True)
    folder = Path(re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1])
    if not (folder / "cuda_fp4.h").exists():
        pytest.skip("needs the headers of CUDA 12.8 or later")
    return ("-isystem", folder, "-isystem", folder / "cccl")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @functools.cache
    def build(name, *flags):
        binary = tmp_path_factory.mktemp("oracle") / name
        common = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{CSRC}"]
        subprocess.run([os.environ.get("CXX", "g++"), *common, *flags, HERE / f"{name}.cpp", "-o", binary], check=True)
        return binary

    return build


@pytest.mark.parametrize("name", ["e2m1", "e4m3", "float16", "bfloat16"])
def test_conversions_equal_nvidias(program, cuda_headers, name):
    subprocess.run([program("conversions", "-O1", *cuda_headers), name], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bfloat16_mma", "float16_mma", "block_scaled_mma", "ldmatrix", "ldmatrix_trans", "swizzle"]
)
def test_layouts_equal_cutes(program, cuda_headers, name):
    cute = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    subprocess.run([program("layouts", "-isystem", cute, *cuda_headers, EMULATOR), name], check=True)


@pytest.mark.parametrize("divisor", [6 * 256, 6 * 448])
def test_the_gpus_division_is_ieees(program, divisor):
    subprocess.run([program("division", "-O1", *EMULATED), str(divisor)], check=True)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("skipped_barrier", "only some threads of a block reached a __syncthreads"),
        ("different_barriers", "only some threads of a block reached a __syncthreads"),
        ("divergent_shuffle", "only some lanes of a warp reached a warp-wide operation"),
        ("read_before_wait", "stale data"),
        ("read_of_a_pending_batch", "stale data"),
        ("read_without_commit", "stale data"),
        ("misaligned_target", "misaligned address in cp.async"),
        ("misaligned_source", "misaligned address in cp.async"),
        ("copy_past_the_end", "cp.async outside shared memory"),
        ("no_wait", "a thread ended without waiting for its asynchronous copies"),
        ("misaligned_matrix", "misaligned address in ldmatrix"),
        ("matrix_in_global_memory", "ldmatrix outside shared memory"),
        ("fp4_on_hopper", "cvt.e2m1x2 needs sm_100"),
    ],
)
def test_the_emulator_refuses_misuse_and_recovers(program, kernel, message):
    output = subprocess.check_output([program("misuse", *EMULATED, EMULATOR), kernel], text=True)
    assert output.splitlines() == [f"kernel failed: {message}", "ok"] * 2
