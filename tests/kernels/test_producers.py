"""The quantizers that compute their own input: SwiGLU, its gradient, a norm, and rows that arrive in 4 bits."""

import fractions

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, assert_near, awkward

import megafp4 as mf
from megafp4.backends import get_backend
from megafp4.backends.encoding import Target, draft_records, encode
from megafp4.backends.kernels import decode_matrix
from megafp4.backends.reference import ReferenceBackend
from megafp4.backends.reference.producers import fused, silu_and_slope
from megafp4.format import NO_DRAW, Axis, Draw, Layouts, Placement, QuantSpec, RowGroups
from megafp4.format.producers import DraftedRows, Normalized, SwiGLU, SwiGLUGradient

FAST, REFERENCE, CPU = mf.load_recipe("fast"), ReferenceBackend(), torch.device("cpu")
INPUT, GRADIENT = (FAST.input, FAST.input_t), (FAST.gradient, FAST.gradient_t)
UNSHIPPED = QuantSpec("4over6", block=(16, 16), tensor_scale="pow2"), QuantSpec(tensor_scale="pow2")
PLACEMENT = Placement(Axis(48), Axis(16, 32, 64), first_group=3)
# Whole squares, an edge inside a square, and an edge inside a vector. The widest spans several of a CPU's tasks.
# At the last width, a GPU makes both halves of the gradient together.
SIZES = [([70, 0, 3], 64), (None, 24), ([0, 18], 37), (None, 1), ([5], 1096), ([40, 0, 9], 256)]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_same(found, expected):
    found = found.cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    bits = (tensor.masked_fill(tensor.isnan(), 0).contiguous().view(torch.uint8) for tensor in (found, expected))
    assert torch.equal(*bits)


def layouts(backend, x, splits, rows, specs, device):
    align = get_backend(device).group_alignment(device)
    groups = RowGroups.dense(rows) if splits is None else RowGroups.of_sizes(splits, align, x_device(x))
    targets = Layouts(*(spec and Target(spec, key=key) for key, spec in enumerate(specs, 5)))
    made = encode(backend, x, groups, targets, Draw(9), PLACEMENT)
    return [part for layout in (made.rowwise, made.transposed) if layout for part in layout.packed.tensors()[:3]]


def x_device(x):
    return x.device if isinstance(x, torch.Tensor) else x.like[2]


