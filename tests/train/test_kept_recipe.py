"""A command that names no recipe resumes its run with that run's recipe, whatever the default is."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import yaml
from commands import LAUNCHER, SMALL, run, succeed
from ranks import run_ranks
from trainers import read_rows, train_each

from megafp4 import paths
from megafp4.train.checkpoint.manifest import Manifest, Progress
from megafp4.train.config.loading import load_config, load_config_and_notice, run_directory
from megafp4.train.launch import plan_launch
from megafp4.train.logs import run_folder
from megafp4.train.logs.sinks import open_sinks

pytestmark = pytest.mark.usefixtures("cpu_without_wandb_login")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_default(tmp_path, monkeypatch):
    """Points the package at a copy of its configs, and gives a function that changes the default recipe there."""
    settings = shutil.copytree(paths.config_dir(), tmp_path / "install/configs") / "train.yaml"
    monkeypatch.setattr(paths, "__file__", str(tmp_path / "install/megafp4/paths.py"))

    def set_default(name):
        settings.write_text(settings.read_text().replace(f"recipe: {run_folder.default_recipe()}", f"recipe: {name}"))

    return set_default


def load(overrides):
    return load_config(["wandb.mode=disabled", *overrides.split()])


def begin(overrides):
    """Leaves the folder as a run does before its first checkpoint."""
    config = load(overrides)
    folder = run_directory(config)
    with run_folder.claim(folder, config), open_sinks(folder, config, resumed_step=0):
        return config


@pytest.mark.slow
def test_launcher_and_ranks_resume_with_the_runs_recipe_and_say_so(tmp_path):
    run_ranks(1, train_each, [(tmp_path / "run", "recipe=nvidia train.steps=1")])
    output = succeed(*LAUNCHER, *SMALL, "train.steps=2", "wandb.mode=disabled", "run.dir=run")
    assert output.count("No recipe is named, so the run in run keeps its own, nvidia.") == 1
    assert "recipe         nvidia" in output and "resumed from" in output
    assert [row["step"] for row in read_rows(tmp_path / "run")] == [1, 2]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["recipe"] == load("recipe=nvidia").recipe


def test_launcher_plans_for_the_runs_recipe():
    # Two shards of this width cut a block, which only high precision allows.
    begin("run.dir=run recipe=none model.ffn_hidden_size=48")
    assert plan_launch(["run.dir=run", "model.ffn_hidden_size=48"], gpus=0)[0] == 2


def test_a_named_recipe_wins_and_a_new_run_gets_the_default():
    begin("run.dir=run recipe=nvidia recipe.exclude_first=1")
    Path("empty").mkdir()
    Path("my/experiment").mkdir(parents=True)
    Path("my/experiment/tune.yaml").write_text("# @package _global_\ndefaults: [{override /recipe: qat}]")
    for overrides, name in [
        ("run.dir=run recipe=nvidia", "nvidia"),
        (f"run.dir=run recipe={run_folder.default_recipe()}", run_folder.default_recipe()),
        (f"run.dir=run hydra.searchpath=[file://{Path.cwd()}/my] +experiment=tune", "qat"),
        ("run.dir=empty", run_folder.default_recipe()),
    ]:
        config, notice = load_config_and_notice(overrides.split())
        assert (config.recipe["name"], config.recipe["exclude_first"], notice) == (name, 0, None)


def test_edits_are_kept_may_be_repeated_and_apply_on_top():
    edits = "recipe.input.error=mae recipe.weight_t={scale_rule:4over6} ~recipe.exclude recipe={exclude_first:1}"
    recipe = begin(f"run.dir=run recipe=qat {edits}").recipe
    assert load("run.dir=run").recipe == load(f"run.dir=run {edits}").recipe == recipe
    changed = load("run.dir=run recipe.weight=null recipe.high_precision_from=${train.steps} ~recipe.include").recipe
    del recipe["include"]
    assert changed == recipe | {"weight": None, "high_precision_from": 200}


def test_the_users_own_recipe_is_kept_without_its_file(tmp_path):
    (tmp_path / "my/recipe").mkdir(parents=True)
    (tmp_path / "my/recipe/bare.yaml").write_text("weight: {scale_rule: search}")
    begin(f"run.dir=run hydra.searchpath=[file://{tmp_path}/my] recipe=bare +recipe.exclude_last=1")
    shutil.rmtree(tmp_path / "my")
    expected = {"name": "bare", "weight": {"scale_rule": "search"}, "exclude_last": 1}
    assert load("run.dir=run").recipe == load("run.dir=run +recipe.exclude_last=1").recipe == expected


def test_without_config_yaml_the_newest_readable_checkpoint_tells():
    begin("run.dir=run recipe=none")
    for step, name in enumerate(["4over6", "nvidia", "qat"], 1):
        (checkpoint := Path(f"run/checkpoints/step_{step:08d}")).mkdir(parents=True)
        settings = dataclasses.asdict(load(f"recipe={name}"))
        Manifest(Progress(0, step), "float32", settings, "bytes", {}, {}).write(checkpoint)
    (checkpoint / "megafp4.json").write_text("{")
    assert load("run.dir=run").recipe["name"] == "none"
    Path("run/config.yaml").write_text("model: {")
    assert load("run.dir=run").recipe == load("recipe=nvidia").recipe
    Path("run/config.yaml").unlink()
    assert load("run.dir=run").recipe == load("recipe=nvidia").recipe


@pytest.mark.parametrize("overrides", ["", "recipe.gradient.hadamard=false", "run.dir=runs/${recipe.name}"])
def test_a_command_finds_the_folder_that_it_made_under_an_earlier_default(set_default, overrides):
    set_default("search")
    before = begin(overrides)
    set_default("qat")
    assert load(overrides) == before
    begin("recipe=qat")
    assert load(overrides) == before
    assert load("train.seed=1").recipe["name"] == "qat"


def test_a_run_that_asked_for_an_earlier_default_is_not_taken_for_the_default_run(set_default):
    set_default("qat")
    begin("recipe=search")
    assert load("").recipe["name"] == "qat"


def test_a_default_folder_that_was_given_another_recipe_is_still_the_one():
    folder = run_directory(begin(""))
    begin(f"run.dir={folder} recipe=nvidia")
    assert (run_directory(config := load("")), config.recipe["name"]) == (folder, "nvidia")


@pytest.mark.slow
def test_ranks_that_see_different_folders_are_refused(tmp_path):
    begin("run.dir=0/run recipe=nvidia")
    Path("1").mkdir()
    torchrun = [LAUNCHER[0], "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
    rank = f'cd "$RANK" && exec {LAUNCHER[0]} -m megafp4.train run.dir=run train.steps=1 wandb.mode=disabled'
    result = run(*torchrun, "--nproc-per-node=2", "--no-python", "sh", "-c", rank)
    assert result.returncode and "error: the ranks have different recipes" in result.stderr
