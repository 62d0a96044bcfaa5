"""Hydra's own flags."""

import dataclasses
import os
import pickle
import re
import sys
from pathlib import Path

import pytest
import yaml
from commands import SMALL, run, succeed
from trainers import read_rows

from megafp4.commands import main
from megafp4.train.command.composing import compose_settings
from megafp4.train.command.jobs import run_jobs
from megafp4.train.command.launch import plan_launch
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, *arguments):
    assert main(["train", *map(str, arguments)]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def parse_jobs(arguments):
    jobs = []
    assert run_jobs(arguments, "megafp4", jobs.append) == 0
    return jobs


@pytest.fixture
def own(tmp_path):
    folder = tmp_path / "my configs (é)"
    (folder / "model").mkdir(parents=True)
    (folder / "model/deep.yaml").write_text("defaults: [tiny_dense]\nnum_layers: 6")
    job = "defaults: [train, {override model: deep}, _self_]\ntrain: {steps: 7}\nparallel: {pp: 3}"
    (folder / "job.yaml").write_text(job)
    return folder


def test_cfg_prints_the_settings_that_a_run_would_have(capsys):
    overrides = "recipe=qat", "optimizer.lr=0.1", "model.load_balancing_weight=0", "train.seed=${train.steps}"
    expected = dataclasses.asdict(load_config(overrides))
    assert yaml.safe_load(printed(capsys, *overrides[:2], "--cfg", "job", "--resolve", *overrides[2:])) == expected
    assert yaml.safe_load(printed(capsys, "-c", "job", "-p", "checkpoint")) == expected["checkpoint"]
    assert "seed: ${train.steps}" in printed(capsys, "--cfg", "job", *overrides)
    assert not list(Path().iterdir())


def test_a_config_dir_adds_files_and_a_config_name_starts_from_one(own, capsys):
    assert "num_layers: 6" in printed(capsys, "--config-dir", own, "model=deep", "--cfg", "job")
    (overrides,) = parse_jobs(["-cd", str(own), "--config-name", "job", "recipe.exclude_first=1"])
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
        (overrides,) = parse_jobs(["-cd", str(own), *arguments])
        assert plan_launch(overrides, gpus=0) == (ranks, overrides)


def test_help_lists_the_groups_and_explains_every_setting(own, capsys):
    compose_settings([], stored=dataclasses.asdict(load_config()))  # a resumed run's sections must not stay listed
    text = printed(capsys, "--help", "--config-dir", own)
    assert "deep, deepseek_v3" in text and "4over6, fast" in text
    explained = set(re.findall(r"^[# ]+(\w+): .*  # ", text, re.MULTILINE))
    assert {key for section in dataclasses.asdict(load_config()).values() for key in section} <= explained


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("megafp4 tr", "train"),
        ("megafp4 train recipe=n", "recipe=none recipe=nvidia"),
        ("megafp4 plan model=tiny_dense model.router_s", "model.router_scale="),
    ],
)
def test_the_shell_completes_commands_groups_and_settings(line, expected):
    words = len(line.split()) - 1
    script = f"""eval "$(megafp4 train -sc install=bash)"
        COMP_LINE={line!r} COMP_POINT={len(line)} COMP_CWORD={words} hydra_bash_completion; echo "${{COMPREPLY[@]}}" """
    assert (
        succeed("env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}", "bash", "-c", script)
        == expected + "\n"
    )


def test_a_sweep_gives_each_run_a_folder_of_its_own(tmp_path):
    sweep = ["-m", "recipe=glob(n*)", "train.seed=range(2)", "run.profile_steps=[1,2]"]
    for more in ([], [f"run.dir={tmp_path}"]):
        configs = [load_config(job) for job in parse_jobs([*sweep, *more])]
        found = [(config.recipe["name"], config.train.seed) for config in configs]
        assert found == [("none", 0), ("none", 1), ("nvidia", 0), ("nvidia", 1)]
        assert len(set(map(run_directory, configs))) == 4
    assert run_directory(configs[1]) == tmp_path / "recipe=none,train.seed=1"


