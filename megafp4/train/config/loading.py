"""The settings of a command: those that it names, and for the rest its run's own, or else the defaults."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from megafp4.train.config.blend import checked_blend
from megafp4.train.config.composing import (
    CONFIG_NAME_KEY,
    compose_settings,
    edit_recipe,
    errors_in_one_line,
    is_recipe_edit,
    shipped_file,
    value_of,
)
from megafp4.train.config.layout import ranks_needed
from megafp4.train.config.schema import Config, added_settings
from megafp4.train.config.values import check_values
from megafp4.train.logs import run_folder
from megafp4.train.model.hugging_face import model_settings

_GROUPS = ("model", "recipe", "parallel", "data", "optimizer", "stats")
_TUNING_RATE = 5e-5
# DeepSeek-V3's, whose router's biases do the balancing. Its config has ten times as much.
_SIGMOID_BALANCING_WEIGHT = 1e-4


def load_config(overrides: Sequence[str] = (), ranks: int | None = None) -> Config:
    """Return the settings of configs/train.yaml with Hydra's `overrides`, such as "train.steps=10", applied.

    If they lead to a run that exists, every setting that they do not name is that run's. Its layout is kept too, unless
    it does not fit the job's number of `ranks`. An unknown key or a bad value raises `ValueError`.
    """
    return load_config_and_notice(overrides, ranks)[0]


def load_config_and_notice(overrides: Sequence[str], ranks: int | None = None) -> tuple[Config, str | None]:
    """Return what `load_config` does, and a line for the user if settings came from the run folder."""
    edits = [each for each in overrides if is_recipe_edit(each)]
    others = [each for each in overrides if not is_recipe_edit(each)]
    for folder, run_dir in _folders_to_look_in(others, edits):
        if stored := run_folder.holds_run(folder) and run_folder.settings_of_run(folder):
            config = _resumed(stored, run_dir, others, edits)
            if ranks is not None and not _fits(config, ranks):
                config = _resumed({key: stored[key] for key in stored.keys() - {"parallel"}}, run_dir, others, edits)
            if run_directory(config) != folder:  # its settings have changed since it was named for them
                config.run.dir = str(folder)
            return config, f"The run in {folder} keeps its own settings, except those that this command names."
    return _new(overrides), None


def _new(overrides: Sequence[str], edits: Sequence[str] = ()) -> Config:
    config = _checked(edit_recipe(compose_settings(overrides), edits), overrides)
    if not config.train.from_pretrained:
        return config
    # The files' own values are for tiny models that start from nothing.
    optimizer, model = "optimizer/adamw.yaml", "model/tiny_moe.yaml"
    files = {optimizer: shipped_file(optimizer) | {"lr": _TUNING_RATE}}
    files[model] = shipped_file(model) | {"load_balancing_weight": _own_balancing_weight(config)}
    return _checked(edit_recipe(compose_settings(overrides, files), edits), overrides)


def _own_balancing_weight(config: Config) -> float:
    from megafp4.hf.reader import locate, read_json

    if config.model.router == "sigmoid":
        return _SIGMOID_BALANCING_WEIGHT
    content = read_json(locate(str(config.train.from_pretrained), weights=False) / "config.json")
    return content.get("router_aux_loss_coef", 1e-3) if config.model.num_experts else 0.0


def _folders_to_look_in(others: list[str], edits: list[str]) -> Iterator[tuple[Path, str | None]]:
    """Yield each folder in which the command may have a run, and the `run.dir` that names it, if any.

    A default folder is named for the settings, so the run may lie where an earlier release's defaults put it.
    """
    current = run_folder.default_recipe()
    names_recipe = any(re.match(r"[+~]*recipe[@=]", each) for each in others) or value_of(CONFIG_NAME_KEY, others)
    earlier = [] if names_recipe else [name for name in run_folder.RELEASED_DEFAULT_RECIPES if name != current]
    for default in (*earlier, current):
        overrides = others if default == current else [f"recipe={default}", *others]
        composed = edit_recipe(compose_settings(overrides), edits)
        with errors_in_one_line():
            run_dir = OmegaConf.select(composed, "run.dir")
        if run_dir:
            folders = [Path(str(run_dir)).expanduser()]
        else:
            config = _checked(composed, overrides)
            folders = [run_directory(_new(overrides, edits))] if config.train.from_pretrained else []
            folders.append(run_directory(config))
        for folder in folders:
            if default in (current, run_folder.default_recipe_at_start(folder)):
                yield folder, run_dir and str(run_dir)


def _resumed(stored: dict[str, Any], run_dir: str | None, others: list[str], edits: list[str]) -> Config:
    """Return the settings that Hydra composes where the `stored` ones stand in place of the default files."""
    primary, chosen = shipped_file("train.yaml"), [group for group in _GROUPS if group in stored]
    primary["defaults"] = [
        {group: "_run"} if isinstance(entry, dict) and (group := next(iter(entry))) in chosen else entry
        for entry in primary["defaults"]
    ]
    primary |= {section: values for section, values in stored.items() if section not in _GROUPS}
    primary["run"]["dir"] = run_dir  # the folder may have been moved
    files = {"train.yaml": primary} | {f"{group}/_run.yaml": stored[group] for group in chosen}
    # The run has what its command added.
    others = [re.sub(r"^\+(?=\w+\.)", "++", each) for each in others]
    return _checked(edit_recipe(compose_settings(others, files), edits), others)


def _fits(config: Config, ranks: int) -> bool:
    needed = ranks_needed(config)
    return ranks % needed == 0 if config.parallel.dp is None else ranks == needed


def _checked(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Return `composed` as a `Config`, with a pretrained model's sizes filled in and every value checked."""
    with errors_in_one_line():
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed)))
    if not isinstance(config.recipe, dict):
        raise ValueError(f"recipe must name a file of the recipe group, not {config.recipe!r}")
    chosen = [override.partition("=")[2] for override in overrides if override.startswith("recipe=")]
    config.recipe.setdefault("name", chosen[-1] if chosen else "custom")
    if config.train.from_pretrained:
        _adopt_pretrained(config, config.train.from_pretrained, overrides)
    check_values(config)
    config.data.blend = checked_blend(config.data)
    return config


