"""Reading a corpus, and the order of its sequences."""

import dataclasses
import functools
import gzip
import json
import os
import random
import resource
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from ranks import run_ranks

from megafp4.train.command.loading import load_config
from megafp4.train.data.permutation import permute
from megafp4.train.data.sequences import load_sequences
from megafp4.train.data.sources import open_tokens
from megafp4.train.data.tokens import cache, documents, hugging_face, text
from megafp4.train.data.tokens.tokenizer import ByteTokenizer

LINES = '{"text": "café\u2028one"}\n{"text": "two\\nlines", "id": 2}\n'


# Hydra takes longer than the rest of most tests here.
load_once = functools.cache(load_config)


def config_for(path, *overrides):
    config = load_once(overrides)
    return dataclasses.replace(config, data=dataclasses.replace(config.data, path=str(path)))


def ids_of(path, *overrides):
    config = config_for(path, *overrides)
    tokens = open_tokens(config.data, config.model.vocab_size)
    return tokens.read(0, len(tokens)).tolist()


def tokens_of(path, *overrides):
    return bytes(ids_of(path, *overrides))


def prose(words):
    choices = ["the", "quick", "café", "don't", "12345", "日本語の文。", "x=f(y);", "\n", "\n\n", "   ", "\t", "🙂"]
    return " ".join(random.Random(words).choices(choices, k=words)) + " end"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES.encode()),
        ("marked.jsonl", LINES.encode("utf-8-sig")),
        ("wide.jsonl", LINES.encode("utf-16")),
        ("wide_big_endian.jsonl", ("\ufeff" + LINES).encode("utf-16-be")),
        ("wider.jsonl", LINES.encode("utf-32")),
        ("joined.jsonl", b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n"))),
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
        ("a.txt", b"caf\xe9 au lait", "a.txt, line 1: not UTF-8"),
        ("a.txt", b"a\n" * 50_000 + b"\xc3", "a.txt, line 50001: not UTF-8"),
        ("a.jsonl", b'{"a":' * 50_000, "a.jsonl, line 1: cannot be parsed"),
        ("a.jsonl", b'{"text": "\\ud800"}', "a.jsonl, line 1: .* surrogate"),
        ("a.txt", b"\na\0b\0", "a.txt, line 2: a NUL"),
        ("a.bin", b"a\0b\0", "a.bin has no a.idx"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "a.txt.gz cannot be read"),
        ("a.txt", b"too short", "a.txt has 10 tokens"),
        ("a.txt", b"", "a.txt has 0 tokens"),
        ("a.txt", None, "a.txt does not exist"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_corpus_is_refused_with_its_place(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_sequences(config_for(tmp_path / name))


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


@pytest.mark.parametrize("share", [0.001, 0.07, 0.33, 0.5])
def test_training_and_held_out_parts_divide_the_corpus(tmp_path, share):
    write_pair(tmp_path / "a", [range(2 * 103 + 1)])
    parts = load_sequences(
        load_config([f"data.path={tmp_path / 'a'}", "data.sequence_length=2", f"data.validation_share={share}"])
    )
    rows = [row for part in parts for row in part.batch(0, len(part)).tolist()]
    assert sorted(rows) == [[start, start + 1, start + 2] for start in range(0, 206, 2)]


def test_permutation_is_one_to_one_and_well_mixed():
    for size in (*range(1, 20), 255, 256, 257, 10_000):
        order = permute(np.arange(size), size, "key")
        assert sorted(order) == list(range(size))
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_permutation_is_frozen_so_that_old_runs_resume():
    assert permute(np.arange(3), 10**12, "0/0").tolist() == [440387640905, 393247822255, 844080997480]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_the_same_wherever_chunks_end(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "CHUNK_SIZE", 5)
    content = prose(300)
    (tmp_path / "a.txt").write_bytes(gzip.compress((content + "\n" * 9).replace("\n", "\r\n").encode(encoding)))
    assert tokens_of(tmp_path) == content.encode() + b"\xff"


def test_oversized_document_is_refused_with_the_limit(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'\n{"text": "') + gzip.compress(b"a" * 2**20) * 4096)
    with pytest.raises(ValueError, match="line 2: longer than the limit of 67,108,864 characters"):
        tokens_of(tmp_path)


def test_linked_folder_is_read_and_a_broken_link_refused(tmp_path):
    for name in ("corpus", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("linked")
    (tmp_path / "corpus/link").symlink_to(tmp_path / "elsewhere")
    assert tokens_of(tmp_path / "corpus") == b"linked\xff"
    (tmp_path / "corpus/b.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"b\.txt is a broken link"):
        tokens_of(tmp_path / "corpus")


# Megatron's .bin/.idx


def write_pair(prefix, contents, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in contents:
        builder.add_item(torch.tensor(document))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_pair_is_read_by_prefix_or_either_name(tmp_path, dtype):
    largest = min(np.iinfo(dtype).max, 99_999)
    write_pair(tmp_path / "web.v2", [[1, 2, 3], [], [largest, 0]], dtype)
    for name in ("web.v2", "web.v2.bin", "web.v2.idx"):
        assert ids_of(tmp_path / name, "model.vocab_size=100000") == [1, 2, 3, largest, 0]


def test_pair_may_have_upper_case_extensions_but_not_be_named_by_its_folder(tmp_path):
    write_pair(tmp_path / "a", [[1, 2]])
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_suffix(path.suffix.upper()))
    assert ids_of(tmp_path / "a") == ids_of(tmp_path / "a.BIN") == [1, 2]
    with pytest.raises(ValueError, match=r"name one \.bin/\.idx pair"):
        ids_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.bin", lambda raw: raw[:-3], "a.bin is truncated: it ends at byte 7, and a.idx describes 10"),
        ("a.bin", lambda raw: raw * 2, "a.bin does not match its index"),
        ("a.idx", lambda raw: raw[:20], "a.idx is not a Megatron index"),
        ("a.idx", lambda raw: b"X" + raw[1:], "a.idx is not a Megatron index"),
        ("a.idx", lambda raw: raw[:9] + b"\2" + raw[10:], "a.idx has index version 2"),
        ("a.idx", lambda raw: raw[:17] + b"\7" + raw[18:], "a.idx has dtype code 7"),
        ("a.idx", lambda raw: raw[:-1], "a.idx is truncated or damaged"),
        ("a.idx", lambda raw: raw[:42] + b"\2" + raw[43:], "a.idx is damaged"),
        ("a.idx", lambda raw: raw + b"\0\0", "a.idx is a multimodal index"),
    ],
)
def test_damaged_pair_is_refused(tmp_path, name, damage, message):
    write_pair(tmp_path / "a", [[1, 2, 3], [4, 5]])
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        ids_of(tmp_path / "a")


@pytest.mark.parametrize(("place", "token"), [(5, 256), (199_990, -1), (100_000, 256)])
def test_token_outside_the_vocabulary_is_refused_with_its_place(tmp_path, place, token):
    write_pair(tmp_path / "a", [[0] * place + [token] + [0] * (199_999 - place)], np.int32)
    config = config_for(tmp_path / "a")
    with pytest.raises(ValueError, match=f"a.bin, token {place}: id {token} is outside the vocabulary"):
        training, _ = load_sequences(config)
        assert place == 100_000, "the corpus's ends are checked at start-up"
        training.batch(0, len(training))


# Hugging Face tokenizers


def save_tokenizer(folder, kind="byte_level", size=300, eos_token="</s>", template="$A"):
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "byte_level":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # as Llama 2's: a mark before the text, and merges that cross spaces
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=["</s>", "<s>", "<go>"], show_progress=False
    )
    tokenizer.train_from_iterator([prose(2000)], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("</s>", 0), ("<s>", 1), ("<go>", 2)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos_token).save_pretrained(folder)
    return folder


def without_end(tokens, end):
    return tokens[: len(tokens) - (tokens[-1] == end)]


def check_against_transformers(folder, name):
    from transformers import AutoTokenizer

    texts = [prose(100_000), *(prose(words) for words in range(40)), "日本語の文。" * 30_000, prose(40_000)]
    folder.mkdir()
    (folder / "a.txt").write_text(texts[0], encoding="utf-8")
    (folder / "b.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts[1:]))
    tokenizer = AutoTokenizer.from_pretrained(name)
    end = tokenizer.sep_token_id if tokenizer.eos_token is None else tokenizer.eos_token_id
    expected = [token for one in texts for token in [*without_end(tokenizer.encode(one), end), end]]
    np.testing.assert_array_equal(ids_of(folder, f"data.tokenizer={name}", "model.vocab_size=51200"), expected)


@pytest.mark.parametrize(("kind", "template"), [("byte_level", "$A"), ("metaspace", "<s> $A")])
def test_tokens_are_those_of_transformers_on_whole_documents(tmp_path, monkeypatch, kind, template):
    monkeypatch.setattr(hugging_face, "_BATCH_PIECES", 3)
    check_against_transformers(tmp_path / "corpus", save_tokenizer(tmp_path / "tokenizer", kind, template=template))


@pytest.mark.parametrize("template", ["<s> $A", "<s> <go> $A", "<s> $A </s>", "</s> $A", "$A </s>"])
def test_a_document_starts_as_the_tokenizer_starts_a_text(tmp_path, template):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "tokenizer", template=template))
    texts = ["the quick", "café", "the"]
    expected = [[*without_end(tokenizer(one).input_ids, 0), 0] for one in texts]
    spelled_out = "".join(template.partition("$A")[0].split()) + texts[-1]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in [*texts[:-1], spelled_out]))
    config = dataclasses.replace(config_for(tmp_path / "a.jsonl").data, tokenizer=str(tmp_path / "tokenizer"))
    tokens = open_tokens(config, 512)
    assert tokens.read(0, 99).tolist() == [token for one in expected for token in one]
    assert tokens.positions(0, len(tokens)).tolist() == [place for one in expected for place in range(len(one))]
    as_stored = open_tokens(dataclasses.replace(config, version=1), 512).read(0, 2)
    assert as_stored.tolist() == tokenizer.encode(texts[0], add_special_tokens=False)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_published_tokenizer_gives_the_tokens_of_transformers(tmp_path, name):
    check_against_transformers(tmp_path / "corpus", name)


