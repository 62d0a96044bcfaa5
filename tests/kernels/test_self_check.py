"""The self-checks find a path that is missing or wrong, and give up only that one."""

import functools

import pytest
import torch

from megafp4.backends import get_backend
from megafp4.backends.cuda.paths import Gemm

CPU = torch.device("cpu")


def test_they_pass(cuda_device):
    backend = get_backend(cuda_device)
    paths, outcomes, unusable = backend.findings(cuda_device)
    assert [str(outcome) for outcome in outcomes if outcome.problem] == []
    assert len(outcomes) >= 9 and not unusable and paths == backend.paths(cuda_device)


def missing(working, *args, **kwargs):
    raise NotImplementedError("not in this build")


def slightly_off(working, *args, **kwargs):
    return working(*args, **kwargs).mul_(1.04)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sm", "product", "fault", "changes"),
    [
        (100, "scaled_grouped_mm", missing, {"grouped": Gemm.DECODING}),
        (90, "grouped_mm", slightly_off, {"grouped_floats": Gemm.FLOATS}),
        pytest.param(
            100,
            "scaled_mm",
            slightly_off,
            dict.fromkeys(("small_dense", "large_dense"), Gemm.DECODING),
            marks=pytest.mark.slow,
        ),
        pytest.param(90, "add_mm_float32", missing, {"adds_in_cublas": False}, marks=pytest.mark.slow),
    ],
)
def test_a_failing_product_costs_only_its_own_path(monkeypatch, sm, product, fault, changes):
    backend = get_backend(CPU, f"cuda_emulated:sm_{sm}")
    monkeypatch.setattr(backend, product, functools.partial(fault, getattr(backend, product)))
    paths, outcomes, unusable = backend.findings(CPU)
    assert paths == backend.paths(CPU)._replace(**changes) and not unusable
    failures = [str(outcome) for outcome in outcomes if outcome.problem]
    assert len(failures) == len(changes)
    cause = "not in this build" if fault is missing else "differs from the reference"
    assert all(cause in failure and "slower path" in failure for failure in failures)


@pytest.mark.emulator
def test_a_failing_kernel_is_replaced_if_it_can_be_and_refused_if_not(monkeypatch):
    backend = get_backend(CPU, "cuda_emulated:sm_90")
    launch = type(backend)._launch

    def faulty(self, kernel, args, device):
        if kernel == "statistics" or (kernel == "encode" and self.paths(device).specialised and args[0][1] == 1):
            raise RuntimeError("no kernel image is available")
        launch(self, kernel, args, device)

    monkeypatch.setattr(type(backend), "_launch", faulty)
    paths, _, unusable = backend.findings(CPU)
    assert paths == backend.paths(CPU)._replace(specialised=False)
    assert list(unusable) == ["statistics"] and "use_backend('reference')" in str(unusable["statistics"])
