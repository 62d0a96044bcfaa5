"""The forms that conversations and chat templates come in, against transformers' own text of the clean form."""

import dataclasses
import functools
import json

import pytest
from chats import conversation, write_records

from megafp4.hf.tokenizer import byte_tokenizer
from megafp4.train.command.loading import load_config
from megafp4.train.data.tokens.chat import pack_conversations
from megafp4.train.data.tokens.token_file import ANSWER, FLAG_BITS

default_data = functools.cache(lambda: load_config().data)
END = "<|endoftext|>"
CALLS = "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
CUTS_REASONING = "{{ m.content.split('</think>')[-1] }}"


def tokenizer_with(body="{{ m.content }}", end=END, roles="'<|' + m.role + '|>'", prompt="<|assistant|>"):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|tool|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        f"{{% for m in messages %}}{{{{ {roles} }}}}{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )
    return tokenizer


@pytest.fixture
def trained_on(tmp_path):
    def text_and_labels(record, tokenizer, **settings):
        config = dataclasses.replace(default_data(), **{"sequence_length": 256} | settings)
        path = write_records(tmp_path / "chat.jsonl", [record])
        padding = 0
        packed = next(pack_conversations([path], config, tokenizer, padding))
        tokens = packed >> FLAG_BITS
        return tokenizer.decode(tokens[tokens != padding]), tokenizer.decode(tokens[(packed & ANSWER) > 0])

    return text_and_labels


def calling(arguments, **answer):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls, **answer}]}


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}])
@pytest.mark.parametrize("answer", [{}, {"content": None}])
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}" + CALLS,
        "{{ '' + m.content }}" + CALLS.replace(" | tojson", ""),
        "{{ m.content }}" + CALLS.replace("call.function.arguments | tojson", "'' + call.function.arguments + ''"),
    ],
    ids=["serializes", "prints", "joins"],
)
def test_a_tool_call_is_written_as_json_once(trained_on, arguments, answer, body):
    assert trained_on(calling(arguments, **answer), tokenizer_with(body))[1] == 'weather{"city": "Oslo"}' + END


def test_other_forms_of_a_record_give_the_text_that_transformers_gives_the_clean_one(trained_on):
    tokenizer = tokenizer_with("{% if 'tool_calls' in m %}!" + CALLS + "{% endif %}{{ m.content }}")
    clean = calling({"city": "Oslo"}, content="")["messages"] + conversation("and?", "sun")["messages"]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    expected = tokenizer.apply_chat_template(clean, tools=tools, tokenize=False)
    parts = [{"type": "text", "text": "su"}, {"type": "text", "text": "n"}]
    older_call = {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    for record in (
        {"messages": json.dumps(clean), "tools": json.dumps(tools)},
        {"messages": [*clean[:3], {"role": "assistant", "content": parts, "tool_calls": None}], "tools": tools},
        {"messages": [clean[0] | {"role": "User "}, *clean[1:]], "tools": tools},
        {"messages": [clean[0], older_call, clean[2], clean[3] | {"tool_calls": []}], "tools": tools},
    ):
        assert trained_on(record, tokenizer)[0] == expected


def test_the_next_roles_marker_is_the_last_label_where_it_ends_an_answer(trained_on):
    tokenizer, record = tokenizer_with("\n{{ m.content }}" + CALLS, end=""), conversation("a", "b", "c", "d")
    text = tokenizer.apply_chat_template(record["messages"], tokenize=False)
    assert trained_on(record, tokenizer) == (text + "<|user|>", "\nb<|user|>\nd<|user|>")
    assert trained_on(calling({}), tokenizer)[1] == "\nweather{}<|tool|>"


def test_the_end_token_follows_an_answer_that_nothing_else_would_end(trained_on):
    tokenizer = tokenizer_with(end="\n", roles="m.role + ':'", prompt="assistant:")
    assert trained_on(conversation("a", "b"), tokenizer) == (f"user:a\nassistant:b\n{END}", f"b\n{END}")


def test_reasoning_is_a_label_under_the_name_that_the_template_reads(trained_on):
    record = conversation("a", "b")
    record["messages"][1]["thinking"] = "hm"
    assert trained_on(record, tokenizer_with("{{ m.reasoning_content }}/{{ m.content }}"))[1] == f"hm/b{END}"


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (conversation("a", "<think>4</think>4"), {"body": CUTS_REASONING}, "leaves out the .* of message 2, '4'"),
        (
            conversation("a", "<think>\nhm\n</think>b"),
            {"body": CUTS_REASONING, "prompt": "<|assistant|><think>"},
            "leaves out the reasoning of message 2, 'hm'.* chat_template.jinja",
        ),
        (calling({}, reasoning_content="hm"), {"body": CALLS}, "leaves out the reasoning"),
        (calling({}, content="One moment"), {"body": CALLS}, "leaves out the content"),
        (calling({}), {"body": "{{ '' + m.content }}"}, "leaves out the tool call of message 2, 'weather'"),
        (calling("{city"), {"body": CALLS}, "'arguments' must be JSON"),
        (
            {"messages": [{"role": "human", "content": "a"}, {"role": "assistant", "content": "b"}]},
            {"body": "{{ m.content if m.role in ('user', 'assistant') }}"},
            "leaves out messages of the role 'human'",
        ),
    ],
)
def test_what_would_never_be_trained_on_is_refused(trained_on, record, template, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        trained_on(record, tokenizer_with(**template))


def test_version_1_gives_the_labels_that_stored_runs_had(trained_on):
    assert trained_on(calling('{"a": 1}'), tokenizer_with(CALLS, end=""), version=1)[1] == r'weather"{\"a\": 1}"'
    assert (
        trained_on(conversation("a", "<think>hm</think>b"), tokenizer_with(CUTS_REASONING), version=1)[1] == f"b{END}"
    )


@pytest.mark.parametrize("texts", [["q", "a" * 4_000_000], ["q", "a"] * 1000], ids=["long", "many turns"])
def test_a_huge_conversation_is_refused_after_little_work(trained_on, monkeypatch, texts):
    tokenizer, rendered, tokenized = tokenizer_with(), [], []
    render, encode = tokenizer.apply_chat_template, type(tokenizer).__call__

    def counted_encode(self, text, **options):
        tokenized.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counted_encode)
    tokenizer.apply_chat_template = lambda each, **options: rendered.append(len(each)) or render(each, **options)
    with pytest.raises(ValueError, match=r"line 1: this conversation has at least \d+ tokens"):
        trained_on(conversation(*texts), tokenizer)
    assert sum(rendered) <= 3 * len(texts) and sum(tokenized) < 100_000


def test_a_conversation_of_many_turns_that_fits_has_all_its_answers(trained_on):
    assert trained_on(conversation(*["q", "a"] * 40), tokenizer_with())[1] == f"a{END}" * 40
