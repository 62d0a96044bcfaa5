"""Has Hydra compose the settings from configs/, the user's own files and the overrides."""

import contextlib
import dataclasses
import functools
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import hydra
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from megafp4.format import QuantSpec
from megafp4.paths import config_dir
from megafp4.recipe import Recipe, load_recipe
from megafp4.recipe.yaml_parsing import parse_yaml
from megafp4.stats.sinks import without_wandb_key
from megafp4.train.config.schema import added_settings
from megafp4.train.config.values import PATH_KEYS

#: The overrides of our own that stand for --config-name and --config-dir. Each has an absolute path as its value.
CONFIG_NAME_KEY, CONFIG_DIR_KEY = "hydra.config_name", "hydra.config_dir"

# A run's default folder is named by a digest of its settings, in which these recipes have every key. Any other file
# counts as it is written, so a new recipe need not be listed.
_COMPLETED_RECIPES = ("4over6", "fast", "none", "nvidia", "qat", "search")
_TEMPORARY = "megafp4-configs-"


def compose_settings(overrides: Sequence[str], files: Mapping[str, Any] | None = None) -> DictConfig:
    """Return the settings that `overrides` give. `files` has contents that stand for those of configs/, by path."""
    with errors_in_one_line(), _configs_with(files or {}) as folder, patch.object(OmegaConf, "load", _load_checked):
        others = list(filter(None, [value_of(CONFIG_DIR_KEY, overrides)]))
        if primary := value_of(CONFIG_NAME_KEY, overrides):
            if not Path(primary).is_file():
                raise ValueError(f"--config-name: there is no file {primary}")
            # Hydra looks for a primary config only in its main folder, so ours goes on the search path.
            folder, others = Path(primary).parent, [*others, str(folder)]
        overrides = [_quote_path(each) for each in overrides if not each.startswith((CONFIG_NAME_KEY, CONFIG_DIR_KEY))]
        if others:
            search_path = json.dumps([f"file://{as_literal(each)}" for each in others], ensure_ascii=False)
            overrides.insert(0, f"hydra.searchpath={search_path}")
        with initialize_config_dir(str(folder), version_base="1.3"):
            return _compose(Path(primary or "train").stem, overrides)


def _compose(name: str, overrides: list[str]) -> DictConfig:
    # Hydra asks for a + before a key that a file leaves out, though that key has a default.
    omitted = set(added_settings())
    if any(override.startswith("recipe.") for override in overrides):
        others = [f"++{each}" if each.partition("=")[0] in omitted else each for each in overrides]
        omitted |= _omitted_keys(compose(name, [each for each in others if not is_recipe_edit(each)]).get("recipe"))
    return compose(name, [f"++{each}" if each.partition("=")[0] in omitted else each for each in overrides])


def value_of(key: str, overrides: Sequence[str]) -> str | None:
    """Return the text that the first of `overrides` with this `key` gives it."""
    return next((each.partition("=")[2] for each in overrides if each.startswith(f"{key}=")), None)


def is_recipe_edit(override: str) -> bool:
    """Return whether `override` changes a part of the recipe, as opposed to choosing one."""
    return bool(re.match(r"[+~]*recipe(\.|=\s*\{)", override))


def edit_recipe(composed: DictConfig, edits: Sequence[str]) -> DictConfig:
    """Apply the `recipe.` overrides in `edits` to `composed`, in place, and return it.

    Hydra refuses to add a key twice or to delete one twice, and a run's recipe already has its command's edits.
    """
    with errors_in_one_line(), open_dict(composed):
        for edit in OverridesParser.create().parse_overrides(list(edits)):
            parent, _, key = edit.key_or_group.rpartition(".")
            if not edit.is_delete():
                OmegaConf.update(composed, edit.key_or_group, edit.value())
            elif isinstance(options := OmegaConf.select(composed, parent), DictConfig):
                options.pop(key, None)
    return composed


def as_literal(value: Any) -> Any:
    """Return `value` so that Hydra takes each text in it as it is, and no `${…}` in one for a reference."""
    if isinstance(value, Mapping):
        return {key: as_literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def path_override(key: str, path: Path) -> str:
    """Return the override that sets one of `PATH_KEYS` to exactly `path`."""
    is_special = str(path) == "null" or str(path).startswith(("'", '"', "~"))
    return f"{key}={'./' * is_special}{as_literal(str(path))}"


def _quote_path(override: str) -> str:
    """Quote the value of `override` if it is a path: Hydra refuses accents, brackets and commas in a bare value."""
    key, _, value = override.partition("=")
    if key.lstrip("+") not in PATH_KEYS or value == "null" or value.startswith(("'", '"')):
        return override
    return key + "='" + re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + (found[2] and "\\'"), value) + "'"


def shipped_file(name: str) -> dict[str, Any]:
    """Return the contents of the file `name` of configs/."""
    return yaml.safe_load((config_dir() / name).read_bytes())


@contextlib.contextmanager
def _configs_with(files: Mapping[str, Any]) -> Iterator[Path]:
    """Yield a temporary folder of links to configs/, with these `files`, and the shipped recipes' defaults filled in.

    The files are completed, and not the composed settings, because a user's file can extend one through Hydra's
    `defaults` list and refer to its keys.
    """
    texts = {file: _complete_text(config_dir() / file) for file in map("recipe/{}.yaml".format, _COMPLETED_RECIPES)}
    texts |= {file: OmegaConf.to_yaml(as_literal(content)) for file, content in files.items()}
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY) as name:
        for file in {*texts, *(str(path.relative_to(config_dir())) for path in config_dir().rglob("*.yaml"))}:
            (path := Path(name, file)).parent.mkdir(parents=True, exist_ok=True)
            if file in texts:
                path.write_text(texts[file], encoding="utf-8")
            else:
                path.symlink_to(config_dir() / file)
        yield Path(name)


@functools.cache
def _complete_text(shipped_recipe: Path) -> str:
    return yaml.safe_dump(dataclasses.asdict(load_recipe(shipped_recipe)), sort_keys=False)


def _load_checked(file: IO[str], load: Any = OmegaConf.load) -> Any:
    """Stand in for the reader of Hydra's files, which takes an empty one for no settings and expands any aliases."""
    path = Path(str(getattr(file, "name", "")))
    is_shipped = any(part.startswith(_TEMPORARY) for part in path.parts) or path.is_relative_to(config_dir().resolve())
    if path.is_file() and not is_shipped and not path.is_relative_to(Path(hydra.__file__).resolve().parent):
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


def _omitted_keys(recipe: Any) -> set[str]:
    """Return the settings, such as "recipe.weight.block", that the composed `recipe` section leaves at their defaults.

    An operand in high precision has no options, so that setting one of them cannot quantize it by accident.
    """
    if not isinstance(recipe, DictConfig):
        return set()
    stated: Any = OmegaConf.to_container(recipe)
    omitted = {f"recipe.{field.name}" for field in dataclasses.fields(Recipe) if field.name not in stated}
    for operand, spec in stated.items():
        if isinstance(spec, dict):
            options = (field.name for field in dataclasses.fields(QuantSpec))
            omitted |= {f"recipe.{operand}.{option}" for option in options if option not in spec}
    return omitted


@contextlib.contextmanager
def errors_in_one_line() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise in the block into a `ValueError` of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(without_wandb_key(_summarize(error))) from None
    except yaml.YAMLError as error:
        raise ValueError(f"a config file is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ValueError("a setting is nested too deeply") from None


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
