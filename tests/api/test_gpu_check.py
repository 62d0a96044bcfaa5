"""scripts/gpu_check.sh and its benchmark, rehearsed on the emulator."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from commands import succeed

import megafp4 as mf
from megafp4.recipe import recipe_from_dict
from megafp4.train.command.loading import load_config

SCRIPTS = Path(__file__).parents[2] / "scripts"
FIGURE = re.compile(r"GB/s|TFLOP|\d ms|µs|\bmet\b|missed|nan")


@pytest.fixture(scope="module")
def gpu_benchmark():
    return SimpleNamespace(**runpy.run_path(str(SCRIPTS / "benchmarks" / "gpu.py")))


def run_check(*arguments, **environment):
    environment = os.environ | {"PYTHON": sys.executable} | environment
    return subprocess.run([SCRIPTS / "gpu_check.sh", *arguments], env=environment, capture_output=True, text=True)


def test_the_benchmark_follows_the_trainers_default_recipe(gpu_benchmark, monkeypatch, tmp_path):
    assert gpu_benchmark.default_recipe() == recipe_from_dict(load_config([]).recipe)
    (tmp_path / "train.yaml").write_text("defaults: [{model: tiny_moe}, _self_, {recipe: qat}]")
    monkeypatch.setitem(gpu_benchmark.default_recipe.__globals__, "config_dir", lambda: tmp_path)
    assert gpu_benchmark.default_recipe().name == "qat"


@pytest.mark.emulator
def test_a_rehearsed_benchmark_prints_no_figures(gpu_benchmark, capsys):
    assert gpu_benchmark.main(["--rehearse"]) == 0
    output, name = capsys.readouterr().out, gpu_benchmark.default_recipe().name
    for work, mode in itertools.product(("linear step", "SwiGLU experts' step"), ("eager", "in a graph")):
        assert re.search(f"^ran {work}, {name}, .*, {mode}$", output, re.MULTILINE)
    assert all(work in output for work in (f"gradient_t of {name}", "nvfp4_gemm, 1×", "nvfp4_gemm, 16×"))
    assert not FIGURE.search(output) and "NOT RUN" not in output


@pytest.mark.emulator
def test_the_benchmark_says_what_it_leaves_out_and_what_fails(gpu_benchmark, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    monkeypatch.setattr(torch.Tensor, "clone", Mock(side_effect=RuntimeError("out of memory")))
    assert gpu_benchmark.main(["--rehearse"]) == 1
    output = capsys.readouterr().out
    assert "NOT RUN: the default recipe's layers" in output and "ran linear step" not in output
    assert "ran nvfp4_gemm" in output.partition("FAILED: quantize")[2].partition("out of memory")[2]


def bench_with(gpu_benchmark, seconds, major=9, recipe="4over6"):
    return gpu_benchmark.Bench(
        torch.device("cpu"), major, gpu_benchmark.TINY, 0, mf.load_recipe(recipe), *[seconds] * 2
    )


@pytest.mark.parametrize(
    ("part", "major", "times", "ending"),
    [
        ("quantize", 9, [1.0, 0.640625], "100.0% | 85% of a copy | met"),
        ("quantize", 9, [1.0, 1.28125], "50.0% | 85% of a copy | missed"),
        ("dense_step", 9, [1.2, 1.0], "1.20× | at most 1.3× bfloat16's time | met"),
        ("dense_step", 9, [9, 9, 1.4, 1.0], "1.40× | at most 1.3× bfloat16's time | missed"),
        ("grouped_step", 10, [9, 9, 1.2, 1.0], "1.20× | at most 1.0× bfloat16's time | missed"),
        ("grouped_step", 12, [1.0], "1000.00 ms | cannot be captured on this GPU |  |  | "),
        ("few_rows", 9, [1.0, 3.1], "3.10× | 3× bfloat16's speed | met"),
        ("few_rows", 9, [1.0, 2.9], "2.90× | 3× bfloat16's speed | missed"),
    ],
)
def test_verdicts_follow_the_times(gpu_benchmark, part, major, times, ending):
    remaining = list(times)
    results = getattr(gpu_benchmark, part)(bench_with(gpu_benchmark, lambda calls: remaining.pop(0), major))
    last = next(result for result in results if not remaining)
    assert gpu_benchmark.table_row(last, on_hopper=True).endswith(f"| {ending} |")


@pytest.mark.parametrize("part", ["dense_step", "grouped_step"])
def test_the_baseline_does_the_same_work(gpu_benchmark, part):
    gradients = []
    bench = bench_with(gpu_benchmark, lambda calls: gradients.append(calls[0]()) or 1.0, recipe="none")
    next(getattr(gpu_benchmark, part)(bench))
    assert len(gradients[0]) > 1
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_the_check_refuses_to_run_without_a_gpu_and_keeps_its_log(tmp_path):
    result = run_check(CUDA_VISIBLE_DEVICES="", MEGAFP4_CHECK_DIR=str(tmp_path))
    assert result.returncode == 1 and "sees no GPU" in result.stdout
    (log,) = tmp_path.glob("*.log")
    assert log.read_text() == result.stdout and result.stdout.endswith(f"{log}\n")


@pytest.mark.slow
@pytest.mark.emulator
def test_the_rehearsed_trainer_saves_and_resumes(tmp_path):
    output = succeed(sys.executable, SCRIPTS / "gpu_check/trainer.py", tmp_path, "--rehearse")
    assert "cuda_emulated" in output and "resumed from" in output
    assert output.splitlines()[-1] == "The resumed run's losses are bit-identical."


@pytest.mark.slow
@pytest.mark.emulator
def test_rehearsed_whole_steps_give_estimates_and_no_times(tmp_path):
    rows = succeed(sys.executable, SCRIPTS / "gpu_check/whole_steps.py", tmp_path, "--rehearse").splitlines()[-4:]
    for row, (model, recipe) in zip(rows, itertools.product(("dense", "MoE"), ("fast", "none")), strict=True):
        assert re.fullmatch(rf"\| {model} \| [\d,]+ \| {recipe} \| not timed \| [\d.]+ \|", row)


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
    assert re.search("^trainer +NOT RUN: it needs megatron-core hydra-core", result.stdout, re.MULTILINE)
    assert not FIGURE.search(result.stdout.partition("== benchmark")[2])
    assert next(tmp_path.glob("a build/*.log")).read_text() == result.stdout
