import functools
import math

import pytest
import torch
import torch.nn.functional as F
from both_layouts import packed_pair
from cases import DTYPES, assert_near, assert_same_bytes, awkward, block, decode, every_spec

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.format import Axis, Placement, RowGroups
from megafp4.ops.groups import row_groups

SHAPES = [(1, 16), (3, 48), (17, 80), (130, 33), (35, 272), (16, 7), (21, 128)]
MAIN_SPECS = [
    QuantSpec(),
    QuantSpec("4over6"),
    QuantSpec("4over6", fast_math=True),
    QuantSpec("search"),
    QuantSpec("4over6", block=(16, 16)),
    QuantSpec(hadamard=True),
    QuantSpec(rounding="stochastic"),
    QuantSpec("4over6", rounding="unbiased", hadamard=True),
    QuantSpec(tensor_scale="row"),
    QuantSpec(tensor_scale="none"),
    QuantSpec("search4", "integer_mse", tensor_scale="pow2"),
    QuantSpec(rounding="unbiased_fast", tensor_scale="pow2"),
    QuantSpec(rounding="unbiased_fast", hadamard=True, tensor_scale="pow2"),
    QuantSpec(hadamard=True, tensor_scale="pow2"),
]


def on_reference(function, *args, **kwargs):
    with mf.use_backend("reference"):
        return function(*args, **kwargs)


@functools.cache
def reference_cases(transpose):
    cases = []
    for index, spec in enumerate(every_spec()):
        x = awkward(*SHAPES[index // 3 % len(SHAPES)], DTYPES[index % 3], seed=index)
        cases.append((x, spec, index, on_reference(mf.quantize, x, spec, transpose, seed=index)))
    return cases


@pytest.mark.parametrize("transpose", [False, True])
def test_every_spec_gives_the_reference_bytes(native_device, dirty_memory, transpose):
    for x, spec, seed, expected in reference_cases(transpose):
        assert_same_bytes(mf.quantize(x.to(native_device), spec, transpose, seed=seed), expected, f"{spec} {x.dtype}")


@pytest.mark.parametrize("dtype", [DTYPES[1], *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in DTYPES[::2])])
@pytest.mark.sanitized
def test_tensors_that_span_several_tasks(native_device, dirty_memory, dtype):
    for x in (awkward(20, 4200, dtype), awkward(270, 384, dtype)):
        for spec in MAIN_SPECS:
            for transpose in (False, True):
                expected = on_reference(mf.quantize, x, spec, transpose)
                assert_same_bytes(mf.quantize(x.to(native_device), spec, transpose), expected, str(spec))


@pytest.mark.parametrize("scale", [1e-44, 1e-38, 1e-30, 1e20, 1e36])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_extreme_magnitudes_give_the_reference_bytes(native_device, scale, dtype):
    x = (awkward(32, 64) * scale).to(dtype)
    for spec in [*MAIN_SPECS, QuantSpec("4over6", error="mae")]:
        assert_same_bytes(mf.quantize(x.to(native_device), spec), on_reference(mf.quantize, x, spec), str(spec))


def test_both_layouts_of_a_shard_in_one_pass(native_device, dirty_memory):
    placement = Placement(Axis(48), Axis(32, 32, 96), first_group=5)
    pairs = [(spec, MAIN_SPECS[-index]) for index, spec in enumerate(MAIN_SPECS)]
    pairs.append((QuantSpec(block=(16, 16), rounding="stochastic"),) * 2)

    def run(x, splits, specs):
        groups = row_groups(splits, len(x), 128, x.device) if splits else RowGroups.dense(len(x))
        draw = torch.tensor(-77, device=x.device)
        return packed_pair(x, groups, specs, draw, placement)

    x = awkward(150, 64, torch.bfloat16)
    for specs in pairs:
        for splits in (None, [0, 17, 133, 0]):
            found, expected = run(x.to(native_device), splits, specs), on_reference(run, x, splits, specs)
            for ours, theirs in zip((*found[0][:3], *found[1][:3]), (*expected[0][:3], *expected[1][:3]), strict=True):
                assert torch.equal(ours.cpu(), theirs), specs


def test_packing(device):
    q = mf.quantize(block(0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6).to(device), QuantSpec())
    assert bytes(q.codes[0].tolist()).hex(" ") == "10 32 54 76 90 ba dc fe"
    assert q.scales.dtype == torch.float8_e4m3fn
    assert q.scales.view(torch.uint8).item() == 0x7E
    assert q.tensor_scale.item() == pytest.approx(1 / 448)


def test_ties_go_to_the_even_code(device):
    q = mf.quantize(block(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5).to(device), QuantSpec())
    assert_near(q.dequantize(), block(6, 0, 1, 1, 2, 2, 4, 4), 1e-6)


@pytest.mark.parametrize("rows", [[0, 0], [1e-38, 0], [1e-3, 0]])
def test_the_low_end_of_the_range_stays_finite(device, rows):
    x = torch.tensor(rows, dtype=torch.float32).unsqueeze(1).expand(2, 16).to(device)
    for spec in MAIN_SPECS:
        q = mf.quantize(x, spec)
        assert q.scales.float().isfinite().all() and q.tensor_scale.isfinite().all()
        assert q.dequantize().isfinite().all() and not q.dequantize()[1].any()


def test_a_block_far_below_the_amax_decodes_to_zero(device):
    q = mf.quantize(torch.tensor([[1e6] * 16, [1.0] * 16], device=device), QuantSpec())
    assert q.scales[1].float().item() == 0
    assert not q.dequantize()[1].any()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_input_shows(device, value, dtype):
    x = awkward(20, 64, dtype)
    x[17, 21] = value
    for spec in MAIN_SPECS:
        for transpose in (False, True):
            q = mf.quantize(x.to(device), spec, transpose)
            assert not q.dequantize()[(21, 17) if transpose else (17, 21)].isfinite(), spec
            assert_same_bytes(q, on_reference(mf.quantize, x, spec, transpose), str(spec))
    assert not mf.quantize(x.to(device), QuantSpec(), amax=6.0).dequantize()[17, 21].isfinite()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_scale_with_every_code_decodes_exactly(device, dtype):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(256, 1)
    q = mf.NVFP4Tensor(codes, torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).view(256, 1), 0.3)
    expected = decode(q).float().to(dtype)
    torch.testing.assert_close(q.to(device).dequantize(dtype).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 48), (17, 40), (130, 5), (0, 32), (4, 0)])
