"""The adapter's layers against stock Megatron-Core's, and against megafp4's unsharded layers."""

import dataclasses
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, apply_factories
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer.transformer_block import TransformerBlock
from ranks import run_ranks
from traffic import count_launches, observe

import megafp4 as mf
from megafp4.megatron import apply_recipe, gpt_block_spec, initialize_weights
from megafp4.megatron.compat import InProcessSaveStrategy
from megafp4.megatron.dispatch import FourBitDispatcher
from megafp4.megatron.mlp import JoinedMLP
from megafp4.megatron.norm import TorchNorm
from megafp4.train.command.loading import load_config
from megafp4.train.config.layout import plan_layout
from megafp4.train.model.building import build_gpt, transformer_config
from megafp4.train.runtime.process_groups import start_model_parallel

CPU = torch.device("cpu")


class StockProvider(LocalSpecProvider):
    """Megatron's linears, attention and experts. Its own norm refuses sequence parallelism."""

    def layer_norm(self, rms_norm=False, for_qk=False):
        return TorchNorm


def start(*overrides):
    config = load_config(["model.num_layers=2", "data.sequence_length=32", *overrides])
    layout = plan_layout(config, dist.get_world_size(), nvfp4=True)
    parallel_state.destroy_model_parallel()
    start_model_parallel(layout, CPU, seed=0, timeout=timedelta(minutes=2))
    return config, transformer_config(config.model, layout, CPU, torch.float32)


def build_ours_and_stock(config, megatron_config):
    ours = build_gpt(config, megatron_config)
    apply_recipe(ours, mf.load_recipe("none"))
    return ours, build_gpt(config, megatron_config, gpt_block_spec(megatron_config, StockProvider()))


def by_checkpoint_place(model, select=lambda parameter: parameter):
    """`select` of each parameter, cut up as in a checkpoint, where stacked and separate experts look alike."""
    kinds = (ShardedTensor, ShardedTensorFactory)
    entries = {name: entry for name, entry in model.sharded_state_dict().items() if isinstance(entry, kinds)}
    entries = {name: dataclasses.replace(entry, data=select(entry.data)) for name, entry in entries.items()}
    apply_factories(entries)
    found = {}
    for shard in nested_values(entries):
        offset = tuple(map(int, shard.global_offset))
        if shard.data.dim() < 3:
            found[shard.key, offset] = shard.data
        for expert, matrix in enumerate(shard.data, start=offset[-3]) if shard.data.dim() == 3 else ():
            found[shard.key, (*offset[:-3], expert, *offset[-2:])] = matrix
    return found


def loss_and_gradients(model):
    seed = parallel_state.get_data_parallel_rank()
    tokens = torch.randint(256, (2, 33), generator=torch.Generator().manual_seed(seed))
    losses = model(tokens[:, :-1], None, None, labels=tokens[:, 1:])
    losses.mean().backward()
    return losses, by_checkpoint_place(model, lambda parameter: parameter.grad)


def check_high_precision_equals_stock():
    # The stock layers would compile their activations, which takes far longer than the check.
    torch.compiler.set_stance("force_eager")
    for overrides in (
        ["model=tiny_dense", "parallel.tp=2"],
        ["model=tiny_dense", "parallel.tp=2", "parallel.sequence_parallel=false"],
        ["model=tiny_moe", "parallel.tp=2", "model.shared_expert_hidden_size=64"],
        ["model=tiny_moe", "parallel.ep=2"],
    ):
        ours, stock = build_ours_and_stock(*start(*overrides))
        torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(stock), rtol=1e-4, atol=2e-6)


def check_our_dispatch_equals_megatrons():
    """The recipe brings our dispatcher and our MLP, and its switch at step 0 keeps their arithmetic exact."""
    torch.compiler.set_stance("force_eager")
    recipe = mf.load_recipe("fast", ["high_precision_from=0"])
    layouts = [["model=tiny_dense", "parallel.tp=2"], ["parallel.tp=2", "model.shared_expert_hidden_size=64"]]
    layouts += [["parallel.ep=2"], ["parallel.tp=2", "parallel.ep=2", "parallel.expert_tp=1"]]
    for overrides in layouts if dist.get_world_size() == 2 else [["parallel.tp=2", "parallel.ep=2"]]:
        ours, stock = build_ours_and_stock(*start(*overrides))
        apply_recipe(ours, recipe)
        mlp = ours.decoder.layers[0].mlp
        assert isinstance(mlp, JoinedMLP) or isinstance(mlp.token_dispatcher, FourBitDispatcher)
        with mf.step(0):
            torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(stock), rtol=1e-4, atol=2e-6)


