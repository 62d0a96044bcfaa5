"""Weighted blends, a validation corpus of its own, and where documents start."""

import itertools
import json

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megafp4.hf.tokenizer import byte_tokenizer
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.data.sequences import fingerprint, load_sequences
from megafp4.train.data.sources import open_tokens, tokenizer_name


def write_pair(prefix, documents):
    """Each document is a list of sequences, as when Megatron's preprocessing splits sentences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def settings(*overrides):
    return load_config(["recipe=none", "data.sequence_length=8", "model.vocab_size=30000", *overrides])


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    """A token tells its corpus, by its ten thousands, and its place there."""
    monkeypatch.chdir(tmp_path)
    for number, (name, size) in enumerate({"a": 801, "b": 8001, "c": 161}.items()):
        write_pair(name, [[piece.tolist()] for piece in np.array_split(10000 * number + np.arange(size), 7)])


def test_token_shares_match_the_weights_and_each_corpus_keeps_its_order(corpora):
    training, validation = load_sequences(settings("data.blend=[6,a,3,b,1,c]"))
    alone = [load_sequences(settings(f"data.path={name}")) for name in "abc"]
    # The second stretch crosses the point at which the table of turns repeats.
    for series, part, first in ((training, 0, 0), (training, 0, 2**20 - 500), (validation, 1, 0)):
        batch, positions = series.batch(first, 1000), series.positions(first, 1000)
        for number, share in enumerate((0.6, 0.3, 0.1)):
            own = batch[:, 0] // 10000 == number
            assert (batch // 10000 == number).double().mean() == pytest.approx(share, abs=0.002)
            places = [place for place in range(round(share * first) - 2, round(share * first) + 3) if place >= 0]
            corpus, count = alone[number][part], int(own.sum())
            place = next(each for each in places if torch.equal(batch[own], corpus.batch(each, count)))
            assert torch.equal(positions[own], corpus.positions(place, count))
    assert not set(training.batch(0, 5000)[:, 0].tolist()) & set(validation.batch(0, 500)[:, 0].tolist())


def test_a_blend_has_one_order_however_long_the_run_is_and_however_it_is_written(corpora):
    short, long = settings("data.blend=[0.7,a,0.3,b]"), settings("data.blend={a:7,b:3}", "train.steps=1000000000")
    whole, series = load_sequences(short)[0].batch(0, 400), load_sequences(long)[0]
    assert torch.equal(whole, torch.cat([series.batch(first, 8) for first in range(0, 400, 8)]))
    assert tokenizer_name(short.data) is None


def test_a_validation_corpus_leaves_all_of_the_other_for_training(corpora):
    training, validation = load_sequences(settings("data.path=a", "data.validation_path=c"))
    assert sorted(training.batch(0, len(training))[:, 0].tolist()) == list(range(0, 800, 8))
    assert sorted(validation.batch(0, len(validation))[:, 0].tolist()) == list(range(20000, 20160, 8))


def test_other_corpora_or_weights_give_another_fingerprint_and_folder(corpora):
    choices = ["path=a", "blend=[1,a,1,b]", "blend=[2,a,1,b]", "blend=[1,a,1,c]"]
    choices += ["path=a validation_path=b", "path=a validation_path=c", "path=b validation_path=c"]
    configs = [settings(*(f"data.{each}" for each in choice.split())) for choice in choices]
    assert len({fingerprint(config.data, *load_sequences(config)) for config in configs}) == len(choices)
    assert len({run_directory(config) for config in configs}) == len(choices)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("blend=[1,a] path=b", "set only one"),
        ("blend=a", r"must be \[weight, path"),
        ("blend=[1,a,1]", r"must be \[weight, path"),
        ("blend=[a,b]", "needs a weight above 0 before it, not 'a'"),
        ("blend=[1,a,0,b]", "needs a weight above 0"),
        ("blend=[1,2024]", "2024 is not a path"),
        ("blend=[1,a,2,./a]", "names ./a twice"),
        ("blend=[1,a,1e-9,b]", "1e-09 is too small"),
        ("blend=[1,a,1,gone]", "data.blend: gone does not exist"),
        ("blend=[1,b,1,c] sequence_length=64", "c has 161 tokens: too few"),
        ("path=b validation_path=gone", "data.validation_path: gone does not exist"),
        ("path=b validation_path=c sequence_length=161", "data.validation_path: c has 161 tokens"),
    ],
)
def test_bad_corpora_are_refused(corpora, overrides, message):
    with pytest.raises(ValueError, match=message):
        load_sequences(settings(*(f"data.{each}" for each in overrides.split())))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("path=b validation_path=b.idx", "data.path and data.validation_path both hold .*b.bin"),
        ("path=texts validation_path=texts/one.jsonl", "data.path and data.validation_path both hold .*one.jsonl"),
        ("blend=[1,a,1,b] validation_path=a", "data.blend and data.validation_path both hold .*a.bin"),
        ("blend=[1,a,1,a.bin]", "data.blend holds .*a.bin twice"),
        ("blend=[1,texts,1,texts/one.jsonl]", "data.blend holds .*one.jsonl twice"),
        ("blend=[1,b,1,texts]", "b holds token 1.*, and texts would be read as bytes: set data.tokenizer"),
        ("path=b validation_path=texts", "b holds token 1.*, and texts would be read as bytes"),
        ("path=texts validation_path=b", "b holds token 1.*, and texts would be read as bytes"),
    ],
)
def test_corpora_that_share_a_file_or_differ_in_their_tokens_are_refused(corpora, overrides, message, tmp_path):
    (tmp_path / "texts").mkdir()
    for name in ("one", "two"):
        write_lines(tmp_path / f"texts/{name}.jsonl", [f"{name} line"] * 50)
    with pytest.raises(ValueError, match=message):
        load_sequences(settings(*(f"data.{each}" for each in overrides.split())))


def test_text_blends_with_a_pair_of_bytes_or_of_the_named_tokenizer(corpora, tmp_path):
    write_lines(tmp_path / "text.jsonl", ["xxxxxxx"] * 50)
    write_pair("bytes", [[[7] * 400]])
    byte_tokenizer().save_pretrained("tokenizer")
    for overrides in (
        ["data.blend=[1,text.jsonl,1,bytes]"],
        ["data.blend=[1,text.jsonl,1,b]", "data.tokenizer=tokenizer"],
    ):
        batch = load_sequences(settings(*overrides))[0].batch(0, 10)
        assert (batch[:, 0] == ord("x")).sum() == 5


@pytest.mark.parametrize("kind", ["lines", "folder", "tokenizer", "pair"])
def test_positions_restart_at_each_document(kind, tmp_path):
    lengths, path, overrides = [5, 2, 2, 21, 8, 3], tmp_path / "corpus.jsonl", []
    texts = ["x" * (length - 1) for length in lengths]
    if kind == "pair":
        # With no end tokens, with documents of two sequences, and with empty ones.
        write_pair(path, [[], *([[7] * (length - 1), [7]] for length in lengths), []])
    elif kind == "folder":
        path.mkdir()
        for number, text in enumerate(texts):
            (path / f"{number}.txt").write_text(text)
    else:
        write_lines(path, texts)
    if kind == "tokenizer":
        byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
        overrides = [f"data.tokenizer={tmp_path / 'tokenizer'}"]
    tokens = open_tokens(settings(f"data.path={path}", *overrides).data, 30000)
    in_document = list(itertools.chain(*map(range, lengths)))
    assert len(tokens) == len(in_document) and tokens.has_several_documents()
    for start in range(len(tokens) - 8):
        expected = [min(offset, in_document[start + offset]) for offset in range(9)]
        assert tokens.positions(start, 9).tolist() == expected


def test_masks_are_refused_where_there_are_no_documents(tmp_path):
    (tmp_path / "book.txt").write_text("One paragraph.\n\nAnother.\n\n" * 20)
    write_pair(tmp_path / "joined", [[[1] * 200, [2] * 200]])
    for name in ("book.txt", "joined"):
        with pytest.raises(ValueError, match=f"document_masks: .*{name} is not divided into documents"):
            load_sequences(settings(f"data.path={tmp_path / name}", "data.document_masks=true"))
