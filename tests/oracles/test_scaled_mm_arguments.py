"""The arguments that we give `scaled_mm` on sm_100, against PyTorch's meta kernel."""

import pytest
import torch
import torch.nn.functional as F

import megafp4 as mf
from megafp4.backends.cuda.emulated import EmulatedBackend

pytestmark = pytest.mark.emulator


def multiply(m, n, k, dtype=torch.float32):
    with mf.use_backend("cuda_emulated:sm_100"):
        return mf.gemm(mf.quantize(torch.randn(m, k)), mf.quantize(torch.randn(n, k)), dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 16), (17, 130, 80), (256, 128, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_meta_kernel_accepts_each_call(monkeypatch, m, n, k, dtype):
    results, scaled_mm = [], F.scaled_mm

    def recorded(*args, **kwargs):
        results.append(scaled_mm(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(F, "scaled_mm", recorded)
    multiply(m, n, k, dtype)
    assert [(out.device.type, out.shape, out.dtype) for out in results] == [("meta", (m, n + -n % 16), dtype)]


def with_block_scales(arguments, change):
    return arguments | {"scale_a": [change(arguments["scale_a"][0]), arguments["scale_a"][1]]}


MISTAKES = {
    "unpadded_k": lambda a, b, rest: (a[:, :40], b[:40], rest),
    "unpadded_n": lambda a, b, rest: (a, b[:, :130], rest),
    "untyped_codes": lambda a, b, rest: (a.view(torch.uint8), b.view(torch.uint8), rest),
    "unpadded_scales": lambda a, b, rest: (a, b, with_block_scales(rest, lambda scales: scales[: 17 * 5])),
    "untyped_scales": lambda a, b, rest: (a, b, with_block_scales(rest, lambda scales: scales.view(torch.uint8))),
    "no_swizzle": lambda a, b, rest: (a, b, rest | {"swizzle_a": [F.SwizzleType.NO_SWIZZLE] * 2}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_meta_kernel_refuses_wrong_arguments(monkeypatch, mistake):
    working = EmulatedBackend.scaled_mm

    def mistaken(self, a, b, **arguments):
        a, b, arguments = MISTAKES[mistake](a, b, arguments)
        return working(self, a, b, **arguments)

    monkeypatch.setattr(EmulatedBackend, "scaled_mm", mistaken)
    with pytest.raises((RuntimeError, ValueError)) as refusal:
        multiply(17, 130, 80)
    assert any(entry.path.name == "_meta_registrations.py" for entry in refusal.traceback), refusal.value
