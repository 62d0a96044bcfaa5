"""Finds the files that `data.path` names, and leaves out those that are not the corpus."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import named_format, uncompressed_name

# What describes a data set, and what Spark, the `datasets` library and file managers leave beside one.
_PAPERWORK = re.compile(
    r"((readme|licen[cs]e)([-_.][a-z]{2,7}){0,2}?|copying|notice|citation|changelog|changes|datasheet|urls)"
    r"(\.(md|txt|rst|html|cff|bib))?"
    r"|dataset_(infos?|dict)\.json|_success|_(common_)?metadata|thumbs\.db|desktop\.ini"
    r"|(md5|sha\d+|check)sums?(\.txt)?|.*\.(md5|sha\d+|crc)"
)
_HELPERS = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".log", ".lock", ".png", ".jpg", ".jpeg", ".svg", ".pdf")
_SPLIT_IN_VERSION_1 = re.compile(
    r"(?<![a-z ])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z ])"
)
_HELD_OUT = r"test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|(?:hold|held)[-_ ]?out"
_SPLIT = re.compile(rf"(?<![a-z ])(?:(train(?:ing)?)|{_HELD_OUT})(?: ?(?:set|data|split))?(?![a-z ])")
# In the name of a book or a page, such a word is a split only if no other word follows it.
_AFTER_A_SPLIT = re.compile(r"([-_]?\d+(-of-\d+)?)*([./]|$)")
_TEXT_SHARD = re.compile(r"|\.(txt|text|raw|tokens|\d+)")  # the extensions under which plain text comes in splits
_NAMES_SHOWN = 4


class Listing(NamedTuple):
    """A corpus's `files` in order, and the reason for each of the others that were found and `left_out`."""

    files: list[Path]
    left_out: dict[Path, str]

    def describe_files(self) -> str:
        """Return the files' count and size and the first few names, as one line."""
        megabytes = sum(path.stat().st_size for path in self.files) / 1e6
        return f"{len(self.files):,}, of {megabytes:,.1f} MB: {_first_few([path.name for path in self.files])}"

    def describe_left_out(self) -> list[str]:
        """Return a line for each reason to leave files out, with the first few of them."""
        by_reason: dict[str, list[str]] = {}
        for path, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(str(path))
        return [f"{_first_few(paths)} ({reason})" for reason, paths in by_reason.items()]


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)


def list_files(config: DataConfig) -> Listing:
    """List `config.path`: a file, a folder at any depth, or a glob. Hidden files are not listed.

    Without a path, the corpus is the top-level modules of Python's standard library.
    """
    if config.path is None:
        return Listing(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")), {})
    root = Path(config.path).expanduser()
    matches = [root] if root.exists() else map(Path, glob.glob(str(root), recursive=True))
    found = sorted({file for match in matches for file in _walk(match)})
    if not found:
        is_glob = glob.escape(str(root)) != str(root)
        fault = "holds no files" if root.exists() else "matches no file" if is_glob else "does not exist"
        raise ValueError(f"data.path: {root} {fault}")
    left_out = {} if config.every_file or root.is_file() else _not_the_corpus(found, config)
    files = [path for path in found if path not in left_out]
    if not files:
        example = f"{found[0].name} ({left_out[found[0]]})"
        raise ValueError(f"data.path: {root} holds no data, only {example} and the like; see data.every_file")
    for path in files:
        if not path.is_file():
            raise ValueError(f"data.path: {path} is a broken link, a pipe or a device, not a file")
        if path.suffix.lower() in (".bin", ".idx"):
            raise ValueError(f"data.path: {root} holds {path.name}; name one .bin/.idx pair, not its folder")
    return Listing(files, left_out)


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `path`, or the files under it. Links are followed, but for those back to a folder `above`."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child, above | {real})


def _not_the_corpus(found: list[Path], config: DataConfig) -> dict[Path, str]:
    left_out = {path: "not data" for path in found if _is_paperwork(path)}
    records = {path for path in found if path not in left_out and named_format(path) and config.format != "text"}
    if records:
        left_out |= {path: "not data" for path in found if path.suffix.lower() in _HELPERS}
    texts = {path for path in found if _TEXT_SHARD.fullmatch(Path(uncompressed_name(path)).suffix)}
    if config.version == 1:
        held_out = _splits_beside_training((records | texts) - left_out.keys())
    else:
        left_out |= {
            path: "empty" for path in set(found) - left_out.keys() if path.is_file() and not path.stat().st_size
        }
        held_out = _held_out(set(found) - left_out.keys(), records, texts)
    left_out |= dict.fromkeys(held_out, "not the training split")
    seen: set[Path] = set()
    # The path with the fewest links stands for a file, so that adding a link does not change the corpus's order.
    for path in sorted((path for path in found if path not in left_out), key=_count_links):
        if (real := path.resolve()) in seen:
            left_out[path] = "a link to a file that is read"
        seen.add(real)
    return dict(sorted(left_out.items()))


def _held_out(files: set[Path], records: set[Path], texts: set[Path]) -> list[Path]:
    """Return those of `files` that belong to a test or validation split, unless all do."""
    splits = {path: split for path, split in _find_splits(files, _SPLIT).items() if split}
    has_training = any(split[1] for split in splits.values())

    def is_held_out(path: Path, split: re.Match[str]) -> bool:
        if path in records or (has_training and path in texts):
            return True
        if path in texts or path.suffix.lower() == ".md":
            return bool(_AFTER_A_SPLIT.match(split.string, split.end()))
        # Source code has its own tests, which are text like the rest. Only a whole folder of it can be a split.
        is_folder = split.string.startswith(f"{split[0]}/")
        return is_folder and (has_training or not split[0].startswith(("test", "dev", "eval")))

    held_out = [path for path, split in splits.items() if not split[1] and is_held_out(path, split)]
    return held_out if len(held_out) < len(files) else []


def _splits_beside_training(shards: set[Path]) -> list[Path]:
    """Return what `data.version=1` holds out of `shards`: the other splits, if one is named as the training split."""
    splits = _find_splits(shards, _SPLIT_IN_VERSION_1)
    has_training = any(split and split[1] for split in splits.values())
    return [path for path, split in splits.items() if has_training and split and not split[1]]


def _find_splits(files: set[Path], words: re.Pattern[str]) -> dict[Path, re.Match[str] | None]:
    top = os.path.commonpath([path.absolute().parent for path in files] or [Path("/")])
    # The first such word of a path decides, so train/web-dev.jsonl is for training.
    return {path: words.search(str(path.absolute().relative_to(top)).lower()) for path in files}


def _is_paperwork(path: Path) -> bool:
    name = path.name.lower()
    if path.parent.name in ("blobs", "refs"):  # the Hub's cache, whose snapshots link to them under their real names
        return (path.parent.parent / "snapshots").is_dir()
    if name == "state.json" or (name.startswith("cache-") and name.endswith(".arrow")):
        return path.with_name("dataset_info.json").exists()
    return bool(_PAPERWORK.fullmatch(name)) and (name.startswith("dataset_") or not named_format(path))


def _count_links(path: Path) -> int:
    return sum(part.is_symlink() for part in (path, *path.parents))
