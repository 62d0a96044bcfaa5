"""Inputs, specs and independent decoding, shared by the tests and the benchmarks."""

import itertools

import torch

from megafp4 import QuantSpec

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def every_spec():
    rules = [{"rounding": rounding} for rounding in ("nearest", "stochastic", "unbiased")]
    for rule in ("4over6", "search"):
        rules.append({"scale_rule": rule, "rounding": "unbiased"})
        rules += [
            {"scale_rule": rule, "error": error, "fast_math": fast}
            for error in ("mse", "mae")
            for fast in (False, True)
        ]
    layouts = [((1, 16), "tensor"), ((1, 16), "row"), ((1, 16), "none"), ((16, 16), "tensor"), ((16, 16), "none")]
    specs = [
        QuantSpec(**rule, block=block, tensor_scale=scaling, hadamard=hadamard, scale_ceiling=ceiling)
        for rule, (block, scaling), hadamard, ceiling in itertools.product(rules, layouts, (False, True), (256, 448))
    ]
    # The values that `fast` uses combine with all others. These take the rotation in turns, to keep the list short.
    cheap = [{"scale_rule": rule, "error": "integer_mse"} for rule in ("4over6", "search", "search4")]
    cheap += [{"scale_rule": rule, "rounding": "unbiased_fast"} for rule in ("max", "search4")]
    cheap += [{"scale_rule": "search4"}, {"scale_rule": "search4", "rounding": "unbiased"}]
    powers = [((1, 16), "pow2"), ((16, 16), "pow2")]
    pairs = [*itertools.product(cheap, layouts), *itertools.product(cheap + rules, powers + powers[:1])]
    return specs + [
        QuantSpec(**rule, block=block, tensor_scale=scaling, hadamard=index % 4 == 0)
        for index, (rule, (block, scaling)) in enumerate(pairs)
    ]


def awkward(rows, cols, dtype=torch.float32, seed=0):
    """Heavy tails, rows of very different size, exact ties and zeros of both signs."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, cols, generator=generator) * torch.randn(rows, cols, generator=generator).exp()
    x = x * 2.0 ** torch.randint(-12, 3, (rows, 1), generator=generator)
    kind = torch.randint(0, 8, (rows, cols), generator=generator)
    return torch.where(kind == 0, x * 0, torch.where(kind == 1, (x * 4).round() / 4, x)).to(dtype)


def block(*values):
    return torch.tensor([[*values, *[0.0] * (16 - len(values))]], dtype=torch.float32)


def code_values(codes):
    codes = codes.cpu().long()
    return E2M1[torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)]


def decode(q):
    """float64 values on the CPU, padding included, without the library's help."""
    values = code_values(q.codes) * q.scales.cpu().double().repeat_interleave(16, dim=-1)
    scale = q.tensor_scale.cpu().double()
    return values * (scale.reshape(()) if scale.numel() == 1 else scale.reshape(*values.shape[:-1], 1))


def assert_same_bytes(found, expected, note=""):
    assert found.shape == expected.shape, note
    assert torch.equal(found.scales.view(torch.uint8).cpu(), expected.scales.view(torch.uint8).cpu()), f"scales {note}"
    assert torch.equal(found.codes.cpu(), expected.codes.cpu()), f"codes {note}"
    torch.testing.assert_close(found.tensor_scale.cpu(), expected.tensor_scale.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_near(found, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected magnitude."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)
