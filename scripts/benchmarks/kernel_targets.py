"""The targets of the quantizers and the GEMMs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import Row, best_ms, uneven_splits

import megafp4 as mf
from megafp4 import QuantSpec

_AS_FAST = "as fast as `torch.mm`"


def _torchao_quantize(x: torch.Tensor) -> Callable[[], object]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    return partial(torch.compile(lambda x: nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))), x)


def quantize() -> Iterator[Row]:
    x = torch.randn(4096, 4096).bfloat16()
    random = QuantSpec(rounding="stochastic", hadamard=True)
    copy, torchao, plain, four_over_six, search, fast, both = best_ms(
        partial(torch.empty_like(x).copy_, x),
        _torchao_quantize(x),
        *(partial(mf.quantize, x, QuantSpec(rule)) for rule in ("max", "4over6", "search")),
        partial(mf.quantize, x, QuantSpec("search4", "integer_mse", tensor_scale="pow2")),
        lambda: (mf.quantize(x, random), mf.quantize(x, random, transpose=True)),
    )
    yield Row("Quantize 4096×4096 bfloat16 with its amax, `max`", plain, copy, "a copy's time", 2.5)
    yield Row("The same, beside compiled torchao", plain, torchao, "as fast", 12, at_least=True)
    yield Row("Quantize, `4over6`", four_over_six, copy, "a copy's time", 5)
    yield Row("Quantize, `search`", search, copy, "a copy's time", 12)
    yield Row("Quantize as `fast` does in the forward pass", fast, copy, "a copy's time", 5)
    yield Row("Both layouts, each with Hadamard and random rounding", both, copy, "a copy's time", 10)

    x = x.view(8192, 2048)
    split, dense = best_ms(partial(mf.split_quantize, x, uneven_splits(64, len(x))), partial(mf.quantize, x))
    yield Row("Split quantize 8192×2048 with padding, 64 uneven experts", split, dense, "a dense tensor's time", 1.2)


def gemm() -> Iterator[Row]:
    a, b = torch.randn(2, 2048, 2048)
    times = best_ms(partial(mf.gemm, mf.quantize(a), mf.quantize(b)), partial(torch.mm, a, b.t()))
    yield Row("NVFP4 × NVFP4 GEMM, 2048³", *times, _AS_FAST, 1.5, at_least=True)

    weight = torch.randn(4096, 4096)
    packed = mf.quantize(weight)
    for rows, name, target in ((1, "1 row", 1.2), (512, "512 rows", 0.9)):
        a = torch.randn(rows, 4096)
        ours = partial(mf.nvfp4_gemm, a, packed.codes, packed.scales, packed.tensor_scale)
        times = best_ms(ours, partial(torch.mm, a, weight.t()))
        yield Row(f"`nvfp4_gemm`, 4096×4096 weight, {name}", *times, _AS_FAST, target, at_least=True)

    x, weights, splits = torch.randn(8192, 1024), torch.randn(64, 1024, 1024), uneven_splits(64, 8192)
    times = best_ms(
        partial(mf.grouped_gemm, mf.split_quantize(x, splits), mf.split_quantize(weights, [1024] * 64)),
        lambda: [torch.mm(rows, weight.t()) for rows, weight in zip(x.split(splits), weights, strict=True)],
    )
    work = "Grouped GEMM, 8192 rows, 64 uneven experts of 1024×1024"
    yield Row(work, *times, "as fast as a loop of `torch.mm`", 1.5, at_least=True)


def threads() -> Iterator[Row]:
    def on(count: int, run: Callable[[], object]) -> None:
        torch.set_num_threads(count)
        run()
        torch.set_num_threads(1)

    x = torch.randn(4096, 2048)
    for work, run in {
        "GEMM 4096×2048×2048": partial(mf.gemm, mf.quantize(x), mf.quantize(x[:2048])),
        "quantize 4096×2048 with `search`": partial(mf.quantize, x, QuantSpec("search")),
    }.items():
        times = best_ms(partial(on, 2, run), partial(on, 1, run))
        yield Row(f"Two threads: {work}", *times, "as fast as one", 1.7, at_least=True)
