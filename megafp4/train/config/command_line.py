"""Hydra's own flags, for the commands that take the trainer's settings."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from megafp4.paths import config_dir
from megafp4.stats.sinks import without_wandb_key
from megafp4.train.config.composing import CONFIG_DIR_KEY, CONFIG_NAME_KEY, as_literal, path_override
from megafp4.train.config.help import describe_settings
from megafp4.train.config.loading import load_config, run_directory
from megafp4.train.config.values import PATH_KEYS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the overrides and Hydra's flags to `parser`, which must have been made with `add_help=False`."""
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="Hydra overrides, of a group or of one setting")
    add("-h", "--help", action="store_true", help="show this, the groups, and every setting with its meaning")
    add("-m", "--multirun", action="store_true", help="one run after another, for each value of key=a,b,c")
    add("-c", "--cfg", choices=["job"], help="print the settings as YAML, and exit")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this section")
    add("--resolve", action="store_true", help="changes nothing: --cfg always resolves interpolations")
    add("-cd", "--config-dir", type=Path, metavar="DIR", help="also look for config files in this folder")
    add("-cn", "--config-name", metavar="NAME", help="start from NAME.yaml in --config-dir, in place of train.yaml")


def jobs_of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[list[str]]:
    """Return the overrides of each run that the parsed `options` ask for. With --help or --cfg, print and exit.

    The flags that choose config files become overrides too, so that a launcher need pass only those on to its ranks.
    """
    folders = [options.config_dir.expanduser().absolute()] if options.config_dir else []
    common = _config_file_overrides(folders, options.config_name)
    if options.multirun:
        jobs = _in_own_folders([[*common, *job] for job in _expand_sweeps(options.overrides, folders)])
    else:
        jobs = [[*common, *options.overrides]]
    if options.help:
        print(parser.format_help(), without_wandb_key(describe_settings(load_config(jobs[0]), folders)), sep="\n")
        parser.exit()
    if options.cfg:
        print("---\n".join(_as_yaml(job, options.package) for job in jobs), end="")
        parser.exit()
    if options.package:
        parser.error("--package needs --cfg job")
    return jobs


def _config_file_overrides(folders: list[Path], name: str | None) -> list[str]:
    if folders and not folders[0].is_dir():
        raise ValueError(f"--config-dir: {folders[0]} is not a folder")
    overrides = [f"{CONFIG_DIR_KEY}={each}" for each in folders]
    if name is not None:
        path = (folders[0] if folders else Path.cwd()) / f"{name.removesuffix('.yaml')}.yaml"
        if path.name != "train.yaml" or path.exists():
            overrides.append(f"{CONFIG_NAME_KEY}={path}")
    return overrides


def _as_yaml(overrides: list[str], package: str | None) -> str:
    settings = OmegaConf.create(as_literal(dataclasses.asdict(load_config(overrides))))
    if package and not OmegaConf.is_config(settings := OmegaConf.select(settings, package)):
        raise ValueError(f"--package: there is no section {package}")
    return without_wandb_key(OmegaConf.to_yaml(settings))


def _expand_sweeps(overrides: list[str], folders: list[Path]) -> Iterator[tuple[str, ...]]:
    return itertools.product(*(_choices(override, folders) for override in overrides))


def _choices(override: str, folders: list[Path]) -> list[str]:
    """Return an override for each value that `override` sweeps over, as in a=1,2 or a=range(3) or recipe=glob(*)."""
    key, _, value = override.partition("=")
    if key in PATH_KEYS and not value.startswith(("'", '"', "choice(")):
        return [f"{key}={path}" for path in value.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return [override]  # for `load_config` to explain
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise ValueError(f"{override}: --multirun needs a list of values, a range or a glob")
    if value.startswith("glob("):
        files = (path for folder in (config_dir(), *folders) for path in (folder / key.lstrip("+")).glob("*.yaml"))
        return [f"{key}={name}" for name in parsed._value.filter(sorted({path.stem for path in files}))]  # type: ignore[union-attr]
    return [f"{key}={choice}" for choice in parsed.sweep_string_iterator()]


def _in_own_folders(jobs: list[list[str]]) -> list[list[str]]:
    """Check every job before the first starts, and give those that would share a `run.dir` a subfolder each."""
    if not jobs:
        raise ValueError("--multirun: the sweep has no values")
    configs = [load_config(job) for job in jobs]
    if len({run_directory(config) for config in configs}) == len(jobs):
        return jobs
    shared = set.intersection(*map(set, jobs))
    names = [re.sub(r"[^\w.=,+-]+", "_", ",".join(each for each in job if each not in shared)) for job in jobs]
    return [
        [*job, path_override("run.dir", run_directory(config) / name)]
        for job, config, name in zip(jobs, configs, names, strict=True)
    ]
