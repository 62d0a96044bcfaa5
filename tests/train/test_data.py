"""Reading a corpus, and the order of its sequences."""

import gzip

import pytest
import torch

from megafp4.train.config import load_config
from megafp4.train.corpus import read_tokens
from megafp4.train.data import load_sequences

LINES = '{"text": "café\u2028one"}\n{"text": "two\\nlines", "id": 2}\n'


def tokens_of(path):
    return read_tokens(load_config([f"data.path={path}"]).data).tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES.encode()),
        ("marked.jsonl", LINES.encode("utf-8-sig")),
        ("wide.jsonl", LINES.encode("utf-16")),
        ("windows é.JSONL", LINES.replace("\n", "\r\n\r\n").encode()),
        ("unfinished.jsonl", LINES.rstrip().encode()),
        ("packed.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
)
def test_json_lines_give_the_same_tokens_however_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert tokens_of(tmp_path / name) == "café\u2028one".encode() + b"\xfftwo\nlines\xff"


def test_folder_is_read_in_order_of_name_without_hidden_files(tmp_path):
    for name, content in (("b.txt", b"second\r\nfile\r\n"), ("a.md", b"first"), (".DS_Store", b"\0\1")):
        (tmp_path / name).write_bytes(content)
    assert tokens_of(tmp_path) == b"first\xffsecond\nfile\xff"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b'{"body": "a"}\n', "a.jsonl, line 1: .* 'text'"),
        ("a.txt", b"caf\xe9 au lait", "a.txt, byte 3: not UTF-8"),
        ("a.bin", b"a\0b\0", "a.bin holds NUL"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "a.txt.gz cannot be read"),
        ("a.txt", b"too short", "a.txt has 10 tokens"),
        ("a.txt", b"", "a.txt has 0 tokens"),
        ("a.txt", None, "a.txt does not exist"),
    ],
)
def test_bad_corpus_is_refused_with_its_place(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_sequences(load_config([f"data.path={tmp_path / name}"]))


def test_each_pass_visits_every_training_sequence_once_and_no_held_out_one(tmp_path):
    (tmp_path / "numbers.txt").write_text("".join(f"{number:07d} " for number in range(100)))
    overrides = [f"data.path={tmp_path}", "data.sequence_length=8"]
    training, validation = load_sequences(load_config(overrides))

    def numbers(batch):
        return [int(bytes(row[:7].tolist())) for row in batch]

    held_out = numbers(validation.batch(0, 5))
    first_pass, second_pass = numbers(training.batch(0, 95)), numbers(training.batch(95, 95))
    assert sorted(first_pass + held_out) == sorted(second_pass + held_out) == list(range(100))
    assert first_pass != second_pass
    assert torch.equal(training.batch(90, 10), training.batch(0, 100)[90:])

    reseeded, same_validation = load_sequences(load_config([*overrides, "train.seed=1"]))
    assert numbers(reseeded.batch(0, 95)) != first_pass
    assert numbers(same_validation.batch(0, 5)) == held_out
