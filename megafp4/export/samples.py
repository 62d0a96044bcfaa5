"""A few sequences of a corpus or of a run's data, for evaluating or calibrating a model outside the trainer."""

import re
import sys

from megafp4.train.checkpoint.manifest import Manifest
from megafp4.train.config.schema import DATA_VERSION, DataConfig
from megafp4.train.data.batch import Batch, read_batch
from megafp4.train.data.sequences import fingerprint, split_corpora, whole_corpus
from megafp4.train.data.sources import files_of, open_tokens

# The readers' errors name the trainer's settings.
_AS_FLAGS = {
    "data.path": "the corpus",
    "data.sequence_length": "--length",
    "data.text_field": "--text-field",
    "data.format=": "--data-format ",
}


def sample_corpus(
    path: str, tokenizer: str, vocab_size: int, length: int, count: int, text_field: str = "text", format: str = "auto"
) -> Batch:
    """Return up to `count` sequences of `length` tokens, from all over the corpus at `path`, and always the same.

    A sequence of text starts with the tokenizer's start token, if that is what a server would give the model.
    """
    from megafp4.hf.tokenizer import load_tokenizer

    data = DataConfig(
        path, text_field, tokenizer, None, length, validation_share=0, format=format, version=DATA_VERSION
    )
    try:
        for line in files_of(data).describe_left_out():
            print(f"left out: {line}", file=sys.stderr)
        sequences = whole_corpus(open_tokens(data, vocab_size), length, path)
    except ValueError as error:
        raise ValueError(re.sub(r"\bdata\.\w+=?", lambda key: _AS_FLAGS.get(key[0], key[0]), str(error))) from None
    batch = read_batch(sequences, 0, min(count, len(sequences)), document_masks=False)
    loaded = load_tokenizer(tokenizer)
    if batch.answers is None and loaded("a").input_ids[0] == loaded.bos_token_id:
        batch.tokens[:, 0] = loaded.bos_token_id
    return batch


def sample_run(manifest: Manifest, count: int, held_out: bool) -> Batch:
    """Return up to `count` of the first training or held-out sequences of the run that wrote `manifest`."""
    data, vocab_size = DataConfig(**manifest.settings["data"]), manifest.settings["model"]["vocab_size"]
    advice = f"name a corpus with {'--data' if held_out else '--calibrate'}"
    try:
        parts = split_corpora(data, vocab_size, batch_size=1, seed=manifest.progress.seed)
    except ValueError as error:
        raise ValueError(f"the run's {error}. Start from the folder that the run did, or {advice}") from None
    if held_out and fingerprint(data, *parts) != manifest.progress.data_fingerprint:
        raise ValueError(f"the run's data has changed, so its held-out part may have been trained on: {advice}")
    sequences = parts[held_out]
    return read_batch(sequences, 0, min(count, len(sequences)), data.document_masks)