def test_unfit_tokenizer_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a" * 200_000)

    def refused(tokenizer, message):
        with pytest.raises(ValueError, match=message):
            ids_of(tmp_path / "a.txt", f"data.tokenizer={tokenizer}")

    large = save_tokenizer(tmp_path / "large", "metaspace")
    refused(large, "has 300 tokens, but model.vocab_size is 256. Set model.vocab_size=384")
    refused(large / "tokenizer.json", "name the folder")
    refused(tmp_path / "absent", "absent does not exist")
    refused(save_tokenizer(tmp_path / "endless", eos_token=None), "no eos_token")
    (large / "tokenizer.json").write_text("{")
    refused(large, "cannot load")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt2"}')
    refused(tmp_path / "model", "no vocabulary|cannot load")
    monkeypatch.setattr(hugging_face, "MAX_DOCUMENT_CHARACTERS", 100_000)
    refused(save_tokenizer(tmp_path / "small", size=100), "a.txt: goes on past the limit of 100,000")
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("megafp4.hf", "megafp4.hf.tokenizer"):
        monkeypatch.delitem(sys.modules, name)
    refused(large, r"pip install transformers")


def test_tokenizer_with_code_of_its_own_is_not_run(tmp_path):
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="never runs"):
        ids_of(tmp_path / "own.py", f"data.tokenizer={tmp_path}")
    assert not (tmp_path / "ran").exists()


