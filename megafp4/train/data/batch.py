"""One batch of sequences, and which of its tokens the loss counts."""

from typing import Any, NamedTuple

import torch

from megafp4.train.data.blend import Series


class Batch(NamedTuple):
    """One global batch, in host memory. Every rank has all of it, and takes its own part.

    Attributes:
        tokens: Token ids, [sequences, length + 1]. The extra token is the label of the last one.
        positions: Each token's position in its document, in the same shape; or None to attend across documents.
        answers: False for the tokens of a conversation that are not the assistant's, in the same shape; or None.
    """

    tokens: torch.Tensor
    positions: torch.Tensor | None = None
    answers: torch.Tensor | None = None

    def counted_labels(self) -> torch.Tensor:
        """Return whether the loss counts each of the labels `tokens[:, 1:]`."""
        counted = torch.ones_like(self.tokens, dtype=torch.bool) if self.answers is None else self.answers
        # A document's first token could only be predicted from the document before.
        return (counted if self.positions is None else counted & (self.positions > 0))[:, 1:]

    def for_transformers(self) -> list[dict[str, Any]]:
        """Return a transformers model's keyword arguments for each sequence. It finds documents by their positions."""
        inputs = [{"input_ids": tokens[None, :-1], "use_cache": False} for tokens in self.tokens]
        if self.positions is None:
            return inputs
        return [each | {"position_ids": row[None, :-1]} for each, row in zip(inputs, self.positions, strict=True)]


def read_batch(data: Series, first: int, count: int, document_masks: bool) -> Batch:
    """Return `count` sequences from position `first` of `data`. Conversations are always kept apart."""
    positions = data.positions(first, count) if document_masks or data.has_conversations else None
    return Batch(data.batch(first, count), positions, data.answers(first, count) if data.has_conversations else None)
