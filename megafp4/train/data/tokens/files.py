"""Finds the text files that `data.path` names."""

import os
import sysconfig
from pathlib import Path
from typing import NoReturn


def list_files(source: str | None) -> list[Path]:
    """Return the file `source`, or that folder's files at any depth in order of name, without hidden ones.

    If `source` is None, return the top-level modules of Python's standard library, the default corpus.
    """
    if source is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    root = Path(source).expanduser()
    if not root.exists():
        raise ValueError(f"data.path: {root} does not exist")
    files = sorted(_walk(root)) if root.is_dir() else [root]
    if not files:
        raise ValueError(f"data.path: {root} holds no files")
    for path in files:
        if not path.is_file():
            raise ValueError(f"data.path: {path} is a broken link, a pipe or a device, not a file")
        if path.suffix.lower() in (".bin", ".idx"):
            raise ValueError(f"data.path: {root} holds {path.name}; name one .bin/.idx pair, not its folder")
    return files


def _walk(root: Path) -> list[Path]:
    # Without these two arguments, os.walk leaves out linked and unreadable folders in silence.
    def refuse(error: OSError) -> NoReturn:
        raise error

    files = []
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files
