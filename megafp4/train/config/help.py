"""The part of --help that lists the groups and explains the settings, with the comments of the config files."""

import dataclasses
import re
from pathlib import Path

import yaml

from megafp4.paths import config_dir
from megafp4.train.config.schema import Config

# Where each section's settings are explained. A line may be commented out, to explain a setting without stating it.
_EXPLAINED_IN = {
    "": "train.yaml",
    "model": "model/tiny_moe.yaml",
    "recipe": "recipe/fast.yaml",
    "parallel": "parallel/default.yaml",
    "data": "data/bytes.yaml",
    "optimizer": "optimizer/adamw.yaml",
    "stats": "stats/default.yaml",
}
_SECTION = re.compile(r"(\w+):$")
_EXPLAINED = re.compile(r"[# ]*(\w+): .*?  # (.+)")


def meanings() -> dict[str, str]:
    """Return one line of explanation for each setting, by keys such as "train.steps"."""
    found = {}
    for section, file in _EXPLAINED_IN.items():
        for line in (config_dir() / file).read_text(encoding="utf-8").splitlines():
            if heading := _SECTION.match(line):
                section = heading[1]
            elif explained := _EXPLAINED.match(line):
                found[f"{section}.{explained[1]}"] = explained[2]
    return found


def describe_settings(config: Config, own_folders: list[Path]) -> str:
    """Return the groups with their files, those in the user's `own_folders` too, and `config`'s explained values."""
    groups: dict[str, set[str]] = {}
    for path in sorted(path for folder in (config_dir(), *own_folders) for path in folder.glob("*/*.yaml")):
        groups.setdefault(path.parent.name, set()).add(path.stem)
    lines = ["groups, chosen as in model=tiny_dense:"]
    lines += [f"  {group:<11}{', '.join(sorted(names))}" for group, names in sorted(groups.items())]
    lines += ["", "settings, changed as in train.steps=100:"]
    explained = meanings()
    for section, settings in dataclasses.asdict(config).items():
        lines.append(f"{section}:")
        for key, value in settings.items():
            stated = yaml.safe_dump(
                {key: value}, default_flow_style=True, sort_keys=False, width=1000, allow_unicode=True
            )
            meaning = explained.get(f"{section}.{key}")
            lines.append(f"  {stated.strip()[1:-1]:<34}  # {meaning}" if meaning else f"  {stated.strip()[1:-1]}")
    return "\n".join(lines)
