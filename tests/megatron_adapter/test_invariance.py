"""Megatron's own modules around our linears, sharded against one rank: interleaved gate and up, QKV, and experts."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from cases import assert_near
from megatron.core import parallel_state
from ranks import run_ranks

import megafp4 as mf
from megafp4.megatron import apply_recipe
from megafp4.nn.operands import Quantizer
from megafp4.train.command.loading import load_config
from megafp4.train.config.layout import plan_layout
from megafp4.train.model.building import build_gpt, transformer_config
from megafp4.train.runtime.process_groups import start_model_parallel

CPU = torch.device("cpu")
OPERANDS = ("input", "weight", "gradient", "weight_t", "gradient_t", "input_t")
ALL_RANDOM = mf.Recipe(**dict.fromkeys(OPERANDS, mf.QuantSpec("4over6", rounding="unbiased", hadamard=True)))
CASES = {
    "qkv": ("model=tiny_dense", "self_attention.linear_qkv", 256),
    "mlp": ("model=tiny_dense", "mlp", 128),
    "experts": ("model=tiny_moe model.load_balancing_weight=0", "mlp", 128),
}


def run_module(case, layout_overrides, recipe):
    """The output, the gradients, and every quantized operand of one module of the first layer."""
    model_overrides, path, width = CASES[case]
    config = load_config(f"{model_overrides} {layout_overrides} model.num_layers=1".split())
    layout = plan_layout(config, dist.get_world_size(), nvfp4=True)
    parallel_state.destroy_model_parallel()
    start_model_parallel(layout, CPU, 0, timedelta(minutes=2))
    gpt = build_gpt(config, transformer_config(config.model, layout, CPU, torch.float32))
    apply_recipe(gpt, recipe)
    module = gpt.decoder.layers[0].get_submodule(path)
    if case == "experts":
        # With few significant bits, routing is exact however many rows a rank multiplies.
        module.router.weight.data.mul_(256).round_().div_(256)

    def own(tensor, dim):
        return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()

    generator = torch.Generator().manual_seed(0)
    x = own((torch.randn(32, 2, 128, generator=generator) * 8).round() / 8, 0).requires_grad_()
    dy = own(torch.randn(32, 2, width, generator=generator), -1 if case == "qkv" else 0)
    operands, start = {}, Quantizer.start

    def recording(self, operand, encoder, *args, **options):
        if encoder:
            operands.setdefault((self.name.rpartition(".")[2], self.role), []).append(operand)
        return start(self, operand, encoder, *args, **options)

    Quantizer.start = recording
    with mf.step(5):
        y = module(x)[0]
    y.backward(dy)
    Quantizer.start = start
    operands = {
        key: [each and each.packed for each in (made[0].rowwise, made[-1].transposed)] for key, made in operands.items()
    }
    gradients = {name: value.grad for name, value in module.named_parameters() if "router" not in name}
    return {"y": y.detach(), "dx": x.grad, "operands": operands, **gradients}


def run_modules(jobs, recipe):
    return [run_module(*job, recipe) for job in jobs]


def join(shards, dim, segments=1):
    pieces = [shard.chunk(segments, dim) for shard in shards]
    return torch.cat([piece[segment] for segment in range(segments) for piece in pieces], dim)


@pytest.mark.parametrize(
    "recipe", [pytest.param(ALL_RANDOM, marks=pytest.mark.slow), mf.load_recipe("fast")], ids=["all random", "fast"]
)
def test_megatron_modules_do_not_depend_on_the_layout(recipe):
    jobs = [
        ("qkv", "parallel.tp=2"),
        ("mlp", "parallel.tp=2"),
        ("experts", "parallel.tp=2"),
        ("experts", "parallel.ep=2"),
    ]
    (whole,) = run_ranks(1, run_modules, [(case, "") for case, _ in jobs], recipe)
    sharded = list(zip(*run_ranks(2, run_modules, jobs, recipe), strict=True))
    for (case, layout), expected, shards in zip(jobs, whole, sharded, strict=True):
        assert_near(join([shard["y"] for shard in shards], -1 if case == "qkv" else 0), expected["y"])
        assert_near(join([shard["dx"] for shard in shards], 0), expected["dx"])
        for name in (name for name in expected if name.endswith("weight")):
            dim, segments = (0, 1) if "ep=" in layout else (-1, 1) if "fc2" in name else (-2, 1 + ("fc1" in name))
            assert_near(join([shard[name] for shard in shards], dim, segments), expected[name])

    # (the axis that ranks split, its segments) of each tensor, as [tokens or outputs, features]
    splits = {
        ("linear_fc1", "input"): (0, 1),
        ("linear_fc1", "weight"): (0, 2),
        ("linear_fc1", "gradient"): (1, 2),
        ("linear_fc2", "input"): (1, 1),
        ("linear_fc2", "weight"): (1, 1),
        ("linear_fc2", "gradient"): (0, 1),
    }
    for key, (axis, segments) in splits.items():
        for transposed, expected in enumerate(whole[1]["operands"][key]):
            parts = [shard["operands"][key][transposed] for shard in sharded[1]]
            assert torch.equal(join([part.codes for part in parts], axis ^ transposed, segments), expected.codes), key
            assert torch.equal(join([part.scales for part in parts], axis ^ transposed, segments), expected.scales), key
            assert all(torch.equal(part.tensor_scale, expected.tensor_scale) for part in parts), key
