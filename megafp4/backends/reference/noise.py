"""Rounding noise: Philox4x32-7, counted by an element's place in the unsharded tensor."""

import torch

_WORD = 0xFFFFFFFF


def _multiply_wide(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    # The product wraps around in int64, which keeps all 64 bits.
    product = word * factor
    return product >> 32 & _WORD, product & _WORD


def philox(counter: list[torch.Tensor], key: int | torch.Tensor) -> list[torch.Tensor]:
    """Four 32-bit words from four, each held in an int64 tensor."""
    key_low, key_high = key & _WORD, key >> 32 & _WORD
    for _ in range(7):
        high0, low0 = _multiply_wide(counter[0], 0xD2511F53)
        high2, low2 = _multiply_wide(counter[2], 0xCD9E8D57)
        counter = [high2 ^ counter[1] ^ key_low, low2, high0 ^ counter[3] ^ key_high, low0]
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return counter


def dither(key: int | torch.Tensor, group: int, rows: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
    """Uniform noise on (-1/2, 1/2) for a matrix blocked along its columns, from their unsharded indices."""
    row, octet = torch.meshgrid(rows, cols[::8] // 8, indexing="ij")
    words = torch.stack(philox([octet, row, torch.full_like(row, group), torch.zeros_like(row)], key), dim=-1)
    halves = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(1)
    return (halves.float() + 0.5) / 65536 - 0.5
