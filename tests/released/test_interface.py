"""A program or a command written against the release still runs. Additions are allowed, and nothing else."""

import dataclasses
import json
import pkgutil
from typing import Protocol

import pytest
from released.probes import RECIPES, flags, flatten, parameters, plain, stored

import megafp4 as mf
from megafp4.train.config import load_config, run_directory

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def changes(released, now):
    now = flatten(now)
    return [
        f"{key} was {value!r}, now {now.get(key, 'gone')!r}"
        for key, value in flatten(released).items()
        if key not in now or now[key] != value
    ]


def broken_calls(released, now):
    by_name = {each["name"]: each for each in now}
    for position, old in enumerate(released):
        name, kind = old["name"], old["kind"]
        if kind.startswith("VAR_"):
            if all(each["kind"] != kind for each in now):
                yield f"*{name} is gone"
        elif (new := by_name.pop(name, None)) is None:
            yield f"{name} is gone"
        elif new["kind"] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {new['kind']}"
        elif kind in BY_POSITION and now.index(new) != position:
            yield f"{name} has moved"
        elif "default" in old:
            yield from (f"{name}'s {change}" for change in changes({"default": old["default"]}, new))
    for name, new in by_name.items():
        if "default" not in new and not new["kind"].startswith("VAR_"):
            yield f"{name} is new, and has no default"


def test_every_public_name_takes_the_released_calls():
    problems = []
    for path, released in stored("signatures").items():
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            problems.append(f"{path} is gone")
            continue
        # A protocol without a constructor shows (*args, **kwargs) only until its first instance is made.
        takes_nothing = isinstance(found, type) and Protocol in found.__mro__ and found.__init__ is object.__init__
        if released is not None and not takes_nothing:
            problems += [f"{path}: {problem}" for problem in broken_calls(released, parameters(found))]
    assert problems == []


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
