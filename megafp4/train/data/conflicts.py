"""Refuses corpora that are each sound, but would give a wrong run together."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from megafp4.train.data.sources import TOKENS_TO_SAMPLE, is_pair
from megafp4.train.data.tokens.token_file import TokenFile
from megafp4.train.data.tokens.tokenizer import ByteTokenizer


def refuse_shared_files(files: Iterable[tuple[str, Path]]) -> None:
    """Raise `ValueError` if two corpora hold the same file, since validation would then be on trained text.

    `files` has each corpus's files once, with the setting that names the corpus.
    """
    owners: dict[Path, str] = {}
    for setting, file in files:
        if file in owners:
            holders = f"{owners[file]} and {setting} both hold {file}"
            fault = f"{setting} holds {file} twice" if owners[file] == setting else holders
            raise ValueError(f"{fault}: keep each file in one corpus, so that no held-out text is trained on")
        owners[file] = setting


def refuse_bytes_beside_other_tokens(corpora: Mapping[str | None, TokenFile]) -> None:
    """Raise `ValueError` if `corpora`, opened without a tokenizer, mix text with a .bin/.idx pair that is not bytes."""
    texts = [path or "the default corpus" for path in corpora if not is_pair(path)]
    for path, tokens in corpora.items() if texts else ():
        if (largest := tokens.read(0, TOKENS_TO_SAMPLE).max(initial=0)) >= ByteTokenizer.vocab_size:
            raise ValueError(
                f"{path} holds token {largest}, and {texts[0]} would be read as bytes: "
                f"set data.tokenizer to the one that made {path}"
            )
