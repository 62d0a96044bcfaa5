"""Writes requirements.txt and constraints.txt into this virtual environment, for scripts/setup.sh to give to pip."""

import argparse
import importlib.metadata
import os
import re
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# NVIDIA builds these against each other, so that replacing one breaks the rest.
BUILT_TOGETHER = ("torch", "apex", "transformer-engine")


def name_of(requirement: str) -> str:
    """As pip compares names. A comment or an option has none."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def release_of(version: str) -> list[int]:
    """[2, 11] from "torch>=2.11" or "2.11.0a0+nv26.3"."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def read_requirements(tier: str, has_sm100: bool = False) -> list[str]:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    optional = config["project"]["optional-dependencies"]
    for_gpu = optional.pop("sm100")
    extras = [*optional.values()] * (tier == "dev") + [for_gpu] * has_sm100
    needed = [*config["build-system"]["requires"], "ninja", *config["project"]["dependencies"]]
    return needed + [requirement for extra in extras for requirement in extra]


def container_versions() -> dict[str, str]:
    """Of the packages that this environment borrows."""
    borrowed = [folder for folder in sys.path if folder != sysconfig.get_path("purelib")]
    packages = reversed(list(importlib.metadata.distributions(path=borrowed)))
    return {name_of(package.name): package.version for package in packages if package.name}


def pinned_by_container() -> set[str]:
    """pip reads these files itself, and fails if we pin one of their packages to another version."""
    files = [Path(name) for name in os.environ.get("PIP_CONSTRAINT", "").split()]
    return {name_of(line) for file in files if file.is_file() for line in file.read_text().splitlines()}


def check_pytorch(version: str | None, requirements: list[str]) -> None:
    (wanted,) = (requirement for requirement in requirements if name_of(requirement) == "torch")
    if version is None:
        sys.exit(
            "error: NVIDIA_PYTORCH_VERSION is set, as in NVIDIA's container, but this Python has no PyTorch: "
            "name the container's in the PYTHON variable, or unset NVIDIA_PYTORCH_VERSION"
        )
    if release_of(version) < release_of(wanted):
        sys.exit(f"error: this container has PyTorch {version}, and megafp4 needs {wanted}: use a later container")


def pins_in_container(pins: list[str], versions: dict[str, str], tier: str) -> list[str]:
    """Megatron-Core stays at a tested release, since we use its private names. The tests also pin what is missing."""
    missing = {name_of(pin) for pin in pins} - versions.keys() if tier == "dev" else set()
    ours = (missing | {"megatron-core"}) - pinned_by_container()
    theirs = [f"{name}=={versions[name]}" for name in BUILT_TOGETHER if name in versions]
    return theirs + [pin for pin in pins if name_of(pin) in ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tier", choices=["run", "dev"])
    parser.add_argument("capabilities", nargs="?", default="", help="of this machine's GPUs, such as 10.0")
    arguments = parser.parse_args()
    tier, has_sm100 = arguments.tier, any(each.startswith("10.") for each in arguments.capabilities.split())
    requirements, pins = read_requirements(tier, has_sm100), (ROOT / "constraints.txt").read_text().splitlines()
    if release := os.environ.get("NVIDIA_PYTORCH_VERSION"):
        versions = container_versions()
        check_pytorch(versions.get("torch"), requirements)
        pins = pins_in_container(pins, versions, tier)
        kept = ", ".join(f"{name} {versions[name]}" for name in BUILT_TOGETHER if name in versions)
        print(f"Using {kept} from NVIDIA's container {release}", file=sys.stderr)
    for name, lines in (("requirements.txt", requirements), ("constraints.txt", pins)):
        Path(sys.prefix, name).write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
