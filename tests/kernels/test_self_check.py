"""The self-checks find a path that is missing or wrong, and give up only that one."""

import functools

import pytest
import torch

import megafp4 as mf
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


@pytest.mark.emulator
def test_a_failing_general_quantizer_leaves_the_shipped_recipes_and_the_gemms_alone(monkeypatch):
    backend = get_backend(CPU, "cuda_emulated:sm_100")
    launch = type(backend)._launch

    def faulty(self, kernel, args, device):
        launch(self, kernel, args, device)
        if kernel == "encode" and self._extension.last_launch() == "encode":
            raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(type(backend), "_launch", faulty)
    paths, _, unusable = backend.findings(CPU)
    assert paths == backend.paths(CPU)._replace(general=False) and not unusable

    monkeypatch.setattr(type(backend), "_launch", launch)
    monkeypatch.setattr(backend, "_paths", paths)
    with mf.use_backend("cuda_emulated:sm_100"):
        assert mf.quantize(torch.ones(16, 16).bfloat16()).dequantize().all()
        with pytest.raises(RuntimeError, match="general quantizer failed its self-check"):
            mf.quantize(torch.ones(16, 16))


@pytest.mark.emulator
@pytest.mark.parametrize(("sm", "unused"), [(90, set()), (100, {"gemm_decoding"})])
def test_they_launch_every_kernel_that_the_gpu_uses(monkeypatch, sm, unused):
    backend, launched = get_backend(CPU, f"cuda_emulated:sm_{sm}"), set()
    launch = type(backend)._launch
    monkeypatch.setattr(type(backend), "_launch", lambda *args: (launched.add(args[1]), launch(*args)))
    backend.findings(CPU)
    kernels = {name for name in dir(backend._extension) if name[0] != "_"} - {"configure", "last_launch"}
    assert kernels - launched == {"gemm_block_scaled", *unused} | ({"swizzle_scales"} if sm < 100 else set())


@pytest.mark.emulator
def test_a_cudnn_that_cannot_be_loaded_costs_only_its_own_path(monkeypatch):
    backend, cpu = get_backend(torch.device("cpu"), "cuda_emulated:sm_100"), torch.device("cpu")

    def missing(*_):
        raise OSError("libcudnn.so")

    monkeypatch.setattr(type(backend), "add_scaled_grouped_mm", missing)
    assert backend.findings(cpu).paths == backend.paths(cpu)._replace(adds_in_cudnn=False) != backend.paths(cpu)
