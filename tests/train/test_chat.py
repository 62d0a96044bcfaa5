"""Conversations as training data, against transformers on one conversation at a time."""

import pyarrow
import pytest
import torch
import transformers
from chats import TEMPLATE, conversation, save_chat_model, sums, write_records
from pyarrow import parquet
from ranks import run_ranks
from trainers import make_trainer

from megafp4.train.command.loading import load_config
from megafp4.train.data.batch import read_batch
from megafp4.train.data.sequences import load_sequences


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def every_sequence(model, path, *overrides):
    other = write_records(path.with_name("held_out.jsonl"), sums(4))
    settings = [f"train.from_pretrained={model}", "train.global_batch_size=1", "data.sequence_length=96"]
    source = [f"data.path={path}"] * (not any("blend" in each for each in overrides))
    data, _ = load_sequences(load_config([*settings, *source, f"data.validation_path={other}", *overrides]))
    return read_batch(data, 0, len(data), document_masks=False)


def as_text(batch):
    """Each document with a label, its labels in capitals and the end token as a full stop."""
    texts = []
    for tokens, positions, counted in zip(batch.tokens, batch.positions, batch.counted_labels(), strict=True):
        for token, position, is_label in zip(tokens.tolist(), positions.tolist(), [False, *counted], strict=True):
            texts += [b""] * (position == 0)
            character = (b"!" if is_label else b".") if token == 255 else bytes([token])
            texts[-1] += character.upper() if is_label else character
    return sorted(text.decode() for text in texts if text != text.lower())


def test_every_conversation_is_whole_and_only_its_answers_are_labels(model, tmp_path):
    records = [conversation("q" * (n % 7), "a" * (1 + n % 31)) for n in range(300)]
    records.append(conversation("one", "two", "three", "four", "unanswered"))
    batch = every_sequence(model, write_records(tmp_path / "chat.jsonl", records))
    expected = [f"<user>{'q' * (n % 7)}.<assistant>{'A' * (1 + n % 31)}!" for n in range(300)]
    expected.append("<user>one.<assistant>TWO!<user>three.<assistant>FOUR!")
    assert as_text(batch) == sorted(expected)
    assert sum(map(len, expected)) > 0.8 * batch.tokens.numel()


def test_a_template_that_rewrites_earlier_answers_gives_each_answer_its_own_text(tmp_path):
    forgetful = TEMPLATE.replace("message.content", "message.content if loop.last else message.content.split('/')[-1]")
    model = save_chat_model(tmp_path / "model", template=forgetful)
    path = write_records(tmp_path / "chat.jsonl", [conversation("a", "hm/b", "c", "er/d")])
    assert as_text(every_sequence(model, path)) == [
        "<user>a.<assistant>HM/B!",
        "<user>a.<assistant>b.<user>c.<assistant>ER/D!",
    ]


def test_an_answer_of_weight_zero_is_only_context_and_a_record_can_set_its_template(tmp_path):
    model = save_chat_model(tmp_path / "model", template="{{ opening }}" + TEMPLATE)
    record = conversation("a", "bad", "c", "good") | {"chat_template_kwargs": {"opening": "hi"}}
    record["messages"][1]["weight"] = 0
    found = as_text(every_sequence(model, write_records(tmp_path / "chat.jsonl", [record])))
    assert found == ["hi<user>a.<assistant>bad.<user>c.<assistant>GOOD!"]


def test_parquet_gives_the_conversations_of_json_lines_without_its_nulls(tmp_path):
    model = save_chat_model(
        tmp_path / "model",
        template=TEMPLATE.replace("<{{", "{{ 'name' in message }}<{{").replace("%}<assistant>", "%}False<assistant>"),
    )
    records = sums(5)
    records[0]["messages"][0]["name"] = "someone"
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "chat.parquet")
    expected = as_text(every_sequence(model, write_records(tmp_path / "chat.jsonl", records)))
    assert as_text(every_sequence(model, tmp_path / "chat.parquet")) == expected


def test_transformers_gets_each_conversation_alone_and_no_padding(model, tmp_path):
    batch = every_sequence(model, write_records(tmp_path / "chat.jsonl", [conversation("q", "a")] * 9))
    expected = [[*b"<user>q", 255, *b"<assistant>a"]]
    assert [each["input_ids"].tolist() for each in batch.for_transformers()] == [expected] * 9


def test_text_in_a_blend_with_conversations_keeps_all_its_labels(model, tmp_path):
    chat = write_records(tmp_path / "chat.jsonl", [conversation("q", "a")] * 8)
    text = write_records(tmp_path / "text.jsonl", [{"text": "x" * 23}] * 9)
    found = as_text(every_sequence(model, chat, f"data.blend=[1,{chat},1,{text}]"))
    assert set(found) == {"<user>q.<assistant>A!", f"x{'X' * 22}!"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (conversation("q", "a" * 100), r"line 2: this conversation has 120 tokens.*is 96. The longest has 120"),
        (conversation("q"), "line 2: no message with the role 'assistant'"),
        ({"messages": [{"from": "human", "value": "q"}]}, "line 2: expected a list in 'messages'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "line 2: expected a list in 'messages'"),
        ({"messages": [{"role": role, "content": "a"} for role in ("user", "Assistant")]}, "and is 'Assistant'"),
        (conversation("q", None), "line 2: .* message 2 has null there"),
        (conversation([{"type": "image_url"}], "a"), "line 2: .* message 1 has the part {'type': 'image_url'}"),
        (conversation("q", "a\ud83d"), "line 2: the conversation holds half of a surrogate pair"),
        ({"text": "plain"}, "line 2: expected a list in 'messages'"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_line(model, tmp_path, record, message):
    with pytest.raises(ValueError, match=message):
        every_sequence(model, write_records(tmp_path / "chat.jsonl", [conversation("q", "a"), record]))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: roles must alternate"),
        (TEMPLATE.replace("%}<assistant>", "%}<bot>"), "line 1: the chat template writes message 2 otherwise"),
    ],
)
def test_an_unusable_template_is_refused(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        every_sequence(
            save_chat_model(tmp_path / "model", template=template), write_records(tmp_path / "c.jsonl", sums(9))
        )


def validation_losses(folder, overrides, layouts):
    return [make_trainer(folder, f"{overrides} {layout}").validate_at_start()["initial_val_loss"] for layout in layouts]


def test_the_loss_is_that_of_each_answer_given_its_own_conversation_alone(model, tmp_path):
    records, reference = sums(28), transformers.AutoModelForCausalLM.from_pretrained(model)
    losses = []
    for question, answer in (record["messages"] for record in records[:12]):
        prompt = [*f"<user>{question['content']}".encode(), 255, *b"<assistant>"]
        tokens = torch.tensor([*prompt, *answer["content"].encode(), 255])
        logits = reference(tokens[None, :-1]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[len(prompt) - 1 :].tolist()

    held_out, rest = (
        write_records(tmp_path / "v.jsonl", records[:12]),
        write_records(tmp_path / "t.jsonl", records[12:]),
    )
    overrides = f"train.from_pretrained={model} data.path={rest} data.validation_path={held_out} recipe=none"
    overrides += " data.sequence_length=112 train.global_batch_size=4"
    found, _ = run_ranks(2, validation_losses, tmp_path / "run", overrides, ["parallel.dp=2", "parallel.cp=2"])
    assert found == pytest.approx([sum(losses) / len(losses)] * 2, rel=1e-5)
