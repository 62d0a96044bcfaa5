"""Building one self-contained HTML page from the metrics of one or more training runs."""

from megafp4.report.page import render
from megafp4.report.runs import read_runs

__all__ = ["read_runs", "render"]
