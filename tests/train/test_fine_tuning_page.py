"""docs/fine_tuning.md, command by command."""

import os
import re
import subprocess
import sys

import pytest
from other_versions import ROOT

import megafp4 as mf


@pytest.mark.slow
def test_its_commands_teach_a_real_model_its_answer(tmp_path, cpu_without_wandb_login):
    page = (ROOT / "docs/fine_tuning.md").read_text().partition("\n## Calibration")[0]
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    outputs = []
    for commands in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        result = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        outputs.append(result.stdout)

    _, tuning, checking, answer = outputs
    before, after = map(float, re.findall(r"validation loss (\S+)", tuning))
    assert after < 0.2 * before
    assert mf.hf.Checkpoint(tmp_path / "served").format == "compressed-tensors"
    ours, original = map(float, re.findall(r"perplexity +(\S+)", checking))
    assert ours < 1.5 < original and "served, W4A4" in checking
    assert f'It answers "{answer.strip()}"' in page
