"""Keeps two jobs from using one run folder."""

import fcntl
import os
from pathlib import Path
from typing import IO


def is_same_file(file: IO[str] | IO[bytes], path: Path) -> bool:
    """Return whether the open `file` is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


class FolderLock:
    """Creates and locks `folder`, or raises `ValueError`. The system drops the lock with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = self._acquire()

    def _acquire(self) -> IO[str]:
        folder = self._folder
        for path in (folder, *(folder / name for name in ("checkpoints", "metrics.jsonl"))):
            if os.path.islink(path) and not os.path.exists(path):
                raise ValueError(f"run.dir: {path} is a link to {path.readlink()}, which does not exist")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = (folder / ".lock").open("w")
        except OSError as error:
            raise ValueError(f"run.dir: cannot write to {folder} ({error.strerror})") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"{folder} is in use by another job: stop that one, or choose another run.dir") from None
        return file

    def renew(self) -> None:
        """Take the lock again if its folder has been removed or moved, which lets another job take its place."""
        if not is_same_file(self._file, self._folder / ".lock"):
            self.close()
            self._file = self._acquire()

    def close(self) -> None:
        """Release the lock."""
        self._file.close()
