"""The noise for random rounding: Philox4x32-7, with an element's place in the unsharded tensor as its counter."""

import functools
from typing import NamedTuple

import torch

from megafp4.backends.reference.power_of_two import NOISE_BITS
from megafp4.format import BLOCK, QuantSpec

_WORD = 0xFFFFFFFF


class Noise(NamedTuple):
    """The uniform random integers with which one matrix is rounded.

    Attributes:
        elements: One for each element, [rows, blocks, 16], of 16 bits, or of 9 under "unbiased_fast".
        scales: One for each block's wide scale, [rows, blocks, 1], of `NOISE_BITS` bits.
    """

    elements: torch.Tensor
    scales: torch.Tensor


def _multiply_wide(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    # The product wraps around in int64, which keeps all 64 bits.
    product = word * factor
    return product >> 32 & _WORD, product & _WORD


def philox(counter: list[torch.Tensor], key: int | torch.Tensor) -> list[torch.Tensor]:
    """Return the four random 32-bit words that Philox4x32-7 makes of the four words `counter` and the 64-bit `key`.

    Each word is held in an int64 tensor, and all have the same shape.
    """
    key_low, key_high = key & _WORD, key >> 32 & _WORD
    for _ in range(7):
        high0, low0 = _multiply_wide(counter[0], 0xD2511F53)
        high2, low2 = _multiply_wide(counter[2], 0xCD9E8D57)
        counter = [high2 ^ counter[1] ^ key_low, low2, high0 ^ counter[3] ^ key_high, low0]
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return counter


def _words(key: int | torch.Tensor, group: int, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Return four random words for each pair of an index in `rows` and one in `draws`, as [rows, draws, 4]."""
    row, draw = torch.meshgrid(rows, draws, indexing="ij")
    return torch.stack(philox([draw, row, torch.full_like(row, group), torch.zeros_like(row)], key), dim=-1)


def draw_noise(spec: QuantSpec, key: int | torch.Tensor, group: int, rows: torch.Tensor, cols: torch.Tensor) -> Noise:
    """Return the noise with which `spec` rounds one matrix, whose blocks run along its rows.

    `key` selects the stream of random numbers, and `group` is the matrix's number among all experts. `rows` and `cols`
    hold the index that each of its rows and columns has in the unsharded matrix.
    """
    if spec.rounding == "unbiased_fast":
        # One draw for a block. The four 9-bit windows of a word overlap in two bits, and each is uniform by itself.
        words = first_words = _words(key, group, rows, cols[::BLOCK] // BLOCK)
        elements = torch.stack([words >> shift & 0x1FF for shift in (0, 16, 7, 23)], dim=-1)
    else:
        words = _words(key, group, rows, cols[::8] // 8)
        elements, first_words = torch.stack([words & 0xFFFF, words >> 16], dim=-1), words[:, ::2]
    # The exclusive or of four words is independent of each of them, and so of each element's noise.
    blocks = functools.reduce(torch.bitwise_xor, first_words.unbind(-1)) % 2**NOISE_BITS
    if spec.tiled:
        blocks = blocks[::BLOCK].repeat_interleave(BLOCK, dim=0)
    return Noise(elements.view(len(rows), -1, BLOCK), blocks.unsqueeze(-1))
