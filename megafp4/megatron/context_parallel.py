"""Context parallelism as an all-to-all: ranks trade their share of the tokens for a share of the heads.

Each rank then runs an ordinary attention kernel over whole sequences. Megatron cuts a sequence into 2 × ranks chunks,
and gives rank r the r-th from the start and the r-th from the end. This is its "zigzag" order.
"""

import functools
import math
from collections.abc import Sequence

import torch

from megafp4.parallel import Group, all_gather_rows, all_to_all, rank_in, size_of


def zigzag_order(spans: tuple[int, ...], ranks: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's place in the sequence, listed rank after rank, and the inverse of that permutation.

    `spans` are the lengths of the parts that are cut separately: the whole sequence, or each packed document.
    """
    if uneven := [span for span in spans if span % (2 * ranks)]:
        raise ValueError(
            f"context_parallel_size={ranks} needs sequence lengths that are multiples of {2 * ranks}, got {uneven[0]}"
        )
    return (_zigzag if torch.compiler.is_compiling() else _remembered_zigzag)(spans, ranks, device)


def _zigzag(spans: tuple[int, ...], ranks: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    in_order = torch.arange(sum(spans), device=device)
    chunks = [span.view(2 * ranks, -1) for span in in_order.split(list(spans))]
    places = torch.cat([span[chunk] for rank in range(ranks) for span in chunks for chunk in (rank, -1 - rank)])
    return places, in_order.scatter(0, places, in_order)


_remembered_zigzag = functools.lru_cache(maxsize=16)(torch.inference_mode(False)(_zigzag))


def own_places(length: int, group: Group, device: torch.device) -> torch.Tensor:
    """Return the places of this rank's tokens in a sequence of `length`."""
    ranks = size_of(group)
    if ranks == 1:
        return torch.arange(length, device=device)
    return zigzag_order((length,), ranks, device)[0].chunk(ranks)[rank_in(group)]


def gather_sequence(part: torch.Tensor, group: Group) -> torch.Tensor:
    """Return the whole [sequence, ...] of which each rank passes its own tokens. It has no gradient."""
    ranks = size_of(group)
    if ranks == 1:
        return part
    return all_gather_rows(part.contiguous(), group).wait()[zigzag_order((len(part) * ranks,), ranks, part.device)[1]]


def tokens_to_heads(tensors: Sequence[torch.Tensor], spans: tuple[int, ...], group: Group) -> list[torch.Tensor]:
    """Turn each [sequence / ranks, batch, heads, size] into [sequence, batch, heads / ranks, size], in one exchange.

    Key and value heads that do not divide among the ranks are first repeated until they do.
    """
    ranks, tokens = size_of(group), len(tensors[0])
    by_rank = []
    for tensor in tensors:
        if (repeats := ranks // math.gcd(tensor.shape[2], ranks)) > 1:
            tensor = tensor.repeat_interleave(repeats, dim=2)
        by_rank.append(tensor.flatten(2).unflatten(2, (ranks, -1)).movedim(2, 0))
    received = all_to_all(torch.cat(by_rank, -1).flatten(0, 1), [tokens] * ranks, [tokens] * ranks, group)
    in_order = received.index_select(0, zigzag_order(spans, ranks, received.device)[1])
    parts = in_order.split([part.shape[-1] for part in by_rank], -1)
    return [part.unflatten(2, (-1, tensor.shape[3])) for part, tensor in zip(parts, tensors, strict=True)]


def heads_to_tokens(context: torch.Tensor, spans: tuple[int, ...], group: Group) -> torch.Tensor:
    """Turn [sequence, batch, heads / ranks, size] back into [sequence / ranks, batch, heads, size]."""
    ranks = size_of(group)
    tokens = len(context) // ranks
    by_rank = context.index_select(0, zigzag_order(spans, ranks, context.device)[0])
    received = all_to_all(by_rank, [tokens] * ranks, [tokens] * ranks, group)
    return received.unflatten(0, (ranks, tokens)).movedim(0, 2).flatten(2, 3)
