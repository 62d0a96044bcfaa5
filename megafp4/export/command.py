"""Writes a trainer checkpoint of any layout as a Hugging Face model."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from megafp4.export.calibrated import export_calibrated
from megafp4.export.checkpoint import FLOAT_FORMAT, export_checkpoint
from megafp4.train.config.values import DATA_FORMATS


def parse_options(arguments: Sequence[str] | None, program: str = "python -m megafp4.export") -> argparse.Namespace:
    """Return the command's options from `arguments`, or from `sys.argv`."""
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("source", type=Path, help="a run folder, for its newest checkpoint; or one checkpoint")
    parser.add_argument("directory", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=["compressed-tensors", "modelopt", FLOAT_FORMAT], default="compressed-tensors"
    )
    parser.add_argument("--weights-only", action="store_true", help="W4A16 instead of W4A4")
    parser.add_argument("--recipe", help="quantize with this recipe instead of the run's own")
    parser.add_argument("--tokenizer", help="a Hugging Face name or folder, or bytes, instead of the run's own")
    parser.add_argument("--shard-gb", type=float, default=2, help="the size of a shard, and so the memory needed")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const="",
        metavar="CORPUS",
        help="set the activation scales, and with --recipe balance the channels, on this corpus or else the run's own",
    )
    parser.add_argument("--calibration-tokens", type=int, default=4096, help="default: 4096")
    parser.add_argument("--text-field", default="text", help="as data.text_field, with --calibrate CORPUS")
    parser.add_argument("--data-format", default="auto", choices=DATA_FORMATS, help="as data.format, likewise")
    options = parser.parse_args(arguments)
    if not 0 < options.shard_gb < 1e6:
        parser.error("--shard-gb must be above 0")
    if options.calibrate is not None and (options.format == FLOAT_FORMAT or options.calibration_tokens < 1):
        parser.error("--calibrate needs an NVFP4 --format, and --calibration-tokens above 0")
    return options


def main(arguments: Sequence[str] | None = None, program: str = "python -m megafp4.export") -> int:
    """Run the export command on `arguments`, or on `sys.argv`, and return its exit status."""
    options = parse_options(arguments, program)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        print(export_checkpoint(options) if options.calibrate is None else export_calibrated(options))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("MEGAFP4_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
