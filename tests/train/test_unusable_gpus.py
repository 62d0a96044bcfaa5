"""A machine whose GPUs PyTorch cannot use is refused. The driver's NVML library is a stand-in."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
import torch
from commands import LAUNCHER, ONE_RANK, SMALL, run

from megafp4.doctor import command as doctor
from megafp4.machine import gpus

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch can use this machine's GPUs")


NVML = """
#include <stdlib.h>
#include <string.h>
static const char *driver(void) { return getenv("STAND_IN_DRIVER"); }
int nvmlInitWithFlags(unsigned flags) { return strcmp(driver(), "unloaded") ? 0 : 9; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strcmp(driver(), "idle") ? 2 : 0; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, driver(), size); return 0; }
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a function that sets the version of the driver that NVML reports."""
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda driver: monkeypatch.setenv("STAND_IN_DRIVER", driver)


def fail_to_start():
    raise RuntimeError("Error 802: system not yet initialized\nand more")


@pytest.mark.parametrize(
    ("cuda", "driver", "expected"),
    [
        ("13.0", "570.86.15", ["CUDA 13.0", "needs driver 580 or later", "has 570.86.15", "for CUDA 12"]),
        ("12.8", "470.1", ["needs driver 525 or later", "has 470.1"]),
        (None, "570.86.15", ["built without CUDA", "CUDA 12", "570.86.15"]),
        (None, "590.1", ["built without CUDA", "CUDA 13", "590.1"]),
        (None, "470.1", ["built without CUDA", "driver 525 or later"]),
        ("13.0", "unloaded", ["driver is installed", "Driver Not Loaded"]),
        ("13.0", "580.65", ["Error 802: system not yet initialized", "driver 580 or later", "has 580.65"]),
        ("99.0", "580.65", ["Error 802", "a driver for CUDA 99.0"]),
    ],
)
def test_the_cause_and_the_driver_are_named(machine, monkeypatch, cuda, driver, expected):
    machine(driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", fail_to_start)
    with pytest.raises(ValueError, match="PyTorch cannot use") as raised:
        gpus.usable_gpus()
    message = str(raised.value)
    assert [part for part in [*expected, "CUDA_VISIBLE_DEVICES="] if part not in message] == []
    assert "\n" not in message


def test_a_choice_of_gpus_that_are_not_there_is_named(machine, monkeypatch):
    machine("580.65")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", fail_to_start)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(ValueError, match="with CUDA_VISIBLE_DEVICES=7"):
        gpus.usable_gpus()


def test_a_driver_without_gpus_leaves_the_cpu(machine):
    machine("idle")
    assert gpus.usable_gpus() == 0


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has NVIDIA's driver")
def test_a_machine_without_a_driver_uses_its_cpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert run(sys.executable, "-m", "megafp4.machine.gpus").stdout == "0\n"


@pytest.mark.parametrize("choice", ["", "-1"])
def test_hiding_the_gpus_asks_for_the_cpu(machine, monkeypatch, choice):
    machine("570.86.15")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", choice)
    assert gpus.usable_gpus() == 0


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((8, 9), "sm_80 sm_90", True),
        ((10, 3), "sm_100f sm_120", True),
        ((9, 0), "sm_90a", True),
        ((12, 0), "sm_90 compute_90", True),
        ((10, 0), "sm_80 sm_90 sm_120 compute_120", False),
    ],
)
def test_pytorch_needs_kernels_for_the_gpu(machine, monkeypatch, capability, built, usable):
    machine("580.65")
    answers = {"is_available": True, "device_count": 2, "get_device_capability": capability}
    for name, answer in (answers | {"get_arch_list": built.split()}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if usable:
        assert gpus.usable_gpus() == 2
    else:
        with pytest.raises(ValueError, match=r"no kernels for compute capability 10\.0"):
            gpus.usable_gpus()


def test_the_doctor_says_the_same(machine, capsys):
    machine("470.1")
    with pytest.raises(ValueError) as raised:
        gpus.usable_gpus()
    assert doctor.main([]) == 1
    output = capsys.readouterr().out
    assert str(raised.value) in output and "device cpu" in output


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(ONE_RANK, marks=pytest.mark.slow),
        LAUNCHER,
        [Path(__file__).parents[2] / "scripts/launch/one_node.sh"],
    ],
    ids=["trainer", "launcher", "one_node.sh"],
)
def test_nothing_trains(machine, monkeypatch, tmp_path, command):
    machine("470.1")
    monkeypatch.setenv("MEGAFP4_PYTHON", sys.executable)
    result = run(*command, *SMALL, "train.steps=1", "wandb.mode=disabled", f"run.dir={tmp_path / 'run'}")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: PyTorch cannot use") and "470.1" in line
    assert result.returncode == 1 and not (tmp_path / "run").exists()
