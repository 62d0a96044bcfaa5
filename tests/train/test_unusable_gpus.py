"""A machine whose GPUs PyTorch cannot use is refused. nvidia-smi and the system's device files are stand-ins."""

import os
import sys
from pathlib import Path

import pytest
import torch
from commands import LAUNCHER, ONE_RANK, SMALL, run

from megafp4 import doctor, gpus

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch can use this machine's GPUs")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with these files, and with an nvidia-smi that lists two GPUs if there is a `driver`."""

    def build(driver=None, files=None):
        answer = f"echo {driver}; echo {driver}" if driver else "echo NVIDIA-SMI has failed; exit 9"
        for name, text in ({"bin/nvidia-smi": f"#!/bin/sh\n{answer}\n"} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (tmp_path / "bin/nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    return build


def pci_device(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": f"{kind}\n"}


def fail_to_start():
    raise RuntimeError("Error 802: system not yet initialized\nand more")


@pytest.mark.parametrize(
    ("cuda", "driver", "files", "expected"),
    [
        ("13.0", "570.86.15", None, ["CUDA 13.0", "needs driver 580 or later", "has 570.86.15", "for CUDA 12"]),
        ("12.8", "470.1", None, ["needs driver 525 or later", "has 470.1"]),
        (None, "570.86.15", None, ["built without CUDA", "CUDA 12", "570.86.15"]),
        (None, "590.1", None, ["built without CUDA", "CUDA 13", "590.1"]),
        (None, "470.1", None, ["built without CUDA", "driver 525 or later"]),
        ("13.0", None, pci_device("0x10de", "0x030200"), ["no NVIDIA driver", "driver 580 or later", "--gpus"]),
        ("13.0", None, {"dev/nvidia0": "", "sys/module/nvidia/version": "535.1\n"}, ["has 535.1", "driver 580"]),
        ("13.0", "580.65", None, ["Error 802: system not yet initialized", "driver 580 or later", "has 580.65"]),
        ("99.0", "580.65", None, ["Error 802", "a driver for CUDA 99.0"]),
    ],
)
def test_the_cause_and_the_driver_are_named(machine, monkeypatch, cuda, driver, files, expected):
    machine(driver, files)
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


@pytest.mark.parametrize("files", [None, pci_device("0x8086", "0x030000"), pci_device("0x10de", "0x060400")])
def test_a_machine_without_nvidia_gpus_uses_its_cpu(machine, files):
    machine(files=files)
    assert gpus.usable_gpus() == 0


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