# The cache


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """A small corpus, with the default cache in `tmp_path`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a.jsonl").write_text('{"text": "the", "title": "quick"}')
    return tmp_path / "a.jsonl"


def cached(corpus, pattern="*.tokens"):
    return list((corpus.parent / "cache/megafp4/tokens").glob(pattern))


def test_cache_follows_the_file_the_field_the_tokenizer_and_the_format(corpus, monkeypatch):
    assert tokens_of(corpus) == b"the\xff"
    assert tokens_of(corpus, "data.text_field=title") == b"quick\xff"
    before = corpus.stat()
    corpus.write_text(corpus.read_text().replace("the", "end"))
    os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(corpus) == b"end\xff"
    for size in (50, 100):
        override = f"data.tokenizer={save_tokenizer(corpus.parent / 'tokenizer', size=size)}"
        assert ids_of(corpus, override) == ids_of(corpus, override)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    tokens_of(corpus)
    assert len(cached(corpus)) == 6


def test_jobs_at_once_tokenize_once(corpus, monkeypatch):
    calls = []

    def read_slowly(*arguments):
        calls.append(time.sleep(0.3))
        return documents.read_documents(*arguments)

    monkeypatch.setattr(cache, "read_documents", read_slowly)
    config = load_config([f"data.path={corpus}"]).data
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: open_tokens(config, 256).read(0, 9).tolist(), range(4)))
    assert results == [list(b"the\xff")] * 4
    assert len(calls) == 1


def test_damaged_cache_is_reported_and_rebuilt(corpus):
    tokens_of(corpus)
    (entry,) = cached(corpus)
    os.truncate(entry, entry.stat().st_size - 1)
    with pytest.warns(UserWarning, match="is damaged"):
        assert tokens_of(corpus) == b"the\xff"


def test_corpus_that_changes_meanwhile_is_not_cached(corpus, monkeypatch):
    def read_then_change(path, config):
        yield from documents.read_documents(path, config)
        path.write_text("")

    monkeypatch.setattr(cache, "read_documents", read_then_change)
    with pytest.raises(ValueError, match="changed while"):
        tokens_of(corpus)
    assert not cached(corpus) + cached(corpus, "*.partial")


def test_unusable_cache_folder_is_refused(corpus):
    with pytest.raises(ValueError, match="cannot keep tokens in"):
        tokens_of(corpus, f"data.cache_dir={__file__}")
    with pytest.raises(ValueError, match=r"is within data\.path"):
        tokens_of(corpus.parent)


KILLED_WHILE_TOKENIZING = """
import os, signal, sys
from megafp4.train.command.loading import load_config
from megafp4.train.data.sources import open_tokens
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
open_tokens(load_config(sys.argv[1:]).data, 256)
"""


@pytest.mark.slow
def test_kill_while_tokenizing_leaves_nothing_in_the_way(corpus):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_TOKENIZING, f"data.path={corpus}"]).returncode == -9
    (partial,) = cached(corpus, "*.partial")
    assert not cached(corpus)
    partial.with_name(partial.name.replace(f".{socket.gethostname()}.", ".another-node.")).touch()
    assert tokens_of(corpus) == b"the\xff"
    assert not cached(corpus, "*.partial")


# Several ranks


def load_with_one_slow_node(folder):
    rank = dist.get_rank()
    config = load_config([f"data.path={folder / 'a.txt'}", f"data.cache_dir={folder / str(rank)}"])
    dist.barrier()
    impatient = dist.new_group(timeout=timedelta(seconds=2))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    if rank == 1:
        encode = ByteTokenizer.encode
        ByteTokenizer.encode = lambda *arguments: time.sleep(4) or encode(*arguments)
    training, _ = load_sequences(config)
    dist.barrier(impatient)
    return training.batch(3, 8).tolist()


@pytest.mark.slow
def test_slow_tokenizing_on_one_node_does_not_time_the_others_out(tmp_path):
    (tmp_path / "a.txt").write_text(prose(1000), encoding="utf-8")
    alone, _ = load_sequences(load_config([f"data.path={tmp_path / 'a.txt'}"]))
    assert run_ranks(2, load_with_one_slow_node, tmp_path) == [alone.batch(3, 8).tolist()] * 2


def load_own_copy(folder):
    with pytest.raises(ValueError, match=r"differs between rank 0 .* and rank 1"):
        load_sequences(load_config([f"data.path={folder / str(dist.get_rank())}"]))


@pytest.mark.slow
def test_ranks_with_different_corpora_are_refused(tmp_path):
    for rank in "01":
        (tmp_path / rank).write_text(rank * 9999)
    run_ranks(2, load_own_copy, tmp_path)


# Memory


def memory_growth(small, large, *overrides):
    """How much `large` adds to a process's peak memory, in MiB, after `small` has loaded the libraries."""
    peaks = []
    for path in (small, large):
        training, _ = load_sequences(load_config([f"data.path={path}", *overrides]))
        training.batch(len(training) - 2, 4)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks[1] - peaks[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "encoding", "tokenizer", "repeats"),
    [("a.txt.gz", "utf-16", False, 100), ("a.jsonl.gz", "utf-8", False, 100), ("a.txt.gz", "utf-8", True, 8)],
)
def test_memory_does_not_grow_with_the_text(tmp_path, name, encoding, tokenizer, repeats):
    block = gzip.compress(((json.dumps({"text": prose(200)}) + "\n") * 1200).encode(encoding), compresslevel=1)
    small, large = tmp_path / f"small_{name}", tmp_path / f"large_{name}"
    small.write_bytes(block * 2)
    large.write_bytes(block * repeats)
    overrides = [
        f"data.cache_dir={tmp_path / 'cache'}",
        "model.vocab_size=512",
        *["data.format=text"] * ("txt" in name),
    ]
    if tokenizer:
        overrides.append(f"data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}")
    (growth,) = run_ranks(1, memory_growth, small, large, *overrides)
    assert growth < (100 if tokenizer else 40)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_pair(tmp_path):
    write_pair(tmp_path / "small", [[0] * 9999])
    # Sparse files: 100 million sequences of 100 tokens, of which the index describes the last.
    count = 10**8
    with (tmp_path / "large.idx").open("wb") as index:
        index.write((tmp_path / "small.idx").read_bytes()[:18] + struct.pack("<QQ", count, 0))
        os.pwrite(index.fileno(), struct.pack("<i", 100), 34 + 4 * (count - 1))
        os.pwrite(index.fileno(), struct.pack("<q", 200 * (count - 1)), 34 + 4 * count + 8 * (count - 1))
    with (tmp_path / "large.bin").open("wb") as data:
        data.truncate(200 * count)
    (growth,) = run_ranks(1, memory_growth, tmp_path / "small", tmp_path / "large")
    assert growth < 40
