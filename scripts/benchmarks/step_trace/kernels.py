"""The CUDA backend for sm_100, hollow. Instructions come from the built binary, for the specs of `fast`."""

import functools
from typing import Any

import sass_report
import torch
from torch import Tensor

from megafp4.backends.cuda.emulated import EmulatedBackend
from megafp4.format import Packed
from megafp4.train.plan import b200
from step_trace.operators import size
from step_trace.timeline import Launch, timeline

# For each element: codes with wide scales, and what narrowing reads and writes.
DRAFT_BYTES, NARROWING_BYTES = 10 / 16, 4 / 16
# By `Produces` of csrc/core/args.h: the name, and the bytes read for each element of the result.
SOURCES = [("Activation", 4), ("BothGradients", 3), ("Decoded", DRAFT_BYTES), ("Normalized", 2)]


@functools.cache
def _built() -> dict[str, sass_report.Kernel]:
    return {each.name: each for each in sass_report.read_kernels(sass_report.built_binary(), "sm_100a")}


@functools.cache
def _per_element(name: str, wanted: tuple[bool, bool]) -> float:
    """A layout that is not wanted skips its loop."""
    kernel = _built()[name]
    loops = kernel.step_loops()
    skipped = sum(len(loop) for loop, runs in zip(loops, wanted[-len(loops) :], strict=True) if not runs)
    return kernel.per_element - skipped * sass_report.SQUARE_STEPS / sass_report.SQUARE_ELEMENTS


def _quantizing(kernel: str, args: Any, source: str = "", read: float = 2) -> Launch:
    (*_, cols), groups, rowwise, transposed = args[:4]
    elements, wanted = groups.padded_rows * cols, (rowwise is not None, transposed is not None)
    spec = (transposed or rowwise)[0]
    if not spec.power_of_two:
        raise ValueError("the trace knows the instructions of recipe=fast only")
    is_random = spec.rounding != "nearest"
    if kernel == "narrow_scales":
        each = _built()[f"narrow_quads<true, {str(is_random).lower()}>"].per_element / 2
        return Launch(kernel, elements * sum(wanted) * NARROWING_BYTES, instructions=elements * sum(wanted) * each)
    if kernel == "place_rows":
        return Launch(kernel, elements * 2 * DRAFT_BYTES)
    first, second = ("WideUnbiased", "Rotated<WideUnbiased>") if is_random else ("WideSearch", "Rotated<WideMax>")
    second = "WideSearch" if transposed and not spec.hadamard else second
    name = f"encode_produced_squares<{source}, " if source else "encode_squares<"
    name += f"{'Absent' if source == 'Decoded' else first}, {second}>"
    label = f"quantize {'gradient' if is_random else 'weight' if second == 'WideSearch' else 'input'} {source}".strip()
    return Launch(
        label, elements * (read + sum(wanted) * DRAFT_BYTES), instructions=elements * _per_element(name, wanted)
    )


def _launch_of(kernel: str, args: Any) -> Launch:
    if kernel in ("encode", "narrow_scales"):
        return _quantizing(kernel, args)
    if kernel in ("encode_produced", "place_rows"):
        return _quantizing(kernel, args[0], *SOURCES[args[1][0]])
    if kernel == "produce":
        (*_, rows, cols), kind = args[0][0], args[1][0]
        each = len(_built()[f"produce_vectors<{str(kind == 1).lower()}>"].code) / (16 if kind == 1 else 8)
        return Launch("SwiGLU", rows * cols * (SOURCES[kind][1] + 2), instructions=rows * cols * each)
    if kernel == "seal_records":
        return Launch(kernel, args[0][2] * args[0][3] * (2 + 2 * DRAFT_BYTES))
    if kernel == "sum_rows":
        return Launch(kernel, args[4][2] * args[4][3] * 2 * (args[2] + 1))
    if kernel == "swizzle_scales":
        return Launch(kernel, 2 * size(args[0]))
    if kernel in ("group_offsets", "fill_unwritten"):
        return Launch(kernel)
    if kernel == "gemm_floats":
        m, n, depth, (*_, rows, cols), accumulates = args[5:]
        return Launch("bfloat16 GEMM", 2 * depth * (m + n) + rows * cols * (8 if accumulates else 2), 2 * m * n * depth)
    raise ValueError(f"the trace does not know what {kernel} costs")


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, total: Tensor | None = None, groups: int = 0) -> Tensor:
    with timeline.paused():
        is_fp4, stack = a.element_size() == 1, [groups] if groups and b.dim() == 2 else []
        out = torch.empty(*stack, len(a), b.shape[-1], dtype=dtype) if total is None else total
        moved = size((a, b)) * (9 / 8 if is_fp4 else 1) + size(out) * (1 if total is None else 2)
        flops = 2 * a.numel() * (1 + is_fp4) * b.shape[-1]
        name, rate = ("FP4 GEMM", b200.FP4_FLOPS) if is_fp4 else ("bfloat16 GEMM", b200.BFLOAT16_FLOPS)
        timeline.add(Launch(name, moved, flops, rate))
        return out


class HollowBackend(EmulatedBackend):
    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        with timeline.paused():
            timeline.add(_launch_of(kernel, args))

    def mm_float32(self, a: Tensor, b: Tensor) -> Tensor:
        return _product(a, b, torch.float32)

    def add_mm_float32(self, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
        return _product(a, b, total.dtype, total)

    def grouped_mm(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        return _product(a, b, a.dtype, groups=len(ends))

    def scaled_mm(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        for _ in range(2):  # PyTorch multiplies the tensor scales, and copies that to where cuBLAS reads it
            timeline.add(Launch("tensor scales"))
        return _product(a, b, options["output_dtype"])

    def scaled_grouped_mm(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return _product(a, b, options["output_dtype"], groups=len(options["offs"]))

    def add_scaled_grouped_mm(self, a: Packed, b: Packed, ends: Tensor, total: Tensor) -> Tensor:
        return _product(a.codes, b.codes.t(), total.dtype, total)
