"""Where rows of metrics go: a JSON Lines file, and wandb. A row is a flat mapping with a `step`."""

import abc
import atexit
import contextlib
import json
import math
import mmap
import netrc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import urlparse

from megafp4.machine.secrets import without_wandb_key
from megafp4.stats.dashboard import dashboard_row

_WANDB_CONNECT_SECONDS = 20
_WANDB_CALL_SECONDS = 30
_WANDB_UPLOAD_SECONDS = 600
_NEXT_STEP = "megafp4_next_step"  # a file in the folder of each wandb job that has finished

Rows = Iterable[Mapping[str, Any]]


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
        self.path.touch()
        self.dropped_rows = self._drop_rows_after(keep_through_step)
        self._file: IO[bytes] = self.path.open("a+b")

    def _drop_rows_after(self, step: int | None) -> bool:
        kept, size = self._end_of_step(step), self.path.stat().st_size
        if kept < size:
            os.truncate(self.path, kept)
        return kept < size

    def _end_of_step(self, step: int | None) -> int:
        """Return where the last whole row of `step` or before ends. It reads from the end, as the file may be huge."""
        if not self.path.stat().st_size:
            return 0
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1  # what follows was cut short by a kill
            kept = end
            while end and step is not None:
                start = content.rfind(b"\n", 0, end - 1) + 1
                line = content[start:end]
                try:
                    # A power cut can leave zeros in place of what was written last.
                    if line.strip() and b"\0" not in line and json.loads(line)["step"] <= step:
                        break
                except (ValueError, KeyError, TypeError):
                    number = content[:end].count(b"\n")
                    raise ValueError(f"{self.path}, line {number}: not a JSON object with a step; remove it") from None
                end, kept = start, start if line.strip() or not start else kept
        return kept

    def rows(self, first_step: int = 0) -> Iterator[dict[str, Any]]:
        """Yield the rows that the file holds so far, from `first_step` on."""
        with self.path.open("rb") as file:
            file.seek(self._end_of_step(first_step - 1) if first_step else 0)
            try:
                yield from (json.loads(line) for line in file if line.strip() and b"\0" not in line)
            except ValueError:
                raise ValueError(f"{self.path}: the line before byte {file.tell()} is not JSON; remove it") from None

    def write(self, row: Mapping[str, Any]) -> None:
        """Append `row` and flush it at once. JSON has no NaN or infinity, so those are written as null."""
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        try:
            self._file.write(json.dumps(finite).encode() + b"\n")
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
        history: The earlier rows of a continued run, or a function that gives them from a step on. A killed job leaves
            wandb with too few steps or too many, so the sink logs those rows that wandb lacks, and no step twice.
        statistics: How wandb gets a row's `stats/` keys: "plain" as they are, "dashboard" as `dashboard_row` arranges
            them, or "all" for both.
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
        history: Rows | Callable[[int], Rows] | None = None,
        statistics: str = "plain",
    ) -> None:
        if statistics not in ("plain", "dashboard", "all"):
            raise ValueError(f"statistics must be plain, dashboard or all, not {statistics!r}")
        self._statistics = statistics
        self._first_new_step, self._has_history = 0, history is not None
        self.mode = choose_wandb_mode(mode)
        self._run: Any = None
        options = {"dir": directory, "project": project, "entity": entity, "name": name, "id": run_id, "config": config}
        while self._run is None and self.mode != "disabled":
            try:
                self._run = _within(4 * _WANDB_CALL_SECONDS, self._start, options)
            except Exception as error:
                may_work_offline = self.mode == "online" and not isinstance(error, _Hung)
                self._fall_back("offline" if may_work_offline else "disabled", error)
        if history is not None and self._run is not None:
            for row in history(self._first_new_step) if callable(history) else history:
                self.write(row)

    def _start(self, options: dict[str, Any]) -> Any:
        if self.mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or it would still use the network
        import wandb

        Path(options["dir"]).mkdir(parents=True, exist_ok=True)
        settings = wandb.Settings(silent=True, console="off", init_timeout=_WANDB_CONNECT_SECONDS)
        if self.mode == "online":
            run = wandb.init(mode="online", resume="allow", reinit="create_new", settings=settings, **options)
            self._first_new_step = run.step
            return run
        # Each job writes a file of its own. `wandb sync` appends one that resumes to those before it.
        self._first_new_step = _first_step_to_log(Path(options["dir"], "wandb"), options["id"], self._has_history)
        resume: Any = "allow" if self._first_new_step else None
        return wandb.init(mode="offline", resume=resume, reinit="create_new", settings=settings, **options)

    def _fall_back(self, mode: str, error: Exception) -> None:
        warnings.warn(without_wandb_key(f"wandb failed, and is now {mode}: {error}"), RuntimeWarning, stacklevel=3)
        self.mode = mode
        self._run = None

    def write(self, row: Mapping[str, Any]) -> None:
        """Log `row` at its step, unless wandb has that step already. After a failure, the sink is disabled."""
        if self._run is None or row["step"] < self._first_new_step:
            return
        try:
            values = {key: value for key, value in row.items() if key != "step"}
            if self._statistics != "plain":
                values = dashboard_row(values) | (values if self._statistics == "all" else {})
            _within(_WANDB_CALL_SECONDS, self._run.log, values, step=row["step"], commit=True)
            self._first_new_step = row["step"] + 1
        except Exception as error:
            self._fall_back("disabled", error)

    def close(self, failed: bool = False) -> None:
        """Finish the wandb run, marked as a failure if `failed`, and wait a limited time for its upload."""
        if self._run is None:
            return
        try:
            seconds = _WANDB_UPLOAD_SECONDS if self.mode == "online" else _WANDB_CALL_SECONDS
            folder = Path(self._run.dir).parent
            _within(seconds, self._run.finish, exit_code=int(failed))
            with contextlib.suppress(FileNotFoundError):  # the run's folder has been removed
                (folder / _NEXT_STEP).write_text(str(self._first_new_step))
            self._run = None
        except Exception as error:
            self._fall_back("disabled", error)

    def __str__(self) -> str:
        return f"wandb ({self._run.url if self._run and self.mode == 'online' else self.mode})"


