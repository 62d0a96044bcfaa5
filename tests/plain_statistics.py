"""The statistics in plain float64, without the statistics kernel."""

import math

import torch
import torch.nn.functional as F
from cases import decode

from megafp4.backends.reference.blocks import rotate

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def _terms(x, q, spec):
    width = x.shape[-1]
    x = F.pad(x.detach().cpu().reshape(-1, width), (0, -width % 16))
    x = (rotate(x) if spec.hadamard else x).double()
    scales = q.scales.cpu().double().reshape(len(x), -1)
    tensor_scale = q.tensor_scale.cpu().double().reshape(-1, 1)
    largest = x.abs().view(len(x), -1, 16).amax(dim=2)
    if spec.tiled:
        largest = torch.cat([tile.amax(dim=0).expand_as(tile) for tile in largest.split(16)])
    ideal = (largest / 6 / tensor_scale).clamp(max=448)
    rescaled = (scales - ideal).abs() > (ideal.unsqueeze(-1) - E4M3).abs().amin(dim=-1) + ideal * 2**-19
    limit = (6 * scales * tensor_scale).repeat_interleave(16, dim=1)
    return x[:, :width], decode(q).reshape(x.shape)[:, :width], limit[:, :width], scales, rescaled


def plain_statistics(pairs, spec):
    """Of the concatenation of each (x, q)."""
    terms = zip(*(_terms(x, q, spec) for x, q in pairs if x.numel()), strict=True)
    x, decoded, limit, scales, rescaled = (torch.cat([part.flatten() for part in parts]) for parts in terms)
    mse = (decoded - x).square().mean().item()

    def percent(mask):
        return 100 * mask.double().mean().item()

    return {
        "underflows%": percent((x != 0) & (decoded == 0)),
        "mse": mse,
        "snr_db": 10 * math.log10(x.square().mean().item() / mse) if mse else math.inf,
        "clipped%": percent((x.abs() * (1 - 2**-20) > limit) & (limit > 0)),
        "zero_scale_blocks%": percent(scales == 0),
        "amax": x.abs().max().item(),
        "rescaled_blocks%": percent(rescaled),
    }
