"""The specs of the `fast` recipe have tuned arithmetic of their own. These are the inputs that it could get wrong.

They compare drafts, since narrowing hides the scales of all blocks far below the amax.
"""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from both_layouts import start
from cases import DTYPES, E2M1, awkward

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.backends import Operand, get_backend
from megafp4.format import UNSHARDED, Axis, Packed, Placement, RowGroups
from megafp4.ops.groups import gemm_alignment, row_groups

SEARCH = QuantSpec("search4", "integer_mse", tensor_scale="pow2")
NEAREST = QuantSpec(tensor_scale="pow2")
RANDOM = QuantSpec(rounding="unbiased_fast", tensor_scale="pow2")
ROTATED_NEAREST = QuantSpec(hadamard=True, tensor_scale="pow2")
ROTATED_RANDOM = QuantSpec(rounding="unbiased_fast", hadamard=True, tensor_scale="pow2")
LAYOUT_PAIRS = [(SEARCH, SEARCH), (SEARCH, ROTATED_NEAREST), (RANDOM, ROTATED_RANDOM), (ROTATED_RANDOM, RANDOM)]
# E4M3 values in the integer error's unit, for a first candidate among SCALES[1:9].
SCALES = [60, *range(64, 128, 8), *range(128, 208, 16)]


def assert_same_drafts(device, x, specs, splits=None, placement=UNSHARDED):
    def run(x):
        groups = row_groups(splits, len(x), align, x.device) if splits else RowGroups.dense(len(x))
        encoding = start(x, groups, specs, None, placement)
        encoding.finish()
        return [(each.amax, each.wide_scales, *each.out[:3]) for each in encoding.pair if each]

    align = gemm_alignment(device)
    if x.dtype == torch.float32 and mf.backends.backend_name(device).startswith("cuda"):
        x = x.bfloat16()  # which alone takes the tuned arithmetic there
    with mf.use_backend("reference"):
        expected = run(x)
    torch.testing.assert_close(run(x.to(device)), expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def with_neighbours(values, ulps):
    return (values.view(torch.int32).unsqueeze(-1) + torch.arange(-ulps, ulps + 1).int()).view(torch.float32)


def blocks_of(largest, others):
    """A block for each row of `others`, with random signs, 32 blocks to a row."""
    blocks = torch.cat([largest.view(-1, 1).expand(len(others), 1), others], dim=1)
    blocks = F.pad(blocks, (0, 16 - blocks.shape[1], 0, -len(blocks) % 32))
    return (blocks * torch.randn_like(blocks).sign()).view(-1, 512)


@pytest.mark.parametrize("first", range(1, 9))
def test_the_integer_error_of_every_size_under_every_candidate(native_device, first):
    """The choice shows an error only when it is close, so each size comes often, in blocks that hold little else."""
    low, high = (3 * (SCALES[first] + SCALES[first + side]) for side in (-1, 1))
    sizes = torch.arange(0, high, 0.5).repeat(16)
    largest = torch.maximum(torch.randint(low + 1, high, sizes.shape), sizes)
    others = (torch.rand(len(sizes), 2) * largest.unsqueeze(1)).floor()
    x = blocks_of(largest, torch.cat([sizes.unsqueeze(1), others], dim=1))
    assert_same_drafts(native_device, x, (SEARCH, None))


def test_a_winning_candidate_may_clip_beyond_seven(native_device):
    largest = torch.arange(6.9 * 64, 7.125 * 64, 0.25)
    x = blocks_of(largest, torch.full((len(largest), 15), 6.0 * 64))
    assert mf.quantize(x.to(native_device), SEARCH).dequantize().abs().max() == 6 * 64
    assert_same_drafts(native_device, x, (SEARCH, None))


@pytest.mark.parametrize("spec", [NEAREST, SEARCH, RANDOM])
def test_values_beside_each_code_and_each_midpoint(native_device, spec):
    points = torch.cat([E2M1[1:8], (E2M1[:7] + E2M1[1:8]) / 2]).float()
    scales = torch.tensor(SCALES[1:9], dtype=torch.float32).view(-1, 1)
    values = with_neighbours(scales * points, 3).flatten(1)
    # The other elements decode exactly, so that the search keeps this scale.
    others = torch.stack([values, *((scales * code).expand_as(values) for code in (0.5, 1.5, 4, 6, 6, 4))], dim=-1)
    others = others.flatten(0, 1)
    assert_same_drafts(native_device, blocks_of(others[:, 4].clone(), others), (spec, None))


@pytest.mark.parametrize("spec", [NEAREST, SEARCH, RANDOM])
def test_largest_values_beside_each_scale_and_each_midpoint(native_device, spec):
    largest = with_neighbours(6 * torch.arange(64.0, 129, 4), 24).flatten()
    x = blocks_of(largest, torch.rand(len(largest), 15) * largest.unsqueeze(1))
    assert_same_drafts(native_device, x, (spec, None))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("transposed", [False, True])
def test_blocks_of_every_binade(native_device, dtype, transposed):
    """The lines are in order of size, since a huge block takes its neighbours off the tuned path too."""
    x = ((torch.rand(280, 512).double() * 2 - 1) * 2.0 ** torch.arange(-151, 129).double().view(-1, 1)).to(dtype)
    for spec in (SEARCH, RANDOM, ROTATED_NEAREST, ROTATED_RANDOM):
        assert_same_drafts(
            native_device, x[:, :16].t() if transposed else x, (None, spec) if transposed else (spec, None)
        )


@pytest.mark.parametrize("value", [math.nan, -math.inf, 3e38])
def test_one_wild_block_leaves_its_neighbours_and_other_groups_alone(native_device, value):
    x = awkward(48, 256)
    x[20, 133] = value
    for specs in LAYOUT_PAIRS:
        assert_same_drafts(native_device, x, specs, [16, 20, 12])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("splits", "cols"), [([0, 17, 133, 0, 1], 300), ([290, 3], 48), ([1, 32], 5)])
def test_both_layouts_of_ragged_groups_in_a_shard(native_device, dirty_memory, dtype, splits, cols):
    placement = Placement(Axis(48), Axis(32, 32, 96), first_group=5)
    tiles = functools.partial(QuantSpec, block=(16, 16), rounding="unbiased_fast", tensor_scale="pow2")
    for specs in [*LAYOUT_PAIRS, (tiles(), tiles()), (tiles(hadamard=True),) * 2]:
        assert_same_drafts(native_device, awkward(sum(splits), cols, dtype), specs, splits, placement)


@pytest.mark.parametrize("spec", [SEARCH, RANDOM])
def test_narrowing_every_wide_scale(native_device, spec):
    """With every noise, under amaxes that put some below, within and above E4M3's range."""
    wide = torch.arange(2**8, 0xFF00).short().view(-1, 32)

    def run(wide, amax):
        amax = torch.full((1, 1), amax, device=wide.device)
        out = Packed(wide.new_zeros((len(wide), 32 * 8), dtype=torch.uint8), wide.byte(), amax.clone())
        operand = Operand(spec, amax, out, wide_scales=wide)
        get_backend(wide.device).narrow_scales(RowGroups.dense(len(wide)), 32 * 16, operand, None)
        return out[1:3]

    for amax in (0.0, 1e-40, 1.0, 1536.0, 2689.0, 3e38, math.inf):
        with mf.use_backend("reference"):
            expected = run(wide, amax)
        found = run(wide.to(native_device), amax)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