def test_any_size_equals_pad_compute_slice(device, dirty_memory, shape):
    x = awkward(*shape).to(device)
    padded = F.pad(x, (0, -shape[1] % 16, 0, -shape[0] % 16))
    for spec in MAIN_SPECS:
        assert torch.equal(
            mf.quantize(x, spec).dequantize(), mf.quantize(padded, spec).dequantize()[: shape[0], : shape[1]]
        )
        expected = mf.quantize(padded, spec, True).dequantize()[: shape[1], : shape[0]]
        assert torch.equal(mf.quantize(x, spec, True).dequantize(), expected)


def test_any_rank_and_stride(device):
    x = awkward(24, 97).to(device)[:, 1::2].unflatten(0, (4, 6))
    for spec in (QuantSpec(), QuantSpec(tensor_scale="row")):
        q = mf.quantize(x, spec)
        assert (q.shape, q.codes.shape, q.scales.shape) == ((4, 6, 48), (4, 6, 24), (4, 6, 3))
        assert torch.equal(q.dequantize().flatten(0, 1), mf.quantize(x.reshape(24, 48).clone(), spec).dequantize())
    assert mf.quantize(x[0, 0], QuantSpec()).dequantize().shape == (48,)
    unaligned = awkward(1, 257, torch.bfloat16).to(device)[0, 1:].view(4, 64)
    assert_same_bytes(mf.quantize(unaligned, QuantSpec()), mf.quantize(unaligned.clone(), QuantSpec()))


def test_transposing_equals_quantizing_the_transpose(device):
    x = awkward(48, 80, torch.bfloat16).to(device)
    for spec in MAIN_SPECS:
        if not spec.tiled:
            assert_same_bytes(mf.quantize(x, spec, True, seed=3), mf.quantize(x.t(), spec, seed=3), str(spec))


@pytest.mark.parametrize("options", [{}, {"scale_rule": "4over6"}, {"rounding": "stochastic"}])
def test_tiles_decode_alike_in_both_layouts(device, options):
    x, spec = awkward(40, 72).to(device), QuantSpec(block=(16, 16), **options)
    assert torch.equal(mf.quantize(x, spec).dequantize().t(), mf.quantize(x, spec, True).dequantize())


def test_a_given_amax_replaces_the_measured_one(device):
    q = mf.quantize(torch.ones(1, 16, device=device), QuantSpec(), amax=6.0)
    assert q.scales.float().item() == 72
    assert q.dequantize()[0, 0].item() == pytest.approx(0.9643, abs=1e-4)


def test_row_scaling_ignores_the_batch(device):
    x, spec = awkward(9, 64).to(device), QuantSpec("4over6", tensor_scale="row")
    assert torch.equal(mf.quantize(x, spec).dequantize()[4:5], mf.quantize(x[4:5], spec).dequantize())


@pytest.mark.parametrize(
    ("options", "mse"),
    [
        ({}, 9.06e-3),
        ({"scale_rule": "4over6"}, 7.57e-3),
        ({"scale_rule": "search"}, 6.61e-3),
        ({"rounding": "stochastic"}, 18.9e-3),
    ],
)
def test_error_on_gaussian_data(device, options, mse):
    x = torch.randn(1024, 1024)
    decoded = mf.quantize(x.to(device), QuantSpec(**options)).dequantize().cpu()
    assert (decoded - x).square().mean().item() == pytest.approx(mse, rel=0.01)


@pytest.mark.parametrize("rounding", ["stochastic", "unbiased"])
def test_random_rounding_keeps_the_mean(device, rounding):
    row = block(6, 0.25, -0.1, 1.3, -2.2, 3.9, 4.6, 0, 0.25, 0.25)
    x, spec = row.repeat(4096, 1).to(device), QuantSpec(rounding=rounding)
    decoded = mf.quantize(x, spec).dequantize().cpu()
    assert ((decoded.mean(0) - row[0]).abs() <= 4 * decoded.std(0) / 64 + 1e-6).all()
    assert decoded[:, 1].unique().tolist() == pytest.approx([0, 0.5])
    assert torch.corrcoef(decoded[:, [1, 8, 9]].t()).fill_diagonal_(0).abs().max() < 0.06
    assert not torch.equal(mf.quantize(x, spec, seed=1).dequantize().cpu(), decoded)
