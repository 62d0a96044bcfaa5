"""Writes a trainer checkpoint of any layout as a Hugging Face model: `python -m megafp4.export RUN_DIR OUT_DIR`."""

import argparse
import contextlib
import dataclasses
import math
import re
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megafp4.recipe import Recipe, load_recipe, recipe_from_dict
from megafp4.train.checkpoint.files import CheckpointFiles, check_contents
from megafp4.train.checkpoint.keys import VOCABULARY_KEYS, as_stacked
from megafp4.train.checkpoint.manifest import MANIFEST, Manifest, list_checkpoints, read_manifest
from megafp4.train.config.schema import ModelConfig
from megafp4.train.model.hf_tensors import hf_parts, hf_tensor_name
from megafp4.train.model.hugging_face import hf_config

_FLOAT_FORMAT = "float"
# Megatron keeps these two apart. A server stacks them into one matrix, which has one tensor scale.
_FUSED_BY_SERVERS = tuple(f"decoder.layers.self_attention.linear_{name}_down_proj.weight" for name in ("q", "kv"))


def find_checkpoint(source: Path) -> Path:
    """Return `source` if it is a checkpoint, or else the newest checkpoint in that folder."""
    if (source / MANIFEST).exists():
        return source
    if checkpoints := list_checkpoints(source / "checkpoints") or list_checkpoints(source):
        return checkpoints[-1]
    raise ValueError(f"{source} is neither a checkpoint nor a run folder that holds one")


def _tokenizer(name: str | None) -> Any:
    from megafp4.hf.tokenizer import byte_tokenizer, load_tokenizer

    if name is None:
        raise ValueError("the run read .bin/.idx tokens and names no tokenizer: pass --tokenizer NAME, or bytes")
    return byte_tokenizer() if name == "bytes" else load_tokenizer(name)


def _copy_generation_config(source: str, folder: Path) -> None:
    """Copy the generation config of the model `source` into `folder`, if it has one.

    It lists an instruction-tuned model's other stop tokens. Many tokenizers have none beside them.
    """
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):
        if source:
            GenerationConfig.from_pretrained(source).to_json_file(folder / "generation_config.json")


def forward_recipe(manifest: Manifest, chosen: str | None) -> Recipe:
    """Return the recipe named `chosen`, or else the run's own as it stood at the checkpoint's step."""
    if chosen is not None:
        return load_recipe(chosen)
    recipe = recipe_from_dict(manifest.settings["recipe"]).at_step(manifest.progress.step)
    parallel = manifest.settings["parallel"]
    if not recipe.invariant and max(parallel["tp"], parallel["expert_tp"] or 1) > 1:
        warnings.warn("with recipe.invariant=false each shard had a tensor scale, and now they share one", stacklevel=1)
    return recipe


def _linear_name(key: str, layer: int) -> str:
    """Return the name that recipes and statistics use for the linear of `layer` whose stacked key is `key`."""
    return key.replace("layers.", f"layers.{layer}.").replace("experts.experts", "experts").removesuffix(".weight")


def _input_amax(name: str, recipe: Recipe, amaxes: Mapping[str, float]) -> float:
    """Return the magnitude from which a server is to make the activation scale of the linear `name`."""
    from megafp4.hf.formats import INPUT_RANGE

    if recipe.input and recipe.input.tensor_scale == "none":
        return INPUT_RANGE
    if name not in amaxes:
        raise ValueError(
            f"the run recorded no input amax for {name} that a server would meet, so there is no activation "
            "scale. Export with --calibrate or --weights-only; or resume the run for some steps, which records one"
        )
    return amaxes[name]


def _stored_tensors(files: CheckpointFiles) -> dict[tuple[str, tuple[int, ...]], tuple[str, tuple[int, ...]]]:
    """Return where `files` has each of the model's tensors, by its key and index as `as_stacked` gives them."""
    keys = (key for key in files.shapes if not key.startswith("optimizer."))
    return {as_stacked(key, index): (key, index) for key in keys for index in files.indices(key)}


