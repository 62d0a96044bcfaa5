"""A wandb or a file system that never answers."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from commands import ONE_RANK, SMALL, run, succeed
from ranks import run_ranks

from megafp4.train.runtime.chores import connect_hosts, unhurried
from megafp4.train.runtime.watchdog import ending_if_stuck

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_without_wandb_login")]

BESIDE_A_USERS_RUN = """
import psutil, sys, wandb
from megafp4.stats import sinks

sinks._WANDB_CALL_SECONDS = 5
own = wandb.init(mode="offline", dir=sys.argv[1], settings=wandb.Settings(silent=True, console="off"))
sink = sinks.WandbSink(sys.argv[1], mode="offline")
(helper,) = psutil.Process().children()
helper.suspend()
sink.close()
helper.resume()
own.log({"loss": 1.5})
print(sink.mode, own.summary["loss"])
own.finish()
"""


def test_a_hang_stops_only_our_sink(tmp_path):
    assert succeed(sys.executable, "-c", BESIDE_A_USERS_RUN, str(tmp_path)).split() == ["disabled", "1.5"]


def test_a_file_that_never_answers_ends_the_job(tmp_path):
    os.mkfifo(tmp_path / "data_files.tsv")
    result = run(*ONE_RANK, *SMALL, "wandb.mode=disabled", "parallel.timeout_seconds=1", f"run.dir={tmp_path}")
    assert result.returncode == 1 and "as when a file system hangs" in result.stderr.splitlines()[-1]


def wait_for_a_slow_rank():
    connect_hosts(timedelta(minutes=1))
    with ending_if_stuck(0.2), unhurried():
        for _ in range(60 * dist.get_rank()):
            time.sleep(0.05)
    return "done"


def test_a_rank_that_waits_for_a_slow_one_is_not_stuck():
    assert run_ranks(2, wait_for_a_slow_rank) == ["done"] * 2
