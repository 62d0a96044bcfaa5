"""Quantize a tensor with each scale rule, and multiply in NVFP4."""

import torch

import megafp4 as mf

torch.manual_seed(0)
x, weight = torch.randn(256, 1024), torch.randn(512, 1024)

for rule in ("max", "4over6", "search"):
    q = mf.quantize(x, mf.QuantSpec(scale_rule=rule))
    bits = 8 * (q.codes.nbytes + q.scales.nbytes) / x.numel()
    print(f"{rule:>6}: {bits} bits a value, mean squared error {(q.dequantize() - x).square().mean():.5f}")

exact = x @ weight.T
product = mf.gemm(q, mf.quantize(weight, mf.QuantSpec(scale_rule="search")))
print(f"relative error of the product: {(product - exact).norm() / exact.norm():.3f}")
