"""The trainer as a process."""

import subprocess
import sys

SMALL = ["model.num_layers=2", "data.sequence_length=32", "validation.batches=2"]
ONE_RANK = [sys.executable, "-m", "megafp4.train"]
LAUNCHER = [sys.executable, "-m", "megafp4.train.command.launch"]


def run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)


def succeed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
