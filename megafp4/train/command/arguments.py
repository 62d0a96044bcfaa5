"""The parts of a command's arguments that are read before Hydra reads them: its config files, and its paths."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megafp4.machine.shipped import config_dir
from megafp4.train.config.quoting import quoted
from megafp4.train.config.values import PATH_KEYS


class ConfigSource(NamedTuple):
    """The `name` of the config that Hydra starts from, its `folder`, and the folders with `others`."""

    name: str
    folder: str
    others: tuple[str, ...]


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return `--config-dir` and `--config-name`, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("-c")  # or it would pass for the start of -cd
    options, others = parser.parse_known_args(arguments)
    return options, [*others, f"--cfg={cfg}"] if (cfg := vars(options).pop("c")) else others


def config_source(arguments: Sequence[str]) -> ConfigSource:
    """Return where the command's config files are. `--config-name` is in `--config-dir`, or in the current folder."""
    options, _ = parse(arguments)
    own = (options.config_dir or Path()).expanduser().absolute()
    if not own.is_dir():
        raise ValueError(f"--config-dir: {own} is not a folder")
    name = options.config_name and options.config_name.removesuffix(".yaml")
    if name and (path := own / f"{name}.yaml").is_file():
        chosen = (str(own),) if options.config_dir and own != path.parent else ()
        return ConfigSource(path.stem, str(path.parent), (str(config_dir()), *chosen))
    if name and name != "train":
        raise ValueError(f"--config-name: there is no file {path}")
    return ConfigSource("train", str(config_dir()), (str(own),) if options.config_dir else ())


def file_flags(arguments: Sequence[str]) -> list[str]:
    """Return the flags among `arguments` that choose config files, in a form that holds from any working folder."""
    options, _ = parse(arguments)
    folder = f"--config-dir={(options.config_dir or Path()).expanduser().absolute()}"
    if options.config_dir is None and options.config_name:
        source = config_source(arguments)
        return [f"--config-name={Path(source.folder) / source.name if source.others else source.name}"]
    return [folder] * bool(options.config_dir) + [f"--config-name={options.config_name}"] * bool(options.config_name)


def search_path(folders: Sequence[str]) -> list[str]:
    """Return the override that has Hydra look in `folders` too, if there are any."""
    return [f"hydra.searchpath=[{','.join(quoted(f'file://{each}') for each in folders)}]"] if folders else []


def key_of(override: str) -> str:
    """Return the setting or group that `override` names."""
    return override.partition("=")[0].lstrip("+~")


def overrides_in(arguments: Sequence[str], sweeps: bool = False) -> list[str]:
    """Return the `arguments` that are no flags, with paths in quotes. With `sweeps`, commas part several paths."""
    overrides = []
    for override in parse(arguments)[1]:
        key, equals, value = override.partition("=")
        if equals and key_of(key) in PATH_KEYS and not value.startswith(("'", '"', "choice(")):
            paths = value.split(",") if sweeps else [value]
            override = f"{key}={','.join(path if path == 'null' else quoted(path) for path in paths)}"
        overrides.append(override)
    return overrides
