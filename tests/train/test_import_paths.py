"""The trainer's modules import in any order, and under the paths that released scripts use."""

import pkgutil
import subprocess
import sys

import pytest
from released.probes import FIXTURES

NAMED_BY_RELEASED_SCRIPTS = [
    "megafp4.train.__main__:main",
    "megafp4.train.cli:main",
    "megafp4.train.cli:prepare_megatron",
    "megafp4.train.config:load_config",
    "megafp4.train.config:run_directory",
    "megafp4.train.distributed:process_groups",
    "megafp4.train.launch:main",
    "megafp4.train.layout:plan_layout",
    "megafp4.train.loop:Trainer",
]
# Each module is imported as the first of the trainer's. Only then does a cycle through a package's __init__ show.
IMPORT_EACH_FIRST = """
import importlib, sys
for name in sys.argv[1:]:
    for loaded in [each for each in sys.modules if each.startswith("megafp4.train")]:
        del sys.modules[loaded]
    importlib.import_module(f"megafp4.train.{name}")
assert "megatron" not in sys.modules
"""


@pytest.mark.parametrize("path", NAMED_BY_RELEASED_SCRIPTS)
def test_released_scripts_find_what_they_import(path):
    assert callable(pkgutil.resolve_name(path))


def test_what_runs_before_megatron_is_prepared_imports_in_any_order_and_without_it():
    modules = "cli launch layout config.loading logs.run_folder model.hugging_face checkpoint.files data.sequences"
    subprocess.run([sys.executable, "-c", IMPORT_EACH_FIRST, *modules.split()], check=True)


def test_a_stored_run_names_no_module_of_ours():
    """So modules can move without breaking the pickles in a checkpoint."""
    files = [path for path in (FIXTURES / "run").rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"megafp4." in path.read_bytes()]
