"""Seeded random shapes, specs and values, and hostile arguments. scripts/sanitize.sh runs these under ASan."""

import copy
import dataclasses
import math
import random
import re

import pytest
import torch
from cases import DTYPES, assert_near, assert_same_bytes, awkward, decode, every_spec

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.moe import MoELayer

SPECS = every_spec()


def random_size(draw):
    return max(0, draw.choice([0, 16, 16, 32, 64, 128]) + draw.choice([-1, 0, 0, 1, draw.randrange(16)]))


def random_matrix(draw, rows, cols, extremes):
    """With any dtype, strides and offset into its storage."""
    x = awkward(rows, cols, seed=draw.randrange(2**31))
    if extremes:
        x = x * 2.0 ** draw.choice([0, 0, -140, -100, -27, 48, 100])
        if x.numel() and draw.random() < 0.2:
            x.view(-1)[draw.randrange(x.numel())] = draw.choice([math.nan, math.inf, -math.inf, 3e38])
    x = x.to(draw.choice(DTYPES))
    shift = draw.randrange(4)
    shifted = torch.cat([x.new_zeros(shift), x.flatten()])[shift:].view(rows, cols)
    return draw.choice([shifted, x.t().contiguous().t(), x.repeat_interleave(2, dim=1)[:, ::2]])


def random_splits(draw, rows):
    cuts = sorted(draw.choice([0, rows, draw.randint(0, rows)]) for _ in range(draw.randrange(5)))
    return [end - start for start, end in zip([0, *cuts], [*cuts, rows], strict=True)]


@pytest.mark.parametrize("seed", range(3))
def test_any_input_gives_the_reference_bytes(native_device, dirty_memory, seed):
    draw = random.Random(seed)
    for _ in range(12):
        x = random_matrix(draw, random_size(draw), random_size(draw), extremes=True)
        options = {"spec": draw.choice(SPECS), "transpose": draw.random() < 0.5, "seed": draw.randrange(2**64)}
        splits = random_splits(draw, len(x))
        with mf.use_backend("reference"):
            expected = [mf.quantize(x, **options), *mf.split_quantize(x, splits, **options)]
        x = x.to(native_device)
        found = [mf.quantize(x, **options), *mf.split_quantize(x, splits, **options)]
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_bytes(ours, theirs, f"{x.shape} {x.dtype} {splits} {options}")


@pytest.mark.parametrize("seed", range(3))
def test_any_product_is_that_of_the_decoded_operands(device, dirty_memory, grouped_tolerance, seed):
    draw = random.Random(seed)
    for _ in range(4):
        (m, n, k), spec = (random_size(draw) for _ in range(3)), draw.choice(SPECS)
        splits = random_splits(draw, m)
        x, dy, w = (random_matrix(draw, *shape, False).to(device) for shape in ((m, k), (m, n), (len(splits) * n, k)))
        a, b = mf.quantize(x, spec), mf.quantize(w, spec)
        assert_near(mf.gemm(a, b), decode(a) @ decode(b).T)
        for a, b, join in (
            (mf.split_quantize(x, splits, spec), mf.split_quantize(w, [n] * len(splits), spec), torch.cat),
            (mf.split_quantize(dy, splits, spec, True), mf.split_quantize(x, splits, spec, True), torch.stack),
        ):
            expected = join([decode(left) @ decode(right).T for left, right in zip(a, b, strict=True)])
            assert_near(mf.grouped_gemm(a, b), expected, grouped_tolerance)


def shrunk(tensor, size):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


def spoilt_tensors(tensor):
    flat = tensor.flatten()
    yield from (
        tensor[1:],
        tensor[..., :-1],
        tensor[:0],
        tensor[None],
        flat[0],
        flat,
        flat.repeat(2),
        tensor.to("meta"),
    )
    yield from (tensor.transpose(0, -1), flat[:1].expand(tensor.shape), shrunk(tensor, 0), shrunk(tensor, 1))
    yield from (
        tensor.float().to(dtype) for dtype in (torch.float64, torch.float16, torch.int16, torch.bool, torch.cfloat)
    )
    yield tensor.float().to_sparse()
    yield torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)
    odd = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    yield odd.view(tensor.shape)
    if tensor.dtype == torch.int64:
        yield from (tensor + 16, -tensor, tensor * 2**58, tensor.flip(-1))


