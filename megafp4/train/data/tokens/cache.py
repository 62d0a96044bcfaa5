"""Tokenizes text files once, into a file that every rank and job then maps."""

import fcntl
import hashlib
import json
import os
import socket
import struct
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.boundaries import AfterEndToken
from megafp4.train.data.tokens.chat import pack_conversations
from megafp4.train.data.tokens.conversations import holds_conversations
from megafp4.train.data.tokens.copies import refuse_copies
from megafp4.train.data.tokens.documents import read_documents
from megafp4.train.data.tokens.formats import named_format
from megafp4.train.data.tokens.token_file import FLAG_BITS, AtStartFlag, ChatFile, TokenFile
from megafp4.train.data.tokens.tokenizer import Tokenizer
from megafp4.train.runtime.watchdog import waiting_for_others

FORMAT_VERSION = 2  # raise it when the layout changes. Other tokens for the same file need a new `data.version`

Tokens = Iterator[np.ndarray]

_HEADER = struct.Struct("<8sQQQ")  # magic, version, bytes a token, tokens
_MAGIC = b"MFP4TOKS"
_SECONDS_BETWEEN_REPORTS = 30


def cache_folder(config: DataConfig) -> Path:
    """Return the folder for tokenized corpora: `config.cache_dir`, or megafp4/tokens in the user's cache."""
    if config.cache_dir is not None:
        return Path(config.cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megafp4" / "tokens"


def cached_tokens(files: list[Path], tokenizer: Tokenizer, config: DataConfig, vocab_size: int) -> TokenFile:
    """Return the tokens of text files from the cache, where one process puts them first if they are missing.

    Args:
        files: The corpus's files, in order.
        tokenizer: Turns their documents into tokens.
        config: The data settings, for the cache's folder, the files' format and the text field of their records.
        vocab_size: The model's vocabulary size, which every id that is read must be below.
    """
    settings: list[Any] = [tokenizer.fingerprint, config.format, config.every_file]
    if config.version > 1:  # a stored run of version 1 keeps the tokens that it has cached
        settings.append(config.version)

    def checked(tokens: Tokens) -> Tokens:
        if not config.every_file:
            refuse_copies(files, config)
        yield from tokens

    if holds_conversations(files, config):
        length, dtype = config.sequence_length, _dtype_for(tokenizer.vocab_size << FLAG_BITS)
        packed = checked(pack_conversations(files, config, tokenizer.for_chat(), tokenizer.end_token))
        entry = _entry(cache_folder(config), files, [*settings, "conversations", length], dtype, packed)
        return ChatFile(entry, dtype, _count(entry, dtype), vocab_size, AtStartFlag(), _HEADER.size)
    dtype = _dtype_for(tokenizer.vocab_size)
    tokens = checked(tokenizer.encode(document for file in files for document in read_documents(file, config)))
    entry = _entry(cache_folder(config), files, [*settings, config.text_field], dtype, tokens)
    boundaries = AfterEndToken(tokenizer.end_token, also_starts=tokenizer.start_tokens[:1] == [tokenizer.end_token])
    return TokenFile(entry, dtype, _count(entry, dtype), vocab_size, boundaries, _HEADER.size)


def _dtype_for(values: int) -> np.dtype:
    return np.dtype(np.min_scalar_type(values - 1)).newbyteorder("<")


def _entry(folder: Path, files: list[Path], settings: list[Any], dtype: np.dtype, tokens: Tokens) -> Path:
    """Return the cache's file for `files` as read with `settings`. `tokens` is only run if that file is missing."""
    entry = folder / f"{_key(files, settings)}.tokens"
    try:
        # A finished entry needs no lock, so a read-only cache serves.
        if not _is_whole(entry, dtype):
            folder.mkdir(parents=True, exist_ok=True)
            with entry.with_suffix(".lock").open("a") as lock:
                # The system drops this lock with the process, so a killed job leaves none behind.
                with waiting_for_others():
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(entry, dtype):
                    _build(entry, dtype, files, settings, tokens)
    except OSError as error:
        raise ValueError(f"data.cache_dir: cannot keep tokens in {folder} ({error}); choose another folder") from None
    return entry


def _key(files: list[Path], settings: list[Any]) -> str:
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, *settings]).encode())
    for path in files:
        status = path.stat()
        # The change time catches a file replaced by one with the same size and date, as `cp -p` and tar can do.
        identity = [str(path.resolve()), named_format(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        digest.update(json.dumps(identity).encode())
    return digest.hexdigest()[:32]


def _count(entry: Path, dtype: np.dtype) -> int:
    return (entry.stat().st_size - _HEADER.size) // dtype.itemsize


def _header(dtype: np.dtype, count: int) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, dtype.itemsize, count)


def _is_whole(entry: Path, dtype: np.dtype) -> bool:
    try:
        with entry.open("rb") as file:
            return file.read(_HEADER.size) == _header(dtype, max(0, _count(entry, dtype)))
    except FileNotFoundError:
        return False


def _build(entry: Path, dtype: np.dtype, files: list[Path], settings: list[Any], tokens: Tokens) -> None:
    if entry.exists():
        warnings.warn(f"{entry} is damaged: tokenizing the corpus again", stacklevel=1)
    # Some cluster file systems lock within a node only. Each node then writes a file of its own, and the first wins.
    partial = entry.with_suffix(f".{socket.gethostname()}.partial")
    try:
        _write(partial, dtype, tokens)
        if _key(files, settings) != entry.stem:
            raise ValueError("data.path changed while it was being tokenized: start again once it is complete")
        if not _is_whole(entry, dtype):
            partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)
    for leftover in entry.parent.glob(f"{entry.stem}.*.partial"):
        leftover.unlink(missing_ok=True)


def _write(path: Path, dtype: np.dtype, pieces: Tokens) -> None:
    count, reported = 0, time.monotonic()
    with path.open("wb") as output:
        output.seek(_HEADER.size)
        for tokens in pieces:
            output.write(tokens.astype(dtype, copy=False).data)
            count += len(tokens)
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                print(f"tokenizing into {path.parent}: {count:,} tokens so far", flush=True)
                reported = time.monotonic()
        output.seek(0)
        output.write(_header(dtype, count))
        output.flush()
        os.fsync(output.fileno())
