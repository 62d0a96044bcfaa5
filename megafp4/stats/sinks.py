"""Where rows of metrics go: a JSON Lines file, and wandb. A row is a flat mapping with a `step`."""

import abc
import contextlib
import json
import math
import netrc
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlparse

_WANDB_CONNECT_SECONDS = 20
_WANDB_CALL_SECONDS = 30
_WANDB_UPLOAD_SECONDS = 600


class Sink(abc.ABC):
    """A destination for rows of metrics. Used as a context manager, it closes itself at the end of the block."""

    @abc.abstractmethod
    def write(self, row: Mapping[str, Any]) -> None:
        """Log `row`, a flat mapping of names to values that includes "step"."""

    @abc.abstractmethod
    def close(self, failed: bool = False) -> None:
        """Finish logging. `failed` says that the run is ending with an error."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(failed=error_type is not None)


class JsonLinesSink(Sink):
    """Appends each row to a file as one line of JSON.

    Args:
        path: The file. If it exists, it is continued, without a last line that was cut short.
        keep_through_step: If given, the file's rows of later steps are dropped first, since a resumed run will write
            them again.

    Attributes:
        dropped_rows: Whether anything was cut from the existing file.
    """

    def __init__(self, path: str | os.PathLike[str], keep_through_step: int | None = None) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.dropped_rows = False
        if self.path.exists():
            kept = self._bytes_to_keep(keep_through_step)
            self.dropped_rows = kept < self.path.stat().st_size
            os.truncate(self.path, kept)
        self._file = self.path.open("a", encoding="utf-8")

    def _bytes_to_keep(self, last_step: int | None) -> int:
        size = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # cut short by a kill
                    break
                try:
                    if last_step is not None and line.strip() and json.loads(line)["step"] > last_step:
                        break
                except (ValueError, KeyError, TypeError):
                    raise ValueError(f"{self.path}, line {number}: not a JSON object with a step; remove it") from None
                size += len(line)
        return size

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows that the file holds so far."""
        with self.path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.strip())

    def write(self, row: Mapping[str, Any]) -> None:
        """Append `row` and flush it at once. JSON has no NaN or infinity, so those are written as null."""
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        try:
            self._file.write(json.dumps(finite) + "\n")
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def close(self, failed: bool = False) -> None:
        """Close the file. If the run has `failed`, an error in closing it is ignored."""
        # After a failed write, closing would try it again and bury the first error.
        with contextlib.suppress(*[OSError] * failed):
            self._file.close()

    def __str__(self) -> str:
        return str(self.path)


