"""The CUDA backend on the CPU: the real kernels in an emulator, and stand-ins for PyTorch's GPU-only products."""

from __future__ import annotations

import copy
import itertools
import math
import re
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from megafp4.backends.cuda.backend import CudaBackend
from megafp4.backends.cuda.emulated_graph import as_graph_work
from megafp4.backends.cuda.paths import Paths, binary_for, choose_paths
from megafp4.backends.cuda.tallies import Tallies
from megafp4.backends.reference import decode_values
from megafp4.format import BLOCK, Packed
from megafp4.format.layout import round_up
from megafp4.machine.pytorch import disable_modes


def _decode(codes: torch.Tensor, swizzled: torch.Tensor, grouped: bool = False) -> torch.Tensor:
    """Return one matrix's code × block scale as float64, from its `codes` and its scales in the tensor cores' order.

    `swizzled` must hold whole tiles of 128 rows and 4 blocks, padded with zeros. If `grouped`, the padding rows may
    hold anything.
    """
    rows, blocks = len(codes), codes.shape[1] * 2 // BLOCK
    atoms = swizzled.view(torch.uint8).view(-(-rows // 128), -(-blocks // 4), 32, 4, 4)
    scales = atoms.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    if scales[:, blocks:].any() or (scales[rows:].any() and not grouped):
        raise RuntimeError("the padding of swizzled scales is not zero")
    return decode_values(codes.view(torch.uint8), scales[:rows, :blocks]).double()


def _decode_tokens(codes: torch.Tensor, swizzled: Any, start: int, end: int) -> torch.Tensor:
    """Return one group of a transposed operand, whose scales are swizzled group by group."""
    scales = swizzled.view(-1, round_up(len(codes), 128))[start // BLOCK : end // BLOCK]
    return _decode(codes.view(torch.uint8)[:, start // 2 : end // 2], scales)


def _check_grouped(a: torch.Tensor, b: torch.Tensor, arguments: dict[str, Any]) -> None:
    """Raise unless the arguments meet what PyTorch's source asks of `scaled_grouped_mm`, which has no meta kernel."""
    ends = arguments["offs"]
    rules = {
        "a row-major and b column-major": a.is_contiguous() and b.mT.is_contiguous(),
        "packed sizes in multiples of 16": a.shape[-1] == b.shape[-2] and a.shape[-1] % 16 == b.shape[-1] % 16 == 0,
        "int32 ends": ends.dtype == torch.int32,
        "a contraction in multiples of 128": b.dim() == 3 or not (ends % 128).any(),
        "2-D block scales": all(arguments[name][0].dim() == 2 for name in ("scale_a", "scale_b")),
        "a tensor scale for each group": all(arguments[name][1].shape == ends.shape for name in ("scale_a", "scale_b")),
        "a bfloat16 result": arguments["output_dtype"] == torch.bfloat16,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"scaled_grouped_mm needs {rule}")


class EmulatedBackend(CudaBackend):
    """The CUDA backend on CPU tensors, which runs the kernels' own source in an emulator.

    Args:
        extension: The kernels, compiled for the CPU.
        options: Any of an architecture such as "sm_120" (the default is sm_90), "reversed" to run the threads in the
            opposite order, "safe" to take the paths of "cuda:safe", and "no_cudnn" those without cuDNN's frontend.
    """

    device_type = "cpu"

    def __init__(self, extension: ModuleType, options: list[str]) -> None:
        super().__init__(extension)
        self._sm = 90
        for option in options:
            if match := re.fullmatch(r"sm_(\d+)a?", option):
                self._sm = int(match[1])
            elif option not in ("reversed", "safe", "no_cudnn"):
                raise ValueError(f"the emulator's options are sm_<number>, reversed, safe and no_cudnn, got {option!r}")
        self._reversed = "reversed" in options
        self._paths = choose_paths(
            self._sm, [binary_for(self._sm)], "safe" in options, has_cudnn="no_cudnn" not in options
        )
        with disable_modes():
            self._tallies = Tallies(torch.device("cpu"))

    def paths(self, device: torch.device) -> Paths:
        """Return the paths of the emulated architecture, without running the self-checks."""
        return self._paths

    def on_paths(self, device: torch.device, paths: Paths) -> CudaBackend:
        """Return a copy of the backend that takes `paths`."""
        other = copy.copy(self)
        other._paths = paths
        return other

    def describe(self, device: torch.device) -> str:
        """Return the emulated architecture, and its path for large products."""
        return f"cuda_emulated (sm_{self._sm}; {self._paths.large_dense.value})"

    @as_graph_work
    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        self._extension.configure(binary_for(self._sm), self._reversed)
        tally = self._tallies.address(kernel, args, stream=0, is_captured=False)
        getattr(self._extension, kernel)(args, (0, 0, self._paths.specialised, self._paths.general, tally))

    def mm_float32(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Return `a @ b` in float32, by widening both matrices first."""
        return a.float() @ b.float()

    def add_mm_float32(self, a: torch.Tensor, b: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        """Add `a @ b` to the float32 `total` in place, by widening both matrices first, and return `total`."""
        return total.addmm_(a.float(), b.float())

    @as_graph_work
    def grouped_mm(self, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Return PyTorch's CPU `grouped_mm` of `a` and `b`, whose groups end at `ends`, under a GPU's alignment rules.

        What a GPU may leave unwritten is filled with 1e30, so that code which relies on it fails.
        """
        # PyTorch's CPU product makes the GPU's other checks.
        sizes = ends.diff(prepend=ends.new_zeros(1))
        if b.dim() == 2 and (a.stride(1) == 1 or b.stride(0) == 1) and (sizes[:-1] % 8).any():
            raise RuntimeError("grouped_mm needs each group of a contiguous dimension to be whole 16-byte words")
        result = F.grouped_mm(a, b, offs=ends)
        # What a GPU may leave unwritten.
        result[sizes == 0 if b.dim() == 2 else slice(int(ends[-1]), None)] = 1e30
        return result

    @as_graph_work
    def scaled_mm(self, a: torch.Tensor, b: torch.Tensor, **arguments: Any) -> torch.Tensor:
        """Return what `F.scaled_mm` gives for the NVFP4 matrices `a` and `b`, by decoding and multiplying them."""

        # PyTorch's meta kernel checks the arguments as the CUDA kernel would.
        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        expected = F.scaled_mm(on_meta(a), on_meta(b), **tree_map_only(torch.Tensor, on_meta, arguments))
        (a_scales, *a_scale), (b_scales, *b_scale) = arguments["scale_a"], arguments["scale_b"]
        product = (_decode(a, a_scales) @ _decode(b.t(), b_scales).t()).float() * math.prod(a_scale + b_scale)
        return product.to(expected.dtype).view(expected.shape)

    @as_graph_work
    def add_scaled_grouped_mm(self, a: Packed, b: Packed, ends: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        """Do what cuDNN's weight gradient does, under the rules that its source states."""
        assert a.swizzled is not None and b.swizzled is not None
        if (ends % 64).any() or ends.dtype != torch.int32 or total.dtype != torch.float32 or not total.is_contiguous():
            raise RuntimeError("cuDNN needs groups of whole atoms of 64 tokens, and a contiguous float32 result")
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < end:
                left, right = (_decode_tokens(each.codes, each.swizzled, start, end) for each in (a, b))
                total[group] += (left @ right.t()).float() * (a.tensor_scale[group] * b.tensor_scale[group])
        return total

    @as_graph_work
    def scaled_grouped_mm(self, a: torch.Tensor, b: torch.Tensor, **arguments: Any) -> torch.Tensor:
        """Return what `F.scaled_grouped_mm` gives for `a` and `b`, with 1e30 where a GPU would write nothing."""
        _check_grouped(a, b, arguments)
        (a_scales, a_scale), (b_scales, b_scale) = arguments["scale_a"], arguments["scale_b"]
        a, b, ends = a.view(torch.uint8), b.mT.view(torch.uint8), arguments["offs"].tolist()
        shape = (len(a), b.shape[1]) if b.dim() == 3 else (len(ends), len(a), len(b))
        out, scale_row = torch.full(shape, 1e30, dtype=torch.bfloat16, device="cpu"), 0
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            if start == end:
                continue
            if b.dim() == 3:
                first_scale_row, scale_row = scale_row, scale_row + round_up(end - start, 128)
                target, left = out[start:end], _decode(a[start:end], a_scales[first_scale_row:scale_row], True)
                right = _decode(b[group], b_scales[group], True)
            else:
                target = out[group]
                left, right = _decode_tokens(a, a_scales, start, end), _decode_tokens(b, b_scales, start, end)
            target.copy_((left @ right.t()).float() * (a_scale[group] * b_scale[group]))
        return out
