"""Loading an NVFP4 folder as a transformers model that runs on the packed weights."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from megafp4.conversion.converted import ConvertedExperts
from megafp4.conversion.survey import is_fused_experts
from megafp4.format import NVFP4Tensor
from megafp4.format.checks import check_float_dtype, check_type
from megafp4.hf.names import expert_layers, stored_name
from megafp4.hf.reader import Checkpoint
from megafp4.moe.dispatch import Dispatch
from megafp4.moe.experts import run_experts
from megafp4.ops import gemm, quantize


class PackedLinear(torch.nn.Module):
    """A linear layer for inference, whose weight stays packed in NVFP4.

    Args:
        weight: The quantized weight, [out_features, in_features].
        bias: The bias, [out_features], or None.
        input_amax: The input magnitude from which the input's fixed tensor scale is made. With it, the layer quantizes
            its input as a W4A4 server does. With None, the input stays in floating point.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    tensor_scale_bits: torch.Tensor

    def __init__(self, weight: NVFP4Tensor, bias: torch.Tensor | None = None, input_amax: float | None = None) -> None:
        super().__init__()
        check_type("weight", weight, NVFP4Tensor)
        self.out_features, self.in_features = weight.shape
        self.input_amax = input_amax
        # All held as integers, so that `model.to(dtype)` leaves them alone.
        self.register_buffer("codes", weight.codes)
        self.register_buffer("scales", weight.scales.view(torch.uint8))
        self.register_buffer("tensor_scale_bits", weight.tensor_scale.flatten().view(torch.int32))
        self.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)

    @property
    def weight(self) -> NVFP4Tensor:
        """The quantized weight, [out_features, in_features], as a view of the layer's buffers."""
        shape = self.out_features, self.in_features
        return NVFP4Tensor(self.codes, self.scales, self.tensor_scale_bits.view(torch.float32), shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the layer.

        Args:
            x: The input, [..., in_features]. It must not need a gradient, since the layer has no backward pass.

        Returns:
            The output, [..., out_features].
        """
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a packed layer has no gradient: run it under torch.no_grad()")
        out = gemm(x if self.input_amax is None else quantize(x, amax=self.input_amax), self.weight, x.dtype)
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        """Return the layer's sizes, and whether it is W4A4 or W4A16, for printing."""
        bits = "W4A16" if self.input_amax is None else "W4A4"
        return f"in_features={self.in_features}, out_features={self.out_features}, {bits}"


class PackedExperts(torch.nn.ModuleList):
    """The experts of one MoE layer, for inference. Each is a list of three `PackedLinear`s: gate, up and down.

    The projections are kept apart because other tools give each its own scales. `apply_gate` is the model's gated
    activation, which takes the outputs of gate and up side by side.
    """

    apply_gate: Any

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the weighted sum of each token's experts, [tokens, hidden].

        `hidden_states` is [tokens, hidden]. `top_k_index` and `top_k_weights`, both [tokens, top_k], are each token's
        chosen experts and their weights.
        """
        experts = functools.partial(run_experts, self._gate_and_up, self._down, activation=self.apply_gate)
        return Dispatch(top_k_index, len(self), None).through(experts, hidden_states, top_k_weights)

    def _gate_and_up(self, rows: torch.Tensor, m_splits: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._project(0, rows, m_splits), self._project(1, rows, m_splits)], dim=-1)

    def _down(self, rows: torch.Tensor, m_splits: torch.Tensor) -> torch.Tensor:
        return self._project(2, rows, m_splits)

    def _project(self, which: int, rows: torch.Tensor, m_splits: torch.Tensor) -> torch.Tensor:
        experts: list[Any] = list(self)
        busy = [(expert, own) for expert, own in zip(experts, rows.split(m_splits.tolist()), strict=True) if len(own)]
        return torch.cat([expert[which](own) for expert, own in busy or [(experts[0], rows)]])


class _Loader:
    """Fills an uninitialized `model` from `checkpoint`, and keeps the names of the tensors that were not needed."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.checkpoint, self.model, self.kind = checkpoint, model, model.config.model_type
        self.unused = set(checkpoint)

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self.checkpoint:
            raise ValueError(f"{self.checkpoint.folder} has no tensor {name}")
        value = self.checkpoint[name]
        if value.shape != shape:
            raise self.checkpoint.wrong_shape(name, value.shape, shape)
        self.unused.discard(name)
        return value

    def packed_linear(self, layer: str, shape: tuple[int, ...], bias: torch.Tensor | None = None) -> PackedLinear:
        bias = None if bias is None else self.take(f"{layer}.bias", bias.shape).to(bias.dtype)
        return PackedLinear(self.take(f"{layer}.weight", shape), bias, self.checkpoint.input_amax(layer))

    def load_experts(self, path: str, module: Any) -> None:
        targets = [
            {
                layer: part
                for weight in ConvertedExperts.CORES
                for layers in [expert_layers(self.kind, path, index, weight)]
                for layer, part in zip(layers, getattr(module, weight)[index].chunk(len(layers)), strict=True)
            }
            for index in range(len(module.down_proj))
        ]
        if not self.checkpoint.is_quantized(next(iter(targets[0]))):
            for layer, part in (item for expert in targets for item in expert.items()):
                part.copy_(self.take(f"{layer}.weight", part.shape))
            return
        packed = PackedExperts(
            torch.nn.ModuleList(self.packed_linear(layer, part.shape) for layer, part in expert.items())
            for expert in targets
        )
        del module.gate_up_proj, module.down_proj
        packed.apply_gate = module._apply_gate
        self.model.set_submodule(path, packed)

    def load(self) -> None:
        state, tied = self.model.state_dict(), self.model.all_tied_weights_keys
        for path, module in list(self.model.named_modules()):
            layer, done = stored_name(self.kind, path), []
            if is_fused_experts(module) and f"{layer}.down_proj" not in self.checkpoint:
                self.load_experts(path, module)
                done = list(ConvertedExperts.CORES)
            elif isinstance(module, torch.nn.Linear) and self.checkpoint.is_quantized(layer):
                self.model.set_submodule(path, self.packed_linear(layer, module.weight.shape, module.bias))
                done = ["weight", "bias"]
            for name in done:
                state.pop(f"{path}.{name}", None)
        for key, target in state.items():
            name = stored_name(self.kind, key)
            if key in tied and name not in self.checkpoint:
                self.model.get_submodule(key.rpartition(".")[0]).register_parameter(
                    key.rpartition(".")[2], self.model.get_parameter(tied[key])
                )
            else:
                value = self.take(name, target.shape)
                target.copy_(value.dequantize() if isinstance(value, NVFP4Tensor) else value)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise RuntimeError("transformers could not load a packed model again: copy the folder that it came from instead")


def load(source: str | os.PathLike[str], dtype: torch.dtype | None = None) -> transformers.PreTrainedModel:
    """Load an NVFP4 model for inference. Its weights stay packed, and run on megafp4's matrix multiplication.

    Args:
        source: A folder in the compressed-tensors or the ModelOpt format, or a model's name on the Hugging Face Hub.
        dtype: The dtype of the activations and of the weights that are not quantized. The default is the stored one.

    Returns:
        A transformers model in evaluation mode, whose quantized linears are `PackedLinear`s. It cannot be trained or
        saved.

    Raises:
        ValueError: If the folder is damaged or not in NVFP4, or if its architecture is not part of transformers.
    """
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    checkpoint = Checkpoint(source)
    if checkpoint.format is None:
        raise ValueError(f"{source} is not quantized: load it with transformers, and call mf.convert")
    settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    name = next(iter(settings.get("architectures") or []), "")
    kind: Any = getattr(transformers, name, None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel) or kind.config_class is None:
        raise ValueError(f"{source} is a {name!r}, which is not part of transformers; a folder's own code is never run")
    # That key can name a kernel to download.
    config = kind.config_class.from_dict({key: value for key, value in settings.items() if "implementation" not in key})
    # Memory that is never written is never resident, so the weights that get replaced cost nothing.
    with no_init_weights():
        model = kind._from_config(config, dtype=dtype or config.dtype or torch.float32)
    loader = _Loader(checkpoint, model.eval().requires_grad_(False))
    loader.load()
    if loader.unused:
        warnings.warn(f"the model has no use for {', '.join(sorted(loader.unused)[:4])} in {source}", stacklevel=2)
    if (checkpoint.folder / "generation_config.json").exists() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    model.save_pretrained = _refuse_to_save
    return model
