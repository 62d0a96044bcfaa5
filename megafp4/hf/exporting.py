"""Exporting a converted transformers model as a folder that an inference server loads."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from transformers.core_model_loading import revert_weight_conversion

from megafp4.conversion.converted import ConvertedExperts, core_of
from megafp4.conversion.survey import Layer, find_layers, fused_groups, is_native
from megafp4.format import QuantSpec
from megafp4.format.checks import as_integer, check_type
from megafp4.hf.formats import INPUT_RANGE, check_servable, find_format
from megafp4.hf.names import expert_layers, stored_name, unwrapped
from megafp4.hf.tokenizer import load_tokenizer, save_tokenizer
from megafp4.hf.writer import DEFAULT_SHARD_BYTES, Parts, Writer, check_unused, new_folder
from megafp4.nn import LinearCore
from megafp4.nn.calibration import gather_input_amaxes


class _Linear(NamedTuple):
    """One weight matrix to store. The fields are the arguments of `Writer.add_linear`, in their order."""

    parts: Parts
    weight: torch.Tensor
    spec: QuantSpec | None
    input_amax: float | None
    weight_amax: torch.Tensor | None = None


def export(
    model: transformers.PreTrainedModel,
    directory: str | os.PathLike[str],
    format: str = "compressed-tensors",
    activations: bool = True,
    *,
    tokenizer: Any = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> Path:
    """Write a model that `mf.convert` has converted to a Hugging Face folder, with its weights packed in NVFP4.

    The stored weights are the very bytes that the model's forward pass uses. The folder appears only once it is
    complete. Under FSDP2 every rank must call this, and rank 0 writes.

    Args:
        model: The converted transformers model, which may be wrapped by `torch.compile`.
        directory: The folder to write. It must be new or empty.
        format: "compressed-tensors" or "modelopt".
        activations: Whether a server should quantize the activations too (W4A4), or only the weights (W4A16). W4A4
            stores a scale for each layer's input, so the model must have been trained or calibrated since its
            conversion.
        tokenizer: The transformers tokenizer to save. The default is the one stored where the model came from.
        max_shard_bytes: The most tensor bytes in one safetensors file. A single larger layer gets a file to itself.

    Returns:
        `directory`, as a path.

    Raises:
        ValueError: If `directory` is in use, if no weight is in NVFP4, if a server could not run a layer's recipe, or
            if W4A4 lacks a layer's input scale.
    """
    model = getattr(model, "_orig_mod", model)
    check_type("model", model, transformers.PreTrainedModel)
    check_type("activations", activations, bool)
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, got {type(directory).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    chosen, max_shard_bytes = find_format(format), as_integer("max_shard_bytes", max_shard_bytes, minimum=1)
    layers = find_layers(model)
    _check_layers(model, layers)
    check_unused(Path(directory).expanduser())
    sharded = any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    amaxes = _input_amaxes(model, layers, sharded) if activations else {}
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if sharded and dist.get_rank() > 0:
            for _ in _contents(model, layers, amaxes):  # it gathers each weight
                pass
        else:
            folder = stack.enter_context(new_folder(directory))
            writer = Writer(folder, chosen, activations, max_shard_bytes)
            for item in _contents(model, layers, amaxes):
                writer.add_linear(*item) if isinstance(item, _Linear) else writer.add_tensor(*item)
            head = stored_name(model.config.model_type, "lm_head")
            writer.ignored += [head] * (hasattr(model, "lm_head") and head not in writer.ignored + writer.quantized)
            writer.ignored += _other_layers(model, layers)
            _warn_of_other_names(model, writer.names)
            _save_generation_config_and_tokenizer(model, tokenizer, folder)
            writer.finish(_config(model, untie=head in writer.quantized))
    if sharded:
        dist.barrier()
    return Path(directory).expanduser()


def _weight_spec(module: torch.nn.Module, weight: str = "weight") -> QuantSpec | None:
    """Return how the forward pass quantizes the module's parameter named `weight`, or None for high precision."""
    core = core_of(module, weight)
    return None if core is None else core.current_recipe().weight


def _check_layers(model: torch.nn.Module, layers: list[Layer]) -> None:
    for layer in layers:
        if is_native(layer.module):
            raise ValueError(f"{layer.name} is one of megafp4's own layers, which transformers would not rebuild")
        if spec := _weight_spec(layer.module, layer.weight):
            check_servable(layer.name, spec, getattr(layer.module, layer.weight).shape[-1])
    if not any(_weight_spec(layer.module, layer.weight) for layer in layers):
        raise ValueError(
            "no layer's forward pass has an NVFP4 weight, so there is nothing to export: "
            "call mf.convert(model, 'qat') to quantize the model as it is"
        )
    together = [{name: _weight_spec(module) for name, module in group.items()} for group in fused_groups(model)]
    for path, module in model.named_modules():
        if isinstance(module, ConvertedExperts):
            together.append({f"{path}.{weight}": _weight_spec(module, weight) for weight in module.CORES})
    for specs in together:
        if len({spec and (spec.ceiling, spec.tensor_scale) for spec in specs.values()}) > 1:
            raise ValueError(
                f"a server runs {' and '.join(specs)} as one layer, so they need the same precision and tensor scale: "
                "convert all of them with one recipe, or none"
            )


def _input_amaxes(model: torch.nn.Module, layers: list[Layer], sharded: bool) -> dict[str, float]:
    recorded, amaxes = gather_input_amaxes(model) if sharded else {}, {}
    for layer in layers:
        core = core_of(layer.module, layer.weight)
        if core is not None and _weight_spec(layer.module, layer.weight):
            amaxes[layer.name] = _input_amax(core, recorded)
    return amaxes


