"""Has Hydra compose the settings from configs/, the user's own files and the overrides."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf, open_dict

from megafp4.format import QuantSpec
from megafp4.machine.shipped import config_dir
from megafp4.recipe import Recipe, load_recipe
from megafp4.recipe.yaml_parsing import parse_yaml
from megafp4.train.command.arguments import ConfigSource, config_source, key_of, overrides_in, search_path
from megafp4.train.command.base import store_base_config
from megafp4.train.command.errors import errors_in_one_line
from megafp4.train.config.quoting import as_literal

GROUPS = ("model", "recipe", "parallel", "data", "optimizer", "stats")
_STORED = "_stored"  # the entry of train.yaml's defaults list at which a run's own settings come in


def compose_settings(arguments: Sequence[str], stored: Mapping[str, Any] | None = None) -> DictConfig:
    """Return the settings that a command's `arguments` give. A run's `stored` ones stand in for the default files."""
    source, overrides = config_source(arguments), overrides_in(arguments)
    # Hydra refuses to add a key twice or to delete one twice, and a run has its command's edits already.
    edited = {key_of(each) for each in overrides if re.match(r"[+~]+\w+\.", each)}
    edits = [each for each in overrides if key_of(each) in edited or re.match(r"[+~]*recipe(\.|=\s*\{)", each)]
    overrides = [*search_path(source.others), *(each for each in overrides if each not in edits)]
    with hydra_for(source), contextlib.ExitStack() as cleanup:
        # A file of the user's that does not start from train.yaml names every setting.
        if stored and _STORED in hydra.compose(source.name, overrides, return_hydra_config=True).hydra.runtime.choices:
            _store_run(stored)
            cleanup.callback(_forget_run)
            overrides.insert(0, f"{_STORED}=run")
        composed = hydra.compose(source.name, overrides)
        with open_dict(composed):
            for edit in OverridesParser.create().parse_overrides(edits):
                _apply(edit, composed)
    return composed


@contextlib.contextmanager
def hydra_for(source: ConfigSource) -> Iterator[None]:
    """Have `hydra.compose` read from the folder of `source`, with `checked_files`."""
    store_base_config()
    GlobalHydra.instance().clear()  # a job of `hydra.main` has that one's
    with checked_files(), hydra.initialize_config_dir(source.folder, version_base="1.3"):
        yield


def _store_run(stored: Mapping[str, Any]) -> None:
    """Make each of the run's sections a config. A group that the command or one of its files chooses replaces it."""
    store, sections = ConfigStore.instance(), as_literal(stored)
    groups = [group for group in GROUPS if group in stored]
    for group in groups:
        store.store("_run", sections.pop(group), group=group)
    sections["data"] = {"version": stored["data"]["version"]}
    sections["defaults"] = [{f"override /{group}": "_run"} for group in groups]
    store.store("run", sections, group=_STORED, package="_global_")


def _forget_run() -> None:
    configs = ConfigStore.instance().repo
    for group in (*GROUPS, _STORED):
        configs.pop(group, None)


def _apply(edit: Override, composed: DictConfig) -> None:
    parent, _, key = edit.key_or_group.rpartition(".")
    section = OmegaConf.select(composed, parent)
    if edit.is_delete():
        if isinstance(section, DictConfig):
            section.pop(key, None)
        return
    # An operand in high precision has no options, so that setting one of them cannot quantize it by accident.
    options = {field.name for field in dataclasses.fields(Recipe if parent == "recipe" else QuantSpec)}
    if edit.type is OverrideType.CHANGE and not (isinstance(section, DictConfig) and key in {*section, *options}):
        raise ValueError(f"unknown setting {edit.key_or_group}; --help lists them all")
    OmegaConf.update(composed, edit.key_or_group, edit.value(), force_add=True)


@contextlib.contextmanager
def checked_files() -> Iterator[None]:
    """Have Hydra read its files through `_load`, with `errors_in_one_line`."""
    with errors_in_one_line(), patch.object(OmegaConf, "load", _load):
        yield


def _load(file: IO[str], load: Any = OmegaConf.load) -> Any:
    """Stand in for the reader of Hydra's files, which takes an empty one for no settings and expands any aliases."""
    path = Path(str(getattr(file, "name", "")))
    if path.parent == config_dir().resolve() / "recipe":  # with its defaults, so that a run's record has every option
        return OmegaConf.create(json.dumps(dataclasses.asdict(load_recipe(path))))
    if path.is_file() and not any(map(path.is_relative_to, (config_dir(), Path(hydra.__file__).resolve().parent))):
        try:
            with path.open("rb") as raw:
                content = parse_yaml(raw)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if not isinstance(content, Mapping):
            raise ValueError(
                f"{path} must hold a mapping of settings, and {'is empty' if content is None else 'does not'}"
            )
    return load(file)
