"""Reads the settings: configs/train.yaml and its Hydra groups, with the user's overrides."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from megafp4.stats.sinks import without_wandb_key
from megafp4.train.config.blend import checked_blend
from megafp4.train.config.recipes import configs_with_complete_recipes, omitted_keys
from megafp4.train.config.schema import Config, added_settings
from megafp4.train.config.values import PATH_KEYS, check_values
from megafp4.train.logs import run_folder
from megafp4.train.model.hugging_face import model_settings

#: The overrides of our own that stand for --config-name and --config-dir. Each has an absolute path as its value.
CONFIG_NAME_KEY, CONFIG_DIR_KEY = "hydra.config_name", "hydra.config_dir"


def load_config(overrides: Sequence[str] = ()) -> Config:
    """Return the settings of configs/train.yaml with Hydra's `overrides`, such as "train.steps=10", applied.

    If the overrides name no recipe and lead to a run that exists, the recipe is that run's, whatever the default is
    now. An unknown key or a bad value raises `ValueError`.
    """
    return load_config_and_notice(overrides)[0]


def load_config_and_notice(overrides: Sequence[str]) -> tuple[Config, str | None]:
    """Return what `load_config(overrides)` does, and a line for the user if the recipe came from the run folder."""
    with _reading_configs(overrides) as overrides:
        if any(re.match(r"[+~]*recipe(@|=(?!\s*\{)|$)", override) for override in overrides):
            return _checked(_compose(overrides), overrides), None
        edits = [override for override in overrides if re.match(r"[+~]*recipe[.=]", override)]
        others = [override for override in overrides if override not in edits]
        current = run_folder.default_recipe()
        # The recipe is part of a default folder's name, so the run may lie where an earlier default put it.
        released = () if _value_of(CONFIG_NAME_KEY, overrides) else run_folder.RELEASED_DEFAULT_RECIPES
        for default in [*(name for name in released if name != current), current]:
            composed = _compose(others if default == current else [f"recipe={default}", *others])
            config = _checked(_edit_recipe(composed, edits), others)
            folder = run_directory(config)
            if run_folder.holds_run(folder) and default in (current, run_folder.default_recipe_at_start(folder)):
                # A config file of the user's can name a recipe too.
                if _compose(others, return_hydra_config=True).hydra.runtime.choices.get("recipe") != current:
                    continue
                composed.recipe = run_folder.stored_recipe(folder) or composed.recipe
                config = _checked(_edit_recipe(composed, edits), others)
                if run_directory(config) != folder:  # it has been given another recipe since it was named
                    config.run.dir = str(folder)
                return config, f"No recipe is named, so the run in {folder} keeps its own, {config.recipe['name']}."
        # A new run's edits are held to Hydra's rules.
        return _checked(_compose(overrides), overrides) if edits else config, None


def _compose(overrides: Sequence[str], return_hydra_config: bool = False) -> DictConfig:
    name = Path(_value_of(CONFIG_NAME_KEY, overrides) or "train").stem
    overrides = [
        _quote_path(override) for override in overrides if not override.startswith((CONFIG_NAME_KEY, CONFIG_DIR_KEY))
    ]
    # Hydra asks for a + before a key that a config file leaves out, as older files do with these.
    added = added_settings()
    overrides = [f"++{override}" if override.partition("=")[0] in added else override for override in overrides]
    if any(override.startswith("recipe.") for override in overrides):
        # Hydra asks for a + before a key that the recipe's file leaves out, though a recipe has that key by default.
        unedited = compose(name, [override for override in overrides if not re.match(r"[+~]*recipe\.", override)])
        omitted = omitted_keys(unedited.get("recipe"))
        overrides = [f"++{override}" if override.partition("=")[0] in omitted else override for override in overrides]
    return compose(name, overrides, return_hydra_config=return_hydra_config)


def _value_of(key: str, overrides: Sequence[str]) -> str | None:
    return next((each.partition("=")[2] for each in overrides if each.startswith(f"{key}=")), None)


def _edit_recipe(composed: DictConfig, edits: Sequence[str]) -> DictConfig:
    """Apply the `recipe.` overrides in `edits` to `composed`, in place, and return it.

    Hydra refuses to add a key twice or to delete one twice, and a run's recipe already has its command's edits.
    """
    with open_dict(composed):
        for edit in OverridesParser.create().parse_overrides(list(edits)):
            parent, _, key = edit.key_or_group.rpartition(".")
            if not edit.is_delete():
                OmegaConf.update(composed, edit.key_or_group, edit.value())
            elif isinstance(options := OmegaConf.select(composed, parent), DictConfig):
                options.pop(key, None)
    return composed


@contextlib.contextmanager
def _reading_configs(overrides: Sequence[str]) -> Iterator[Sequence[str]]:
    """Start Hydra on the folder of the primary config file, and give `overrides` with any search path that it needs."""
    try:
        with configs_with_complete_recipes() as folder:
            others = list(filter(None, [_value_of(CONFIG_DIR_KEY, overrides)]))
            if primary := _value_of(CONFIG_NAME_KEY, overrides):
                if not Path(primary).is_file():
                    raise ValueError(f"--config-name: there is no file {primary}")
                # Hydra looks for a primary config only in its main folder, so ours goes on the search path.
                folder, others = Path(primary).parent, [*others, str(folder)]
            if others:
                search_path = json.dumps([f"file://{each}" for each in others], ensure_ascii=False)
                overrides = [f"hydra.searchpath={search_path}", *overrides]
            with initialize_config_dir(str(folder), version_base="1.3"):
                yield overrides
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(without_wandb_key(_summarize(error))) from None
    except yaml.YAMLError as error:
        raise ValueError(f"a config file is not valid YAML: {' '.join(str(error).split())}") from None


def _checked(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Return `composed` as a `Config`, with a pretrained model's sizes filled in and every value checked."""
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
    settings["wandb"].pop("statistics", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{config.model.name}-{config.recipe['name']}-{digest[:8]}"


def _quote_path(override: str) -> str:
    """Quote the value of `override` if it is a path: Hydra refuses accents, brackets and commas in a bare value."""
    key, _, value = override.partition("=")
    if key not in PATH_KEYS or value == "null" or value.startswith(("'", '"')):
        return override
    escaped = value.replace("'", "\\'")
    return f"{key}='{escaped}'"


def _summarize(error: Exception) -> str:
    """Return one line for Hydra's and OmegaConf's many, whose advice to add a key with + is wrong for a schema."""
    if isinstance(error, MissingConfigException) and error.options:
        return f"there is no config {error.missing_cfg_file}; choose from {', '.join(error.options)}"
    first_line = str(error).splitlines()[0]
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", first_line):
        return f"{ambiguous[1]} has several values: add --multirun to run each, or write a list as [a,b]"
    if unknown := re.match(r"Could not override '(.+?)'", first_line):
        return f"unknown setting {unknown[1]}; --help lists them all"
    if key := getattr(error, "full_key", None):
        return f"{key}: {first_line}"
    if isinstance(error, OverrideParseException):
        return f"cannot read the override {error.override!r}; write key=value"
    return first_line
