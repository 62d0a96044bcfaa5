"""Opens what the data settings name as one stream of tokens."""

import contextlib
import zlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megafp4.parallel import Group
from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.cache import cache_folder, cached_tokens
from megafp4.train.data.tokens.files import Listing, list_files
from megafp4.train.data.tokens.hugging_face import HuggingFaceTokenizer
from megafp4.train.data.tokens.indexed import find_pair, open_pair
from megafp4.train.data.tokens.token_file import TokenFile
from megafp4.train.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from megafp4.train.runtime.watchdog import waiting_for_others

_TIME_TO_TOKENIZE = timedelta(days=7)
TOKENS_TO_SAMPLE = 1 << 16


def describe_source(config: DataConfig) -> str:
    """Return the name of `config`'s corpus, and of its tokenizer if it has one, for messages."""
    total = sum(config.corpora.values())
    shares = [f"{100 * weight / total:.3g}% {path}" for path, weight in config.corpora.items()]
    source = ", ".join(shares) if config.blend else config.path or "Python's standard library"
    return source if config.tokenizer is None else f"{source} (tokenizer {config.tokenizer})"


def tokenizer_name(config: DataConfig) -> str | None:
    """Return the tokenizer that `config` uses: a Hugging Face name, an absolute folder, or "bytes".

    It is None if a training corpus is a .bin/.idx pair, and the settings name no tokenizer.
    """
    if config.tokenizer is not None:
        folder = Path(config.tokenizer).expanduser()
        return str(folder.resolve()) if folder.is_dir() else config.tokenizer
    try:
        return None if any(map(is_pair, config.corpora)) else "bytes"
    except ValueError:  # half of the pair has gone since the start
        return None


def is_pair(path: str | None) -> bool:
    """Return whether the corpus at `path` is a .bin/.idx pair, and so holds tokens instead of text."""
    return path is not None and find_pair(Path(path).expanduser()) is not None


def files_of(config: DataConfig) -> Listing:
    """Return the files that hold the tokens or the text of the corpus at `config.path`, and those left out."""
    try:
        pair = None if config.path is None else find_pair(Path(config.path).expanduser())
        return Listing([pair[0]], {}) if pair else list_files(config)
    except OSError as error:
        raise ValueError(f"{config.path} cannot be read: {error}") from None


@contextlib.contextmanager
def patient_group() -> Iterator[Group]:
    """Give a group of all ranks whose collectives outwait tokenizing, or None if this is the only rank."""
    # A node that has the tokens cached may wait hours for one that has not, so this group has its own timeout.
    # A rank that dies closes its connections, which ends the wait.
    several = dist.is_initialized() and dist.get_world_size() > 1
    group = dist.new_group(backend="gloo", timeout=_TIME_TO_TOKENIZE) if several else None
    yield group
    if group is not None:
        dist.destroy_process_group(group)


def open_on_all_ranks(config: DataConfig, vocab_size: int, group: Group) -> TokenFile:
    """Return `open_tokens(config, vocab_size)` once every rank has the corpus, and all have the same one.

    `group` is from `patient_group`, and all of its ranks must call this.
    """
    tokens = open_tokens(config, vocab_size)
    # Reading both ends also refuses most corpora of another vocabulary before training starts.
    ends = [tokens.read(start, TOKENS_TO_SAMPLE) for start in (0, max(0, len(tokens) - TOKENS_TO_SAMPLE))]
    if group is not None:
        summary = torch.tensor([len(tokens), *(zlib.crc32(end.data) for end in ends)])
        summaries = [torch.empty_like(summary) for _ in range(dist.get_world_size())]
        with waiting_for_others():
            dist.all_gather(summaries, summary, group=group)
        for rank, other in enumerate(summaries):
            if not torch.equal(other, summaries[0]):
                raise ValueError(
                    f"{describe_source(config)} differs between rank 0 ({summaries[0][0]} tokens) and rank {rank} "
                    f"({other[0]} tokens): give every node the same files and tokenizer"
                )
    return tokens


def open_tokens(config: DataConfig, vocab_size: int) -> TokenFile:
    """Return the tokens of all documents of `config`'s corpus, end to end, whose ids must be below `vocab_size`.

    Text is tokenized first if the cache does not hold it.
    """
    try:
        if config.path is not None and (pair := find_pair(Path(config.path).expanduser())):
            _load_tokenizer(config, vocab_size)  # for its check of the size
            return open_pair(*pair, vocab_size)
        _refuse_cache_within_corpus(config)
        files = list_files(config).files
        return cached_tokens(files, _load_tokenizer(config, vocab_size), config, vocab_size)
    except OSError as error:
        raise ValueError(f"{describe_source(config)} cannot be read: {error}") from None


def _load_tokenizer(config: DataConfig, vocab_size: int) -> Tokenizer:
    name = config.tokenizer
    tokenizer: Tokenizer = ByteTokenizer() if name is None else HuggingFaceTokenizer(name, config.version > 1)
    if tokenizer.vocab_size > vocab_size:
        raise ValueError(
            f"data.tokenizer: {name or 'bytes'} has {tokenizer.vocab_size} tokens, but model.vocab_size is "
            f"{vocab_size}. Set model.vocab_size={-(-tokenizer.vocab_size // 128) * 128}"
        )
    return tokenizer


def _refuse_cache_within_corpus(config: DataConfig) -> None:
    if config.path is None:
        return
    root, cache = Path(config.path).expanduser().resolve(), cache_folder(config).resolve()
    if cache.is_relative_to(root) and not any(part.startswith(".") for part in cache.relative_to(root).parts):
        raise ValueError(f"data.cache_dir: {cache} is within data.path, and would be read as text; choose another")
