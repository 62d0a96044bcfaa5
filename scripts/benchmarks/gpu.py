"""The GPU targets: quantize beside a device copy, and a linear's step and `nvfp4_gemm` beside bfloat16 cuBLAS."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

import megafp4 as mf
from megafp4.format import RowGroups
from megafp4.ops import passes

Calls = Sequence[Callable[[], object]]

COPY_SHARE, STEP_RATIO, FEW_ROWS_SPEEDUP = 0.85, 1.25, 3.0
# The shipped 4over6 recipe, spelled out because loading it would need PyYAML.
RECIPE = mf.Recipe(
    "4over6",
    input=mf.QuantSpec("4over6"),
    weight=mf.QuantSpec("4over6"),
    gradient=mf.QuantSpec("4over6", rounding="unbiased"),
    weight_t=mf.QuantSpec("4over6"),
    gradient_t=mf.QuantSpec("4over6", rounding="unbiased", hadamard=True),
    input_t=mf.QuantSpec("4over6", hadamard=True),
)


class Result(NamedTuple):
    work: str
    ours: str
    baseline: str
    ratio: str
    target: str
    met: bool
    for_hopper: bool = True


class Bench(NamedTuple):
    """`side` is the matrices' size. `seconds` times a list of calls, and gives the mean for one."""

    device: torch.device
    side: int
    cache_bytes: int
    seconds: Callable[[Calls], float]

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def copies(self, size_bytes: float) -> range:
        """Enough buffers that each has left the L2 cache before its next turn."""
        return range(int(4 * self.cache_bytes / size_bytes) + 2)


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
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    milliseconds = statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(5, len(events) - 1))
    return milliseconds / 1e3 / len(calls)


def run_untimed(calls: Calls) -> float:
    for call in calls:
        call()
    return float("nan")


def quantize(bench: Bench) -> Iterator[Result]:
    """Bandwidth counts the bytes that a pass must move: 2 read and 9/16 written for each element and layout."""
    rows, cols = 2 * bench.side, bench.side
    inputs = [bench.random(rows, cols) for _ in bench.copies(2 * rows * cols)]
    groups = RowGroups.dense(rows)
    copy = 4 * rows * cols / bench.seconds([x.clone for x in inputs])

    def result(work: str, bytes_each: float, calls: Calls) -> Result:
        ours = bytes_each * rows * cols / bench.seconds(calls)
        rates, share = (f"{rate / 1e9:.0f} GB/s" for rate in (ours, copy)), ours / copy
        target = f"{COPY_SHARE:.0%} of a copy"
        return Result(f"{work}, {rows}×{cols}", *rates, f"{share:.1%}", target, share >= COPY_SHARE, False)

    plain = (mf.QuantSpec(), None)
    yield result("amax", 2, [functools.partial(passes.measure, x, groups, plain) for x in inputs])
    for name, specs in {
        "max": plain,
        "4over6, fast math": (mf.QuantSpec("4over6", fast_math=True), None),
        "4over6": (mf.QuantSpec("4over6"), None),
        "max, both layouts": (mf.QuantSpec(), mf.QuantSpec(hadamard=True)),
    }.items():
        calls = [functools.partial(passes.encode, x, groups, specs, passes.measure(x, groups, specs)) for x in inputs]
        yield result(f"quantize, amax known, {name}", 2 + 9 / 16 * sum(spec is not None for spec in specs), calls)
    yield result("quantize with its amax, max", 4 + 9 / 16, [functools.partial(mf.quantize, x) for x in inputs])


def linear_step(bench: Bench) -> Iterator[Result]:
    """Forward and both gradients, with the weight quantized anew each time."""
    side = bench.side
    layer = mf.nn.Linear(side, side, bias=False, recipe=RECIPE, device=bench.device, dtype=torch.bfloat16)
    batches = [(bench.random(side, side).requires_grad_(), bench.random(side, side)) for _ in bench.copies(4 * side**2)]

    def step(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, dy: torch.Tensor) -> object:
        return torch.autograd.grad(forward(x), (x, layer.weight), dy)

    ours, theirs = (
        bench.seconds([functools.partial(step, forward, *batch) for batch in batches])
        for forward in (layer, lambda x: F.linear(x, layer.weight))
    )
    times = (f"{time * 1e3:.2f} ms" for time in (ours, theirs))
    ratio, target = ours / theirs, f"at most {STEP_RATIO}× bfloat16's time"
    yield Result(f"linear step, {RECIPE.name}, {side}³", *times, f"{ratio:.2f}×", target, ratio <= STEP_RATIO)


def few_rows(bench: Bench) -> Iterator[Result]:
    side = bench.side
    weights = [bench.random(side, side) for _ in bench.copies(side**2 * 9 / 16)]
    packed = [mf.quantize(weight) for weight in weights]
    for rows in (1, 2, 4, 8, 16):
        a = bench.random(rows, side)
        ours = bench.seconds([functools.partial(mf.nvfp4_gemm, a, w.codes, w.scales, w.tensor_scale) for w in packed])
        theirs = bench.seconds([functools.partial(F.linear, a, weight) for weight in weights])
        rates = (f"{time * 1e6:.1f} µs, {2 * rows * side**2 / time / 1e12:.1f} TFLOP/s" for time in (ours, theirs))
        ratio, target = theirs / ours, f"{FEW_ROWS_SPEEDUP:.0f}× bfloat16's speed"
        yield Result(f"nvfp4_gemm, {rows}×{side}×{side}", *rates, f"{ratio:.2f}×", target, ratio >= FEW_ROWS_SPEEDUP)


def results(bench: Bench) -> Iterator[Result]:
    for part in (quantize, linear_step, few_rows):
        yield from part(bench)


def table_row(result: Result, on_hopper: bool) -> str:
    verdict = "met" if result.met else "missed"
    if result.for_hopper and not on_hopper:
        verdict += " (the target is for Hopper)"
    return f"| {' | '.join([*result[:5], verdict])} |"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the CPU emulator, and time nothing")
    if parser.parse_args(arguments).rehearse:
        print("A rehearsal on the CPU emulator: nothing is measured.")
        with mf.use_backend("cuda_emulated"):
            for result in results(Bench(torch.device("cpu"), 64, 0, run_untimed)):
                print(f"ran {result.work}")
        return 0
    if not torch.cuda.is_available():
        print("error: PyTorch sees no GPU. --rehearse runs this on the CPU emulator", file=sys.stderr)
        return 1
    device = torch.device("cuda", torch.cuda.current_device())
    card = torch.cuda.get_device_properties(device)
    print(f"{mf.backends.describe(device)}, PyTorch {torch.__version__}\n")
    print("| Work | megafp4 | Copy or bfloat16 | Ratio | Target | Verdict |\n|---|---|---|---|---|---|")
    for result in results(Bench(device, 8192, card.L2_cache_size, graph_seconds)):
        print(table_row(result, on_hopper=card.major == 9), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
