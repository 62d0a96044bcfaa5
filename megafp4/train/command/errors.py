"""Errors as one line."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from megafp4.machine.secrets import without_wandb_key

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10


def fail(error: Exception, message: str | None) -> NoReturn:
    """Print `message` as one line, and exit. Without a message, raise `error`."""
    if message is None or os.environ.get("MEGAFP4_TRACEBACK"):
        raise error
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same error. torchrun ends this one once the first has reported it.
        time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
    print(without_wandb_key(f"error: {message}"), file=sys.stderr, flush=True)
    raise SystemExit(1)


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """`fail` on an error in the block that a user can mend."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        fail(error, str(error))


@contextlib.contextmanager
def errors_in_one_line() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise in the block into a `ValueError` of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(without_wandb_key(_summarize(error))) from None
    except yaml.YAMLError as error:
        raise ValueError(f"a config file is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ValueError("a setting is nested too deeply") from None


def _summarize(error: Exception) -> str:
    """Return one line for Hydra's and OmegaConf's many, whose advice to add a key with + is wrong for a schema."""
    if isinstance(error, MissingConfigException) and error.options:
        return f"there is no config {error.missing_cfg_file}; choose from {', '.join(error.options)}"
    first_line = str(error).splitlines()[0]
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", first_line):
        return f"{ambiguous[1]} has several values: add --multirun to run each, or write a list as [a,b]"
    if unknown := re.match(r"Could not override '(.+?)'", first_line):
        return f"unknown setting {unknown[1]}; --help lists them all"
    if key := getattr(error, "full_key", None):
        return f"{key}: {first_line}"
    if isinstance(error, OverrideParseException):
        return f"cannot read the override {error.override!r}; write key=value"
    return first_line
