"""NVFP4's two small floating-point types, in plain PyTorch.

E2M1, with 2 exponent bits and 1 mantissa bit, is the 4-bit type of the elements. Its bit pattern is called a code. E4M3
is the 8-bit type of the block scales. All functions but the packing ones work element by element, on any shape.
"""

import torch

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E2M1_SIGN = 8
E4M3_MAX = 448.0
E4M3_MAX_BYTE = 0x7E
E4M3_NAN_BYTE = 0x7F


def e2m1_step(magnitude: torch.Tensor) -> torch.Tensor:
    """Return the distance between the two E2M1 values on either side of each `magnitude`."""
    return torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0)).to(magnitude.dtype)


def e2m1_round(magnitude: torch.Tensor, dither: torch.Tensor | None = None) -> torch.Tensor:
    """Return the E2M1 value nearest to each `magnitude`, at most 6. A tie goes to the even code.

    `dither`, measured in steps between neighbouring values, is added first. Uniform in ±0.5, it makes rounding random.
    """
    magnitude = magnitude.clamp(max=E2M1_MAX)
    step = e2m1_step(magnitude)
    if dither is not None:
        magnitude = magnitude + dither * step
    return torch.round(magnitude / step) * step


def e2m1_code(rounded_magnitude: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    """Return the uint8 code of each `rounded_magnitude`, an E2M1 value, with the sign bit set where `negative`."""
    code = torch.bucketize(rounded_magnitude.contiguous(), rounded_magnitude.new_tensor(E2M1_MAGNITUDES))
    return (code + E2M1_SIGN * negative).to(torch.uint8)


def e2m1_value(code: torch.Tensor) -> torch.Tensor:
    """Return the signed float32 value of each unpacked `code`."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=code.device)
    return torch.cat([magnitudes, -magnitudes])[code.long()]


def e4m3_byte(value: torch.Tensor) -> torch.Tensor:
    """Return the uint8 bits of the E4M3 number nearest to each non-negative `value`, at most 448."""
    # PyTorch versions disagree on what lies beyond 448, so clamp first.
    return value.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def e4m3_value(byte: torch.Tensor) -> torch.Tensor:
    """Return the float32 value of each E4M3 `byte`."""
    return byte.view(torch.float8_e4m3fn).float()


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """Pack uint8 `codes`, [..., n], two to a byte, into [..., n / 2]. The first of each pair takes the low 4 bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_codes(packed: torch.Tensor) -> torch.Tensor:
    """Split the bytes `packed`, [..., n], into one uint8 for each code, [..., 2 * n]."""
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
