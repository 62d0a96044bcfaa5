"""Each GPU path against the reference backend, on a small input."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from megafp4.backends.base import SUMS, Backend, Operand
from megafp4.backends.cuda.paths import FEW_ROWS, LARGE_SIDE, Gemm
from megafp4.backends.reference import ReferenceBackend
from megafp4.format import Packed, Placement, QuantSpec, RowGroups

if TYPE_CHECKING:
    from megafp4.backends.cuda.backend import CudaBackend

_SPLITS = (20, 0, 44)
_SPECS = (
    QuantSpec(),
    QuantSpec("4over6"),
    QuantSpec("4over6", fast_math=True),
    QuantSpec("search", block=(16, 16)),
    QuantSpec(rounding="stochastic", hadamard=True),
    QuantSpec("4over6", rounding="unbiased", tensor_scale="row"),
)


class Outcome(NamedTuple):
    """`problem` is None where the path agrees with the reference. `way_out` is the backend that avoids the path."""

    name: str
    problem: str | None
    way_out: str


class _Bench:
    """The same seeded work, on one backend."""

    def __init__(self, backend: Backend, device: torch.device, align: int) -> None:
        self.backend, self.device, self.align = backend, device, align
        self._generator = torch.Generator().manual_seed(0)

    def data(self, rows: int, cols: int) -> torch.Tensor:
        values = torch.randn(rows, cols, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.bfloat16().to(self.device)

    def groups(self, splits: tuple[int, ...]) -> RowGroups:
        rows, offsets = sum(splits), torch.empty(2, len(splits) + 1, dtype=torch.int64, device=self.device)
        capacity = (rows // self.align + len(splits)) * self.align
        self.backend.group_offsets(torch.tensor(splits, device=self.device), offsets, rows, capacity, self.align)
        return RowGroups(offsets, rows, capacity)

    def quantize(self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec = _SPECS[0], turn: bool = False) -> Packed:
        out = Packed.empty(x, groups, spec, turn, self.backend.swizzles(self.device))
        operand = Operand(spec, torch.empty_like(out.tensor_scale), out, key=7)
        rowwise, transposed = (None, operand) if turn else (operand, None)
        self.backend.amax(x, groups, rowwise, transposed)
        self.backend.encode(x, groups, rowwise, transposed, None, Placement())
        return out

    def dense_operand(self, rows: int, spec: QuantSpec = _SPECS[0]) -> Packed:
        return self.quantize(self.data(rows, 160), RowGroups.dense(rows), spec)

    def multiply(self, a: Packed | torch.Tensor, b: Packed, groups: RowGroups, shape: tuple[int, ...]) -> torch.Tensor:
        out = torch.empty(shape, dtype=torch.float32, device=self.device)
        self.backend.gemm(a, b, groups, len(shape) == 3, out, False)
        return out


def _quantize(bench: _Bench) -> list[torch.Tensor]:
    x = bench.data(sum(_SPLITS), 64)
    cases = itertools.product((RowGroups.dense(len(x)), bench.groups(_SPLITS)), _SPECS, (False, True))
    return [part for case in cases for part in bench.quantize(x, *case).tensors()[:3]]


def _dequantize_and_pad(bench: _Bench) -> list[torch.Tensor]:
    groups = bench.groups(_SPLITS)
    decoded, restored = bench.data(groups.rows, 160), bench.data(groups.rows, 160)
    padded = bench.data(groups.padded_rows, 160)
    bench.backend.dequantize(bench.dense_operand(groups.rows), decoded)
    bench.backend.pad_rows(decoded, padded, groups, True)
    bench.backend.pad_rows(padded, restored, groups, False)
    return [padded, restored]


def _statistics(bench: _Bench) -> list[torch.Tensor]:
    x, groups = bench.data(sum(_SPLITS), 64), bench.groups(_SPLITS)
    cases = list(itertools.product(_SPECS[-3:], (False, True)))
    sums = torch.empty(len(cases), groups.size, len(SUMS), dtype=torch.float64, device=bench.device)
    for (spec, turn), out in zip(cases, sums, strict=True):
        bench.backend.statistics(x, groups, spec, bench.quantize(x, groups, spec, turn), turn, out)
    # Each kind of sum is judged against its own largest value, which must not be zero.
    return list((sums + 1).unbind(dim=2))


def _dense(bench: _Bench, packed: bool, m: int, n: int) -> list[torch.Tensor]:
    a = bench.dense_operand(m) if packed else bench.data(m, 160)
    # With a scale for each row, `scaled_mm` is called in its other form.
    weights = [bench.dense_operand(n, QuantSpec(tensor_scale=scaling)) for scaling in ("tensor", "row")]
    return [bench.multiply(a, b, RowGroups.dense(m), (m, n)) for b in weights]


def _grouped(bench: _Bench) -> list[torch.Tensor]:
    tokens, count, n = bench.groups(_SPLITS), len(_SPLITS), 32
    x, dy = bench.data(tokens.rows, 96), bench.data(tokens.rows, n)
    weights = bench.quantize(bench.data(count * n, 96), RowGroups.of_sizes([n] * count, bench.align, bench.device))
    turned = [bench.quantize(operand, tokens, turn=True) for operand in (dy, x)]
    return [
        bench.multiply(bench.quantize(x, tokens), weights.stacked(count, n, False), tokens, (tokens.rows, n)),
        bench.multiply(turned[0], turned[1], tokens, (count, n, 96)),
    ]


def _compare(
    backend: CudaBackend, device: torch.device, work: Callable[[_Bench], list[torch.Tensor]], tolerance: float
) -> str | None:
    align = backend.group_alignment(device)
    expected = work(_Bench(ReferenceBackend(), torch.device("cpu"), align))
    try:
        with backend.unchecked():
            found = [tensor.cpu() for tensor in work(_Bench(backend, device, align))]
    except (RuntimeError, ValueError, TypeError) as error:
        return f"it raised {type(error).__name__}: {error}"
    for ours, theirs in zip(found, expected, strict=True):
        difference = ((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max()).item()
        if not difference <= tolerance:
            return f"it differs from the reference by {difference:.2g} of the largest value"
    return None


def run_self_checks(backend: CudaBackend, device: torch.device) -> list[Outcome]:
    paths = backend.paths(device)
    checks: list[tuple[str, Gemm | None, Callable[[_Bench], list[torch.Tensor]]]] = [
        ("quantize", None, _quantize),
        ("dequantize and padding", None, _dequantize_and_pad),
        ("statistics", None, _statistics),
        ("grouped GEMM", paths.grouped, _grouped),
    ]
    for name, packed, m, n in (
        ("small GEMM", True, 24, 40),
        ("large GEMM", True, LARGE_SIDE, LARGE_SIDE + 16),
        ("floating-point GEMM, few rows", False, FEW_ROWS - 3, 40),
        ("floating-point GEMM, many rows", False, FEW_ROWS + 8, 40),
    ):
        checks.append((name, paths.choose(packed, False, m, n), functools.partial(_dense, packed=packed, m=m, n=n)))
    outcomes = []
    for name, path, work in checks:
        # Sums and products differ by their order of summation, and PyTorch's grouped product is rounded to bfloat16.
        exact = path is None and work is not _statistics
        tolerance = 0 if exact else 2**-7 if path is Gemm.SCALED_GROUPED_MM else 1e-4
        way_out = "reference" if path in (None, Gemm.DECODING, Gemm.FEW_ROWS) else "cuda:safe"
        label = name if path is None else f"{name} ({path.value})"
        outcomes.append(Outcome(label, _compare(backend, device, work, tolerance), way_out))
    return outcomes


def require_self_checks(backend: CudaBackend, device: torch.device) -> None:
    for name, problem, way_out in run_self_checks(backend, device):
        if problem is not None:
            raise RuntimeError(
                f"the self-check of {name} failed on {backend.describe(device)}: {problem}. "
                f"To avoid that path, run under mf.use_backend({way_out!r}), or train with train.backend={way_out}"
            )
