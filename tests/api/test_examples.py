import re
import runpy

import pytest
from other_versions import ROOT, python

import megafp4 as mf


def test_quantize_tensor(capsys):
    runpy.run_path(ROOT / "examples/quantize_tensor.py")
    errors = [
        float(error) for error in re.findall(r"4\.5 bits a value, mean squared error (.*)", capsys.readouterr().out)
    ]
    assert errors == pytest.approx([9.06e-3, 7.57e-3, 6.61e-3], rel=0.02)


def test_moe_model(capsys):
    runpy.run_path(ROOT / "examples/moe_model.py")
    assert int(re.search(r"right answers: (\d+)", capsys.readouterr().out)[1]) > 90


@pytest.mark.slow
def test_finetune_qat(tmp_path):
    output = python("examples/finetune_qat.py", "--steps=3", "--held-out=2", "--length=64", f"--out={tmp_path}")
    original, quantized, _, _, tuned, exported = (float(line.split()[-1]) for line in output.splitlines()[1:])
    assert 1 < original < quantized < 2 * original
    assert exported == pytest.approx(tuned, abs=0.011) and tuned != quantized
    assert mf.hf.Checkpoint(tmp_path).format == "compressed-tensors" and (tmp_path / "tokenizer.json").exists()
