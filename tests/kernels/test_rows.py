"""Rows on their way to experts and back, and the memory in which kernels gather amaxes."""

import pytest
import torch
from cases import awkward

import megafp4 as mf
from megafp4.backends import get_backend
from megafp4.backends.cuda.tallies import Tallies
from megafp4.backends.encoding import Target, draft_records
from megafp4.backends.reference import ReferenceBackend
from megafp4.format import Draw, RowGroups
from megafp4.format.producers import DraftedRows

FAST, CPU = mf.load_recipe("fast"), torch.device("cpu")


@pytest.mark.parametrize("cols", [16, 48, 80, 1040, 37])
def test_records_have_the_references_bytes(native_device, dirty_memory, cols):
    x = awkward(11, cols, torch.bfloat16)
    x[3, -1], x[4] = torch.nan, 0
    found, expected = (
        draft_records(backend, x.to(device), Target(FAST.gradient), Draw(1), 7).cpu()
        for backend, device in ((get_backend(native_device), native_device), (ReferenceBackend(), CPU))
    )
    finite = torch.arange(11) != 3
    assert torch.equal(found[finite], expected[finite]) and found.view(torch.float32)[3, -1].isnan()
    assert found.shape[1] % 16 == 0 and found.shape[1] == DraftedRows.record_bytes(cols)


@pytest.mark.parametrize(("count", "cols"), [(1, 8), (2, 264), (8, 64), (5, 40), (3, 12)])
@pytest.mark.parametrize("weighted", [False, True])
def test_each_tokens_rows_are_weighted_rounded_and_added_in_float32(device, dirty_memory, count, cols, weighted):
    # Eighths, whose sums are exact in any order.
    rows, weights = torch.randint(-99, 99, (7 * count, cols)).bfloat16() / 8, 1 + torch.rand(7 * count)
    order = torch.randperm(7 * count).view(7, count).int()
    terms = (rows * weights[:, None]).bfloat16() if weighted else rows
    expected = terms[order].double().sum(1).bfloat16()
    found = get_backend(device).sum_rows(rows.to(device), order.to(device), weights.to(device) if weighted else None)
    assert torch.equal(found.cpu(), expected)


def test_a_kernel_leaves_no_amax_behind_for_the_next(device):
    x = torch.randn(130, 264, device=device).bfloat16()
    for spec in (FAST.input, mf.QuantSpec()):
        before = mf.split_quantize(x, [100, 0, 30], spec)
        mf.split_quantize(1000 * x, [30, 50, 50], spec)
        after = mf.split_quantize(x, [100, 0, 30], spec)
        assert all(torch.equal(before[group].dequantize(), after[group].dequantize()) for group in (0, 2))


def test_launches_that_could_run_at_once_get_tallies_apart():
    tallies, args = Tallies(CPU), (None, RowGroups.of_sizes([1] * 1000, 64, CPU))
    first, again, other = (tallies.address("encode", args, stream, False) for stream in (0, 0, 1))
    captured = [tallies.address("encode", args, 0, True) for _ in range(600)]
    starts = sorted([first, other, *filter(None, captured)])
    assert first == again and min(torch.tensor(starts).diff()) >= 4 * 2001
    assert captured[0] and not captured[-1], "once it is used up, kernels take a memset"
    assert not tallies.address("encode", (None, RowGroups.of_sizes([1] * 1025, 64, CPU)), 0, False)
