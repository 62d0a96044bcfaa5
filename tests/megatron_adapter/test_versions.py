"""The adapter and the trainer under the newer Megatron-Core, which is fetched into build/ once."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import megatron.core
import pytest
from ranks import run_ranks

from megafp4.megatron import compat

ROOT = Path(__file__).parents[2]
NEWER = compat.TESTED_VERSIONS[-1]


@pytest.mark.parametrize(
    ("version", "rank", "count"), [("0.18.0", "0", 1), ("0.18.0", "1", 0), ("0.16.1", "0", 0), ("0.19.2+1a2b", "0", 0)]
)
def test_untested_version_gives_one_warning_in_a_job(version, rank, count, monkeypatch):
    monkeypatch.setattr(megatron.core, "__version__", version)
    monkeypatch.setenv("RANK", rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runpy.run_path(compat.__file__)
    expected = f"megafp4 is tested with Megatron-Core 0.16.1 and 0.19.2, not {version}"
    assert [str(warning.message) for warning in caught] == [expected] * count


def python(*arguments, env=None):
    result = subprocess.run([sys.executable, *arguments], env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


@pytest.fixture(scope="module")
def newer():
    """An environment in which Python imports the newer version."""
    folder = ROOT / f"build/megatron-{NEWER}"
    if not folder.exists():
        # Renamed when whole, since a fetch may be cut short or run beside another.
        partial = folder.with_name(f"{folder.name}.partial-{os.getpid()}")
        try:
            options = ["--no-deps", "--ignore-requires-python", "--target", partial]
            python("-m", "pip", "install", *options, f"megatron-core=={NEWER}", "triton==3.9.0")
            if not folder.exists():
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return os.environ | {"PYTHONPATH": str(folder), "MEGAFP4_EXPECTED_MEGATRON": NEWER}


def check_version(expected):
    assert megatron.core.__version__.partition("+")[0] == expected


@pytest.mark.skipif("MEGAFP4_EXPECTED_MEGATRON" not in os.environ, reason="runs inside the test of the newer version")
def test_ranks_load_the_expected_version():
    run_ranks(1, check_version, os.environ["MEGAFP4_EXPECTED_MEGATRON"])


@pytest.mark.slow
def test_layers_and_layouts_under_the_newer_version(newer):
    version_test = f"{__file__}::test_ranks_load_the_expected_version"
    tests = [version_test, "tests/megatron_adapter/test_layers.py", "tests/train/test_layouts.py"]
    assert "skipped" not in python("-m", "pytest", "-q", "--tb=short", "--show-capture=no", *tests, env=newer)


@pytest.mark.slow
@pytest.mark.skipif(compat.VERSION == NEWER, reason="needs the older version installed")
def test_checkpoint_resumes_under_the_newer_version(newer, tmp_path):
    settings = "model.num_layers=2 data.sequence_length=32 train.steps=4 validation.every=0 checkpoint.every=2"
    settings += " recipe=none model.shared_expert_hidden_size=64 wandb.mode=disabled"
    command = ["-m", "megafp4.train", *settings.split(), f"run.dir={tmp_path}"]

    def losses():
        return [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    assert f"Megatron-Core  {compat.VERSION}" in python(*command)
    expected = losses()
    shutil.rmtree(tmp_path / "checkpoints/step_00000004")
    output = python(*command, "optimizer.distributed=true", env=newer)
    assert f"Megatron-Core  {NEWER}" in output
    assert "step_00000002" in output
    assert losses() == pytest.approx(expected, rel=1e-5)