def producers(rows, width, dtype, device):
    """Each with the specs that `fast` quantizes it by."""
    gate_up, upstream = (
        awkward(rows, cols, dtype, seed).clamp(-99, 99) for seed, cols in enumerate((2 * width, width))
    )
    gate, up = gate_up.to(device).chunk(2, dim=1)
    weights, upstream = torch.linspace(-1, 2, rows).to(device), upstream.to(device)
    dots = torch.full((rows, -(-width // 64)), torch.nan, device=device)
    apart = SwiGLU(gate.contiguous(), up.contiguous())
    records = draft_records(REFERENCE, upstream.cpu(), Target(FAST.gradient), Draw(1), 7).to(device)
    arrived = DraftedRows(records, (torch.arange(rows) * 5 % rows).to(device, torch.int32), width)
    return [
        (SwiGLU(gate, up), INPUT),
        (SwiGLU(gate, up, weights), (None, FAST.input_t)),
        (apart, UNSHIPPED),
        (SwiGLUGradient(SwiGLU(gate, up, weights), upstream, range(2 * width), dots), GRADIENT),
        (SwiGLUGradient(apart, upstream, range(width)), GRADIENT),
        (SwiGLUGradient(apart, upstream, range(width, 2 * width)), (FAST.gradient, None)),
        (Normalized(up, gate[0].contiguous(), weights), INPUT),
        (arrived, INPUT),
        (arrived, GRADIENT),
    ]


def test_the_reference_multiplies_and_adds_with_one_rounding():
    # The last two would be rounded the wrong way through float64.
    a, b, c = torch.randn(3, 500)
    a[-2:], b[-2:], c[-2:] = 1 + 2.0**-12, 1 + 2.0**-12, torch.tensor([2.0**-80, -(2.0**-80)])
    for *numbers, result in zip(*(part.tolist() for part in (a, b, c, fused(a, b.double(), c.double()))), strict=True):
        x, y, z = map(fractions.Fraction, numbers)
        neighbours = torch.tensor(result).nextafter(torch.tensor([-9e9, 9e9])).tolist()
        assert all(
            abs(x * y + z - result_) > abs(x * y + z - fractions.Fraction(result))
            for result_ in map(fractions.Fraction, neighbours)
        )


def test_silu_and_its_slope_are_as_accurate_as_float32_allows():
    gate = torch.cat([torch.linspace(-80, 100, 200_001), torch.randn(100_000), torch.logspace(-30, 30, 61)])
    wide = gate.double().requires_grad_()
    expected = F.silu(wide)
    (slope,) = torch.autograd.grad(expected.sum(), wide)
    found, found_slope = silu_and_slope(gate)
    assert ((found - expected).abs() <= (3e-7 + 1.5e-8 * gate.clamp(max=0).abs()) * expected.abs()).all()
    assert (found_slope - slope).abs().max() < 2e-6
    assert silu_and_slope(torch.tensor([-81, -3e38, -torch.inf]))[0].abs().max() < 1e-32


def test_in_bfloat16_the_activation_is_pytorchs():
    gate = every_value(torch.bfloat16)
    gate = gate[(gate >= -80) | gate.isnan()].view(-1, 1)
    up = torch.randn(gate.shape).bfloat16()
    assert_same(REFERENCE.produce(SwiGLU(gate, up)), F.silu(gate) * up)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_gate_gives_the_references_floats(native_device, dtype):
    gate = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype).view(-1, 256)
    gate = gate * (1 + torch.rand(gate.shape) / 128) if dtype == torch.float32 else gate
    up, upstream = torch.randn(2, *gate.shape).to(dtype)
    for make in (lambda g, u, _: SwiGLU(g, u), lambda g, u, d: SwiGLUGradient(SwiGLU(g, u), d, range(512))):
        found = get_backend(native_device).produce(make(*(part.to(native_device) for part in (gate, up, upstream))))
        assert_same(found, REFERENCE.produce(make(gate, up, upstream)))


def test_the_gradient_is_autograds(device):
    gate, up, upstream = (3 * torch.randn(3, 20, 70)).double()
    inputs = [tensor.requires_grad_() for tensor in (gate, up, torch.rand(20).double())]
    d_gate, d_up, d_weights = torch.autograd.grad(F.silu(gate) * up * inputs[2][:, None], inputs, upstream)
    *activation, upstream = (tensor.detach().float().to(device) for tensor in (*inputs, upstream))
    dots = torch.empty(20, 2, device=device)
    found = get_backend(device).produce(SwiGLUGradient(SwiGLU(*activation), upstream, range(140), dots))
    assert_near(found, torch.cat([d_gate, d_up], dim=1).float(), 1e-6)
    assert_near(dots.sum(dim=1), d_weights.float(), 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_producer_gives_the_references_bytes(native_device, dirty_memory, dtype):
    backend = get_backend(native_device)
    for splits, width in SIZES if dtype == torch.bfloat16 else SIZES[2:4] + SIZES[4:5] * (dtype == torch.float32):
        rows = 19 if splits is None else sum(splits)
        pairs = zip(producers(rows, width, dtype, native_device), producers(rows, width, dtype, CPU), strict=True)
        for (ours, specs), (theirs, _) in pairs:
            found = layouts(backend, ours, splits, rows, specs, native_device)
            expected = layouts(REFERENCE, theirs, splits, rows, specs, native_device)
            for parts in zip(found, expected, strict=True):
                assert_same(*parts)
            dots = ours.row_dots.clone() if getattr(ours, "row_dots", None) is not None else None
            assert_same(backend.produce(ours), REFERENCE.produce(theirs))
            if dots is not None:
                assert torch.equal(dots, ours.row_dots), "or collecting statistics would change the router's gradient"
                assert_near(dots, theirs.row_dots)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_is_pytorchs(device, dtype):
    x, gain = torch.randn(20, 72).to(dtype), torch.randn(72).to(dtype)
    factors = (x.float().square().mean(1) + 1e-5).rsqrt()
    found = get_backend(device).produce(Normalized(*(each.to(device) for each in (x, gain, factors))))
    assert_same(found, F.rms_norm(x, (72,), gain, 1e-5))


def test_a_gate_that_is_not_finite_spoils_only_its_own_group(device):
    for bad in (torch.nan, torch.inf):
        gate, up = torch.randn(2, 20, 64, device=device).bfloat16()
        gate[3, 5] = bad
        parts = layouts(get_backend(device), SwiGLU(gate, up), [10, 10], 20, INPUT, device)
        assert [scale.isnan().flatten().tolist() for scale in parts[2::3]] == [[True, False]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_quantized_before_they_are_sorted_get_the_bytes_of_rows_quantized_after(device, dirty_memory, dtype):
    backend, splits = get_backend(device), [0, 21, 0, 39]
    tokens = (torch.randn(30, 40) * torch.logspace(-6, 2, 30)[:, None]).to(device, dtype)
    order = (torch.randperm(60) // 2).to(device, torch.int32)
    records = draft_records(backend, tokens, Target(FAST.input), NO_DRAW, 0)
    groups = RowGroups.of_sizes(splits, backend.group_alignment(device), device)
    # These two layouts would share an amax, if both were made from the floats.
    targets = Layouts(Target(FAST.input), Target(FAST.input))
    early, late = (encode(backend, x, groups, targets) for x in (DraftedRows(records, order, 40), tokens[order]))
    assert torch.equal(early.amax, late.amax)
    assert torch.equal(early.rowwise.packed.tensor_scale, late.rowwise.packed.tensor_scale)
    assert torch.equal(decode_matrix(backend, early), decode_matrix(backend, late))


def test_a_tokens_noise_follows_its_number_among_all_tokens(device):
    backend, target, tokens = get_backend(device), Target(FAST.gradient, key=3), torch.randn(50, 32, device=device)
    whole = draft_records(backend, tokens, target, Draw(4), 0)
    assert torch.equal(draft_records(backend, tokens[23:], target, Draw(4), 23), whole[23:])
    assert not torch.equal(draft_records(backend, tokens[23:], target, Draw(4), 0), whole[23:])
    assert draft_records(backend, tokens[:0], target, Draw(4), 0).shape == (0, whole.shape[1])
