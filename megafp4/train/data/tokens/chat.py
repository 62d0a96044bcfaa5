"""Turns conversations into packed sequences, through the tokenizer's chat template. Only answers are labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import format_of
from megafp4.train.data.tokens.records import read_records
from megafp4.train.data.tokens.token_file import ANSWER, FLAG_BITS, START

_OPEN_SEQUENCES = 64  # more would leave less padding, and mix conversations from further apart
_EXPECTED = "a list in 'messages', of objects that each have a 'role' and a 'content'"


class _Example(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where each starts and stops in `text`


def holds_conversations(files: list[Path], config: DataConfig) -> bool:
    """Return whether the first record of the corpus in `files` has `messages`, and no `config.text_field`."""
    for file in files:
        if (format := format_of(file, config)) == "text":
            return False
        for _, first in read_records(file, format, config.text_field):
            return isinstance(first, dict) and "messages" in first and config.text_field not in first
    return False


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
    for place, tokens in _conversations(files, config, tokenizer):
        if len(tokens) > length:
            longest = max(len(each) for _, each in _conversations(files, config, tokenizer))
            raise ValueError(
                f"{place}: this conversation has {len(tokens)} tokens, and data.sequence_length is {length}. "
                f"The longest has {longest}: raise the length, or leave the long ones out"
            )
        fitting = next((index for index, each in enumerate(unfinished) if len(each) + len(tokens) <= length), None)
        if fitting is not None:
            unfinished[fitting] = np.concatenate([unfinished[fitting], tokens])
            continue
        unfinished.append(tokens)
        if len(unfinished) > _OPEN_SEQUENCES:
            yield padded(unfinished.pop(0))
    yield from map(padded, unfinished)
    yield gap[:1]  # a sequence is read with one token more


def _conversations(files: list[Path], config: DataConfig, tokenizer: Any) -> Iterator[tuple[str, np.ndarray]]:
    for file in files:
        if (format := format_of(file, config)) == "text":
            raise ValueError(f"data.path holds conversations, and {file} is plain text: put text in data.blend")
        for place, record in read_records(file, format, config.text_field):
            try:
                yield from ((place, _flagged_tokens(each, tokenizer)) for each in _examples(record, tokenizer))
            except Exception as error:  # a template is a program, and can raise anything
                raise ValueError(f"{place}: {error}") from None


def _examples(record: Any, tokenizer: Any) -> list[_Example]:
    """Return a conversation's text with each answer as the model would write it.

    That is usually one text. A template that rewrites earlier turns, as Qwen3's drops their reasoning, gives several.
    """
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError(f"expected {_EXPECTED}")

    def render(turns: int, **options: bool) -> str:
        options |= record.get("chat_template_kwargs") or {}
        return tokenizer.apply_chat_template(messages[:turns], tools=record.get("tools"), tokenize=False, **options)

    examples: list[_Example] = []
    for turn in (turn for turn, message in enumerate(messages) if turn and _is_answer_to_learn(message)):
        prompt, answered = render(turn, add_generation_prompt=True), render(turn + 1)
        if not answered.startswith(prompt):
            raise ValueError(
                f"the chat template writes message {turn + 1} otherwise than its own prompt begins it, with "
                f"{prompt[-40:]!r}: begin the answer so, give the record chat_template_kwargs, or edit the template"
            )
        earlier = examples.pop().answers if examples and prompt.startswith(examples[-1].text) else []
        examples.append(_Example(answered, [*earlier, (len(prompt), len(answered))]))
    if not examples:
        raise ValueError(
            "no message with the role 'assistant' and a weight above 0 follows another: there is nothing to learn"
        )
    return examples


def _is_answer_to_learn(message: dict[str, Any]) -> bool:
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise ValueError(f"a message's 'weight' must be 1, or 0 for an answer not to learn, and is {weight!r}")
    if message["role"] != "assistant" and message["role"].strip(" .").lower() in ("assistant", "gpt", "model"):
        raise ValueError(f"an answer's role must be 'assistant' for it to be learned, and is {message['role']!r}")
    return message["role"] == "assistant" and weight != 0


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))


def _flagged_tokens(example: _Example, tokenizer: Any) -> np.ndarray:
    encoded = tokenizer(example.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = np.array(encoded["input_ids"], dtype=np.int64) << FLAG_BITS
    starts, stops = np.array(encoded["offset_mapping"]).T
    for start, stop in example.answers:
        tokens[(stops > start) & (starts < stop)] |= ANSWER
    tokens[0] |= START
    return tokens