def _first_step_to_log(folder: Path, run_id: str | None, has_history: bool) -> int:
    """Return the step after the last that finished jobs have logged in `folder` for the run `run_id`, or else 0.

    A killed job's file ends anywhere, and `wandb sync` would stop there. So it is set aside, if its rows can be logged
    again from the history.
    """
    steps = [0]
    for job in [*folder.glob(f"offline-run-*-{run_id}"), *folder.glob(f"run-*-{run_id}")]:
        try:
            steps.append(int((job / _NEXT_STEP).read_bytes()))
        except (FileNotFoundError, ValueError):
            if has_history and job.name.startswith("offline"):
                job.rename(job.with_name(f"superseded-{job.name}"))
    return max(steps)


class _Hung(TimeoutError):
    pass


def _within(seconds: float, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return what `call` does, or give up on it after `seconds`. wandb waits for its helper process without limit.

    That process is left alone, since it also serves any wandb run of the user's own.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(call(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    # In short waits, so that the trainer's watchdog sees that this thread is alive.
    if not any(wait([outcome], min(seconds, 0.25)).done for _ in range(math.ceil(4 * seconds))):
        atexit.unregister(_end_wandb)
        atexit.register(_end_wandb)
        raise _Hung(f"it gave no answer in {seconds} s")
    return outcome.result()


def _end_wandb() -> None:
    """Do what wandb does as the program exits, but with a limit."""
    if wandb := sys.modules.get("wandb"):
        seconds = _WANDB_CALL_SECONDS if wandb.run is None else _WANDB_UPLOAD_SECONDS
        with contextlib.suppress(Exception):
            _within(seconds, wandb.teardown)


def choose_wandb_mode(mode: str) -> str:
    """Return "online", "offline" or "disabled" for the requested `mode`, which may also be "auto".

    "auto" sends nothing away unasked: it is offline, unless WANDB_MODE is "disabled", or "online" with a login. An
    explicit "online" without a login raises a ValueError.
    """
    if mode == "auto":
        requested = os.environ.get("WANDB_MODE")
        # A stray variable must not cost a run, and the mode that comes of it is printed.
        online = requested in ("online", "run") and has_wandb_login()
        return "online" if online else "disabled" if requested == "disabled" else "offline"
    if mode not in ("online", "offline", "disabled"):
        raise ValueError(f"the wandb mode must be auto, online, offline or disabled, not {mode!r}")
    if mode == "online" and not has_wandb_login():
        raise ValueError("wandb cannot log online without a login: run `wandb login`, or choose the offline mode")
    return mode


def has_wandb_login() -> bool:
    """Return whether wandb would find credentials. Asking wandb itself can prompt, or wait for the network."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False
