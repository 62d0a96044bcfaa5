"""scripts/setup.sh with the real pip, offline, on empty stand-ins for the packages and for NVIDIA's container."""

import json
import os
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pip
import pytest
from other_versions import ROOT

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
NVIDIA_TORCH = "2.11.0a0+a6c236b9fd.nv26.3"
CONTAINER = {"torch": NVIDIA_TORCH, "apex": "0.1", "transformer_engine": "2.13.0+287770", "numpy": "1.26.4"}
CONTAINER |= {"pybind11": "3.0.1", "pytest": "8.1.1", "megatron_core": "0.99.0"}

# It builds nothing, and keeps its settings.
BUILD_BACKEND = """
import json, pathlib, shutil
def build_editable(folder, config_settings, metadata_directory=None):
    pathlib.Path("build_settings.json").write_text(json.dumps(config_settings))
    return pathlib.Path(shutil.copy("../wheels/megafp4-0.1.0-py3-none-any.whl", folder)).name
"""
CONTENTS = {
    "scikit_build_core": {"build.py": BUILD_BACKEND},
    "pybind11": {"__main__.py": "print(__file__.removesuffix('/__main__.py'))"},
    "pytest": {"__main__.py": "import hydra_core; print('pytest sees hydra')"},
}
REQUIREMENTS = {"megatron_core": "Requires-Dist: torch>=2.6.0\nRequires-Dist: numpy\n"}


def files_of(name, version):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{REQUIREMENTS.get(name, '')}"
    wheel = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    records = {"METADATA": metadata, "WHEEL": wheel, "RECORD": ""}
    modules = {"__init__.py": f"version = {version!r}"} | CONTENTS.get(name, {})
    return {f"{name}-{version}.dist-info/{file}": text for file, text in records.items()} | {
        f"{name}/{file}": text for file, text in modules.items()
    }


class Machine:
    """A checkout, an index with each pinned release and a later one, and a Python that has `packages`."""

    def __init__(self, folder, packages):
        self.checkout = folder / "a checkout"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        (self.checkout / "csrc").mkdir()
        for name in ("pyproject.toml", "constraints.txt", "CMakeLists.txt"):
            shutil.copy(ROOT / name, self.checkout)

        (folder / "wheels").mkdir()
        releases = [*PINS.items(), *((name, "99.0") for name in PINS), ("psutil", "7.0"), ("megafp4", "0.1.0")]
        for name, version in [*releases, ("hydra-core", "1.3.0")]:
            name = name.replace("-", "_")
            with zipfile.ZipFile(folder / f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
                for path, text in files_of(name, version).items():
                    wheel.writestr(path, text)

        venv.create(folder / "system", symlinks=True)
        (site,) = folder.glob("system/lib/python*/site-packages")
        (site / "pip").symlink_to(Path(pip.__file__).parent)
        for path, text in (item for package in packages.items() for item in files_of(*package).items()):
            (site / path).parent.mkdir(exist_ok=True)
            (site / path).write_text(text)

        self.environment = {
            "PATH": f"{folder / 'system/bin'}{os.pathsep}{os.defpath}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_FIND_LINKS": str(folder / "wheels"),
        }

    def run(self, command, **variables):
        script = f"set -euo pipefail; source scripts/setup.sh; setup_venv run; {command}"
        options = {"env": self.environment | variables, "cwd": self.checkout, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-c", script], timeout=600, **options)

    def versions(self, *modules, **variables):
        program = f"for name in {list(modules)}: print(__import__(name).version)"
        result = self.run(f'python -c "{program}"', **variables)
        assert result.returncode == 0, result.stderr
        return dict(zip(modules, result.stdout.split(), strict=True))


def test_the_containers_packages_are_used_and_a_venv_from_outside_is_left_alone(tmp_path):
    machine = Machine(tmp_path, CONTAINER)
    outside = machine.checkout / ".venv"
    (outside / "bin").mkdir(parents=True)
    (outside / "bin/pip").touch(0o755)
    (tmp_path / "constraint.txt").write_text(f"# NVIDIA's\ntorch=={NVIDIA_TORCH}\nnumpy==1.26.4\nHydra.Core==1.3.0\n")
    inside = {"NVIDIA_PYTORCH_VERSION": "26.03", "PIP_CONSTRAINT": str(tmp_path / "constraint.txt")}

    expected = CONTAINER | {"megatron_core": PINS["megatron-core"], "hydra_core": "1.3.0"}
    assert machine.versions(*expected, **inside) == expected
    assert sorted(path.name for path in outside.rglob("*")) == ["bin", "pip"]
    settings = json.loads((machine.checkout / "build_settings.json").read_text())
    assert settings["build-dir"].endswith("build/dev-nvidia-26.03")
    assert settings["cmake.define.pybind11_DIR"].startswith(str(tmp_path / "system"))

    again = machine.run("pytest", **inside)
    assert (again.stdout, again.stderr) == ("pytest sees hydra\n", "")


@pytest.mark.parametrize(
    ("packages", "message"),
    [({"torch": "2.10.0a0+b4e4ee8.nv25.12"}, "has PyTorch 2.10.0a0"), ({}, "has no PyTorch")],
    ids=["too old", "absent"],
)
def test_a_container_without_a_usable_pytorch_is_refused(tmp_path, packages, message):
    machine = Machine(tmp_path, packages)
    result = machine.run("true", NVIDIA_PYTORCH_VERSION="25.12")
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1]
    assert not list(machine.checkout.glob(".venv*/lib/python*/site-packages/torch"))


@pytest.mark.slow
def test_elsewhere_the_pinned_versions_hide_the_systems(tmp_path):
    machine = Machine(tmp_path, CONTAINER)
    expected = {"torch": PINS["torch"], "numpy": PINS["numpy"], "hydra_core": PINS["hydra-core"]}
    assert machine.versions(*expected) == expected
    assert "No module named 'apex'" in machine.run(".venv/bin/python -c 'import apex'").stderr