def _write_tensors(
    files: CheckpointFiles, writer: Any, model: ModelConfig, recipe: Recipe, amaxes: Mapping[str, float]
) -> None:
    """Give `writer` each of the model's tensors in `files`, layer by layer, with the spec that `recipe` has for it."""
    from megafp4.hf.progress import progress

    stored = _stored_tensors(files)

    def recipe_of(key: str, layer: int) -> Recipe:
        return recipe.for_layer(_linear_name(key, layer), layer, model.num_layers)

    for key, index in progress(sorted(stored, key=lambda place: place[::-1]), "exporting"):
        parts, tensor = hf_parts(key, index, model), files.read(*stored[key, index])
        if key in VOCABULARY_KEYS:
            tensor = tensor[: model.vocab_size]
        if tensor.dim() == 1 or key.startswith("embedding."):
            writer.add_tensor(hf_tensor_name(next(iter(parts)), key), tensor)
            continue
        if ".linear_" not in key:
            writer.add_linear(parts, tensor, None)
            continue
        name, layer_recipe = _linear_name(key, index[0]), recipe_of(key, index[0])
        input_amax = _input_amax(name, layer_recipe, amaxes) if layer_recipe.weight and writer.activations else None
        weight_amax = None
        if key in _FUSED_BY_SERVERS and model.q_lora_rank:
            if len({recipe_of(each, index[0]).weight is None for each in _FUSED_BY_SERVERS}) > 1:
                raise ValueError(
                    f"only one of layer {index[0]}'s linear_q_down_proj and linear_kv_down_proj is in NVFP4, and a "
                    "server runs them as one matrix: pass a --recipe that treats both alike"
                )
            weight_amax = max(files.read(*stored[each, index]).abs().max().float() for each in _FUSED_BY_SERVERS)
        writer.add_linear(parts, tensor, layer_recipe.weight, input_amax, weight_amax)


def _for_converted_model(recipe: Recipe, files: CheckpointFiles, model: ModelConfig) -> Recipe:
    """Return `recipe` with the layers that it quantizes listed under transformers' names."""
    names = set()
    for key, index in _stored_tensors(files):
        is_linear = ".linear_" in key and key.endswith(".weight")
        if is_linear and recipe.for_layer(_linear_name(key, index[0]), index[0], model.num_layers).weight:
            for name in hf_parts(key, index, model):
                # transformers stacks a layer's experts, and joins their gate and up.
                names.add(
                    re.sub(r"experts\.\d+\.(gate|up)_", "experts.gate_up_", name).replace(
                        f"experts.{index[-1]}.", "experts."
                    )
                )
    if not names:
        raise ValueError("no forward pass has an NVFP4 weight, so nothing needs calibrating: pass --recipe qat")
    return dataclasses.replace(
        recipe, include=tuple(sorted(names)), exclude=(), exclude_first=0, exclude_last=0, exclude_last_fraction=0
    )


def _export_calibrated(options: argparse.Namespace) -> str:
    """Export in high precision first, and then calibrate and quantize that model, which is held whole in memory."""
    from megafp4 import calibrate, convert, hf
    from megafp4.hf.plain import load_in_high_precision
    from megafp4.train.data.samples import sample_corpus, sample_run

    path = find_checkpoint(options.source.expanduser())
    manifest = read_manifest(path)
    settings = ModelConfig(**manifest.settings["model"])
    recipe = _for_converted_model(forward_recipe(manifest, options.recipe), CheckpointFiles(path), settings)
    length = manifest.settings["data"]["sequence_length"]
    count = math.ceil(options.calibration_tokens / length)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "plain")
        changes = {"source": path, "directory": plain, "format": _FLOAT_FORMAT, "calibrate": None}
        export_checkpoint(argparse.Namespace(**vars(options) | changes))
        if options.calibrate:
            batch = sample_corpus(options.calibrate, str(plain), settings.vocab_size, length, count)
        else:
            batch = sample_run(manifest, count, held_out=False)
        model = convert(load_in_high_precision(plain), recipe)
        report = calibrate(model, batch.for_transformers())
        shard_bytes = int(options.shard_gb * 1e9)
        hf.export(model, options.directory, options.format, not options.weights_only, max_shard_bytes=shard_bytes)
    bits = f"{options.format}, {'W4A16' if options.weights_only else 'W4A4'}"
    return (
        f"calibrated on {batch.tokens[:, 1:].numel():,} tokens: {report}\nwrote {path} to {options.directory}: {bits}"
    )


