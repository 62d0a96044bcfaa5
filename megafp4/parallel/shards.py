"""Where two box-shaped parts of a tensor meet."""

from collections.abc import Sequence

Region = tuple[slice, ...]


def overlap(
    corner: Sequence[int], shape: Sequence[int], other_corner: Sequence[int], other_shape: Sequence[int]
) -> tuple[Region, Region] | None:
    """Return the elements that two boxes share, as an index into each of them, or None if they share none.

    A box is given by its first element's index in the whole tensor, and by its shape.
    """
    own, other = [], []
    for start, size, other_start, other_size in zip(corner, shape, other_corner, other_shape, strict=True):
        low, high = max(start, other_start), min(start + size, other_start + other_size)
        if low >= high:
            return None
        own.append(slice(low - start, high - start))
        other.append(slice(low - other_start, high - other_start))
    return tuple(own), tuple(other)
