"""A few sequences of a corpus or of a run's data, for evaluating or calibrating a model outside the trainer."""

import re

from megafp4.train.checkpoint.manifest import Manifest
from megafp4.train.config.schema import DataConfig
from megafp4.train.data.batch import Batch, read_batch
from megafp4.train.data.sequences import split_corpora, whole_corpus
from megafp4.train.data.sources import open_tokens


def sample_corpus(
    path: str, tokenizer: str, vocab_size: int, length: int, count: int, text_field: str = "text"
) -> Batch:
    """Return up to `count` sequences of `length` tokens, from all over the corpus at `path`, and always the same."""
    data = DataConfig(path, text_field, tokenizer, cache_dir=None, sequence_length=length, validation_share=0)
    try:
        sequences = whole_corpus(open_tokens(data, vocab_size), length, path)
    except ValueError as error:
        message = re.sub(r"\bdata\.path\b", "the corpus", str(error))
        raise ValueError(
            message.replace("data.sequence_length", "--length").replace("data.text_field", "--text-field")
        ) from None
    return read_batch(sequences, 0, min(count, len(sequences)), document_masks=False)


def sample_run(manifest: Manifest, count: int, held_out: bool) -> Batch:
    """Return up to `count` of the first training or held-out sequences of the run that wrote `manifest`."""
    data, vocab_size = DataConfig(**manifest.settings["data"]), manifest.settings["model"]["vocab_size"]
    sequences = split_corpora(data, vocab_size, batch_size=1, seed=manifest.progress.seed)[held_out]
    return read_batch(sequences, 0, min(count, len(sequences)), data.document_masks)
