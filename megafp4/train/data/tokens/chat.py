"""Turns conversations into packed sequences of tokens. Only answers are labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.chat_template import ChatTemplate, Example
from megafp4.train.data.tokens.conversations import errors_at, read_conversations
from megafp4.train.data.tokens.text import CHUNK_SIZE, refuse_half_characters
from megafp4.train.data.tokens.token_file import ANSWER, FLAG_BITS, START

_OPEN_SEQUENCES = 64  # more would leave less padding, and mix conversations from further apart
_MANY_ANSWERS = 32


class _Tokenized(NamedTuple):
    place: str
    tokens: np.ndarray
    is_whole: bool  # False for a part that is already too long for a sequence

    def describe_length(self) -> str:
        return f"{'' if self.is_whole else 'at least '}{len(self.tokens)}"


def pack_conversations(files: list[Path], config: DataConfig, tokenizer: Any, padding: int) -> Iterator[np.ndarray]:
    """Yield the conversations in `files` as sequences of flagged tokens, as `ChatFile` reads them.

    A conversation stays whole within one sequence. `tokenizer` is a transformers one, and `padding` fills the gaps.
    """
    length = config.sequence_length
    gap = np.full(length, padding << FLAG_BITS)
    gap[0] |= START

    def padded(sequence: np.ndarray) -> np.ndarray:
        return np.concatenate([sequence, gap[: length - len(sequence)]])

    unfinished: list[np.ndarray] = []
    conversations = _tokenize(files, config, tokenizer)
    for conversation in conversations:
        if len(tokens := conversation.tokens) > length:
            raise _too_long(conversation, conversations, length)
        fitting = next((index for index, each in enumerate(unfinished) if len(each) + len(tokens) <= length), None)
        if fitting is not None:
            unfinished[fitting] = np.concatenate([unfinished[fitting], tokens])
            continue
        unfinished.append(tokens)
        if len(unfinished) > _OPEN_SEQUENCES:
            yield padded(unfinished.pop(0))
    yield from map(padded, unfinished)
    yield gap[:1]  # a sequence is read with one token more


def _too_long(first: _Tokenized, later: Iterator[_Tokenized], length: int) -> ValueError:
    longest = first
    while longest.is_whole and (other := next(later, None)):
        longest = max(longest, other, key=lambda each: (not each.is_whole, len(each.tokens)))
    return ValueError(
        f"{first.place}: this conversation has {first.describe_length()} tokens, and data.sequence_length is {length}. "
        f"The longest has {longest.describe_length()}: raise the length, or leave the long ones out"
    )


def _tokenize(files: list[Path], config: DataConfig, tokenizer: Any) -> Iterator[_Tokenized]:
    template, length = ChatTemplate(tokenizer, config.version), config.sequence_length
    for place, conversation in read_conversations(files, config):
        with errors_at(place):
            # Each answer is written after all that came before it. The last alone shows whether that is worth doing.
            if len(conversation.answers) > _MANY_ANSWERS:
                (last,) = template.examples(conversation._replace(answers=conversation.answers[-1:]))
                if len(tokens := _flagged_tokens(last, tokenizer, length)[0]) > length:
                    yield _Tokenized(place, tokens, is_whole=False)
                    continue
            for example in template.examples(conversation):
                yield _Tokenized(place, *_flagged_tokens(example, tokenizer, length))


def _flagged_tokens(example: Example, tokenizer: Any, length: int) -> tuple[np.ndarray, bool]:
    """Return the tokens of `example` and True; or those of a beginning far longer than `length`, and False."""
    refuse_half_characters(example.text, "the conversation")
    characters = max(CHUNK_SIZE, 16 * length)
    while True:
        text = example.text[:characters]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if text == example.text or len(encoded["input_ids"]) > 2 * length:
            break
        characters *= 4
    tokens = np.array(encoded["input_ids"], dtype=np.int64) << FLAG_BITS
    starts, stops = np.array(encoded["offset_mapping"]).T
    for start, stop in example.answers:
        tokens[(stops > start) & (starts < stop)] |= ANSWER
    tokens[0] |= START
    return tokens, text == example.text
