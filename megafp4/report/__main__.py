"""Writes one HTML page with the runs' loss curves, quantization statistics and expert load."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from megafp4.report import read_runs, render


def main(arguments: Sequence[str] | None = None, program: str = "python -m megafp4.report") -> int:
    """Run the command with `arguments`, by default those of the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a folder with a metrics.jsonl")
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    options = parser.parse_args(arguments)
    try:
        if options.output.suffix == ".jsonl":
            raise ValueError(f"{options.output}: the report is HTML, and must not replace a run's metrics")
        page = render(read_runs(options.runs))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        # A folder's name need not be valid Unicode.
        options.output.write_text(page, encoding="utf-8", errors="replace")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
