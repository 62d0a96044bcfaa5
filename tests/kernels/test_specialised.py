"""The CUDA kernels that are specialised for the shipped recipes, and the forms that only the CUDA kernels write."""

import pytest
import torch
from both_layouts import start
from cases import awkward, code_values

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.backends import get_backend
from megafp4.backends.cuda.trials import SPECIALISED
from megafp4.backends.encoding import measure
from megafp4.backends.kernels import decode_layout
from megafp4.format import Axis, Form, Placement, RowGroups
from megafp4.machine.shipped import config_dir
from megafp4.ops.groups import gemm_alignment, row_groups

GENERAL = [(QuantSpec(block=(16, 16), tensor_scale="pow2"),) * 2, (QuantSpec(hadamard=True), QuantSpec("search4"))]


def groups_of(x, splits, align):
    return row_groups(splits, len(x), align, x.device) if splits else RowGroups.dense(len(x))


def encode(x, specs, splits, align, form=Form.PACKED):
    placement, draw = Placement(Axis(48, 16, 80), Axis(32, 32, 96), first_group=5), torch.tensor(-77, device=x.device)
    groups = groups_of(x, splits, align)
    return start(x, groups, specs, draw, placement, form).finish()


def pair(operand):
    return operand.rowwise, operand.transposed


def on_reference(*args):
    with mf.use_backend("reference"):
        return [layout and layout.packed for layout in pair(encode(*args))]


def assert_same(found, expected, note):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False, msg=str(note))


def shipped_pairs():
    recipes = [mf.load_recipe(path) for path in (config_dir() / "recipe").glob("*.yaml")]
    pairs = {(getattr(r, role), getattr(r, f"{role}_t")) for r in recipes for role in ("input", "weight", "gradient")}
    return pairs - {(None, None)}


def test_the_self_check_has_every_shipped_pair():
    pairs = shipped_pairs()
    assert len(pairs) > 12
    assert {pair for pair in pairs if pair[1]} <= set(SPECIALISED)
    assert {rowwise for rowwise, _ in pairs} <= {rowwise for rowwise, _ in SPECIALISED}


@pytest.mark.emulator
@pytest.mark.parametrize("splits", [None, [5, 0, 27]])
def test_the_shipped_recipes_take_the_specialised_kernels(splits):
    x = awkward(32, 40, torch.bfloat16)

    def kernels(backend, x, specs):
        groups, emulator = groups_of(x, splits, 64), get_backend(x.device, backend)._extension
        encoding = start(x, groups, specs, backend=backend)
        first = emulator.last_launch()
        if encoding.encoder.drafted:
            measure(encoding.encoder.backend, x, groups, specs[0] or specs[1], transposed=specs[0] is None)
            return emulator.last_launch(), first
        encoding.finish()
        return first, emulator.last_launch()

    for rowwise, transposed in shipped_pairs():
        for specs in {(rowwise, transposed), (rowwise, None), (None, transposed)} - {(None, None)}:
            assert kernels("cuda_emulated", x, specs) == ("amax_squares", "encode_squares"), specs
    assert kernels("cuda_emulated:safe", x, SPECIALISED[0]) == ("amax", "encode")
    assert kernels("cuda_emulated", x.float(), SPECIALISED[0]) == ("amax", "encode")
    assert kernels("cuda_emulated", x, GENERAL[0])[1] == "encode"


@pytest.mark.parametrize(("rows", "cols", "splits"), [(70, 264, None), (150, 72, [0, 17, 133, 0])])
def test_each_gives_the_reference_bytes(cuda_device, dirty_memory, rows, cols, splits):
    align = gemm_alignment(cuda_device)
    for index, specs in enumerate(SPECIALISED):
        x = awkward(rows, cols, torch.bfloat16, seed=index)
        found, expected = encode(x.to(cuda_device), specs, splits, align), on_reference(x, specs, splits, align)
        for ours, theirs in zip((each.packed for each in pair(found) if each), filter(None, expected), strict=True):
            assert_same(ours[:3], theirs[:3], specs)
            if ours.swizzled is not None and not splits:
                assert_same(
                    ours.swizzled, get_backend(cuda_device).swizzled_scales(ours._replace(swizzled=None)), specs
                )


@pytest.mark.parametrize("amax", [1e-3, 1e30])
def test_each_keeps_to_an_amax_far_from_its_own(cuda_device, amax):
    """Sizes then go far beyond 6, where the kernels leave the clamping to the conversion, or scales become 0."""
    x = awkward(16, 64, torch.bfloat16)
    x[3, 5] = 3e38
    for spec in {spec for pair in SPECIALISED for spec in pair if spec}:
        found = mf.quantize(x.to(cuda_device), spec, spec.hadamard, amax=amax)
        with mf.use_backend("reference"):
            expected = mf.quantize(x, spec, spec.hadamard, amax=amax)
        assert_same(found.packed()[:3], expected.packed()[:3], spec)


def expected_values(packed, groups, transposed, scaled):
    values = code_values(packed.codes) * packed.scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, dim=1)
    parts = []
    for group, (plain, padded) in enumerate(groups.extents()):
        own = values[:, padded] if transposed else values[padded][: plain.stop - plain.start]
        parts.append((values if groups.offsets is None else own) * (packed.tensor_scale[group] if scaled else 1))
    return torch.cat(parts, dim=int(transposed))


@pytest.mark.parametrize("splits", [None, [17, 0, 53]])
@pytest.mark.parametrize("poisoned", [False, True])
def test_values_are_exactly_the_decoded_bytes(cuda_device, dirty_memory, splits, poisoned):
    if not get_backend(cuda_device).paths(cuda_device).writes_values:
        pytest.skip("this GPU multiplies 4-bit operands as they are")
    x, align = awkward(70, 40, torch.bfloat16), gemm_alignment(cuda_device)
    x[::3] *= 2.0**-9  # so that narrowing rounds many scales again
    if poisoned:
        x[20, 9] = torch.inf
    groups = groups_of(x, splits, align)
    for specs in [*SPECIALISED[:6], *GENERAL]:
        alone, both = (encode(x.to(cuda_device), specs, splits, align, form) for form in list(Form)[2:])
        for layout, packed in enumerate(on_reference(x, specs, splits, align)):
            scaled = specs[layout].power_of_two
            expected = expected_values(packed, groups, layout == 1, scaled)
            decoded = decode_layout(get_backend(cuda_device), both, layout == 1, torch.bfloat16, scaled)
            for values in (pair(alone)[layout].values, pair(both)[layout].values, decoded):
                assert_same(values.double(), expected, specs)
            assert len(pair(alone)[layout].packed.codes) == 0
            assert_same(pair(both)[layout].packed[:3], packed[:3], specs)


def test_compact_codes_are_the_padded_ones_without_the_padding(cuda_device, dirty_memory):
    x, splits, align = awkward(3 * 72, 40, torch.bfloat16), [72] * 3, gemm_alignment(cuda_device)
    for specs in [SPECIALISED[1], SPECIALISED[4], *GENERAL]:
        compact = encode(x.to(cuda_device), specs, splits, align, Form.COMPACT)
        for layout, padded in enumerate(on_reference(x, specs, splits, align)):
            found, expected = (each.stacked(3, 72, layout == 1) for each in (pair(compact)[layout].packed, padded))
            assert found.codes.is_contiguous() and not expected.codes.is_contiguous()
            assert_same(found[:3], expected[:3], specs)
