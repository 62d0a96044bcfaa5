"""The settings of a command: those that it names, and for the rest its run's own, or else the defaults."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, open_dict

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
from megafp4.train.config.schema import BALANCING_SETTINGS, DATA_VERSION, Config, added_settings
from megafp4.train.config.values import check_values
from megafp4.train.logs import run_folder
from megafp4.train.model.hugging_face import model_settings

_GROUPS = ("model", "recipe", "parallel", "data", "optimizer", "stats")
_CORPUS_KEYS = ("path", "blend")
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
    """Return what `load_config` does, and a line for the user if the recipe came from the run folder."""
    edits = [each for each in overrides if is_recipe_edit(each)]
    others = [each for each in overrides if not is_recipe_edit(each)]
    current, new = run_folder.default_recipe(), None
    names_recipe = any(re.match(r"[+~]*recipe[@=]", each) for each in others) or value_of(CONFIG_NAME_KEY, others)
    # A default folder is named for the settings, so the run may lie where an earlier release's defaults put it.
    earlier = [] if names_recipe else [name for name in run_folder.RELEASED_DEFAULT_RECIPES if name != current]
    for default in (*earlier, current):
        named = others if default == current else [f"recipe={default}", *others]
        composed = edit_recipe(compose_settings(named), edits)
        with errors_in_one_line():
            run_dir = OmegaConf.select(composed, "run.dir")
        if run_dir:
            folders = [Path(os.path.expanduser(str(run_dir)))]
        else:
            plain = _checked(composed, named)
            folders = [run_directory(new := _for_tuning(plain, named, edits)), run_directory(plain)]
        for folder in filter(run_folder.holds_run, folders):
            if default in (current, run_folder.default_recipe_at_start(folder)):
                stored = run_folder.settings_of_run(folder) or dataclasses.asdict(_checked(composed, named))
                if any(OmegaConf.select(composed, f"data.{key}") for key in _CORPUS_KEYS):  # either replaces both
                    stored["data"] |= dict.fromkeys(_CORPUS_KEYS)
                config = _resumed(stored, run_dir, others, edits)
                if ranks is not None and not _fits(config, ranks) and stored.pop("parallel", None):
                    config = _resumed(stored, run_dir, others, edits)
                if run_directory(config) != folder:  # its settings have changed since it was named for them
                    config.run.dir = str(folder)
                if names_recipe or config.recipe["name"] != stored["recipe"].get("name"):
                    return config, None
                return config, f"No recipe is named, so the run in {folder} keeps its own, {config.recipe['name']}."
    if edits or new is None:  # a new run's edits are held to Hydra's rules
        new = _for_tuning(_checked(compose_settings(overrides) if edits else composed, overrides), overrides, [])
    return new, None


def _for_tuning(config: Config, overrides: Sequence[str], edits: Sequence[str]) -> Config:
    """Return `config` with the defaults that suit its pretrained model, if it has one."""
    if not config.train.from_pretrained:
        return config
    files = _tuning_files(_TUNING_RATE, _own_balancing_weight(config))
    return _checked(edit_recipe(compose_settings(overrides, files), edits), overrides)


def _tuning_files(rate: float, balancing_weight: float) -> dict[str, Any]:
    """Return the default files with these values. Their own are for tiny models that start from nothing."""
    changes = {"optimizer/adamw.yaml": {"lr": rate}, "model/tiny_moe.yaml": {"load_balancing_weight": balancing_weight}}
    return {file: shipped_file(file) | change for file, change in changes.items()}


def _own_balancing_weight(config: Config) -> float:
    from megafp4.train.model.hf_weights import read_config

    if config.model.router == "sigmoid":
        return _SIGMOID_BALANCING_WEIGHT
    content = read_config(str(config.train.from_pretrained))
    return content.get("router_aux_loss_coef", 1e-3) if config.model.num_experts else 0.0


def _resumed(stored: dict[str, Any], run_dir: Any, others: list[str], edits: list[str]) -> Config:
    """Return the settings that Hydra composes where the `stored` ones stand in place of the default files."""
    primary, chosen = shipped_file("train.yaml"), [group for group in _GROUPS if group in stored]
    primary["defaults"] = [
        {group: "_run"} if isinstance(entry, dict) and (group := next(iter(entry))) in chosen else entry
        for entry in primary["defaults"]
    ]
    primary |= {section: values for section, values in stored.items() if section not in _GROUPS}
    primary["run"] = primary["run"] | {"dir": run_dir}  # the folder may have been moved
    primary["data"]["version"] = stored["data"]["version"]
    files = {"train.yaml": primary} | {f"{group}/_run.yaml": stored[group] for group in chosen}
    if stored.get("train", {}).get("from_pretrained"):  # for a command that chooses those files, or extends them
        files |= _tuning_files(stored["optimizer"]["lr"], stored["model"]["load_balancing_weight"])
    # The run has what its command added.
    others = [re.sub(r"^\+(?=\w+\.)", "++", each) for each in others]
    return _checked(edit_recipe(compose_settings(others, files), edits), others, stored)


def _fits(config: Config, ranks: int) -> bool:
    needed = ranks_needed(config)
    return ranks % needed == 0 if config.parallel.dp is None else ranks == needed


def _checked(composed: DictConfig, overrides: Sequence[str], stored: dict[str, Any] | None = None) -> Config:
    """Return `composed` as a `Config`, with a pretrained model's sizes filled in and every value checked.

    `stored` are the settings of the run that it goes on with.
    """
    with errors_in_one_line(), open_dict(composed):
        if isinstance(data := composed.get("data"), DictConfig) and "version" not in data:  # a user's whole file
            data.version = stored["data"]["version"] if stored else DATA_VERSION
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed)))
    if not isinstance(config.recipe, dict):
        raise ValueError(f"recipe must name a file of the recipe group, not {config.recipe!r}")
    chosen = [override.partition("=")[2] for override in overrides if override.startswith("recipe=")]
    config.recipe.setdefault("name", chosen[-1] if chosen else "custom")
    source = config.train.from_pretrained
    if source and stored and stored.get("train", {}).get("from_pretrained", source) == source:
        # The run has its model and its tokenizer already, whatever has become of their source.
        named = {*BALANCING_SETTINGS, *(override.partition("=")[0].lstrip("+") for override in overrides)}
        kept = {key: value for key, value in stored["model"].items() if f"model.{key}" not in named}
        config.model = dataclasses.replace(config.model, **kept)
        config.data.tokenizer = config.data.tokenizer or stored["data"]["tokenizer"]
    elif source:
        _adopt_pretrained(config, source, overrides)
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
    settings["data"].pop("version", None)
    settings["wandb"].pop("statistics", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{config.model.name}-{config.recipe['name']}-{digest[:8]}"
