"""Measures a model's perplexity on a corpus, and how far its predictions are from another model's."""

import argparse
import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from megafp4.commands import models
from megafp4.commands.models import OpenModel, open_model
from megafp4.conversion.progress import progress
from megafp4.export.samples import sample_corpus, sample_run
from megafp4.train.config.values import DATA_FORMATS
from megafp4.train.data.batch import Batch

_DEFAULT_LENGTH = 512


def main(arguments: Sequence[str], program: str) -> int:
    """Run the command on `arguments`, and return its exit status."""
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("model", help=models.HELP)
    parser.add_argument("--against", metavar="MODEL", help="also give the KL divergence from this model")
    parser.add_argument("--data", metavar="CORPUS", help="as data.path; a run's default is its held-out sequences")
    parser.add_argument("--text-field", default="text", help="as data.text_field, with --data")
    parser.add_argument("--data-format", default="auto", choices=DATA_FORMATS, help="as data.format, with --data")
    parser.add_argument("--length", type=int, help=f"tokens a sequence, with --data; default: {_DEFAULT_LENGTH}")
    parser.add_argument("--sequences", type=int, default=32, help="at most this many; default: 32")
    parser.add_argument("--tokenizer", help="a Hugging Face name or folder, instead of the model's own")
    options = parser.parse_args(arguments)
    if options.sequences < 1 or (options.length is not None and options.length < 1):
        parser.error("--sequences and --length must be at least 1")
    if options.length and not options.data:
        parser.error("--length needs --data, since a run's held-out sequences have its own length")

    with contextlib.ExitStack() as stack:
        measured = stack.enter_context(open_model(options.model, options.tokenizer))
        batch = _read_sequences(options, measured)
        others = [stack.enter_context(open_model(options.against, options.tokenizer))] if options.against else []
        if others and others[0].tokenizer.get_vocab() != measured.tokenizer.get_vocab():
            raise ValueError(f"{options.model} and {options.against} have different vocabularies")
        losses, divergence = measure([each.model for each in (measured, *others)], batch)
    print(f"{'tokens':<15}{int(batch.counted_labels().sum()):,} in {len(batch.tokens)} sequences")
    for name, opened, loss in zip((options.model, options.against), (measured, *others), losses, strict=False):
        print(f"{'perplexity':<15}{math.exp(min(loss, 700)):.3f}  loss {loss:.4f}  {name}, {opened.precision}")
    if others:
        print(f"{'KL divergence':<15}{divergence:.4f} nats a token, from {options.against}")
    return 0


def _read_sequences(options: argparse.Namespace, opened: OpenModel) -> Batch:
    if options.data:
        config = opened.model.config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None) or math.inf
        length = options.length or int(min(_DEFAULT_LENGTH, longest))
        if length > longest:
            raise ValueError(f"--length is {length}, and {options.model} has only {longest} positions")
        tokenizer = opened.tokenizer.name_or_path
        reading = options.text_field, options.data_format
        return sample_corpus(options.data, tokenizer, config.vocab_size, length, options.sequences, *reading)
    if opened.manifest is None:
        raise ValueError(f"{options.model} is not a run, so it has no held-out text: name a corpus with --data")
    return sample_run(opened.manifest, options.sequences, held_out=True)


@torch.no_grad()
def measure(compared: list[Any], batch: Batch) -> tuple[list[float], float]:
    """Return the mean loss of each of one or two models on `batch`, and KL(the last ‖ the first), in nats a token."""
    device, losses, divergence = compared[0].device, [0.0] * len(compared), 0.0
    for tokens, counted in progress(list(batch.documents()), "evaluating"):
        inputs, labels, counts = tokens[None, :-1].to(device), tokens[1:].to(device), counted.to(device)
        predictions = [model(inputs, use_cache=False).logits[0, counts].float().log_softmax(-1) for model in compared]
        if predictions[0].shape != predictions[-1].shape:
            raise ValueError("the two models have different values of vocab_size")
        for index, prediction in enumerate(predictions):
            losses[index] += F.nll_loss(prediction, labels[counts], reduction="sum").item()
        divergence += F.kl_div(predictions[0], predictions[-1], reduction="sum", log_target=True).item()
    total = int(batch.counted_labels().sum())
    return [loss / total for loss in losses], divergence / total
