"""Checking each GPU path against the reference backend. A path that is missing or wrong disables only itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from megafp4.backends.base import Backend
from megafp4.backends.cuda.paths import FEW_ROWS, LARGE_SIDE, Gemm, Paths
from megafp4.backends.cuda.trials import Results, Trials
from megafp4.backends.reference import ReferenceBackend
from megafp4.format import Form

#: Gives a backend that takes these paths on this device, unchecked.
OnPaths = Callable[[torch.device, Paths], Backend]
#: Our own GEMMs, by their names in the extension.
KERNELS = {
    Gemm.DECODING: "gemm_decoding",
    Gemm.BLOCK_SCALED: "gemm_block_scaled",
    Gemm.FEW_ROWS: "gemm_few_rows",
    Gemm.FLOATS: "gemm_floats",
}
_NO_FALLBACK = "What needs it raises this error; mf.use_backend('reference') or train.backend=reference avoids it"


class Outcome(NamedTuple):
    """The result of one self-check.

    Attributes:
        name: What was checked.
        problem: What went wrong, or None if the path agrees with the reference.
        consequence: A sentence that tells the user what happens to that work if there is a problem.
    """

    name: str
    problem: str | None
    consequence: str

    def __str__(self) -> str:
        return f"the self-check of {self.name} failed: {self.problem}. {self.consequence}"


class Findings(NamedTuple):
    """What all the self-checks found on one device.

    Attributes:
        paths: The paths to take, with a fallback in place of each that failed.
        outcomes: The result of every check that ran.
        unusable: The outcome of each failed kernel that has no fallback, by the kernel's name.
    """

    paths: Paths
    outcomes: list[Outcome]
    unusable: dict[str, Outcome]


class _Check(NamedTuple):
    """One self-check.

    Attributes:
        name: What messages call it.
        work: Runs it on one backend, and returns the tensors to compare.
        field: The field of `Paths` that it tries, if there is one.
        kernels: Without a `field`, the kernels that it tries, which have no fallback.
        exact: Whether the results must equal the reference's exactly.
    """

    name: str
    work: Callable[[Trials, Paths], Results]
    field: str | None = None
    kernels: tuple[str, ...] = ()
    exact: bool = False


def _grouped(trials: Trials, paths: Paths) -> Results:
    return trials.grouped_products(Form.COMPACT if paths.grouped is Gemm.SCALED_GROUPED_MM else Form.PACKED)


# Later checks rely on the quantizers, so those come first.
_CHECKS = (
    _Check("the general quantizer", lambda t, _: t.general_quantizer(), field="general", exact=True),
    _Check("the specialised quantizers", lambda t, _: t.specialised_quantizers(), field="specialised", exact=True),
    _Check("SwiGLU and 4-bit rows", lambda t, _: t.produced_matrices(), kernels=("produce", "place_rows"), exact=True),
    _Check("the fused quantizers", lambda t, _: t.fused_quantizers(), field="fused", exact=True),
    _Check("the router's gradient", lambda t, _: t.row_dots(), kernels=("produce", "encode_produced")),
    _Check("quantizing to bfloat16 values", lambda t, _: t.written_values(), field="writes_values", exact=True),
    _Check(
        "decoding and padding",
        lambda t, _: t.decoding_and_padding(),
        kernels=("dequantize", "decode_operand", "pad_rows"),
        exact=True,
    ),
    _Check("statistics", lambda t, _: t.statistics(), kernels=("statistics",)),
    _Check("small GEMM", lambda t, _: t.dense_products(True, 24, 40), field="small_dense"),
    _Check("large GEMM", lambda t, _: t.dense_products(True, LARGE_SIDE, LARGE_SIDE + 16), field="large_dense"),
    _Check("adding to a gradient in cuDNN", lambda t, _: t.added_weight_gradients(), field="adds_in_cudnn"),
    _Check("grouped GEMM", _grouped, field="grouped"),
    _Check(
        "floating-point GEMM, few rows",
        lambda t, _: t.dense_products(False, FEW_ROWS - 3, 40),
        kernels=("gemm_few_rows",),
    ),
    _Check(
        "floating-point GEMM, many rows",
        lambda t, _: t.dense_products(False, FEW_ROWS + 8, 40),
        field="many_float_rows",
    ),
    _Check("adding to a gradient in cuBLAS", lambda t, _: t.added_float_product(), field="adds_in_cublas"),
    _Check(
        "experts in bfloat16",
        lambda t, paths: t.grouped_float_products(paths.grouped_floats is Gemm.GROUPED_MM),
        field="grouped_floats",
    ),
    _Check("experts in float16 and float32", lambda t, _: t.own_float_products(), kernels=("gemm_floats",)),
)


def _difference(found: Results, expected: Results, exact: bool, rounded: bool) -> str | None:
    for ours, theirs in zip(found, expected, strict=True):
        difference = ((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max()).item()
        # Sums and products differ by their order of summation, and in 16 bits then by a step.
        if not difference <= (0 if exact else 2**-6 if rounded or ours.element_size() == 2 else 1e-4):
            return f"it differs from the reference by {difference:.2g} of the largest value"
    return None


def _problem(on_paths: OnPaths, device: torch.device, paths: Paths, check: _Check) -> str | None:
    tried = on_paths(device, paths)
    align = tried.group_alignment(device)
    expected = check.work(Trials(ReferenceBackend(), torch.device("cpu"), align), paths)
    try:
        found = [tensor.cpu() for tensor in check.work(Trials(tried, device, align), paths)]
    except torch.OutOfMemoryError:
        raise  # It says nothing of the path.
    except Exception as error:  # libraries that compile as they run have errors of their own
        return f"it raised {type(error).__name__}: {error}"
    # PyTorch's grouped products come in bfloat16, even where they are then added to float32.
    rounded = check.field is not None and getattr(paths, check.field) in (Gemm.GROUPED_MM, Gemm.SCALED_GROUPED_MM)
    return _difference(found, expected, check.exact, rounded)


def check_paths(on_paths: OnPaths, device: torch.device, paths: Paths) -> Findings:
    """Try each of `paths` on `device`, and the fallback of each that fails. Return what was found."""
    outcomes: list[Outcome] = []
    unusable: dict[str, Outcome] = {}
    pending = list(_CHECKS)
    while pending:
        check = pending.pop(0)
        path = None if check.field is None else getattr(paths, check.field)
        if path is False:
            continue
        with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
            problem = _problem(on_paths, device, paths, check)
        name, consequence = f"{check.name} ({path.value})" if isinstance(path, Gemm) else check.name, _NO_FALLBACK
        replaced = problem is not None and check.field is not None and paths.without(check.field) != paths
        if replaced and check.field is not None:
            paths = paths.without(check.field)
            other = getattr(paths, check.field)
            # Without the general quantizer, the extension itself refuses what no specialised kernel serves.
            if check.field != "general":
                consequence = f"That work now takes a slower path{f', {other.value}' if other else ''}"
            pending.insert(0, check)
        outcomes.append(Outcome(name, problem, consequence))
        if problem and not replaced:
            unusable |= dict.fromkeys([KERNELS[path]] if path else check.kernels, outcomes[-1])
    return Findings(paths, outcomes, unusable)
