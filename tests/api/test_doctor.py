"""`python -m megafp4.doctor`, and telling NVIDIA's apex from its namesake."""

import subprocess
import sys

import pytest
import torch

from megafp4.backends import get_backend
from megafp4.doctor import command as doctor
from megafp4.machine.apex import Apex, find_apex

ONLY_PYTORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["yaml", "numpy", "hydra", "omegaconf", "megatron", "wandb", "psutil", "pynvml"]))
runpy.run_module("megafp4.doctor", run_name="__main__")
"""


def test_it_needs_only_pytorch():
    result = subprocess.run([sys.executable, "-c", ONLY_PYTORCH], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in (torch.__version__, "Megatron-Core", "NVIDIA apex", "CUDA kernels built for", "device cpu"):
        assert expected in result.stdout


@pytest.mark.emulator
def test_it_prints_the_paths_and_their_checks(capsys):
    assert doctor.main(["--backend", "cuda_emulated:sm_120"]) == 0
    output = capsys.readouterr().out
    assert "grouped GEMM (our block-scaled FP4 mma.sync kernel)" in output
    assert (output.count("passed"), output.count("FAILED")) == (15, 0)


@pytest.mark.emulator
def test_a_wrong_path_fails_it(capsys, monkeypatch):
    backend = get_backend(torch.device("cpu"), "cuda_emulated:sm_90")
    monkeypatch.setattr(type(backend), "mm_float32", lambda self, a, b: torch.zeros(len(a), b.shape[1]))
    assert doctor.main(["--backend", "cuda_emulated:sm_90"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failures) == 2 and all("cuBLAS" in line and "slower path" in line for line in failures)


@pytest.mark.parametrize(("name", "message"), [("tpu", "unknown backend 'tpu'"), ("cuda", "needs a GPU")])
def test_an_unusable_backend_fails_it(capsys, monkeypatch, name, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor.main(["--backend", name]) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([], None),
        (["apex/__init__.py", "apex/views.py"], None),
        (["apex/__init__.py", "apex/optimizers/fused_adam.py"], Apex("0.1", False, False)),
        (["apex/__init__.py", "apex/optimizers/fused_adam.py", "amp_C.py"], Apex("0.1", True, False)),
        (["apex/__init__.py", "apex/optimizers/fused_adam.py", "fused_layer_norm_cuda.py"], Apex("0.1", False, True)),
    ],
)
def test_only_nvidias_apex_counts(tmp_path, monkeypatch, files, expected):
    contents = dict.fromkeys(files, "raise ImportError") | {"apex-0.1.dist-info/METADATA": "Name: apex\nVersion: 0.1\n"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with monkeypatch.context() as patch:
        for name in ("apex", "amp_C", "fused_layer_norm_cuda"):
            patch.delitem(sys.modules, name, raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        assert find_apex() == expected