def check_what_a_layer_sends_and_fuses():
    config, megatron_config = start("parallel.ep=2", "model.shared_expert_hidden_size=64")
    gpt, sent = build_gpt(config, megatron_config).bfloat16(), {}
    moe, x = gpt.decoder.layers[0].mlp, torch.randn(32, 2, 128, dtype=torch.bfloat16, requires_grad=True)
    # Under overlap_param_gather, every module has a hook that waits for its parameters.
    waited, wait = [], lambda module, *_: waited.append(module)
    wait.__module__ = DistributedDataParallel.__module__
    for module in moe.modules():
        module.register_forward_pre_hook(wait)
    for recipe in ("fast", "none"):
        apply_recipe(gpt, mf.load_recipe(recipe))
        traffic = observe(lambda: moe(x)[0])
        sent[recipe] = sum(event.bytes for event in traffic.collectives())
        # The experts' tokens and activation, and the shared expert's activation.
        assert [event.name for event in traffic.forward].count("encode_produced") == 3 * (recipe == "fast")
        assert all(module in waited for module in moe.modules() if list(module.parameters(recurse=False)))
    assert sent["fast"] <= 0.72 * sent["none"]  # at this width, a record is padded from 84 bytes to 96

    # A hook on the experts, even on one rank, sees Megatron's arguments.
    apply_recipe(gpt, mf.load_recipe("fast"))
    expected, seen = moe(x)[0], []
    if dist.get_rank() == 0:
        moe.experts.register_forward_pre_hook(
            lambda _, args: seen.append(len(args[0]) == args[1].sum() == len(args[2]))
        )
    found = moe(x)[0]
    found.sum().backward()
    assert torch.equal(found, expected) and seen == [True] * (dist.get_rank() == 0)


def check_checkpoints_interchange(directory):
    config, megatron_config = start("model=tiny_moe", "parallel.tp=2")
    ours, stock = build_ours_and_stock(config, megatron_config)
    for name, model, strategy in (("ours", ours, InProcessSaveStrategy()), ("stock", stock, None)):
        initialize_weights(model, seed=7)
        (directory / name).mkdir(exist_ok=True)
        dist_checkpointing.save(model.sharded_state_dict(), str(directory / name), sharded_strategy=strategy)

    config, megatron_config = start("model=tiny_moe", "parallel.ep=2")
    expected = build_gpt(config, megatron_config)
    initialize_weights(expected, seed=7)
    for model, written_by in zip(build_ours_and_stock(config, megatron_config), ("stock", "ours"), strict=True):
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(directory / written_by)))
        torch.testing.assert_close(by_checkpoint_place(model), by_checkpoint_place(expected), rtol=0, atol=0)


def gather(shard, dim, segments=1):
    """The whole tensor from its tensor-parallel shards, each of which holds its share of every segment."""
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard.detach().contiguous())
    return torch.cat([part.chunk(segments, dim)[segment] for segment in range(segments) for part in shards], dim)


def own_shard(whole, dim, segments=1):
    parts = [segment.chunk(dist.get_world_size(), dim)[dist.get_rank()] for segment in whole.chunk(segments, dim)]
    return torch.cat(parts, dim)


def forward_and_backward(layer, x, output_gradient, *args):
    x = x.clone().requires_grad_()
    with mf.step(3):
        output = layer(x, *args)
        output = output[0] if isinstance(output, tuple) else output
        output.backward(output_gradient)
    return output, x.grad, layer.weight.grad


def check_nvfp4_linears_equal_unsharded():
    gpt = build_gpt(*start("model=tiny_dense", "parallel.tp=2"))
    recipe = mf.load_recipe("nvidia")
    apply_recipe(gpt, recipe)
    generator = torch.Generator().manual_seed(1)
    # For each linear: the sharded dimension of its input, output and weight, and the segments of the last two.
    for path, x_dim, y_dim, weight_dim, segments in (
        ("self_attention.linear_qkv", 0, 2, 0, 1),
        ("mlp.linear_fc1", 0, 2, 0, 2),
        ("mlp.linear_fc2", 2, 0, 1, 1),
    ):
        name = f"decoder.layers.1.{path}"
        sharded = gpt.get_submodule(name)
        whole = mf.nn.Linear(sharded.input_size, sharded.output_size, bias=False, recipe=recipe, name=name)
        whole.weight.data.copy_(gather(sharded.weight, weight_dim, segments))
        x = torch.randn(32, 2, sharded.input_size, generator=generator)
        dy = torch.randn(32, 2, sharded.output_size, generator=generator)

        y, dx, dw = forward_and_backward(whole, x, dy)
        actual = forward_and_backward(sharded, own_shard(x, x_dim), own_shard(dy, y_dim, segments))
        expected = own_shard(y, y_dim, segments), own_shard(dx, x_dim), own_shard(dw, weight_dim, segments)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert not torch.allclose(y, F.linear(x, whole.weight), rtol=1e-2, atol=1e-3), "it was not quantized"


