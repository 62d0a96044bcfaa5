"""An apex or a TransformerEngine that cannot serve a run must not break it. The real ones are not tested here."""

import os
import subprocess
import sys

import pytest

# The web toolkit's import fails in several ways, by what else is installed. Megatron catches only ImportError.
BROKEN = "raise AttributeError('this apex was imported')"
UNRELATED = {"apex/__init__.py": BROKEN}
PYTHON_ONLY = UNRELATED | {"apex/optimizers/fused_adam.py": ""}
WITH_EXTENSIONS = PYTHON_ONLY | {"amp_C.py": "", "fused_layer_norm_cuda.py": ""}
TRANSFORMER_ENGINE = {"transformer_engine/__init__.py": "raise AttributeError('TransformerEngine was imported')"}


@pytest.mark.parametrize(
    ("files", "notices"),
    [
        (UNRELATED | TRANSFORMER_ENGINE, ["TransformerEngine: it needs a GPU"]),
        pytest.param(PYTHON_ONLY, ["NVIDIA apex: it was built without its CUDA extensions"], marks=pytest.mark.slow),
        pytest.param(WITH_EXTENSIONS, ["NVIDIA apex: it needs a GPU"], marks=pytest.mark.slow),
    ],
)
def test_run_uses_pytorch_and_says_so(files, notices, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = "model.num_layers=1 data.sequence_length=16 train.steps=1 validation.every=0 wandb.mode=disabled"
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "megafp4.train", *settings.split(), f"run.dir={tmp_path / 'run'}"],
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "AdamW from PyTorch" in result.stdout
    assert "RMSNorm from PyTorch" in result.stdout
    assert "step 1/1" in result.stdout
    unused = " is installed but not used"
    assert [line.replace(unused, "") for line in result.stdout.splitlines() if unused in line] == notices
