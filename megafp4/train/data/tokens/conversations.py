"""Reads conversations, and brings the forms in which tools save them to the one that chat templates expect."""

import contextlib
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import format_of
from megafp4.train.data.tokens.records import read_records

Message = dict[str, Any]

#: Data sets and templates each use one of these names for an answer's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_EXPECTED = "expected a list in 'messages', of objects that each have a 'role' and a 'content'"


class Conversation(NamedTuple):
    """A record's `messages`, the indices of the `answers` to learn, and the `options` for its chat template."""

    messages: list[Message]
    answers: list[int]
    options: dict[str, Any]


class Arguments(dict[str, Any]):
    """A tool call's arguments as an object, and as JSON in `text`, whichever of the two they were `given` as."""

    def __init__(self, given: Any) -> None:
        parsed = _parsed(given or {}, "a tool call's 'arguments'")
        if not isinstance(parsed, dict):
            raise ValueError(f"a tool call's 'arguments' must be a JSON object, and are {given!r:.100}")
        super().__init__(parsed)
        self.text = given if given and isinstance(given, str) else json.dumps(parsed, ensure_ascii=False)


def holds_conversations(files: list[Path], config: DataConfig) -> bool:
    """Return whether the first record of the corpus in `files` has `messages`, and nothing in `config.text_field`."""
    for file in files:
        if (format := format_of(file, config)) == "text":
            return False
        for _, first in read_records(file, format, config):
            return isinstance(first, dict) and "messages" in first and first.get(config.text_field) is None
    return False


def read_conversations(files: list[Path], config: DataConfig) -> Iterator[tuple[str, Conversation]]:
    """Yield the conversations in `files`, each with its place (the file, and the line or row) for error messages."""
    for file in files:
        if (format := format_of(file, config)) == "text":
            raise ValueError(f"data.path holds conversations, and {file} is plain text: put text in data.blend")
        for place, record in read_records(file, format, config):
            with errors_at(place):
                conversation = _conversation(record, config.version)
            yield place, conversation


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Turn any error into a `ValueError` that names `place`. A template is a program, and can raise anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{place}: {error}") from None


def _conversation(record: Any, version: int) -> Conversation:
    messages = _parsed(record.get("messages"), "'messages'") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(_EXPECTED)
    messages = [_in_usual_form(message, number, version) for number, message in enumerate(messages, start=1)]
    answers = [turn for turn, message in enumerate(messages) if turn and _is_answer_to_learn(message)]
    if not answers:
        raise ValueError(
            "no message with the role 'assistant' and a weight above 0 follows another: there is nothing to learn"
        )
    options = _parsed(record.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    tools = record.get("tools") if version == 1 else _parsed(record.get("tools") or None, "'tools'") or None
    return Conversation(messages, answers, {"tools": tools} | options)


def _parsed(value: Any, name: str) -> Any:
    """Return `value`, or what it spells if it is a string: OpenAI's format and Arrow's tables nest JSON so."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} must be JSON ({error}), and is {value!r:.100}") from None


def _in_usual_form(given: Any, number: int, version: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"{_EXPECTED}, and message {number} is {given!r:.100}")
    if version == 1 and (isinstance(given.get("content"), str) or given.get("tool_calls")):
        return given
    # Templates ask whether a key is there, and would take `"tool_calls": null` for a call.
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    if (role := _plain_role(message)) in ("system", "user", "tool"):  # a template would write "User" as it is typed
        message["role"] = role
    calls = _parsed(given.get("tool_calls") or [], "'tool_calls'")
    if not calls and (function := message.pop("function_call", None)):  # OpenAI's earlier form
        calls = [{"type": "function", "function": function}]
    if calls := [_with_arguments(call) for call in calls]:
        message = {"content": "", **message, "tool_calls": calls}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_text_of_part(part, number) for part in parts)
    if not isinstance(message.get("content"), str):
        found = f"has {json.dumps(given['content']):.100} there" if "content" in given else "has none"
        raise ValueError(f"{_EXPECTED} that is text, and message {number} {found}")
    if reasoning := next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), None):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message


def _with_arguments(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must have a 'name', or a 'function' with one, and is {call!r:.100}")
    function = function | {"arguments": Arguments(function.get("arguments"))}
    return call | {"function": function} if "function" in call else function


def _text_of_part(part: Any, number: int) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text").endswith("text") else part
    if not isinstance(text, str):
        raise ValueError(f"{_EXPECTED} that is text, and message {number} has the part {part!r:.100}")
    return text


def _plain_role(message: Message) -> str:
    return unicodedata.normalize("NFKC", message["role"]).strip(" .").lower()


def _is_answer_to_learn(message: Message) -> bool:
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise ValueError(f"a message's 'weight' must be 1, or 0 for an answer not to learn, and is {weight!r}")
    if message["role"] != "assistant" and _plain_role(message) in ("assistant", "gpt", "model"):
        raise ValueError(f"an answer's role must be 'assistant' for it to be learned, and is {message['role']!r}")
    return message["role"] == "assistant" and weight != 0
