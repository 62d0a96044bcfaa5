"""Split quantization, padding and unpadding."""

import pytest
import torch
from cases import DTYPES, assert_same_bytes, awkward, block, every_spec

import megafp4 as mf
from megafp4.backends import get_backend
from megafp4.backends.kernels import move_rows
from megafp4.ops.groups import row_groups

SPLITS = [17, 0, 130, 1, 16, 0]


def pad_rows(x, groups, to_padded=True):
    return move_rows(get_backend(x.device), x, groups, to_padded)


@pytest.mark.parametrize("transpose", [False, True])
def test_each_group_equals_its_own_quantization(device, dirty_memory, transpose):
    for index, spec in enumerate([spec for spec in every_spec() if not spec.random][::7]):
        x = awkward(sum(SPLITS), 40, DTYPES[index % 3], seed=index).to(device)
        groups = mf.split_quantize(x, torch.tensor(SPLITS, device=device) if index % 2 else SPLITS, spec, transpose)
        assert groups.m_splits == SPLITS
        for group, rows in zip(groups, x.split(SPLITS), strict=True):
            assert_same_bytes(group, mf.quantize(rows, spec, transpose), str(spec))


def test_equal_experts_get_different_noise(device):
    x = block(6, 0.25, 0.25, 0.25).repeat(64, 1).to(device)
    first, second = mf.split_quantize(x, [32, 32], mf.QuantSpec(rounding="stochastic"))
    assert not torch.equal(first.codes, second.codes)


def test_no_rows_at_all(device, dirty_memory):
    for transpose in (False, True):
        groups = mf.split_quantize(torch.zeros(0, 32, device=device), [0, 0, 0], mf.QuantSpec(), transpose)
        assert [group.tensor_scale.item() for group in groups] == [1, 1, 1]
        assert groups[-1].dequantize().shape == ((32, 0) if transpose else (0, 32))


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 24), (torch.bfloat16, 7), (torch.float64, 1)])
def test_padding_and_back(device, dirty_memory, dtype, width):
    splits = [128, 65, 200, 33]
    x = torch.randn(sum(splits), width, dtype=dtype, device=device, requires_grad=True)
    padded, padded_splits = mf.nn.RowPadding(4)(x, splits)
    assert padded_splits == [128, 96, 224, 64]
    expected = torch.cat([torch.cat([rows, rows.new_zeros(-len(rows) % 32, width)]) for rows in x.split(splits)])
    assert torch.equal(padded, expected)
    upstream = torch.randn_like(padded)
    assert torch.equal(*(torch.autograd.grad(out, x, upstream)[0] for out in (padded, expected)))

    filled = torch.randn_like(padded).requires_grad_()
    restored = mf.nn.RowUnpadding(4)(filled, splits)
    expected = torch.cat([rows[:size] for rows, size in zip(filled.split(padded_splits), splits, strict=True)])
    assert torch.equal(restored, expected)
    assert torch.equal(*(torch.autograd.grad(out, filled, x.detach())[0] for out in (restored, expected)))


def test_padding_with_tensor_splits_and_any_alignment(device):
    _, splits = mf.nn.RowPadding(3, align_size=5)(torch.ones(7, 2, 3, device=device), torch.tensor([0, 6, 1]))
    assert splits.tolist() == [0, 10, 5]


@pytest.mark.parametrize("count", [1, 5, 700])
def test_splits_that_the_host_never_reads(device, dirty_memory, count):
    splits = torch.randint(0, 40, (count,))
    x = torch.randn(int(splits.sum()), 8, device=device)
    groups = row_groups(splits.to(device), len(x), 16, device)
    known = row_groups(splits.tolist(), len(x), 16, device)
    assert torch.equal(groups.offsets[:, :-1], known.offsets[:, :-1])
    padded = pad_rows(x, groups)
    assert torch.equal(padded[: known.padded_rows], pad_rows(x, known))
    assert not padded[known.padded_rows :].any()
    assert torch.equal(pad_rows(padded, groups, to_padded=False), x)


@pytest.mark.parametrize("splits", [[-1, 33], [16, 17], [1, 2], [2**62, 2**62, 2**62, 2**62 + 32]])
def test_bad_splits_that_the_host_never_reads_make_empty_groups(device, splits):
    groups = row_groups(torch.tensor(splits, device=device), 32, 16, device)
    assert not groups.offsets[0].any()
    assert not (pad_rows(torch.ones(32, 8, device=device), groups) == 1).any()