class WandbSink(Sink):
    """Logs each row to a wandb run.

    It never prompts for a login. A failure in wandb gives a warning and is not raised, since it must not cost a
    training run.

    Args:
        directory: wandb keeps its files in the folder `wandb` under this one.
        mode: "online", "offline", "disabled" or "auto". See `choose_wandb_mode`.
        project: The wandb project.
        entity: The wandb user or team.
        name: The name that wandb shows for the run.
        run_id: The run's identifier. Passing the same one again continues the run.
        config: The settings to store with the run.
        history: The earlier rows of a continued run. A killed job leaves wandb with too few steps or too many, so the
            sink logs those rows that wandb lacks, and no step twice.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        mode: str = "auto",
        project: str = "megafp4",
        entity: str | None = None,
        name: str | None = None,
        run_id: str | None = None,
        config: Mapping[str, Any] | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        self.mode = choose_wandb_mode(mode)
        self._run: Any = None
        options = {"dir": directory, "project": project, "entity": entity, "name": name, "id": run_id, "config": config}
        while self._run is None and self.mode != "disabled":
            try:
                with _deadline(4 * _WANDB_CALL_SECONDS):
                    self._run = self._start(options)
            except Exception as error:
                self._fall_back("offline" if self.mode == "online" else "disabled", error)
        self._first_new_step = self._run.step if self._run is not None and self.mode == "online" else 0
        if history is not None and self._run is not None:
            for row in history:
                self.write(row)
            if self.mode == "offline":
                self._set_aside_earlier_files()

    def _set_aside_earlier_files(self) -> None:
        """Rename this run's earlier offline folders, so that they are not synced beside the new one.

        Offline, wandb cannot append, so the new folder holds the whole run.
        """
        if self._run is None:
            return
        current = Path(self._run.dir).parent
        try:
            for folder in current.parent.glob(f"offline-run-*-{self._run.id}"):
                if folder != current:
                    folder.rename(folder.with_name(f"superseded-{folder.name}"))
        except OSError as error:
            warnings.warn(f"wandb's earlier files could not be set aside: {error}", RuntimeWarning, stacklevel=3)

    def _start(self, options: dict[str, Any]) -> Any:
        if self.mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or it would still use the network
        import wandb

        Path(options["dir"]).mkdir(parents=True, exist_ok=True)
        settings = wandb.Settings(silent=True, console="off", init_timeout=_WANDB_CONNECT_SECONDS)
        if self.mode == "online":
            return wandb.init(mode="online", resume="allow", reinit="create_new", settings=settings, **options)
        return wandb.init(mode="offline", reinit="create_new", settings=settings, **options)

    def _fall_back(self, mode: str, error: Exception) -> None:
        warnings.warn(without_wandb_key(f"wandb failed, and is now {mode}: {error}"), RuntimeWarning, stacklevel=3)
        self.mode = mode
        self._run = None

    def write(self, row: Mapping[str, Any]) -> None:
        """Log `row` at its step, unless wandb has that step already. After a failure, the sink is disabled."""
        if self._run is None or row["step"] < self._first_new_step:
            return
        try:
            with _deadline(_WANDB_CALL_SECONDS):
                values = {key: value for key, value in row.items() if key != "step"}
                self._run.log(values, step=row["step"], commit=True)
        except Exception as error:
            self._fall_back("disabled", error)

    def close(self, failed: bool = False) -> None:
        """Finish the wandb run, marked as a failure if `failed`, and wait a limited time for its upload."""
        if self._run is None:
            return
        try:
            with _deadline(_WANDB_UPLOAD_SECONDS if self.mode == "online" else _WANDB_CALL_SECONDS):
                self._run.finish(exit_code=int(failed))
            self._run = None
        except Exception as error:
            self._fall_back("disabled", error)

    def __str__(self) -> str:
        return f"wandb ({self._run.url if self._run and self.mode == 'online' else self.mode})"


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """End wandb's helper process if the block takes more than `seconds`, which turns a hang into an error.

    wandb itself waits for that process without limit.
    """

    def end_helper() -> None:
        import psutil

        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()

    watchdog = threading.Timer(seconds, end_helper)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()


def choose_wandb_mode(mode: str) -> str:
    """Return "online", "offline" or "disabled" for the requested `mode`, which may also be "auto".

    "auto" is online if there is a login and offline if not, unless WANDB_MODE asks for less. An explicit "online"
    without a login raises a ValueError.
    """
    if mode == "auto":
        requested = os.environ.get("WANDB_MODE") or "online"
        # A stray variable must not cost a run, and the mode that comes of it is printed.
        online = requested in ("online", "run") and has_wandb_login()
        return "online" if online else "disabled" if requested == "disabled" else "offline"
    if mode not in ("online", "offline", "disabled"):
        raise ValueError(f"the wandb mode must be auto, online, offline or disabled, not {mode!r}")
    if mode == "online" and not has_wandb_login():
        raise ValueError("wandb cannot log online without a login: run `wandb login`, or choose the offline mode")
    return mode


def without_wandb_key(text: str) -> str:
    """Return `text` with the value of WANDB_API_KEY masked, so that it is safe to print."""
    key = os.environ.get("WANDB_API_KEY", "").strip()
    return text.replace(key, "[wandb key]") if key else text


def has_wandb_login() -> bool:
    """Return whether wandb would find credentials. Asking wandb itself can prompt, or wait for the network."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False
