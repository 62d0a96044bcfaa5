"""The launch scripts, on the CPU over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
LAUNCH = CHECKOUT / "scripts/launch"
SMALL = "recipe=none model.num_layers=2 data.sequence_length=32 train.steps=4 validation.batches=1 wandb.mode=disabled"

# What srun does for this script: one task on each node, told its number.
SRUN = """#!/usr/bin/env bash
shift
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


def environment(ranks_per_node, **variables):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    own = {"MEGAFP4_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | own | {"RANKS_PER_NODE": str(ranks_per_node), "MASTER_PORT": str(port)} | variables


def start(script, folder, overrides, env):
    command = [LAUNCH / script, *SMALL.split(), *overrides.split(), f"run.dir={folder}"]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def losses(folder, *processes):
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_two_nodes_train_like_one_rank(tmp_path):
    expected = losses(tmp_path / "one", start("one_node.sh", tmp_path / "one", "", environment(1)))
    assert len(expected) == 4

    shared = environment(2, NNODES="2", MASTER_ADDR="127.0.0.1")
    layout, folder = "parallel.tp=2 parallel.ep=2", tmp_path / "two nodes"
    nodes = [start("multi_node.sh", folder, layout, shared | {"NODE_RANK": rank}) for rank in "01"]
    assert losses(folder, *nodes) == pytest.approx(expected, rel=1e-4)
    assert (folder / "checkpoints/step_00000004").is_dir()

    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    slurm = environment(
        1,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        SLURM_JOB_ID="7",
        SLURM_JOB_NUM_NODES="2",
        SLURM_SUBMIT_DIR=str(CHECKOUT),
        SLURMD_NODENAME="127.0.0.1",
    )
    slurm.pop("MASTER_ADDR", None)
    job = start("slurm.sh", tmp_path / "slurm job", "parallel.pp=2", slurm)
    assert losses(tmp_path / "slurm job", job) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("script", "message"), [("multi_node.sh", "NNODES"), ("slurm.sh", "with sbatch")])
def test_a_missing_variable_is_named(script, message):
    result = subprocess.run([LAUNCH / script], env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert result.returncode and message in result.stderr
