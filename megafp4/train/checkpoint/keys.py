"""Reads the keys of a Megatron checkpoint, which come in two forms.

If all layers are alike, one key such as "decoder.layers.mlp.router.weight" stacks them. If dense and MoE layers are
mixed, each has its own, such as "decoder.layers.3.mlp.router.weight". Experts are stacked in both.
"""

import re
from collections.abc import Sequence

_NUMBERED_LAYER = re.compile(r"(?<=decoder\.layers\.)(\d+)\.")
#: The keys of the tensors that have a row for each token, and perhaps rows of padding after those.
VOCABULARY_KEYS = ("embedding.word_embeddings.weight", "output_layer.weight")


def stacked_dimensions(key: str, dimensions: int) -> int:
    """Return how many of the `dimensions` of the tensor under `key` run over layers and experts."""
    over_layers = "decoder.layers." in key and not _NUMBERED_LAYER.search(key)
    return over_layers + (".experts." in key and dimensions - over_layers > 2)


def as_stacked(key: str, index: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """Return the key and the index that the tensor at `index` under `key` would have if all layers were stacked.

    The index is then (layer,), (layer, expert), or () outside the transformer layers.
    """
    if numbered := _NUMBERED_LAYER.search(key):
        return key[: numbered.start()] + key[numbered.end() :], (int(numbered[1]), *index)
    return key, tuple(index)