@pytest.mark.parametrize(
    ("sweep", "folders"),
    [
        ("train.seed=1 train.seed=2,3", ["r/train.seed=2", "r/train.seed=3"]),
        ("recipe=glob(nv*) train.seed=0,1", ["r/train.seed=0", "r/train.seed=1"]),
        ("run.dir=lr${optimizer.lr} train.seed=0,1", ["lr0.003/train.seed=0", "lr0.003/train.seed=1"]),
    ],
)
def test_a_sweeps_folders_are_named_for_what_differs(sweep, folders):
    assert [load_config(job).run.dir for job in parse_jobs(["-m", "run.dir=r", *sweep.split()])] == folders


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m train.steps=1,0", "must be above 0"),
        ("-m train.steps=1,0 hydra/launcher=submitit_local", "must be above 0"),
        ("-m recipe=glob(zz*)", "no values"),
        ("train.steps=1,2", "--multirun"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(capsys, arguments, message):
    assert main(["train", *arguments.split()]) == 1 and message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_job_gets_its_overrides_as_they_were_typed(monkeypatch):
    monkeypatch.setenv("PROJECT", "é x,y")
    (job,) = parse_jobs(["wandb.project=${oc.env:PROJECT}", r"run.dir=\${x}", "++train.steps=5", "train.steps=6"])
    config = load_config(job)
    assert (config.wandb.project, config.run.dir, config.train.steps) == ("é x,y", "${x}", 6)


def test_an_edit_to_the_recipe_is_checked_against_the_runs_own():
    (job,) = parse_jobs(["+recipe.gradient.rounding=nearest"])  # the default recipe has that key, and qat has not
    assert load_config(["recipe=qat", *job]).recipe["gradient"] == {"rounding": "nearest"}


@pytest.mark.parametrize(
    "arguments", ["-cd d${x} -cn base", "-cn d${x}/base", "-cd d${x} hydra.job.chdir=true hydra.run.dir=out +seed=base"]
)
def test_a_users_config_may_have_any_name_and_place(arguments):
    Path("d${x}/seed").mkdir(parents=True)
    Path("d${x}/base.yaml").write_text("defaults: [train, _self_]\ntrain: {seed: 9}")
    Path("d${x}/seed/base.yaml").write_text("# @package train\nseed: 9")
    seeds = []
    assert run_jobs(arguments.split(), "megafp4", lambda job: seeds.append(load_config(job).train.seed)) == 0
    assert seeds == [9]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "megafp4.train.command.launch",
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


def test_a_sweep_over_paths_names_its_folders_for_them():
    configs = map(load_config, parse_jobs(["-m", "data.path=a.txt,é (2).txt", "run.dir=my runs"]))
    found = [(config.data.path, str(run_directory(config))) for config in configs]
    assert found == [("a.txt", "my runs/data.path=a.txt"), ("é (2).txt", "my runs/data.path=é_2_.txt")]


SUBMITIT = [sys.executable, "-m", "megafp4", "train", "-m", "hydra/launcher=submitit_local", *SMALL, "train.steps=2"]


def test_the_submitit_launcher_trains_each_run_in_a_process_of_its_own(own):
    sweep = "model=deep", "recipe.weight.fast_math=true", "train.seed=1,2", "wandb.mode=disabled", "run.dir=sweep"
    assert "output dir" in succeed(*SUBMITIT, *sweep, "--config-dir", own, "model.num_layers=1")
    first, second = (read_rows(Path(f"sweep/train.seed={seed}")) for seed in (1, 2))
    assert first[-1]["step"] == second[-1]["step"] == 2 and first[-1]["loss"] != second[-1]["loss"]
    results = sorted(Path("multirun").glob("*/*/.submitit/*/*_result.pkl"))
    returned = {pickle.loads(path.read_bytes())[1].return_value for path in results}
    assert returned == {first[-1]["val_loss"], second[-1]["val_loss"]}  # which a sweeper would minimise


@pytest.mark.slow
def test_submitits_tasks_are_the_ranks_of_one_run_and_a_failure_is_reported():
    job = *SUBMITIT, "hydra.launcher.tasks_per_node=2", "parallel.tp=2", "wandb.mode=disabled", "run.dir=run"
    succeed(*job)
    assert read_rows(Path("run"))[-1]["step"] == 2
    result = run(*job, "model.num_layers=1")
    assert result.returncode == 1 and "ended with status 1" in result.stderr.splitlines()[-1]
