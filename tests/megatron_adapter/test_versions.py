"""The adapter and the trainer under the newer Megatron-Core, which is fetched into build/ once."""

import json
import os
import runpy
import shutil
import warnings

import megatron.core
import pytest
from other_versions import environment_with, python
from ranks import run_ranks

from megafp4.megatron import compat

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


@pytest.fixture(scope="module")
def newer():
    """An environment in which Python imports the newer version."""
    env = environment_with(f"megatron-{NEWER}", f"megatron-core=={NEWER}", "triton==3.9.0")
    return env | {"MEGAFP4_EXPECTED_MEGATRON": NEWER}


def check_version(expected):
    assert megatron.core.__version__.partition("+")[0] == expected


@pytest.mark.skipif("MEGAFP4_EXPECTED_MEGATRON" not in os.environ, reason="runs inside the test of the newer version")
def test_ranks_load_the_expected_version():
    run_ranks(1, check_version, os.environ["MEGAFP4_EXPECTED_MEGATRON"])


@pytest.mark.slow
def test_layers_and_layouts_under_the_newer_version(newer):
    version_test = f"{__file__}::test_ranks_load_the_expected_version"
    tests = [version_test, "tests/megatron_adapter/test_layers.py", "tests/train/test_layouts.py"]
    tests += ["tests/train/test_faults.py::test_loading_a_checkpoint_runs_no_code_from_it"]
    tests += ["tests/train/test_hugging_face.py::test_a_pretrained_model_goes_in_and_comes_out[2-layouts0]"]
    # These are slow, and so run only if named.
    tests += ["tests/megatron_adapter/test_layers.py::test_checkpoints_interchange_with_stock_layers"]
    tests += ["tests/train/test_layouts.py::test_distributed_optimizer_trains_resumes_and_reshards_like_the_plain_one"]
    tests += ["tests/train/test_layouts.py::test_shared_experts_train_and_resume_like_one_rank"]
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
