"""examples/megatron_gpt.py, started as its docstring says."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/megatron_gpt.py"


@pytest.mark.slow
def test_example_learns_in_nvfp4_with_its_own_attention_and_norms():
    def losses(recipe):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
        command = [*torchrun, "--nproc-per-node=2", EXAMPLE, "--steps=12", f"--recipe={recipe}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        assert "with DotProductAttention and MyNorm" in result.stdout
        return [float(line.split()[-1]) for line in result.stdout.splitlines() if line.startswith("step ")]

    quantized = losses("fast")
    assert len(quantized) == 12 and quantized[-1] < 0.75 * quantized[0]
    assert quantized != losses("none")
