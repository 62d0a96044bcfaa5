"""The limits of PyTorch's FP4 products, which the sm_100 path keeps to."""

import pytest
import torch

import megafp4 as mf
from megafp4.backends import get_backend

pytestmark = pytest.mark.emulator


@pytest.fixture
def backend():
    with mf.use_backend("cuda_emulated:sm_100"):
        yield get_backend(torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_scales_applied_afterwards_give_the_same_product(backend, monkeypatch, dtype):
    a, b = mf.quantize(torch.randn(24, 48)), mf.quantize(100 * torch.randn(40, 48))
    levels, product = [], backend.scaled_mm

    def recording(*operands, **arguments):
        levels.append(len(arguments["scale_a"]))
        return product(*operands, **arguments)

    monkeypatch.setattr(backend, "scaled_mm", recording)
    fused = mf.gemm(a, b, dtype)
    monkeypatch.setattr(backend, "fuses_tensor_scales", lambda device: False)
    assert torch.equal(mf.gemm(a, b, dtype), fused)
    assert levels == [2, 1]


def test_too_many_groups_are_refused(backend):
    a = mf.split_quantize(torch.ones(1, 16), [1] + [0] * 1024, transpose=True)
    with pytest.raises(ValueError, match=r"at most 1024 groups.*cuda:safe"):
        mf.grouped_gemm(a, a)