def export_checkpoint(options: argparse.Namespace) -> str:
    """Write a checkpoint as a Hugging Face model, holding one matrix and one output shard in memory at a time.

    Args:
        options: The command's arguments, from `parse_options`.

    Returns:
        One line for the user that says what was written.
    """
    from megafp4.hf.formats import find_format
    from megafp4.hf.tokenizer import save_tokenizer
    from megafp4.hf.writer import Writer, new_folder

    if getattr(options, "calibrate", None) is not None:
        return _export_calibrated(options)
    path = find_checkpoint(options.source.expanduser())
    manifest = read_manifest(path)
    model, data = ModelConfig(**manifest.settings["model"]), manifest.settings["data"]
    config = hf_config(model, manifest.dtype, data["sequence_length"])
    tokenizer = _tokenizer(options.tokenizer or manifest.tokenizer)
    format = None if options.format == _FLOAT_FORMAT else find_format(options.format)
    recipe = Recipe() if format is None else forward_recipe(manifest, options.recipe)
    activations = not options.weights_only
    with new_folder(options.directory) as folder:
        check_contents(path, manifest)
        writer = Writer(folder, format, activations, int(options.shard_gb * 1e9))
        _write_tensors(CheckpointFiles(path), writer, model, recipe, manifest.input_amaxes)
        if format is not None and not writer.quantized:
            raise ValueError(
                f"no forward pass has an NVFP4 weight at step {manifest.progress.step}: "
                "pass --recipe qat to quantize the weights now, or --format float"
            )
        writer.ignored += ["lm_head"] * model.tie_embeddings
        save_tokenizer(tokenizer, folder)
        _copy_generation_config(tokenizer.name_or_path, folder)
        writer.finish(config | {f"{end}_token_id": getattr(tokenizer, f"{end}_token_id") for end in ("bos", "eos")})
    bits = "high precision" if format is None else f"{format.name}, {'W4A4' if activations else 'W4A16'}"
    counts = f"{len(writer.quantized)} linears in NVFP4 and {len(writer.ignored)} in {manifest.dtype}"
    return f"wrote {path} to {options.directory}: {config['architectures'][0]}, {bits}, {counts}"


def parse_options(arguments: Sequence[str] | None, program: str = "python -m megafp4.export") -> argparse.Namespace:
    """Return the command's options from `arguments`, or from `sys.argv`."""
    parser = argparse.ArgumentParser(prog=program, description=(__doc__ or "").partition(":")[0])
    parser.add_argument("source", type=Path, help="a run folder, for its newest checkpoint; or one checkpoint")
    parser.add_argument("directory", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=["compressed-tensors", "modelopt", _FLOAT_FORMAT], default="compressed-tensors"
    )
    parser.add_argument("--weights-only", action="store_true", help="W4A16 instead of W4A4")
    parser.add_argument("--recipe", help="quantize with this recipe instead of the run's own")
    parser.add_argument("--tokenizer", help="a Hugging Face name or folder, or bytes, instead of the run's own")
    parser.add_argument("--shard-gb", type=float, default=2, help="the size of a shard, and so the memory needed")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const="",
        metavar="CORPUS",
        help="balance the channels and set the activation scales, on this corpus or else on the run's own",
    )
    parser.add_argument("--calibration-tokens", type=int, default=4096, help="default: 4096")
    options = parser.parse_args(arguments)
    if not 0 < options.shard_gb < 1e6:
        parser.error("--shard-gb must be above 0")
    if options.calibrate is not None and (options.format == _FLOAT_FORMAT or options.calibration_tokens < 1):
        parser.error("--calibrate needs an NVFP4 --format, and --calibration-tokens above 0")
    return options


def main(arguments: Sequence[str] | None = None, program: str = "python -m megafp4.export") -> int:
    """Run the export command on `arguments`, or on `sys.argv`, and return its exit status."""
    options = parse_options(arguments, program)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        print(export_checkpoint(options))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
