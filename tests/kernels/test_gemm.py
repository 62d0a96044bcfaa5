"""Products against float64 on independently decoded operands."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, assert_near, awkward, decode

import megafp4 as mf
from megafp4 import QuantSpec

SIZES = [(1, 1, 16), (3, 5, 48), (17, 130, 80), (130, 20, 7), (9, 270, 1104), (530, 9, 32), (144, 160, 256)]
SPECS = [QuantSpec(), QuantSpec("4over6", tensor_scale="row"), QuantSpec(block=(16, 16), hadamard=True)]
SPLITS = [17, 0, 150, 1, 16, 0]


def randn(*shape, device):
    return torch.randn(*shape).to(device)


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_packed_times_packed(device, dirty_memory, m, n, k):
    for spec in SPECS:
        a, b = mf.quantize(randn(m, k, device=device), spec), mf.quantize(awkward(n, k).to(device), spec)
        assert_near(mf.gemm(a, b), decode(a) @ decode(b).T)


@pytest.mark.parametrize(("m", "n", "k"), [*SIZES, (1, 270, 336), (8, 40, 4096), (16, 70, 640)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_floating_point_times_packed(device, dirty_memory, m, n, k, dtype):
    a, b = randn(m, k, device=device).to(dtype), mf.quantize(randn(n, k, device=device), SPECS[m % 2])
    expected = a.cpu().double() @ decode(b)[:, :k].T
    assert_near(mf.gemm(a, b), expected)
    if k % 16 == 0:
        assert_near(mf.nvfp4_gemm(a, b.codes, b.scales, b.tensor_scale), expected)


def test_a_weight_of_several_slabs(device):
    a, b = randn(12, 2048, device=device), mf.quantize(randn(530, 2048, device=device), SPECS[1])
    assert_near(mf.gemm(a, b), a.cpu().double() @ decode(b).T)


def test_every_scale_with_every_code_multiplies_exactly(device):
    codes = torch.arange(16, dtype=torch.uint8).repeat(127).view(-1, 1) * torch.tensor([1] + [0] * 7, dtype=torch.uint8)
    scales = torch.arange(127, dtype=torch.uint8).repeat_interleave(16).view(-1, 1)
    a = mf.NVFP4Tensor(codes, scales, 1.0)
    b = mf.NVFP4Tensor(codes[::53], scales[::53], 1.0)
    assert torch.equal(mf.gemm(a.to(device), b.to(device)).cpu().double(), decode(a) @ decode(b).T)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_narrow_result_is_the_float32_one_rounded(device, dtype):
    a, b = mf.quantize(randn(2, 10, 64, device=device)), mf.quantize(randn(33, 64, device=device))
    assert torch.equal(mf.gemm(a, b, dtype), mf.gemm(a, b).to(dtype))
    assert mf.gemm(a, b).shape == (2, 10, 33)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 16), (4, 0, 16), (4, 4, 0)])
def test_empty_shapes(device, dirty_memory, m, n, k):
    a, b = randn(m, k, device=device), mf.quantize(randn(n, k, device=device))
    for left in (a, mf.quantize(a)):
        assert torch.equal(mf.gemm(left, b).cpu(), torch.zeros(m, n))


def test_the_rotation_cancels(device):
    a, b = randn(32, 256, device=device), randn(32, 256, device=device)
    product = mf.gemm(*(mf.quantize(x, QuantSpec(hadamard=True)) for x in (a, b)))
    assert (product - a @ b.T).norm() < 0.16 * (a @ b.T).norm()


def test_a_nan_reaches_the_result(device):
    a = torch.ones(4, 32, device=device)
    a[2, 5] = math.nan
    b = mf.quantize(torch.zeros(4, 32, device=device))
    for left in (a, mf.quantize(a), mf.quantize(a, QuantSpec(tensor_scale="none"))):
        assert mf.gemm(left, b)[2].isnan().all()


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("n", "k"), [(24, 40), (160, 96)])
def test_grouped_in_all_three_directions(device, dirty_memory, grouped_tolerance, spec, n, k):
    count, rows = len(SPLITS), sum(SPLITS)
    x, dy, weight = (randn(*shape, device=device) for shape in ((rows, k), (rows, n), (count, n, k)))
    splits = torch.tensor(SPLITS, device=device)

    def products(a, b):
        return [decode(left) @ decode(right).T for left, right in zip(a, b, strict=True)]

    for activation, transpose in ((x, False), (dy, True)):
        a, b = mf.split_quantize(activation, splits, spec), mf.split_quantize(weight, [n] * count, spec, transpose)
        assert_near(mf.grouped_gemm(a, b), torch.cat(products(a, b)), grouped_tolerance)

    a, b = (mf.split_quantize(operand, splits, spec, transpose=True) for operand in (dy, x))
    expected, found = torch.stack(products(a, b)), mf.grouped_gemm(a, b)
    assert_near(found, expected, grouped_tolerance)
    assert not found[1].any()
    assert_near(mf.grouped_gemm(a, b, accumulate_into=weight.clone()), expected + weight.cpu(), grouped_tolerance)


@pytest.mark.parametrize("splits", [[2, 0, 5], [40, 0, 3]])
def test_grouped_floating_point_rows(device, dirty_memory, splits):
    x, b = randn(sum(splits), 40, device=device), mf.split_quantize(randn(3, 20, 40, device=device), [20] * 3)
    expected = [F.pad(rows, (0, 8)) @ decode(w).T for rows, w in zip(x.cpu().double().split(splits), b, strict=True)]
    assert_near(mf.grouped_gemm(x, b, m_splits=splits), torch.cat(expected))
