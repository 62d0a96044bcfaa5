"""examples/megatron_gpt.py, started as its docstring says."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/megatron_gpt.py"


@pytest.mark.slow
def test_example_learns_in_nvfp4_with_its_own_attention_and_norms():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
    command = [*torchrun, "--nproc-per-node=2", EXAMPLE, "--steps=12"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "8 of 8 linears in NVFP4, with DotProductAttention and MyNorm" in result.stdout
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if line.startswith("step ")]
    assert len(losses) == 12
    assert losses[-1] < 0.75 * losses[0]
