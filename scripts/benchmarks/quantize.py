"""Quantize 4096×4096 bfloat16 on one core, amax pass included, beside a copy and compiled torchao."""

import functools
from collections.abc import Callable

import torch
from timing import best_seconds, machine
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import megafp4 as mf


def torchao_quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))


def main() -> None:
    torch.set_num_threads(1)
    x = torch.randn(4096, 4096).bfloat16()
    contenders: dict[str, Callable[[], object]] = {
        "copy": functools.partial(torch.empty_like(x).copy_, x),
        "torchao, compiled": functools.partial(torch.compile(torchao_quantize), x),
    }
    for rule in ("max", "4over6", "search"):
        contenders[f"megafp4, {rule}"] = functools.partial(mf.quantize, x, mf.QuantSpec(rule))
    seconds = best_seconds(contenders)
    print(f"{machine()}, {mf.backends.describe('cpu')}, one thread\n")
    print("| Work | ms | × a copy's time | × torchao's speed |\n|---|---|---|---|")
    for name, time in seconds.items():
        print(
            f"| {name} | {time * 1e3:.1f} | {time / seconds['copy']:.2f} | {seconds['torchao, compiled'] / time:.1f} |"
        )


if __name__ == "__main__":
    main()
