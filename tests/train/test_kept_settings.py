"""A command resumes its run with that run's settings, except those that it names, and with that run's data."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from commands import LAUNCHER, ONE_RANK, SMALL, run, succeed
from ranks import run_ranks
from released import probes
from tiny_models import tiny_model
from trainers import make_trainer, read_rows, train_each

from megafp4.machine import shipped
from megafp4.train.checkpoint.data_changes import files_checksum
from megafp4.train.checkpoint.manifest import Manifest, TrainingState
from megafp4.train.command.launch import plan_launch
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.config.quoting import path_override
from megafp4.train.config.schema import flatten
from megafp4.train.logs import run_folder
from megafp4.train.logs.sinks import open_sinks

pytestmark = pytest.mark.usefixtures("cpu_without_wandb_login")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_default(tmp_path, monkeypatch):
    """Points the package at a copy of its configs, and gives a function that changes the default recipe there."""
    settings = shutil.copytree(shipped.config_dir(), tmp_path / "install/configs") / "train.yaml"
    monkeypatch.setattr(shipped, "__file__", str(tmp_path / "install/megafp4/machine/shipped.py"))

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
    begin("run.dir=run recipe=none model.ffn_hidden_size=48 parallel.tp=2")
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
        config = load_config(overrides.split())
        assert (config.recipe["name"], config.recipe["exclude_first"]) == (name, 0)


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
        Manifest(TrainingState(0, step), "float32", settings, "bytes", {}, {}).write(checkpoint)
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


TP = ["parallel.tp=2"]
OWN = (
    "model=tiny_dense model.num_layers=2 recipe=nvidia data.path=own.txt optimizer.lr=1e-5 checkpoint.keep=9 "
    "train.steps=4 stats.every=0 parallel.pp=2 +model.context_length=128"
)


def differences(first, second):
    first, second = (flatten(dataclasses.asdict(each)) for each in (first, second))
    return {key: second[key] for key in second if first.get(key) != second[key]}


def test_only_what_a_command_names_changes():
    before = begin(f"run.dir=r {OWN}")
    assert load("run.dir=r") == load(f"run.dir=r {OWN}") == before
    assert differences(before, load("run.dir=r train.steps=6")) == {"train.steps": 6}
    assert differences(before, load("run.dir=r optimizer.lr=3e-3")) == {"optimizer.lr": 3e-3}  # the default's value
    assert differences(before, load("run.dir=r stats=default")) == {"stats.every": 10}
    Path("job.yaml").write_text("defaults: [train, _self_]\ncheckpoint: {keep: 3}\n")
    assert differences(before, load("run.dir=r --config-name=job")) == {"checkpoint.keep": 3}
    shutil.move("r", "moved")
    assert differences(before, load("run.dir=moved")) == {"run.dir": "moved"}


@pytest.mark.parametrize(
    "command",
    [
        "train.from_pretrained=model data=mine optimizer=adamw",
        "train.from_pretrained=model optimizer=mine preset=dense_8b",
        "data.blend={a.txt:1,b.txt:2}",
    ],
)
def test_the_same_command_again_changes_nothing(command):
    tiny_model("llama").config.save_pretrained("model")
    for group, default in (("data", "bytes"), ("optimizer", "adamw")):
        Path("my", group).mkdir(parents=True)
        Path("my", group, "mine.yaml").write_text(f"defaults: [{default}]")
    before = begin(command := f"--config-dir={Path.cwd()}/my run.dir=r {command}")
    assert load(command) == load("run.dir=r") == before
    assert load("run.dir=r data.path=c.txt").data.corpora == {"c.txt": 1}


def test_the_layout_stays_wherever_it_fits():
    begin(f"run.dir=r {OWN}")
    assert plan_launch(["run.dir=r"], gpus=0) == (2, ["run.dir=r"])
    layouts = [
        load_config(["run.dir=r", *more], ranks).parallel for more, ranks in (([], 4), ([], 1), (TP, 2), (TP, 4))
    ]
    assert [(each.tp, each.pp) for each in layouts] == [(1, 2), (1, 1), (2, 1), (2, 2)]


@pytest.mark.parametrize("name", ["my run (2)", "${x}", "a\\${b", "it's", "back\\", "'quoted'", "null", "é,[1]"])
def test_any_name_of_a_folder_can_be_pasted_and_resumed(name):
    (override,) = shlex.split(shlex.quote(path_override("run.dir", Path(name))))
    config = load_config([override, path_override("data.path", Path(name, "x")), "wandb.project='\\${y}'"])
    assert run_directory(config) == Path(name) and config.wandb.project == "${y}"
    with run_folder.claim(Path(name), config):
        run_folder.record_settings(Path(name), config)
    assert load_config([override]) == config


def test_a_released_run_goes_on_by_its_folder_alone_as_the_release_would_have():
    probes.write_corpus(Path())
    folder = shutil.copytree(probes.FIXTURES / "run_3", Path("my run (2)"))
    hint = succeed(*ONE_RANK, f"run.dir={folder}").partition("raise train.steps with ")[2]
    succeed(*ONE_RANK, *shlex.split(hint), "train.steps=4")
    rows = read_rows(folder)
    assert [row["loss"] for row in rows] == pytest.approx(probes.stored("run_3")["losses"], rel=2e-5)
    assert {row["lr"] for row in rows} == {1e-5}


def check_changed_data(root):
    corpus, settings = root / "corpus.txt", f"model=tiny_dense recipe=none data.cache_dir={root} train.steps=1"
    corpus.write_text(text := "".join(f"line {number}\n" for number in range(3000)))
    train_each([(root / "run", f"{settings} data.path={corpus} optimizer.lr=1e-5")])

    def resume(overrides=""):
        (trainer := make_trainer(root / "run", overrides)).resume()
        return trainer

    corpus.write_text(text)
    assert resume().config.optimizer.lr == 1e-5  # from the checkpoint, as there is no config.yaml
    for changed in (text + "more\n", text.replace("line 1234", "line 4321")):
        corpus.write_text(changed)
        with pytest.raises(ValueError, match="files or its tokenizer have changed") as refusal:
            resume()
    way_on = re.search(r"run\.accept_data=\d+", str(refusal.value))[0]
    assert resume(way_on).progress.step == 1
    corpus.write_text(text[1:])
    with pytest.raises(ValueError, match="have changed"):
        resume(way_on)
    with pytest.raises(ValueError, match="have changed"):
        resume(f"data.path={root}/./corpus.txt")
    assert resume(f"data.path={corpus.rename(root / 'other.txt')}").progress.step == 1


def test_changed_files_are_refused_unless_the_command_asks_for_them(tmp_path):
    run_ranks(1, check_changed_data, tmp_path)


@pytest.mark.parametrize("sizes", [[300_000], [0, 70_000, 5, 130_000]])
def test_any_byte_of_a_small_corpus_moves_its_checksum(sizes):
    files = [Path(f"{number}.txt") for number in range(len(sizes))]
    for path, size in zip(files, sizes, strict=True):
        path.write_bytes(bytes(size))
    before = files_checksum(files)
    for path, size in zip(files, sizes, strict=True):
        for place in {0, size // 2, 61_067 % size, size - 1} if size else ():
            path.write_bytes(bytes(place) + b"x" + bytes(size - place - 1))
            assert files_checksum(files) != before
        path.write_bytes(bytes(size))
