"""How our CUDA GEMMs write a result into a view of a flat buffer."""

import pytest
import torch
from cases import DTYPES, assert_near, decode

import megafp4 as mf

SPLITS = [16, 0, 5]


@pytest.mark.parametrize(("m", "n"), [(83, 136), (20, 68), (130, 35)])
def test_accumulating_adds_the_float32_product_at_any_offset(cuda_device: torch.device, m: int, n: int) -> None:
    device = cuda_device
    if mf.backends.get_backend(device).swizzles(device):
        pytest.skip("PyTorch's grouped product is used here")
    spec = mf.QuantSpec(tensor_scale="row")
    a, b = (mf.split_quantize(torch.randn(sum(SPLITS), size).to(device), SPLITS, spec, True) for size in (m, n))
    product = mf.grouped_gemm(a, b)
    assert_near(product, torch.stack([decode(left) @ decode(right).T for left, right in zip(a, b, strict=True)]))
    for dtype in DTYPES:
        assert torch.equal(mf.grouped_gemm(a, b, out_dtype=dtype), product.to(dtype))
        # On a 16-byte boundary, and half-way between two.
        for start in (0, 8 // dtype.itemsize):
            buffer = torch.randn(product.numel() + 16 * n).to(device, dtype)
            expected, inside = buffer.clone(), slice(start, start + product.numel())
            expected[inside] = product.flatten() + buffer[inside].float()
            mf.grouped_gemm(a, b, accumulate_into=buffer[inside].view(product.shape))
            assert torch.equal(buffer, expected), (dtype, start)
