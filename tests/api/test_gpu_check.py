"""scripts/gpu_check.sh and its benchmark, rehearsed on the emulator."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import megafp4 as mf

SCRIPTS = Path(__file__).parents[2] / "scripts"
FIGURE = re.compile(r"GB/s|TFLOP|\d ms|µs|\bmet\b|missed|nan")


@pytest.fixture(scope="module")
def gpu_benchmark():
    return SimpleNamespace(**runpy.run_path(str(SCRIPTS / "benchmarks" / "gpu.py")))


def run_check(*arguments, **environment):
    environment = os.environ | {"PYTHON": sys.executable} | environment
    return subprocess.run([SCRIPTS / "gpu_check.sh", *arguments], env=environment, capture_output=True, text=True)


def test_the_benchmark_times_the_shipped_recipe(gpu_benchmark):
    assert mf.load_recipe("4over6") == gpu_benchmark.RECIPE


@pytest.mark.emulator
def test_a_rehearsed_benchmark_prints_no_figures(gpu_benchmark, capsys):
    assert gpu_benchmark.main(["--rehearse"]) == 0
    output = capsys.readouterr().out
    assert all(f"ran {work}" in output for work in ("quantize", "linear step", "nvfp4_gemm, 1×", "nvfp4_gemm, 16×"))
    assert not FIGURE.search(output)


@pytest.mark.parametrize(
    ("part", "times", "ratio", "verdict"),
    [
        ("quantize", [1.0, 0.5], "100.0%", "met"),
        ("quantize", [1.0, 1.0], "50.0%", "missed"),
        ("linear_step", [1.2, 1.0], "1.20×", "met"),
        ("linear_step", [1.3, 1.0], "1.30×", "missed"),
        ("few_rows", [1.0, 3.1], "3.10×", "met"),
        ("few_rows", [1.0, 2.9], "2.90×", "missed"),
    ],
)
def test_verdicts_follow_the_times(gpu_benchmark, part, times, ratio, verdict):
    remaining = iter(times)
    bench = gpu_benchmark.Bench(torch.device("cpu"), 64, 0, lambda calls: next(remaining))
    row = gpu_benchmark.table_row(next(getattr(gpu_benchmark, part)(bench)), on_hopper=True)
    assert f"| {ratio} |" in row and row.endswith(f"| {verdict} |")


def test_the_check_refuses_to_run_without_a_gpu():
    result = run_check(CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "sees no GPU" in result.stderr


@pytest.mark.slow
def test_the_whole_check_needs_only_pytorch_and_pytest(tmp_path):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    names = ["yaml", "numpy", "hydra", "omegaconf", "megatron", "safetensors", "xdist", "pybind11", "wandb"]
    for name in names:
        (hidden / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    result = run_check("--rehearse", MEGAFP4_CHECK_DIR=str(tmp_path / "a build"), PYTHONPATH=str(hidden))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PyYAML is missing" in result.stdout.partition("== configure")[0]
    for step in ("build", "doctor", "tests", "benchmark", "compute-sanitizer's tests"):
        assert re.search(f"^{step} +ok", result.stdout, re.MULTILINE)
    assert not FIGURE.search(result.stdout.partition("== benchmark")[2])
