"""Writes a conversation through the tokenizer's chat template, and finds its answers in the text."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from megafp4.train.data.tokens.conversations import REASONING_KEYS, Arguments, Conversation, Message

_USUAL_ROLES = ("system", "user", "assistant")
_TAG = re.compile(r"<[^<>\s]*>|\[/?THINK\]")  # a template may write its own in place of an answer's
_ANSWER, _NEXT = "SomeAnswer", "SomeReply"


class Example(NamedTuple):
    """A `text` to train on, and where each of its `answers` starts and stops."""

    text: str
    answers: list[tuple[int, int]]


class ChatTemplate:
    """The chat template of the transformers tokenizer `tokenizer`. `version` is `data.version`."""

    def __init__(self, tokenizer: Any, version: int) -> None:
        self._tokenizer, self._version = tokenizer, version
        # Some tokenizers add runs of spaces or newlines as tokens, and those stop nothing.
        self._markers = {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._stops: dict[str, str] = {}  # by the role that follows the answer
        self._written_roles = set(_USUAL_ROLES)

    def examples(self, conversation: Conversation) -> list[Example]:
        """Return the conversation's text with each answer as the model would write it.

        That is usually one text. A template that rewrites earlier turns, as Qwen3's drops reasoning, gives several.
        """
        if self._version > 1 and self._needs_text_arguments(conversation):
            conversation = conversation._replace(messages=_with_arguments(conversation.messages, attrgetter("text")))
        messages, answers, options = conversation
        examples: list[Example] = []
        for turn in answers:
            prompt = self._render(messages[:turn], {"add_generation_prompt": True} | options)
            answered = self._render(messages[: turn + 1], options)
            if self._version > 1:
                _refuse_unwritten_part(messages[turn], turn, answered[_common_length(prompt, answered) :])
                self._refuse_unwritten_role(conversation, turn, answered)
                answered += self._stop_after(conversation, turn)
            if not answered.startswith(prompt):
                raise ValueError(
                    f"the chat template writes message {turn + 1} otherwise than its own prompt begins it, with "
                    f"{prompt[-40:]!r}: begin the answer so, give the record chat_template_kwargs, or edit the template"
                )
            earlier = examples.pop().answers if examples and prompt.startswith(examples[-1].text) else []
            examples.append(Example(answered, [*earlier, (len(prompt), len(answered))]))
        return examples

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _needs_text_arguments(self, conversation: Conversation) -> bool:
        """Most templates serialize a call's arguments themselves. DeepSeek-V3's joins them to its text as they are."""
        messages, _, options = conversation
        if (turn := next((turn for turn, each in enumerate(messages) if "tool_calls" in each), None)) is None:
            return False
        probe = {_ANSWER: _NEXT}
        try:
            return repr(probe) in self._render(_with_arguments(messages[: turn + 1], lambda _: probe), options)
        except TypeError:
            return True

    def _refuse_unwritten_role(self, conversation: Conversation, turn: int, answered: str) -> None:
        """Many templates pass over a role that they do not know, and the answer would follow no question."""
        messages = conversation.messages[: turn + 1]
        for role in sorted({message["role"] for message in messages} - self._written_roles):
            changed = [each | {"content": _NEXT} if each["role"] == role else each for each in messages]
            if self._render(changed, conversation.options) == answered:
                raise ValueError(f"the chat template leaves out messages of the role {role!r}: rename it, as to 'user'")
            self._written_roles.add(role)

    def _stop_after(self, conversation: Conversation, turn: int) -> str:
        """Return what the model must write after the template's text of answer `turn`, for a server to stop it."""
        messages, answers, options = conversation
        role = messages[turn + 1]["role"] if turn + 1 < len(messages) else None
        if role in (None, "assistant", "system"):
            role = "tool" if "tool_calls" in messages[turn] else "user"
        if role not in self._stops:
            probe = [*messages[: answers[0]], {"role": "assistant", "content": _ANSWER}]
            ending = self._render(probe, options).rpartition(_ANSWER)[2]
            if self._through_first_marker(ending):
                self._stops[role] = ""
            else:  # as in GLM's, the next role's marker ends an answer; or, in a template of plain text, nothing does
                followed = self._render([*probe, {"role": role, "content": _NEXT}], options)
                gap = followed.rpartition(_ANSWER)[2].partition(_NEXT)[0].removeprefix(ending)
                self._stops[role] = self._through_first_marker(gap) or self._tokenizer.eos_token or ""
        return self._stops[role]

    def _through_first_marker(self, text: str) -> str:
        """Return `text` up to the end of its first special token, or "" if it has none."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return next((text[:stop] for token, (_, stop) in tokens if token in self._markers), "")


def _with_arguments(messages: list[Message], change: Callable[[Arguments], Any]) -> list[Message]:
    """Return `messages` with `change` applied to the arguments of each tool call."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        return call | {"arguments": change(call["arguments"])}

    return [
        each | {"tool_calls": list(map(changed, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _common_length(prompt: str, answered: str) -> int:
    if answered.startswith(prompt):
        return len(prompt)
    return next(index for index, character in enumerate(prompt) if answered[index : index + 1] != character)


def _refuse_unwritten_part(message: Message, turn: int, written: str) -> None:
    """Raise `ValueError` unless `written`, the template's text of the answer `message`, has all that it says."""
    reasoning = message.get(REASONING_KEYS[0]) or ""
    thoughts, _, content = message["content"].rpartition("</think>")
    parts = [("reasoning", thoughts or reasoning), ("content", content)]
    parts += [("tool call", call.get("function", call)["name"]) for call in message.get("tool_calls", ())]
    written, position = "".join(written.split()), 0
    for name, text in parts:
        for piece in _TAG.split(text):
            if (found := written.find(squeezed := "".join(piece.split()), 0 if name == "tool call" else position)) < 0:
                raise ValueError(
                    f"the chat template leaves out the {name} of message {turn + 1}, {piece.strip()[:40]!r}, which "
                    "would never be trained on. Remove it from the data, or set data.tokenizer to a copy of the "
                    "tokenizer whose chat_template.jinja keeps it in the last answer"
                )
            position = found + len(squeezed)
