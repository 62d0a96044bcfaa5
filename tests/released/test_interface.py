"""A program or a command written against the release still runs. Additions are allowed, and nothing else."""

import dataclasses
import json

import pytest
from released.probes import RECIPES, flags, flatten, plain, stored

import megafp4 as mf
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory


def changes(released, now):
    now = flatten(now)
    return [
        f"{key} was {value!r}, now {now.get(key, 'gone')!r}"
        for key, value in flatten(released).items()
        if key not in now or now[key] != value
    ]


@pytest.mark.parametrize("command", stored("flags"))
def test_commands_take_the_released_flags(command):
    released, now = stored("flags")[command], flags(command)
    choices = {name: flag.pop("choices") for name, flag in released.items()}
    assert changes(released, now) == []
    for name, flag in now.items():
        if name not in released:
            assert not flag["required"], name
        elif flag["choices"] is not None:
            assert choices[name] is not None and set(choices[name]) <= set(flag["choices"]), name


@pytest.mark.parametrize("command", stored("settings"))
def test_settings_keep_their_defaults_and_can_be_overridden(command):
    released = stored("settings")[command]
    assert changes(released, dataclasses.asdict(load_config(command.split()))) == []
    load_config([*command.split(), *(f"{key}={json.dumps(value)}" for key, value in released.items())])


def test_the_default_of_every_group_but_the_recipe_stays():
    released = stored("settings")["model=tiny_moe recipe=none"]
    assert changes(released, dataclasses.asdict(load_config(["recipe=none"]))) == []


@pytest.mark.parametrize(
    "overrides",
    [
        "train.dtype=float32 train.recompute=selective wandb.mode=online",
        "train.dtype=bfloat16 train.recompute=full wandb.mode=offline",
    ],
)
def test_settings_take_the_released_choices(overrides):
    config = dataclasses.asdict(load_config(overrides.split()))
    assert changes(dict(override.split("=") for override in overrides.split()), config) == []


@pytest.mark.parametrize("name", RECIPES)
def test_shipped_recipes_keep_their_options(name):
    (settings,) = (settings for command, settings in stored("settings").items() if command.endswith(f"recipe={name}"))
    released = {key: value for key, value in settings.items() if key.startswith("recipe.")}
    assert changes(released, {"recipe": plain(mf.load_recipe(name))}) == []


@pytest.mark.parametrize(("command", "folder"), stored("folders").items())
def test_a_command_finds_the_default_folder_that_it_made(command, folder, tmp_path, monkeypatch):
    """A new key, in a released recipe's file too, changes the digest unless `run_directory` leaves it out."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / folder / "checkpoints/step_00000001").mkdir(parents=True)
    assert str(run_directory(load_config(command.split()))) == folder
