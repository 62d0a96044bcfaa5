"""Balances a pretrained model's channels for NVFP4 before training starts from it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import megafp4 as mf
from megafp4.parallel import gather_objects
from megafp4.train.data.batch import Batch
from megafp4.train.data.sources import patient_group
from megafp4.train.runtime.printing import say_fact
from megafp4.train.runtime.watchdog import waiting_for_others


@contextlib.contextmanager
def balanced_copy(source: str, batch: Batch, dtype: torch.dtype, scratch: Path) -> Iterator[str]:
    """Give the folder of a copy of the Hugging Face model `source`, balanced on `batch`. Every rank must enter it.

    The first rank holds the whole model in host memory, and writes the copy into `scratch`, which all ranks must see.
    """
    with contextlib.ExitStack() as stack, patient_group() as group:
        folder = ""
        if dist.get_rank() == 0:
            from megafp4.hf.plain import load_in_high_precision
            from megafp4.train.model.hf_weights import merged_model

            say_fact("calibrating", f"on {batch.count_inputs():,} tokens")
            model = merged_model(source) or load_in_high_precision(source, dtype)
            say_fact("", str(mf.balance(model, batch.for_transformers(), alone=True)).partition("\n")[0])
            scratch.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".balanced-", dir=scratch.resolve()))
            model.save_pretrained(folder)
            del model
        with waiting_for_others():
            folder = gather_objects(folder, group)[0]
        yield folder
        with waiting_for_others():
            gather_objects(None, group)  # the copy stays until every rank has read it
