"""Running Python under other versions of its packages, which are fetched into build/ once."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, env=None, cwd=ROOT):
    result = subprocess.run([sys.executable, *arguments], env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


# What Megatron-Core 0.21 uses of Python 3.12. As its `__init__.py`, this runs before any of it.
AS_PYTHON_3_12 = """
import sys, typing, typing_extensions, warnings

if sys.version_info < (3, 12):
    def warn(message, category=None, stacklevel=1, source=None, skip_file_prefixes=(), plain=warnings.warn):
        plain(message, category, stacklevel + 1, source)

    typing.override, warnings.warn = typing_extensions.override, warn
"""


def environment_with_megatron(version):
    """Newer versions import Triton even on a CPU."""
    with_triton = environment_with("triton-3.9.0", "triton==3.9.0")
    files = {"megatron/__init__.py": AS_PYTHON_3_12}
    return environment_with(f"megatron-{version}", f"megatron-core=={version}", files=files, base=with_triton)


def environment_with(name, *requirements, files=None, base=os.environ):
    folder = ROOT / "build" / name
    if not folder.exists():
        # Renamed when whole, since a fetch may be cut short or run beside another.
        partial = folder.with_name(f"{folder.name}.partial-{os.getpid()}")
        try:
            python("-m", "pip", "install", "--no-deps", "--ignore-requires-python", "--target", partial, *requirements)
            for path, text in (files or {}).items():
                (partial / path).write_text(text)
            if not folder.exists():
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return base | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), base.get("PYTHONPATH")]))}