def _adopt_pretrained(config: Config, source: str, overrides: Sequence[str]) -> None:
    try:
        settings = model_settings(source)
    except ValueError as error:
        raise ValueError(f"train.from_pretrained: {error}") from None
    for key in (override.partition("=")[0].lstrip("+") for override in overrides):
        if key == "model" or (key.startswith("model.") and key.removeprefix("model.") in settings):
            raise ValueError(f"train.from_pretrained sets {key}: drop that override")
    config.model = dataclasses.replace(config.model, **settings)
    config.data.tokenizer = config.data.tokenizer or source


def run_directory(config: Config) -> Path:
    """Return the folder of the run that `config` describes.

    It is `run.dir`, or else a folder named for the settings, so that a command resumes its own run and no other.
    """
    if config.run.dir is not None:
        return Path(config.run.dir).expanduser()
    settings = dataclasses.asdict(config)
    # Released commands must keep finding their folders, so a newer setting counts only where it is changed.
    for key, default in added_settings().items():
        section, name = key.split(".")
        if settings[section][name] == default:
            del settings[section][name]
    # A run that moves to other kernels, as a failed self-check advises, is still the same run.
    del settings["train"]["backend"]
    for name in ("fusions", "compile", "cuda_graphs"):
        settings["train"].pop(name, None)
    # Nor does another way of watching it make a new run.
    settings["run"].pop("profile_steps", None)
    settings["run"].pop("accept_data", None)
    settings["wandb"].pop("statistics", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{config.model.name}-{config.recipe['name']}-{digest[:8]}"
