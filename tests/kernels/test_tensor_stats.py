"""The statistics kernel of each backend, against plain float64."""

import itertools
import math

import pytest
import torch
from cases import DTYPES, awkward, block
from plain_statistics import plain_statistics

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.backends import get_backend
from megafp4.backends.kernels import compare
from megafp4.format import Layout
from megafp4.stats.measure import STATISTICS, statistics

SPECS = [
    QuantSpec(),
    QuantSpec("4over6", hadamard=True),
    QuantSpec("search", tensor_scale="row"),
    QuantSpec("4over6", block=(16, 16)),
    QuantSpec(block=(16, 16), hadamard=True, rounding="stochastic"),
    QuantSpec(rounding="unbiased", tensor_scale="none"),
]


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_in_both_layouts(device, dtype, dirty_memory):
    splits = [21, 0, 140, 1]
    x = awkward(sum(splits), 150, dtype).to(device)
    for spec, transposed in itertools.product(SPECS, (False, True)):
        q = mf.split_quantize(x, torch.tensor(splits, device=device), spec, transposed)
        sums = compare(get_backend(device), x, q.groups, Layout(spec, q.packed), transposed)
        assert sums.dtype == torch.float64 and sums.device == x.device and not sums[1].any()
        for group in (0, 2, 3):
            part = x.split(splits)[group]
            expected = plain_statistics([(part.T if transposed else part, q[group])], spec)
            assert statistics(sums[group].tolist()) == close(expected), (spec, transposed, group)


@pytest.mark.parametrize("shape", [(1, 1), (3, 4200), (2, 19, 48)])
def test_tensor_stats_finds_the_spec_in_the_tensor(device, shape):
    x = awkward(math.prod(shape[:-1]), shape[-1], seed=1).view(shape).to(device)
    for spec in SPECS:
        q = mf.quantize(x, spec)
        assert mf.tensor_stats(x, q) == close(plain_statistics([(x, q)], spec)), spec


def test_the_max_rule_rescales_nothing_and_never_clips_the_amax(device):
    x = awkward(256, 16).to(device)
    for dtype, ceiling in itertools.product(DTYPES, (256, 448)):
        # Each row is one block, with its own amax.
        spec = QuantSpec(tensor_scale="row", scale_ceiling=ceiling)
        assert mf.tensor_stats(x.to(dtype), mf.quantize(x.to(dtype), spec))["clipped%"] == 0
    # Whole numbers put many ideal scales on a tie.
    x = torch.arange(1.0, 449, device=device).view(-1, 1).repeat(1, 16) * 0.7
    for shape in ((1, 16), (16, 16)):
        assert mf.tensor_stats(x, mf.quantize(x, QuantSpec(block=shape)))["rescaled_blocks%"] == 0


def test_rescaled_blocks_are_those_that_differ_from_the_max_rule(device):
    x = torch.randn(32, 64).to(device)
    for rule, amax in itertools.product(("4over6", "search"), (None, 37.0)):
        q, plain = (mf.quantize(x, QuantSpec(name, scale_ceiling=256), amax=amax) for name in (rule, "max"))
        share = 100 * (q.scales.float() != plain.scales.float()).double().mean().item()
        assert mf.tensor_stats(x, q)["rescaled_blocks%"] == share > 20


def test_a_given_amax_clips_and_is_not_the_reported_one(device):
    x = block(8, -7, 6, 1).to(device)
    found = mf.tensor_stats(x, mf.quantize(x, amax=6.0))
    assert (found["clipped%"], found["amax"], found["rescaled_blocks%"]) == (12.5, 8, 0)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_beyond_float32(device, size):
    x = (torch.randn(16, 32) * size).to(device)
    q = mf.quantize(x)
    assert mf.tensor_stats(x, q) == close(plain_statistics([(x, q)], QuantSpec()))


def test_empty_zero_and_non_finite_input(device):
    for shape in ((0, 16), (4, 0), (4, 16)):
        x = torch.zeros(shape, device=device)
        expected = {"snr_db": math.inf, "zero_scale_blocks%": 100 * bool(x.numel())}
        assert mf.tensor_stats(x, mf.quantize(x)) == dict.fromkeys(STATISTICS, 0) | expected
    for poison in (math.nan, -math.inf):
        x = torch.ones(200, 16, device=device)
        x[3, 3] = poison
        found = mf.tensor_stats(x, mf.quantize(x))
        assert math.isnan(found["mse"]) and math.isnan(found["snr_db"])
        assert found["amax"] == pytest.approx(abs(poison), nan_ok=True)


def test_a_known_block(default_device):
    x = block(6, 0.1, -0.1, 0.2, -0.2)
    expected = {"underflows%": 25, "mse": 0.00625, "snr_db": 10 * math.log10(361), "amax": 6}
    assert mf.tensor_stats(x, mf.quantize(x)) == pytest.approx(dict.fromkeys(STATISTICS, 0) | expected)


def test_padding_does_not_count_and_a_zero_scale_does():
    x = torch.tensor([[1e6] * 5, [1.0] * 5])
    found = mf.tensor_stats(x, mf.quantize(x))
    assert (found["underflows%"], found["zero_scale_blocks%"], found["clipped%"]) == (50, 50, 0)
    assert found["mse"] == pytest.approx(0.5, rel=0.02)


def test_a_rotated_operand_is_compared_with_the_rotated_input():
    x = torch.randn(128, 128)
    assert mf.tensor_stats(x, mf.quantize(x, QuantSpec(hadamard=True)))["mse"] == pytest.approx(9.06e-3, rel=0.05)


def test_rotated_padding_is_no_underflow():
    x = torch.tensor([[1e3]] + [[1e-9]] * 3)
    assert mf.tensor_stats(x, mf.quantize(x, QuantSpec(hadamard=True)))["underflows%"] == 75
