"""Calibrates a trainer checkpoint as it exports it."""

import argparse
import dataclasses
import math
import re
import tempfile
from pathlib import Path

from megafp4.export.checkpoint import (
    FLOAT_FORMAT,
    export_checkpoint,
    find_checkpoint,
    forward_recipe,
    linear_name,
    stored_tensors,
)
from megafp4.recipe import Recipe
from megafp4.train.checkpoint.files import CheckpointFiles
from megafp4.train.checkpoint.manifest import read_manifest
from megafp4.train.config.schema import ModelConfig
from megafp4.train.model.hf_tensors import hf_parts


def _for_converted_model(recipe: Recipe, files: CheckpointFiles, model: ModelConfig) -> Recipe:
    """Return `recipe` with the layers that it quantizes listed under transformers' names."""
    names = set()
    for key, index in stored_tensors(files):
        is_linear = ".linear_" in key and key.endswith(".weight")
        if is_linear and recipe.for_layer(linear_name(key, index[0]), index[0], model.num_layers).weight:
            for name in hf_parts(key, index, model):
                # transformers stacks a layer's experts, and joins their gate and up.
                joined = re.sub(r"experts\.\d+\.(gate|up)_", "experts.gate_up_", name)
                names.add(re.sub(r"experts\.\d+\.", "experts.", joined))
    if not names:
        raise ValueError("no forward pass has an NVFP4 weight, so nothing needs calibrating: pass --recipe qat")
    return dataclasses.replace(
        recipe, include=tuple(sorted(names)), exclude=(), exclude_first=0, exclude_last=0, exclude_last_fraction=0
    )


def export_calibrated(options: argparse.Namespace) -> str:
    """Export in high precision first, and then calibrate and quantize that model, which is held whole in memory."""
    from megafp4 import calibrate, convert, hf, quantize
    from megafp4.conversion.survey import ABSORBED_LAYER
    from megafp4.export.samples import sample_corpus, sample_run
    from megafp4.hf.plain import load_in_high_precision
    from megafp4.hf.writer import check_unused

    check_unused(options.directory.expanduser())
    path = find_checkpoint(options.source.expanduser())
    manifest = read_manifest(path)
    settings = ModelConfig(**manifest.settings["model"])
    recipe = _for_converted_model(forward_recipe(manifest, options.recipe), CheckpointFiles(path), settings)
    length = manifest.settings["data"]["sequence_length"]
    count = math.ceil(options.calibration_tokens / length)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "plain")
        changes = {"source": path, "directory": plain, "format": FLOAT_FORMAT}
        export_checkpoint(argparse.Namespace(**vars(options) | changes))
        if options.calibrate:
            try:
                reading = options.text_field, options.data_format
                batch = sample_corpus(options.calibrate, str(plain), settings.vocab_size, length, count, *reading)
            except ValueError as error:
                raise ValueError(str(error).replace("--length", "the run's data.sequence_length")) from None
        else:
            batch = sample_run(manifest, count, held_out=False)
        model = convert(load_in_high_precision(plain), recipe)
        # Under its own recipe the run has learned its weights' roundings. Balancing would change them, and `convert`
        # would undo them where it leaves a layer.
        is_own_recipe = options.recipe is None
        for name in recipe.include:
            if is_own_recipe and recipe.weight and name.endswith(ABSORBED_LAYER):
                weight = model.get_parameter(f"{name}.weight").data
                weight.copy_(quantize(weight, recipe.weight).dequantize())
        report = calibrate(model, batch.for_transformers(), balance=not is_own_recipe)
        shard_bytes = int(options.shard_gb * 1e9)
        hf.export(model, options.directory, options.format, not options.weights_only, max_shard_bytes=shard_bytes)
    bits = f"{options.format}, {'W4A16' if options.weights_only else 'W4A4'}"
    return f"calibrated on {batch.count_inputs():,} tokens: {report}\nwrote {path} to {options.directory}: {bits}"
