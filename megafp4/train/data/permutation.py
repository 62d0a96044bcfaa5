"""A shuffle that is computed for each index, and so needs no table."""

import hashlib

import numpy as np

_ROUNDS = 8


def permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Return where `indices`, of shape [n], go under the permutation of range(`size`) that `key` chooses.

    A Feistel network permutes the next power of four, and is applied again to results of `size` or more. It uses no
    library's generator, so a run resumes in the same order under any version of them.
    """
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), dtype="<u8")
    half_bits = ((size - 1).bit_length() + 1) // 2
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    values = indices.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> shift, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & mask)
        values[pending] = (left << shift) | right
        pending = values >= size
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """Scramble the bits of each uint64 in `values` with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