def spoilt(value):
    """What a user might pass instead of `value`, or make of it."""
    yield from (None, "16", -1, 0, 2**70, 1.5, math.nan, [], [2**63, 2**63 + 40], [-1, 41], [1.0, 39.0], object())
    yield torch.ones(2)
    if isinstance(value, torch.Tensor):
        yield from spoilt_tensors(value)
    elif isinstance(value, mf.NVFP4Tensor):
        for name in ("codes", "scales", "tensor_scale"):
            for part in spoilt_tensors(getattr(value, name)):
                yield (changed := copy.copy(value), setattr(changed, name, part))[0]
    elif isinstance(value, mf.GroupedNVFP4Tensor):
        for field, parts in (("packed", value.packed), ("groups", value.groups)):
            for name, part in parts._asdict().items():
                for other in spoilt_tensors(part) if isinstance(part, torch.Tensor) else [0, 4096] * (part is not None):
                    yield dataclasses.replace(value, **{field: parts._replace(**{name: other})})
        for change in ({"width": 4096}, {"transposed": not value.transposed}, {"per_row": True}):
            yield dataclasses.replace(value, **change)


def backward(y):
    return y.is_meta or y.sum().backward()


def public_calls(device):
    x, w, splits = torch.randn(40, 32, device=device), torch.randn(2, 16, 32, device=device), torch.tensor([7, 33])
    q, rows, stack = mf.quantize(x), mf.split_quantize(x, splits), mf.split_quantize(w, [16, 16])
    columns, options = mf.split_quantize(x, splits, transpose=True), {"spec": QuantSpec(), "transpose": False}
    core, layer = mf.nn.LinearCore("layer", "4over6"), MoELayer(32, 16, 2, 1, recipe="nvidia", device=device)
    padded, raw = x.new_ones(96, 32), {"codes": q.codes, "scales": q.scales, "tensor_scale": q.tensor_scale}
    return {
        "quantize": (
            mf.quantize,
            {"x": x, "amax": x.max(dim=0, keepdim=True)[0][0, :1], "group": None, "seed": 0, **options},
        ),
        "split_quantize": (mf.split_quantize, {"x": x, "m_splits": splits, **options}),
        "tensor": (
            lambda dtype, **parts: mf.NVFP4Tensor(**parts).dequantize(dtype),
            {**raw, "shape": None, "hadamard": False, "dtype": torch.float16},
        ),
        "gemm": (mf.gemm, {"a": q, "b": q, "out_dtype": torch.float32}),
        "nvfp4_gemm": (
            mf.nvfp4_gemm,
            {"a": x, "w_packed": q.codes, "w_scale": q.scales, "global_scale": q.tensor_scale},
        ),
        "over rows": (mf.grouped_gemm, {"a": rows, "b": stack}),
        "over float rows": (mf.grouped_gemm, {"a": x, "b": stack, "m_splits": splits}),
        "over contraction": (mf.grouped_gemm, {"a": columns, "b": columns, "accumulate_into": x.new_zeros(2, 32, 32)}),
        "tensor_stats": (mf.tensor_stats, {"x": x, "q": q}),
        "pad": (
            lambda align_size, **rest: mf.nn.RowPadding(2, align_size)(**rest),
            {"x": x, "m_splits": splits, "align_size": 32},
        ),
        "unpad": (mf.nn.RowUnpadding(2), {"padded": padded, "m_splits": splits, "rows": 40}),
        "core": (core, {"x": x, "weight": w, "bias": w[:, :, 0].clone(), "m_splits": splits}),
        "moe": (lambda x: backward(layer(x)), {"x": x}),
    }


@pytest.mark.parametrize("call", public_calls("cpu"))
def test_no_argument_does_worse_than_raise_an_error_that_names_one(device, call):
    function, arguments = public_calls(device)[call]
    function(**arguments)
    names = "|".join([*arguments, "codes", "scales", "tensor_scale"])
    refused, faults = 0, []
    for name, value in arguments.items():
        for index, other in enumerate(spoilt(value)):
            try:
                function(**arguments | {name: other})
            except (ValueError, TypeError) as error:
                refused += 1
                faults += [(name, index, error)] * (not re.search(rf"\b({names})\b", str(error)))
            except Exception as error:
                faults.append((name, index, error))
    assert not faults, "\n".join(f"{name} #{index}: {error!r:.200}" for name, index, error in faults)
    assert refused > 10 * len(arguments) - 10
