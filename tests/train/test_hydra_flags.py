"""Hydra's own flags."""

import dataclasses
import sys

import pytest
import yaml
from commands import SMALL, succeed
from trainers import read_rows

from megafp4.commands import main
from megafp4.train.cli import parse_jobs
from megafp4.train.config import load_config, run_directory
from megafp4.train.config.help import meanings
from megafp4.train.config.schema import added_settings
from megafp4.train.launch import plan_launch


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["train", *map(str, arguments)])
    return capsys.readouterr().out


@pytest.fixture
def own(tmp_path):
    folder = tmp_path / "my configs (é)"
    (folder / "model").mkdir(parents=True)
    (folder / "model/deep.yaml").write_text("defaults: [tiny_dense]\nnum_layers: 6")
    job = "defaults: [train, {override model: deep}, _self_]\ntrain: {steps: 7}\nparallel: {pp: 3}"
    (folder / "job.yaml").write_text(job)
    return folder


def test_cfg_prints_the_settings_that_a_run_would_have(capsys):
    expected = dataclasses.asdict(load_config(["recipe=qat", "train.seed=${train.steps}"]))
    assert yaml.safe_load(printed(capsys, "recipe=qat", "--cfg", "job", "train.seed=${train.steps}")) == expected
    assert yaml.safe_load(printed(capsys, "-c", "job", "--resolve", "-p", "checkpoint")) == expected["checkpoint"]


def test_a_config_dir_adds_files_and_a_config_name_starts_from_one(own, capsys):
    assert "num_layers: 6" in printed(capsys, "--config-dir", own, "model=deep", "--cfg", "job")
    (overrides,) = parse_jobs(["-cd", str(own), "--config-name", "job", "recipe.exclude_first=1"], "")
    ranks, overrides = plan_launch(overrides, gpus=0)
    config = load_config(overrides)
    assert (ranks, config.model.num_layers, config.train.steps, config.recipe["exclude_first"]) == (3, 6, 7, 1)
    for arguments, message in ((["-cd", "missing"], "not a folder"), (["-cd", str(own), "-cn", "x"], "no file")):
        assert main(["train", *arguments]) == 1 and message in capsys.readouterr().err


def test_printed_settings_run_again_and_a_files_layout_is_kept(own, capsys):
    (own / "train.yaml").write_text(settings := printed(capsys, "--cfg", "job", "recipe=qat", "train.seed=4"))
    assert printed(capsys, "-cd", own, "-cn", "train", "--cfg", "job") == settings
    (own / "experiment").mkdir()
    (own / "experiment/two.yaml").write_text("# @package _global_\nparallel: {dp: 2}")
    for arguments, ranks in ((["-cn", "train"], 1), (["+experiment=two"], 2)):
        (overrides,) = parse_jobs(["-cd", str(own), *arguments], "")
        assert plan_launch(overrides, gpus=0) == (ranks, overrides)


def test_help_lists_the_groups_and_explains_every_setting(own, capsys):
    text = printed(capsys, "--help", "--config-dir", own, "train.steps=17")
    assert "deep, deepseek_v3" in text and "4over6, fast" in text
    settings = text.partition("settings, changed as")[2].splitlines()[1:]
    assert [line for line in settings if line.startswith(" ") and "  # " not in line] == []
    assert yaml.safe_load("\n".join(settings)) == dataclasses.asdict(load_config(["train.steps=17"]))
    assert meanings().keys() >= added_settings().keys()


def test_a_sweep_gives_each_run_a_folder_of_its_own(tmp_path):
    sweep = ["-m", "recipe=glob(n*)", "train.seed=range(2)", "run.profile_steps=[1,2]"]
    for more in ([], [f"run.dir={tmp_path}"]):
        configs = [load_config(job) for job in parse_jobs([*sweep, *more], "")]
        found = [(config.recipe["name"], config.train.seed) for config in configs]
        assert found == [("none", 0), ("none", 1), ("nvidia", 0), ("nvidia", 1)]
        assert len(set(map(run_directory, configs))) == 4
    assert run_directory(configs[1]) == tmp_path / "recipe=none,train.seed=1"


def test_a_bad_sweep_is_refused_before_any_run(capsys):
    for arguments, message in ((["-m", "train.steps=1,0"], "must be above 0"), (["train.steps=1,2"], "--multirun")):
        assert main(["train", *arguments]) == 1 and message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "megafp4.train.launch",
        "torch.distributed.run --standalone --local-addr=localhost --nproc-per-node=2 -m megafp4.train parallel.tp=2",
    ],
)
def test_a_sweep_trains_each_run_as_it_would_alone(tmp_path, launcher):
    command = [sys.executable, "-m", *launcher.split(), *SMALL[1:], "train.steps=2", "wandb.mode=disabled"]
    succeed(*command, "--multirun", "model.num_layers=1,2", f"run.dir={tmp_path}")
    succeed(*command, "model.num_layers=2", f"run.dir={tmp_path / 'alone'}")
    first, second, alone = (
        read_rows(tmp_path / name) for name in ("model.num_layers=1", "model.num_layers=2", "alone")
    )
    assert first[-1]["loss"] != second[-1]["loss"] == alone[-1]["loss"]