def check_nvfp4_experts_equal_unsharded():
    gpt = build_gpt(*start("model=tiny_moe", "parallel.tp=2"))
    recipe = mf.load_recipe("4over6")
    apply_recipe(gpt, recipe)
    name = "decoder.layers.0.mlp.experts.linear_fc1"
    sharded = gpt.get_submodule(name)
    whole = mf.nn.GroupedLinear(4, 128, 256, recipe=recipe, name=name)
    whole.weight.data.copy_(gather(sharded.weight, 1, segments=2))
    generator = torch.Generator().manual_seed(1)
    x, dy = torch.randn(70, 128, generator=generator), torch.randn(70, 256, generator=generator)
    splits = torch.tensor([17, 0, 48, 5])

    y, dx, dw = forward_and_backward(whole, x, dy, splits)
    actual = forward_and_backward(sharded, x, own_shard(dy, 1, segments=2), splits)
    dist.all_reduce(actual[1])  # in a model, the dispatcher does this
    torch.testing.assert_close(actual, (own_shard(y, 1, 2), dx, own_shard(dw, 1, 2)), rtol=1e-4, atol=1e-4)


def check_recipe_counts_layers_across_stages():
    config, megatron_config = start("model=tiny_dense", "model.num_layers=8", "parallel.pp=2")
    gpt = build_gpt(config, megatron_config)
    with pytest.raises(RuntimeError, match="apply_recipe"):
        gpt.decoder.layers[0].mlp.linear_fc1(torch.ones(16, 1, 128))

    in_nvfp4 = apply_recipe(gpt, mf.load_recipe("nvidia"))
    assert len(in_nvfp4) == 8 * 4
    assert {name.split(".")[2] for name, enabled in in_nvfp4.items() if not enabled} == {"7"}
    last = gpt.decoder.layers[3].mlp.linear_fc1.core
    assert last.name == f"decoder.layers.{3 + 4 * dist.get_rank()}.mlp.linear_fc1"
    assert last.recipe.enabled == (dist.get_rank() == 0)


def check_an_altered_activation_is_not_fused():
    config, megatron_config = start("model=tiny_dense")
    mlp, x = (gpt := build_gpt(config, megatron_config)).decoder.layers[0].mlp, torch.randn(16, 1, 128)
    apply_recipe(gpt, mf.load_recipe("fast"))
    for option in (None, "glu_linear_offset", "activation_func_clamp_value", "activation_func_tanh_clamp_scale"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mlp.config, option or "unused", 1.0, raising=False)
            assert ("encode_produced" in count_launches(lambda: mlp(x))[0]) == (option is None), option


def check_torch_is_unchanged_outside_megatron():
    assert torch.ones(1).type() == "torch.FloatTensor"
    assert torch.cuda.current_device.__module__ == "torch.cuda"


def check_nvfp4_layers():
    check_nvfp4_linears_equal_unsharded()
    check_nvfp4_experts_equal_unsharded()
    check_what_a_layer_sends_and_fuses()
    check_an_altered_activation_is_not_fused()
    check_recipe_counts_layers_across_stages()
    check_torch_is_unchanged_outside_megatron()


def test_loss_and_gradients_match_stock_layers():
    run_ranks(2, check_high_precision_equals_stock)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_our_dispatcher_and_mlp_match_stock_layers(ranks):
    run_ranks(ranks, check_our_dispatch_equals_megatrons)


@pytest.mark.slow  # Megatron's own way of saving starts a new Python on each rank
def test_checkpoints_interchange_with_stock_layers(tmp_path):
    run_ranks(2, check_checkpoints_interchange, tmp_path)


def test_nvfp4_layers_equal_unsharded_ones_and_get_their_recipes():
    run_ranks(2, check_nvfp4_layers)


def check_each_expert_is_initialized_as_a_matrix():
    options = {"perform_initialization": True, "init_method": torch.nn.init.xavier_uniform_}
    config = dataclasses.replace(start("model=tiny_moe")[1], **options)
    specs = gpt_block_spec(config), gpt_block_spec(config, StockProvider())
    ours, stock = (TransformerBlock(config, spec).layers[0].mlp.experts for spec in specs)
    expected = stock.local_experts[0].linear_fc1.weight.std().item()
    assert ours.linear_fc1.weight.std(dim=(1, 2)).tolist() == pytest.approx(
        [expected] * len(stock.local_experts), rel=0.05
    )
    assert not torch.equal(*ours.linear_fc1.weight[:2]) and expected > 0.05


def test_each_expert_is_initialized_as_a_matrix():
    run_ranks(1, check_each_expert_is_initialized_as_a_matrix)
