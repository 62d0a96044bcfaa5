"""The two file formats: their tensor names, which way their scales point, and their configs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import megafp4
from megafp4.format import BLOCK, NVFP4Tensor, QuantSpec

FORMAT_VERSION = 1
VERSION_KEY = "megafp4_format_version"
BLOCK_SCALES = "weight_scale"
MODELOPT_CONFIG = "hf_quant_config.json"
PACKED_FORMAT = "nvfp4-pack-quantized"
#: Servers quantize an activation with the max rule, which takes its amax to this product of a code and a block scale.
INPUT_RANGE = 6 * 448.0


@dataclass(frozen=True)
class Format:
    """`divides` says that the stored tensor scales are the reciprocals of ours."""

    name: str
    codes: str
    weight_scale: str
    input_scale: str
    divides: bool

    def tensors(self, layer: str, weight: NVFP4Tensor, input_amax: float | None) -> dict[str, torch.Tensor]:
        tensors = {self.codes: weight.codes, BLOCK_SCALES: weight.scales}
        tensors[self.weight_scale] = self._stored(weight.tensor_scale)
        if input_amax is not None:
            # An input that was only ever zero takes a scale of 1, as the quantizer gives it.
            encode = torch.tensor(INPUT_RANGE) / torch.tensor(input_amax or INPUT_RANGE)
            tensors[self.input_scale] = self._stored(_finite(encode).reciprocal())
        return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}

    def _stored(self, multiplier: torch.Tensor) -> torch.Tensor:
        return _finite(multiplier.reciprocal()).reshape(1) if self.divides else multiplier.reshape(())

    def multiplier(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.float().reciprocal().flatten() if self.divides else stored.float().flatten()


def _finite(scale: torch.Tensor) -> torch.Tensor:
    return scale.clamp(max=torch.finfo(torch.float32).max)


COMPRESSED_TENSORS = Format("compressed-tensors", "weight_packed", "weight_global_scale", "input_global_scale", True)
MODELOPT = Format("modelopt", "weight", "weight_scale_2", "input_scale", False)
FORMATS = {each.name: each for each in (COMPRESSED_TENSORS, MODELOPT)}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, got {name!r}")
    return FORMATS[name]


def check_servable(layer: str, weight: QuantSpec, in_features: int) -> None:
    """Refuse a weight whose bytes in the forward pass are not something that a server can hold."""
    for unfit, why in (
        (weight.hadamard, "its recipe rotates the weight, and a server does not rotate its input"),
        (weight.tensor_scale == "row", "its recipe has a tensor scale for each row of the weight"),
        (weight.random, "its recipe rounds the weight at random, so the forward pass has no fixed bytes"),
        (in_features % BLOCK, f"its {in_features} input features are no multiple of {BLOCK}"),
    ):
        if unfit:
            raise ValueError(f"{layer} cannot be exported: {why}")


def config_files(format: Format, model: dict[str, Any], activations: bool, ignored: Sequence[str]) -> dict[str, Any]:
    """The JSON files by name. `model` is the content of a plain config.json."""
    four_bits = {"num_bits": 4, "type": "float", "group_size": BLOCK}
    if format is COMPRESSED_TENSORS:
        four_bits |= {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
    group: dict[str, Any] = {"targets": ["Linear"], "weights": four_bits | {"dynamic": False}}
    if format is COMPRESSED_TENSORS:
        group["input_activations"] = four_bits | {"dynamic": "local"} if activations else None
        section = {"format": PACKED_FORMAT, "quantization_status": "compressed", "kv_cache_scheme": None}
        files = {}
    else:
        group["input_activations"] = group["weights"] if activations else None
        # vLLM asks about a layer's experts as a whole.
        ignored = [
            *ignored,
            *sorted({name.split(".experts.")[0] + ".experts" for name in ignored if ".experts." in name}),
        ]
        section = {"quant_algo": "NVFP4" if activations else "W4A16_NVFP4"}
        quantization = section | {"kv_cache_quant_algo": None, "group_size": BLOCK, "exclude_modules": ignored}
        producer = {"name": "megafp4", "version": megafp4.__version__}
        files = {MODELOPT_CONFIG: {"producer": producer, "quantization": quantization}}
    section |= {"quant_method": format.name, "config_groups": {"group_0": group}, "ignore": list(ignored)}  # type: ignore[dict-item]
    return {"config.json": model | {"quantization_config": section}, **files}
