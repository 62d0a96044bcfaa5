"""The reference backend against implementations that share no code with it."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import assert_near, code_values

import megafp4 as mf
from megafp4.backends.reference.blocks import rotate
from megafp4.backends.reference.noise import philox
from megafp4.format import minifloat


def around_every_bfloat16(limit):
    values = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16).float()
    values = torch.cat([values, values.nextafter(torch.tensor(0.0)), values.nextafter(torch.tensor(torch.inf))])
    return values[values <= limit]


def test_e2m1_against_ml_dtypes():
    values = around_every_bfloat16(100)
    codes = minifloat.e2m1_code(minifloat.e2m1_round(values), values.signbit())
    assert np.array_equal(codes.numpy(), values.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def test_e4m3_against_ml_dtypes():
    values = around_every_bfloat16(1e4)
    expected = values.numpy().clip(max=448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert np.array_equal(minifloat.e4m3_byte(values).numpy(), expected)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, 0, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        ([0xFFFFFFFF] * 4, -1, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0A4093822,
            [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
        ),
    ],
)
def test_philox_against_the_known_answers_of_random123(counter, key, expected):
    assert [word.item() for word in philox([torch.tensor(word) for word in counter], key)] == expected


def test_the_rotation_against_sylvesters_matrix():
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(4):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), matrix)
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])
    x = torch.randn(9, 16)
    assert_near(rotate(x), (x * signs).double() @ matrix / 4, 1e-6)


def test_the_max_rule_against_torchao():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    x = torch.randn(128, 256)
    scales, codes = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    q = mf.quantize(x, mf.QuantSpec())
    # torchao orders its float32 operations differently, which may move a value that sits on a tie.
    assert (q.scales.view(torch.uint8) != scales.view(torch.uint8)).float().mean() < 1e-3
    assert (code_values(q.codes) != code_values(codes.view(torch.uint8))).float().mean() < 1e-3
