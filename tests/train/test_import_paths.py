"""The trainer's modules import in any order."""

import subprocess
import sys

from released.probes import FIXTURES

# Each module is imported as the first of the trainer's. Only then does a cycle through a package's __init__ show.
IMPORT_EACH_FIRST = """
import importlib, sys
for name in sys.argv[1:]:
    for loaded in [each for each in sys.modules if each.startswith("megafp4.train")]:
        del sys.modules[loaded]
    importlib.import_module(f"megafp4.train.{name}")
assert "megatron" not in sys.modules
"""


def test_what_runs_before_megatron_is_prepared_imports_in_any_order_and_without_it():
    modules = "command.rank command.launch logs.run_folder model.hugging_face checkpoint.files data.sequences"
    subprocess.run([sys.executable, "-c", IMPORT_EACH_FIRST, *modules.split()], check=True)


def test_a_stored_run_names_no_module_of_ours():
    """So modules can move without breaking the pickles in a checkpoint."""
    files = [path for path in (FIXTURES / "run").rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"megafp4." in path.read_bytes()]
