"""Corpora as people have them. Each form gives the clean file's tokens, or an error that names its cause."""

import bz2
import csv
import dataclasses
import functools
import gzip
import io
import json
import lzma
import re
import zipfile

import pyarrow
import pytest
from pyarrow import ipc, parquet

from megafp4.train.command.loading import load_config
from megafp4.train.data.sources import files_of, open_tokens
from megafp4.train.data.tokens import json_records, text

TEXTS = ['café, "quoted"; and\ttabbed', "two\n\nlines", "日本語", "text"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = b"".join(text.encode() + b"\xff" for text in TEXTS)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
default_data = functools.cache(lambda: load_config().data)


def lines(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(delimiter=",", encoding="utf-8"):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue().encode(encoding)


def columns(writer=parquet.ParquetWriter, records=RECORDS):
    data, output = pyarrow.Table.from_pylist(records), io.BytesIO()
    with writer(output, data.schema) as file:
        for batch in data.to_batches(3):
            file.write_batch(batch)
    return output.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def zipped(content):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr("c.jsonl", content)
    return output.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(content) if isinstance(content, str) else (folder / name).write_bytes(content)
    return folder


def settings_for(path, **settings):
    return dataclasses.replace(default_data(), path=str(path), **settings)


def tokens_of(path, **settings):
    tokens = open_tokens(settings_for(path, **settings), 256)
    return bytes(tokens.read(0, len(tokens)).tolist())


FILES = {
    **dict.fromkeys(("c.jsonl.00", "part-00000", "c.jl", "c.txt", "unpacked by a browser.jsonl.gz"), lines()),
    "shard_00.gz": gzip.compress(lines()),
    "c.jsonl.bz2": bz2.compress(lines()),
    "c.jsonl.xz": lzma.compress(lines()),
    "c.jsonl.zst": zstd(lines()),
    "two frames.jsonl.zstd": zstd(lines(RECORDS[:1])) + zstd(lines(RECORDS[1:])),
    "c.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode("utf-16"),
    "array": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "indented.json": "".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "capitals.jsonl": lines([{"Text": text} for text in TEXTS]),
    "capitals.parquet": columns(records=[{"TEXT": text} for text in TEXTS]),
    "c.csv": table(),
    "capitals.csv": table().replace(b"id,text", b"ID,TEXT"),
    "empty rows.csv": b"\r\n,\r\n" + table(),
    "title.csv": b"sep=;\nOur texts;\n# exported; by hand\n\n" + table(";"),
    "space before a quote.csv": table().replace(b',"', b', "'),
    "space after each comma.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", table()),
    "spaces.csv": table().replace(b"id,text", b"id, text ") + b"  \n",
    "c.CSV.gz": gzip.compress(table()),
    "semicolons.csv": table(";", "utf-8-sig") + b";\r\n",
    "c.tsv": table("\t", "utf-16"),
    "c.parquet": columns(),
    "c.parquet.gzip": columns(),
    "000000_0": columns(),
    "stream.arrow": columns(ipc.new_stream),
    "file.feather": columns(ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_clean_tokens(tmp_path, name):
    assert tokens_of(write(tmp_path, {name: FILES[name]}) / name) == CLEAN


SHARDS = {"v1/a.jsonl": lines(RECORDS[:2]), "v2/b.jsonl": lines(RECORDS[2:])}
OTHER = [{"text": "not for training"}]
FOLDERS = {
    "paperwork": (SHARDS, {"README.md": b"#", "v1/LICENSE": b"MIT", "v2/_SUCCESS": b"", "get.sh": b"curl"}),
    "more paperwork": (SHARDS, dict.fromkeys(("README_zh.md", "README.zh-CN.md", "LICENSE_DATA.txt"), b"#")),
    "splits without extensions": ({"train/web-dev": lines()}, {"test/part-0": lines(OTHER), "valid.txt": b"no"}),
    "splits beside a file that names none": (
        {"data.jsonl": lines()},
        dict.fromkeys(("test.jsonl", "validation/a.jsonl", "data_holdout.jsonl", "Test Set.jsonl"), lines(OTHER))
        | dict.fromkeys(("wiki.valid.txt", "val/a.md", "validation/b.html"), b"no"),
    ),
    "names that only sound like splits": (
        {"a/latest.jsonl": lines(RECORDS[:1]), "b/test_of_time.txt": TEXTS[1].encode()}
        | {"test/test_a.c": TEXTS[2].encode(), "w/contest.jsonl": lines(RECORDS[3:])},
        {"failed export.jsonl": b""},
    ),
    "the Hub's cache": (
        {"snapshots/1/train.jsonl": "../../blobs/a"},
        {"blobs/a": lines(), "blobs/b": lines(OTHER), "refs/main": b"1", "snapshots/1/test.jsonl": "../../blobs/b"},
    ),
    "a link to a sibling": (SHARDS | {"v1/up": ".."}, {"latest": "v2"}),
    "a repository of the Hub": (
        {f"data/train-0000{n}-of-00002.parquet": columns(records=RECORDS[2 * n : 2 * n + 2]) for n in (0, 1)},
        {"data/test-00000-of-00001.parquet": columns(records=OTHER), "dataset_infos.json": b"{}", "a.png": b"\0"},
    ),
    "save_to_disk": (
        {"train/data-00000-of-00001.arrow": columns(ipc.new_stream)},
        dict.fromkeys(("dataset_dict.json", "train/state.json", "train/dataset_info.json"), b"{}")
        | dict.fromkeys(("train/cache-1a.arrow", "validation/data-0.arrow"), columns(ipc.new_stream, OTHER)),
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_the_clean_tokens_and_says_what_it_left_out(tmp_path, name):
    used, left_out = FOLDERS[name]
    assert tokens_of(write(tmp_path, used | left_out)) == CLEAN
    listing = files_of(settings_for(tmp_path))
    assert len(listing.left_out) == len(left_out)
    assert str(tmp_path / min(left_out)) in " ".join(listing.describe_left_out())


def test_a_folder_of_nothing_but_held_out_files_is_read(tmp_path):
    assert tokens_of(write(tmp_path, {"test-0.jsonl": lines(RECORDS[:2]), "test-1.jsonl": lines(RECORDS[2:])})) == CLEAN


def test_an_indented_text_keeps_its_spaces_in_a_table_that_a_program_wrote(tmp_path):
    texts = ["  return 1", ' "quoted" after a space', ' a, "b"']
    with (tmp_path / "c.csv").open("w") as file:
        csv.writer(file).writerows([("id", "text"), *(("a, b", each) for each in texts)])
    assert tokens_of(tmp_path) == b"".join(each.encode() + b"\xff" for each in texts)


def test_version_1_reads_a_folder_as_stored_runs_did(tmp_path):
    write(tmp_path, {"a.csv": b'id,text\n1, "a"', "empty.csv": b"id,text\n1,", "test.jsonl": lines(OTHER)})
    assert tokens_of(tmp_path, version=1) == b' "a"\xffnot for training\xff'
    assert tokens_of(tmp_path / "a.csv", version=1) == b' "a"\xff'
    assert tokens_of(tmp_path / "a.csv") == b"a\xff"


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_json_is_the_same_wherever_chunks_end(tmp_path, monkeypatch, size):
    monkeypatch.setattr(text, "CHUNK_SIZE", size)
    records = [{"text": "🙂\\" * n, "score": [-float("inf"), 1e-20, None, False][n % 4]} for n in range(40)]
    for content in (json.dumps(records).encode(), json.dumps(records, indent=1).encode(), lines(records)):
        assert [each for _, each in json_records.read_json(write(tmp_path, {"c": content}) / "c")] == records


def test_the_work_on_a_long_record_is_linear_and_ends_at_the_limit(tmp_path, monkeypatch):
    parsed, decode = [], json.JSONDecoder.raw_decode
    write(tmp_path, {"c.json": json.dumps([{"text": "a" * 2**22}]).encode()})
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", lambda *each: parsed.append(len(each[1])) or decode(*each))
    assert len(list(json_records.read_json(tmp_path / "c.json"))) == 1
    assert sum(parsed) < 4 * 2**22
    parsed.clear()
    monkeypatch.setattr(json_records, "MAX_DOCUMENT_CHARACTERS", 2**18)
    with pytest.raises(ValueError, match="item 1: longer than the limit"):
        list(json_records.read_json(tmp_path / "c.json"))
    assert sum(parsed) < 4 * 2**18


def test_a_glob_chooses_files_and_every_file_takes_them_all(tmp_path):
    write(tmp_path, SHARDS | {"README.md": b"read me", "v3/c.txt": b"more"})
    assert tokens_of(tmp_path / "v[12]") == tokens_of(tmp_path / "**/*.jsonl") == CLEAN
    assert tokens_of(tmp_path, every_file=True) == b"read me\xff" + CLEAN + b"more\xff"
    assert tokens_of(tmp_path / "README.md") == b"read me\xff"
    with pytest.raises(ValueError, match=r"\*\.csv matches no file"):
        tokens_of(tmp_path / "*.csv")


def test_the_format_can_be_named_and_prose_is_not_taken_for_records(tmp_path):
    write(tmp_path, {"table": table(), "c.jsonl": lines(), "prose": b"text, images and {braces}"})
    assert tokens_of(tmp_path / "table", format="csv") == CLEAN
    assert tokens_of(tmp_path / "c.jsonl", format="text") == lines().rstrip() + b"\xff"
    write(tmp_path, {"code/a.py": b"code", "code/x.csv": b"1,2", "raw.tsv": b'id\ttext\n1\t"Stop," he said'})
    assert tokens_of(tmp_path / "code", format="text") == b"code\xff1,2\xff"
    assert tokens_of(tmp_path / "raw.tsv", format="tsv") == b'"Stop," he said\xff'
    assert tokens_of(tmp_path / "prose") == b"text, images and {braces}\xff"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": lines(), "b.parquet": POINTER}, "b.parquet is a Git LFS pointer"),
        ({"a.jsonl": lines(), "a.jsonl.gz": gzip.compress(lines())}, "a.jsonl and .*a.jsonl.gz begin with the same"),
        ({"a.jsonl": lines(), "a.parquet": columns()}, "begin with the same data"),
        ({"a.jsonl": lines(), "backup/b.jsonl": lines()}, "begin with the same data"),
        ({"a.txt": b"words", "a.txt.xz": lzma.compress(b"words")}, "begin with the same data"),
        ({"c.jsonl": lines(), "c.jsonl.00": lines(RECORDS[:3]), "c.jsonl.01": lines(RECORDS[3:])}, "the same data"),
        ({"c.tsv": b'id\ttext\n1\t"Stop\n2\t6 ft 2"\n'}, "line 3: a quoted text runs over .* data.format=tsv"),
        ({"train.ds": b"(\0M\4\1\1\xe7\x0c"}, "a NUL character, so it is binary"),
        (
            {"c.json": json.dumps({"data": RECORDS}, indent=2).encode()},
            "line 1: .* list of objects is nested in 'data'",
        ),
        ({"c.jsonl": lines([*RECORDS, {"text": None}])}, "line 5: .* that key holds null"),
        ({"c.json": b'{"text": {"0": "a"}}'}, 'that key holds {"0": "a"}'),
        ({"c.json": b'["a"]'}, 'item 1: .* and found "a"'),
        ({"c.json": json.dumps(RECORDS).encode()[:-1]}, "after item 4: .*the array has no end"),
        ({"c.jsonl": lines([*RECORDS, {"messages": []}])}, "line 5: .* found a conversation"),
        ({"a.jsonl": lines(), "b.csv": b"id,text\n1,\n2, "}, "b.csv: 'text' is empty in every record"),
        ({"a.jsonl": lines(), "b.csv": b'text\n""\n'}, "b.csv: 'text' is empty in every record"),
        ({"c.parquet": columns(records=[{"text": ""}])}, "'text' is empty in every record"),
        ({"c.csv": b"text,text\na,b"}, "two columns are called 'text'"),
        ({"c.csv": b"1,a\n2,text\n3,b"}, "line 1: no column 'text'"),
        ({"c.csv": b'\nid,text\n1, "Stop," he said'}, "line 3: not CSV"),
        ({"part-0": table()}, "set data.format=csv"),
        ({"part-0": b'{"content": "a"}'}, "its keys are content. Set data.text_field, or data.format=text"),
        ({"c.csv": b"id,body\n1,a"}, "no column 'text' in 'id,body'"),
        ({"c.csv": b"id,text\n1,a, b"}, "line 2: 3 fields under a header of 2"),
        ({"c.csv": b'id,text\n1,"a'}, "line 2: not CSV"),
        ({"c.json": json.dumps(RECORDS).encode()[:-9]}, "after item 3: not JSON"),
        ({"c.parquet": columns(records=[{"body": "a"}])}, "no column 'text', only body"),
        ({"c.parquet": columns(records=[{"text": "a"}, {"text": None}])}, "row 2: .* that key holds null"),
        ({"c.parquet": columns()[:-9]}, "c.parquet cannot be read"),
        ({"c.jsonl.zst": zstd(lines())[:-9]}, "c.jsonl.zst cannot be read"),
        ({"c.zip": zipped(lines())}, "unpack any archive"),
        ({"README.md": b"#"}, "holds no data, only README.md"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_an_error_names_its_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        tokens_of(write(tmp_path, files))
