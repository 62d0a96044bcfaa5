"""The release's run folder resumes, its exports load, and its recipes train as they did.

Another CPU changes PyTorch's last bits. That moves a loss by 1e-7 until a code flips, and by up to 1e-3 from then on,
as much as another recipe would. No one tolerance is both safe and telling. So the fixtures' seeds are ones where such
changes flip no code, and `TIGHT` is asked only where one flip cannot fail the test.

The release applied the router's weights before the experts' second linear, and so quantized other tensors there than a
server does. In NVFP4, its runs with experts are therefore held only to `LOOSE`.
"""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import LAUNCHER, succeed
from ranks import run_ranks
from released import probes
from released.probes import FIXTURES, FORMATS, RECIPES, stored
from safetensors.torch import load_file

from megafp4 import export
from megafp4.report import read_runs, render
from megafp4.stats.sinks import JsonLinesSink
from megafp4.train.checkpoint.manifest import read_manifest
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory

TIGHT, LOOSE = 2e-5, 1e-2
RUN = stored("run")


def read_rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def restore_run(root):
    """Under the name that the released command gave it."""
    probes.write_corpus(root)
    return shutil.copytree(FIXTURES / "run", root / RUN["folder"])


def resume(*overrides):
    """On one rank, in the folder that the launcher's two would take."""
    config = load_config(["parallel.tp=2", *RUN["overrides"], *overrides])
    config.run.dir, config.parallel.tp = str(run_directory(config)), 1
    trainer = probes.new_trainer(config)
    trainer.resume()
    with JsonLinesSink(trainer.folder / "metrics.jsonl", keep_through_step=trainer.progress.step) as sink:
        trainer.run([sink])


def curve_errors(run, recipe):
    """The largest relative errors of each seed that it takes to find a run without a flip."""
    errors = []
    for seed, expected in stored(run)[recipe].items():
        config = load_config([*probes.RUNS[run].split(), f"recipe={recipe}", f"train.seed={seed}"])
        found = probes.curve(probes.new_trainer(config))
        ratios = {key: torch.tensor(found[key]) / torch.tensor(expected[key]) for key in expected}
        errors.append({key: (ratio - 1).abs().max().item() for key, ratio in ratios.items()})
        if all(error < TIGHT for error in errors[-1].values()):
            break
    return errors


def train_all(root):
    os.chdir(root)
    resume()
    resume("recipe=none", "run.dir=other")
    return {(run, recipe): curve_errors(run, recipe) for run in probes.RUNS for recipe in RECIPES}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """All in one process, which takes longer to start than to train."""
    root = tmp_path_factory.mktemp("trained")
    own, other = restore_run(root), shutil.copytree(FIXTURES / "run", root / "other")
    (errors,) = run_ranks(1, train_all, root)
    return SimpleNamespace(folder=own, rows=read_rows(own), rows_under_none=read_rows(other), curve_errors=errors)


def assert_goes_on_as_released(rows):
    assert rows[:3] == read_rows(FIXTURES / "run")[:3]
    for row, expected in zip(rows[3:], RUN["rows"], strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], rel=LOOSE)


def test_the_same_command_finds_the_run_and_resumes_it(trained):
    assert_goes_on_as_released(trained.rows)


def test_the_optimizer_the_schedule_and_the_data_go_on_exactly(trained):
    """In high precision, where nothing flips."""
    for row, expected in zip(trained.rows_under_none[3:], RUN["rows under recipe=none"], strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=TIGHT)


def test_rows_keep_their_keys_and_statistics(trained):
    def keys(rows):
        # Which experts are idle depends on the batch.
        return {re.sub(r"/expert\d+/", "/expert/", key) for row in rows for key in row}

    assert keys(read_rows(FIXTURES / "run")) | {"val_loss"} <= keys(trained.rows[3:])


@pytest.mark.slow
def test_the_launcher_finds_the_run_and_resumes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = restore_run(tmp_path)
    assert f"the run in {RUN['folder']} keeps its own, search." in succeed(*LAUNCHER, *RUN["overrides"])
    assert list(Path("runs").iterdir()) == [Path(RUN["folder"])]
    assert_goes_on_as_released(read_rows(folder))


def test_the_run_gives_a_report():
    (run,) = read_runs([FIXTURES / "run"])
    assert run.loss == {row["step"]: row["loss"] for row in read_rows(FIXTURES / "run")}
    assert "linear_fc2" in render([run])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("run", probes.RUNS)
def test_recipes_keep_their_loss_curves(trained, run, recipe):
    errors = trained.curve_errors[run, recipe]
    assert all(seed["loss"] < LOOSE for seed in errors), errors
    if run == "dense_curves" or recipe == "none":
        assert all(error < TIGHT for error in errors[-1].values()), errors


@pytest.mark.parametrize("name", FORMATS)
def test_an_export_gives_its_logits(name):
    found, expected = probes.export_logits(FIXTURES / "exports" / name), torch.load(FIXTURES / "results.pt")["logits"]
    errors = (found - expected[name]).norm(dim=1) / expected[name].norm(dim=1)
    assert (errors > TIGHT).sum() <= 2 and errors.max() < 0.5, errors


@pytest.mark.parametrize("name", FORMATS)
def test_the_checkpoint_exports_to_the_same_bytes(name, tmp_path):
    def digests(folder):
        tensors = {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
        return {key: (value.dtype, value.shape, probes.digest(value)) for key, value in tensors.items()}

    assert export.main([str(FIXTURES / "run"), str(tmp_path / name), "--format", name, "--weights-only"]) == 0
    expected = {key: value for key, value in digests(FIXTURES / "exports" / name).items() if "_proj.input" not in key}
    assert digests(tmp_path / name) == expected != {}


def test_its_wrong_expert_amaxes_are_refused_until_it_has_trained_on(trained, tmp_path, capsys):
    assert export.main([str(FIXTURES / "run"), str(tmp_path / "refused")]) == 1
    assert re.search("no input amax for .*experts.linear_fc2 .* resume the run", capsys.readouterr().err)
    assert export.main([str(trained.folder), str(tmp_path / "resumed")]) == 0
    kept = read_manifest(FIXTURES / "run/checkpoints/step_00000003").input_amaxes
    assert {name.split(".", 4)[-1] for name in kept} == {"linear_qkv", "linear_proj", "experts.linear_fc1"}
