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


def environment_with(name, *requirements):
    folder = ROOT / "build" / name
    if not folder.exists():
        # Renamed when whole, since a fetch may be cut short or run beside another.
        partial = folder.with_name(f"{folder.name}.partial-{os.getpid()}")
        try:
            python("-m", "pip", "install", "--no-deps", "--ignore-requires-python", "--target", partial, *requirements)
            if not folder.exists():
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
