"""The GPU targets: the default recipe's layers and `nvfp4_gemm` beside bfloat16, and quantize beside a device copy."""

import argparse
import functools
import itertools
import math
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import uneven_splits

import megafp4 as mf
from megafp4.machine.gpus import usable_gpus
from megafp4.machine.shipped import config_dir
from megafp4.moe import SwiGLUExperts

Calls = Sequence[Callable[[], object]]
Forward = Callable[[torch.Tensor], torch.Tensor]

COPY_SHARE, FEW_ROWS_SPEEDUP = 0.85, 3.0
# A step's time over bfloat16's. Without FP4 tensor cores the products are bfloat16's, and quantizing comes on top.
STEP_RATIO_WITH_FP4, STEP_RATIO_WITHOUT = 1.0, 1.3
# Elsewhere `F.grouped_mm` reads its offsets back and loops over the groups, so no graph can capture it.
MAJORS_WITH_GROUPED_KERNEL = (9, 10)
NO_PYYAML = "NOT RUN: the default recipe's layers and quantizers, since PyYAML is missing"


class Result(NamedTuple):
    """`met` is None where there is no target."""

    work: str
    ours: str
    baseline: str
    ratio: str
    target: str = ""
    met: bool | None = None
    for_hopper: bool = False


class Sizes(NamedTuple):
    """`side` is the dense matrices' size. The experts are one of Qwen3-30B-A3B's layers, shared among four ranks."""

    side: int = 8192
    experts: int = 32
    hidden: int = 2048
    ffn: int = 768
    routed_rows: int = 32768


TINY = Sizes(side=64, experts=3, hidden=64, ffn=32, routed_rows=96)


class Bench(NamedTuple):
    """`in_graph` and `eager` time a list of calls, and give the mean seconds for one."""

    device: torch.device
    major: int
    sizes: Sizes
    cache_bytes: int
    recipe: mf.Recipe | None
    in_graph: Callable[[Calls], float]
    eager: Callable[[Calls], float]

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def copies(self, size_bytes: float) -> range:
        """Enough buffers that each has left the L2 cache before its next turn."""
        return range(int(4 * self.cache_bytes / size_bytes) + 2)


def default_recipe() -> mf.Recipe | None:
    """The trainer's, or None without PyYAML."""
    try:
        import yaml
    except ModuleNotFoundError:
        return None
    defaults = yaml.safe_load((config_dir() / "train.yaml").read_text())["defaults"]
    return mf.load_recipe(next(entry["recipe"] for entry in defaults if isinstance(entry, dict) and "recipe" in entry))


def median_seconds(run: Callable[[], object]) -> float:
    """On the GPU's clock, which also counts the time that it waits for the host. The first runs warm up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events[5:])) / 1e3


def eager_seconds(calls: Calls) -> float:
    return median_seconds(lambda: [call() for call in calls]) / len(calls)


def graph_seconds(calls: Calls) -> float:
    """By replaying a CUDA graph, so that Python and launch overhead do not count."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    with torch.cuda.graph(graph, stream=stream):
        # Kept, so that no call writes to memory that the one before left in the cache.
        outputs = [call() for call in calls]
    seconds = median_seconds(graph.replay)
    del outputs
    return seconds / len(calls)


def run_untimed(calls: Calls) -> float:
    for call in calls:
        call()
    return float("nan")


def compare_steps(
    bench: Bench,
    work: str,
    layer: torch.nn.Module,
    shape: tuple[int, int],
    forwards: tuple[Forward, Forward],
    baseline_in_graph: bool = True,
) -> Iterator[Result]:
    """Forward and all gradients, of ours and then the baseline. Each call quantizes the weights."""
    batches = [
        (bench.random(*shape).requires_grad_(), bench.random(*shape)) for _ in bench.copies(4 * math.prod(shape))
    ]
    weights = list(layer.parameters())

    def step(forward: Forward, x: torch.Tensor, dy: torch.Tensor) -> object:
        return torch.autograd.grad(forward(x), (x, *weights), dy)

    ours, theirs = ([functools.partial(step, forward, *batch) for batch in batches] for forward in forwards)
    limit = STEP_RATIO_WITH_FP4 if bench.major >= 10 else STEP_RATIO_WITHOUT
    # The graph goes first: autograd nodes left from the default stream would break its capture.
    for mode, seconds in (("in a graph", bench.in_graph), ("eager", bench.eager)):
        our_time = seconds(ours)
        if mode != "eager" and not baseline_in_graph:
            yield Result(f"{work}, {mode}", f"{our_time * 1e3:.2f} ms", "cannot be captured on this GPU", "")
            continue
        their_time = seconds(theirs)
        times, ratio = (f"{time * 1e3:.2f} ms" for time in (our_time, their_time)), our_time / their_time
        yield Result(f"{work}, {mode}", *times, f"{ratio:.2f}×", f"at most {limit}× bfloat16's time", ratio <= limit)


def dense_step(bench: Bench) -> Iterator[Result]:
    side = bench.sizes.side
    layer = mf.nn.Linear(side, side, bias=False, recipe=bench.recipe, device=bench.device, dtype=torch.bfloat16)
    work = f"linear step, {bench.recipe.name}, {side}³"
    yield from compare_steps(bench, work, layer, (side, side), (layer, lambda x: F.linear(x, layer.weight)))