def _input_amax(core: LinearCore, recorded: Mapping[str, float]) -> float:
    spec, scale = core.recipe.input, core.input_scale
    if spec is None:
        raise ValueError(f"{core.name} has a recipe that leaves its input in high precision: pass activations=False")
    if spec.tensor_scale == "none":
        return INPUT_RANGE
    if scale.frozen is not None and scale.largest is not None and scale.largest > 2 * scale.frozen:
        warnings.warn("some frozen input scales clip what was recorded since: freeze them again", stacklevel=4)
    for amax in (scale.frozen, recorded.get(core.name), scale.largest):
        if amax is not None:
            return float(amax)
    raise ValueError(
        f"{core.name} has no input amax to make an activation scale from. Train the converted model, or run some "
        "batches under `with mf.nn.record_input_amaxes(model):`, or pass activations=False for W4A16"
    )


def _unsharded(tensor: Any, core: LinearCore | None = None) -> torch.Tensor:
    """Return the whole of a tensor that FSDP2 may have sharded, in the dtype in which `core` last saw it."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    # FSDP2 may hand the forward pass a narrower copy of the weight.
    return tensor.full_tensor().to(core.weight_dtype if core and core.weight_dtype else tensor.dtype)


def _contents(
    model: Any, layers: list[Layer], amaxes: Mapping[str, float]
) -> Iterator[_Linear | tuple[str, torch.Tensor]]:
    """Yield everything to store, one at a time: a `_Linear` for a weight matrix, or else a name and a tensor."""
    kind = model.config.model_type
    state = {unwrapped(key): tensor for key, tensor in model.state_dict(keep_vars=True).items()}
    by_key = {
        unwrapped(f"{place.name}.weight" if layer.weight == "weight" else place.name): (layer, place)
        for layer in layers
        for place in layer.places
    }
    for key, (converted, _) in by_key.items():
        if key not in state and _weight_spec(converted.module, converted.weight):
            raise ValueError(f"{key} is not in the model's state_dict: remove what wraps that layer")
    for key, tensor in state.items():
        layer, place = by_key.get(key, (None, None))
        spec = None if layer is None else _weight_spec(layer.module, layer.weight)
        if spec is None and state.get(model.all_tied_weights_keys.get(key)) is tensor:
            continue
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, so it has no values to export")
        if layer is None or place is None or not _is_stored_as_linears(layer):
            yield stored_name(kind, key), _unsharded(tensor)
            continue
        core, amax = core_of(layer.module, layer.weight), amaxes.get(layer.name)
        whole = _unsharded(tensor, core)
        if layer.weight == "weight":
            others = [_unsharded(other.weight, core) for other in getattr(layer.module, "fused_with", ())]
            largest = torch.stack([each.abs().amax().float() for each in (whole, *others)]).amax() if others else None
            yield _Linear({stored_name(kind, place.name): slice(None)}, whole, spec, amax, largest)
            continue
        for index, matrix in enumerate(whole):
            names = expert_layers(kind, key.rpartition(".")[0], index, layer.weight)
            rows = len(matrix) // len(names)
            yield _Linear({name: slice(i * rows, (i + 1) * rows) for i, name in enumerate(names)}, matrix, spec, amax)


def _is_stored_as_linears(layer: Layer) -> bool:
    if layer.weight == "weight":
        return isinstance(layer.module, torch.nn.Linear)
    return not (getattr(layer.module, "is_transposed", False) or getattr(layer.module, "has_bias", False))


def _other_layers(model: Any, layers: list[Layer]) -> list[str]:
    """Return the stored names of the layers that are not stored as linears: routers, and experts of other forms."""
    others = (layer for layer in layers if not _is_stored_as_linears(layer))
    paths = (layer.name if layer.weight == "weight" else layer.name.rpartition(".")[0] for layer in others)
    return sorted({stored_name(model.config.model_type, path) for path in paths})


def _warn_of_other_names(model: Any, written: set[str]) -> None:
    """Warn if the `written` tensor names lack some that this model family's checkpoints usually have.

    transformers renames some families' tensors as it loads them, and `stored_name` undoes that for Mixtral only.
    """
    state = {unwrapped(key): torch.empty(value.shape, device="meta") for key, value in model.state_dict().items()}
    usual = revert_weight_conversion(model, {key: state[key] for key in state.keys() - model.all_tied_weights_keys})
    if missing := sorted(usual.keys() - written):
        warnings.warn(
            f"{model.config.model_type} checkpoints have tensors such as {missing[0]}, and this export has "
            "transformers' names in memory instead: mf.hf.load reads those, but a server may not",
            stacklevel=3,
        )


def _config(model: Any, untie: bool) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    name = next(kind.__name__ for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    dtype = str(model.dtype).removeprefix("torch.")
    config |= {"architectures": [name], "dtype": dtype, "torch_dtype": dtype}
    if untie:
        config["tie_word_embeddings"] = False
    # Servers on transformers 4 read only these names, and take defaults without a word where they are missing.
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = scaling
    return config | {old: config[new] for old, new in model.config.attribute_map.items() if new in config}


def _save_generation_config_and_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    try:
        if tokenizer is None and not model.name_or_path:
            raise ValueError("the model was not loaded from anywhere")
        tokenizer = load_tokenizer(model.name_or_path) if tokenizer is None else tokenizer
    except ValueError as error:
        warnings.warn(f"the export has no tokenizer ({error}): pass tokenizer=", stacklevel=3)
    else:
        save_tokenizer(tokenizer, folder)