def grouped_step(bench: Bench) -> Iterator[Result]:
    _, count, hidden, ffn, rows = bench.sizes
    experts = SwiGLUExperts(
        count, hidden, ffn, recipe=bench.recipe, name="experts", device=bench.device, dtype=torch.bfloat16
    )
    # `F.grouped_mm` wants its groups aligned and not empty, so these spare the baseline any padding.
    splits = torch.tensor([16 * (1 + size) for size in uneven_splits(count, rows // 16 - count)], device=bench.device)

    def in_bfloat16(x: torch.Tensor) -> torch.Tensor:
        ends = splits.cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x, experts.linear_fc1.weight.mT, offs=ends).chunk(2, dim=-1)
        return F.grouped_mm(F.silu(gate) * up, experts.linear_fc2.weight.mT, offs=ends)

    work = f"SwiGLU experts' step, {bench.recipe.name}, {rows} rows over {count} of {hidden}×{ffn}"
    forwards = functools.partial(experts, m_splits=splits), in_bfloat16
    yield from compare_steps(bench, work, experts, (rows, hidden), forwards, bench.major in MAJORS_WITH_GROUPED_KERNEL)


def quantize(bench: Bench) -> Iterator[Result]:
    """Bandwidth counts the bytes that any quantizer must move: 2 read and 9/16 written for each element."""
    rows, cols = 2 * bench.sizes.side, bench.sizes.side
    inputs = [bench.random(rows, cols) for _ in bench.copies(2 * rows * cols)]
    copy = 4 * rows * cols / bench.in_graph([x.clone for x in inputs])

    def result(work: str, calls: Calls, has_target: bool) -> Result:
        ours = (2 + 9 / 16) * rows * cols / bench.in_graph(calls)
        rates, share = (f"{rate / 1e9:.0f} GB/s" for rate in (ours, copy)), ours / copy
        target = (f"{COPY_SHARE:.0%} of a copy", share >= COPY_SHARE) if has_target else ()
        return Result(f"quantize, {work}, {rows}×{cols}", *rates, f"{share:.1%}", *target)

    for rule in ("max", "4over6"):
        calls = [functools.partial(mf.quantize, x, mf.QuantSpec(rule), amax=x.abs().max().float()) for x in inputs]
        yield result(f"amax known, {rule}", calls, has_target=True)
    for operand in ("input", "gradient", "input_t", "gradient_t") if bench.recipe else ():
        if spec := getattr(bench.recipe, operand):
            calls = [functools.partial(mf.quantize, x, spec, transpose=operand.endswith("_t")) for x in inputs]
            yield result(f"with its amax, {operand} of {bench.recipe.name}", calls, has_target=False)


def few_rows(bench: Bench) -> Iterator[Result]:
    side = bench.sizes.side
    weights = [bench.random(side, side) for _ in bench.copies(side**2 * 9 / 16)]
    packed = [mf.quantize(weight) for weight in weights]
    for rows in (1, 2, 4, 8, 16):
        a = bench.random(rows, side)
        ours = bench.in_graph([functools.partial(mf.nvfp4_gemm, a, w.codes, w.scales, w.tensor_scale) for w in packed])
        theirs = bench.in_graph([functools.partial(F.linear, a, weight) for weight in weights])
        rates = (f"{time * 1e6:.1f} µs, {2 * rows * side**2 / time / 1e12:.1f} TFLOP/s" for time in (ours, theirs))
        work, ratio = f"nvfp4_gemm, {rows}×{side}×{side}", theirs / ours
        target = f"{FEW_ROWS_SPEEDUP:.0f}× bfloat16's speed"
        yield Result(work, *rates, f"{ratio:.2f}×", target, ratio >= FEW_ROWS_SPEEDUP, for_hopper=True)


def run_parts(bench: Bench, describe: Callable[[Result], str]) -> int:
    """Prints the results as they come. A part that fails is named, and the others still run."""
    status = 0
    for part in (*((dense_step, grouped_step) if bench.recipe else ()), quantize, few_rows):
        try:
            for result in part(bench):
                print(describe(result), flush=True)
        except (RuntimeError, ValueError):
            print(f"FAILED: {part.__name__}\n{traceback.format_exc()}", flush=True)
            status = 1
    if bench.recipe is None:
        print(NO_PYYAML)
    return status


def table_row(result: Result, on_hopper: bool) -> str:
    verdict = {True: "met", False: "missed", None: ""}[result.met]
    if result.for_hopper and not on_hopper:
        verdict += " (the target is for Hopper)"
    return f"| {' | '.join([*result[:5], verdict])} |"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the CPU emulator, and time nothing")
    if parser.parse_args(arguments).rehearse:
        print("A rehearsal on the CPU emulator: nothing is measured.")
        with mf.use_backend("cuda_emulated"):
            bench = Bench(torch.device("cpu"), 9, TINY, 0, default_recipe(), run_untimed, run_untimed)
            return run_parts(bench, lambda result: f"ran {result.work}")
    try:
        if not usable_gpus():
            raise ValueError("PyTorch sees no GPU. --rehearse runs this on the CPU emulator")
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    device = torch.device("cuda", torch.cuda.current_device())
    card = torch.cuda.get_device_properties(device)
    print(f"{mf.backends.describe(device)}, PyTorch {torch.__version__}\n")
    print("| Work | megafp4 | bfloat16 or a copy | Ratio | Target | Verdict |\n|---|---|---|---|---|---|")
    bench = Bench(device, card.major, Sizes(), card.L2_cache_size, default_recipe(), graph_seconds, eager_seconds)
    return run_parts(bench, functools.partial(table_row, on_hopper=card.major == 9))


if __name__ == "__main__":
    sys.exit(main())
