"""The layers under torch.compile, autocast, checkpointing, DDP, FSDP2, copying and opcheck."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.format import RowGroups
from megafp4.moe import MoELayer
from megafp4.nn.owners import projections_in

pytestmark = pytest.mark.filterwarnings("error:Dynamo")
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))


class Padded(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.pad, self.unpad = mf.nn.RowPadding(3), mf.nn.RowUnpadding(3)
        self.experts = mf.nn.GroupedLinear(3, 32, 32, bias=True, recipe=recipe, name="experts")

    def forward(self, x):
        splits = [17, 0, 23]
        return self.unpad(self.experts(*self.pad(x.flatten(0, 1), splits)), splits)


MODELS = {
    "linear": lambda recipe: mf.nn.Linear(32, 48, recipe=recipe, name="linear"),
    "converted": lambda recipe: mf.convert(Gated(), recipe),
    "padded": Padded,
    "moe": lambda recipe: MoELayer(32, 32, 4, 2, recipe=recipe, name="moe"),
    "sigmoid moe": lambda recipe: MoELayer(
        32,
        32,
        4,
        2,
        recipe=recipe,
        name="moe",
        score_function="sigmoid",
        bias_update_rate=1e-3,
        shared_ffn_hidden_size=16,
    ),
}


def results(model, run, steps=3, microbatches=1):
    """Outputs and gradients. All of a step's forward passes come before its first backward pass."""
    found, generator = [], torch.Generator().manual_seed(1)
    for step in range(steps):
        inputs, outputs = torch.randn(microbatches, 2, 20, 32, generator=generator).unbind(), []
        for microbatch, x in enumerate(inputs):
            with mf.step(step, microbatch):
                outputs.append(run(x.requires_grad_()) * 3)
        for x, y in zip(inputs, outputs, strict=True):
            y.backward(torch.randn(y.shape, generator=generator).to(y.dtype))
            found += [y, x.grad, *(parameter.grad for parameter in model.parameters())]
            model.zero_grad()
    return found


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_full_graph_gives_the_eager_numbers_and_follows_the_steps(kind, compiler):
    model = MODELS[kind](mf.load_recipe("4over6", ["high_precision_from=2"]))
    run = torch.compile(model, fullgraph=True, backend=(counter := CompileCounterWithBackend(compiler)))
    torch.testing.assert_close(results(model, run, steps=4), results(model, model, steps=4))
    assert counter.frame_count == 2  # before the switch, and after


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", ["linear", "moe"])
def test_main_grad_statistics_and_amaxes_cost_no_break_and_no_recompile(kind, compiler):
    def train(compiled):
        torch.manual_seed(0)
        model, found = MODELS[kind]("fast"), []
        run = torch.compile(model, fullgraph=True, backend=compiler) if compiled else model
        for core, weight, _ in (projections := projections_in(model)):
            core.fuse_main_grad, core.input_scale.tracking, weight.main_grad = True, True, torch.zeros_like(weight)
        for step, xs in enumerate(torch.randn(3, 2, 20, 32)):
            with mf.stats.Collector(every=2) as collector, mf.hold_weights(model):
                for index, x in enumerate(xs):
                    with mf.step(step, index):
                        run(x.requires_grad_()).square().sum().backward()
            found += [collector.reduce(), *(each.core.input_scale.largest for each in projections)]
            found += [each.weight.main_grad.clone() for each in projections]
        assert found[0] and found[-1].any() and all(each.weight.grad is None for each in projections)
        return found

    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(train(True), train(False))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("inside", [True, False])
def test_compiled_recompute_repeats_each_microbatchs_noise(inside, compiler):
    model = mf.convert(Gated(), mf.load_recipe("nvidia", ["input.rounding=stochastic"]))
    expected = results(model, model, microbatches=2)
    if inside:
        run = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend=compiler)
    else:
        graph = torch.compile(model, fullgraph=True, backend=compiler)
        run = lambda x: checkpoint(graph, x, use_reentrant=False)  # noqa: E731
    torch.testing.assert_close(results(model, run, microbatches=2), expected)


def test_equal_layers_and_new_sizes_share_a_graph():
    first, second = (mf.nn.GroupedLinear(2, 32, 16, recipe="fast", name=name) for name in "ab")
    run = torch.compile(lambda layer, x, splits: layer(x, splits), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer, splits in ((first, [20, 5]), (second, [0, 40])):
            x = torch.randn(sum(splits), 32)
            assert torch.equal(run(layer, x, torch.tensor(splits)), layer(x, splits))


def test_a_compiled_call_saves_its_input_in_four_bits():
    layer, x, saved = MODELS["linear"]("4over6"), torch.randn(64, 32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda part: saved.append(part) or part, lambda part: part):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert sum(part.nbytes for part in saved if part is not layer.weight) == x.numel() * 9 // 16 + 4


@pytest.mark.parametrize("kind", MODELS)
def test_autocast_gives_16_bit_outputs_and_full_gradients_compiled_or_not(kind):
    model = MODELS[kind]("4over6")
    run = torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))
    eager = results(model, run, steps=1)
    assert [tensor.dtype for tensor in eager] == [torch.bfloat16] + [torch.float32] * (len(eager) - 1)
    torch.testing.assert_close(results(model, torch.compile(run, fullgraph=True, backend="aot_eager"), steps=1), eager)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_used_model_can_be_copied(kind, clone):
    model = MODELS[kind]("4over6")
    expected, twin = results(model, model), clone(model)
    for parameter in model.parameters():
        parameter.data.mul_(50)
    torch.testing.assert_close(results(twin, twin), expected, rtol=0, atol=0)


def train_data_parallel():
    from torch.distributed.fsdp import fully_shard

    def gradients(model, rank, owner):
        x = torch.randn(24, 32, generator=torch.Generator().manual_seed(rank))
        with mf.step(0, microbatch=rank):
            model(x).square().sum().backward()
        return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in owner.parameters()]

    def build():
        torch.manual_seed(0)
        return nn.Sequential(mf.convert(Gated(), "4over6"), MODELS["moe"]("4over6"), MODELS["linear"]("4over6"))

    alone = build()
    expected = [total / 2 for total in [gradients(alone, rank, alone) for rank in range(2)][-1]]
    ddp, by_block, by_layer = nn.parallel.DistributedDataParallel(build()), build(), build()
    for module in (*by_block, by_block, *by_layer[0].children(), by_layer):
        fully_shard(module)
    for model in (ddp, by_block, by_layer):
        torch.testing.assert_close(gradients(model, dist.get_rank(), model), expected)

    # FSDP2 frees and refills the memory of a frozen weight.
    alone, sharded = build(), build()
    for model in (alone, sharded):
        model[0].down_proj.requires_grad_(False)
    for module in (*sharded, sharded):
        fully_shard(module)
    for _ in range(2):
        expected = gradients(alone, 0, alone)
        torch.testing.assert_close(gradients(sharded, 0, sharded), expected)


def test_ddp_and_fsdp2_give_the_mean_of_the_ranks_gradients():
    run_ranks(2, train_data_parallel)


def compile_tensor_parallel():
    options = {"recipe": "4over6", "tp_group": dist.group.WORLD, "sequence_parallel": True}
    model = nn.Sequential(mf.nn.ColumnParallelLinear(32, 64, **options), mf.nn.RowParallelLinear(64, 32, **options))

    def results_of(run):
        return results(model, lambda x: run(x[:, :16]), steps=1)

    torch.testing.assert_close(results_of(torch.compile(model, fullgraph=True, backend="aot_eager")), results_of(model))


def test_tensor_parallel_layers_compile():
    run_ranks(2, compile_tensor_parallel)


def op_arguments():
    x, spec, groups = torch.randn(20, 32), QuantSpec("4over6"), RowGroups.of_sizes([17, 3], 16, torch.device("cpu"))
    random = QuantSpec(rounding="unbiased_fast", hadamard=True, tensor_scale="pow2")
    packed = mf.quantize(x, spec).packed().tensors()
    return {
        "amax": (x, groups.offsets, 48, spec.code, False),
        "encode": (x, groups.offsets, 48, random.code, True, None, -(2**40)),
        "statistics": (x, spec.code, packed),
        "dequantize": (*packed, 30, torch.bfloat16),
        "gemm": (packed, packed, None, 20, 20, False, torch.float32),
        "pad_rows": (x.clone().requires_grad_(), *groups[:3], True, ""),
        "group_offsets": (torch.tensor([17, 3]), 20, 48, 16),
    }


@pytest.mark.emulator
def test_the_functions_ops_pass_opcheck():
    for name, values in op_arguments().items():
        assert set(torch.library.opcheck(getattr(torch.ops.megafp4, name).default, values).values()) == {"SUCCESS"}


class OpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def is_infra_mode(cls):
        return True  # as a tracer is, so that the layers call their ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "megafp4":
            self.calls.append((op, tree_map_only(torch.Tensor, lambda each: each.detach().clone(), args)))
        return op(*args, **kwargs or {})


LOPSIDED = mf.load_recipe("4over6", ["weight=null", "input_t=null", "gradient_t=null", "input.tensor_scale=row"])
REQUANTIZING = mf.load_recipe("nvidia", ["backward_from=forward"])


@pytest.mark.parametrize("kind", ["linear", "sigmoid moe"])
@pytest.mark.parametrize(
    ("recipe", "backend", "held"),
    [
        ("fast", "cpu", True),
        (REQUANTIZING, "cpu", False),
        *(pytest.param(each, "cpu", False, marks=pytest.mark.slow) for each in ("fast", "qat", "none", LOPSIDED)),
        *(
            pytest.param(each, f"cuda_emulated:sm_{sm}", False, marks=[pytest.mark.slow, pytest.mark.emulator])
            for each in ("fast", REQUANTIZING)
            for sm in (90, 100)
        ),
    ],
)
def test_the_layers_ops_declare_what_they_write_and_return(kind, recipe, backend, held):
    model, x = MODELS[kind](recipe), torch.randn(20, 32, requires_grad=True)
    for core, weight, _ in projections_in(model):
        core.fuse_main_grad, core.input_scale.tracking, weight.main_grad = held, True, torch.zeros_like(weight)
    with mf.use_backend(backend), mf.step(0), mf.hold_weights(model if held else nn.Identity()):
        with OpCalls() as seen:
            model(x).sum().backward()
        assert {op.__name__.rpartition("_")[2] for op, _ in seen.calls} >= {"forward.default", "backward.default"}
        # The copy of a ticket is worth nothing.
        for op, arguments in (call for call in seen.calls if "add_weight_gradient" not in call[0].__name__):
            torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


def test_subclasses_with_memory_of_their_own_run_under_hooks_that_copy():
    layer, x = mf.nn.Linear(32, 16, recipe="nvidia"), torch.randn(16, 32, requires_grad=True)
    with mf.step(0):
        expected = torch.autograd.grad(layer(x).square().sum(), (x, layer.weight))
        layer.weight = TaggedParameter(layer.weight.detach())
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            y = layer(x.as_subclass(Tagged))
    assert all(map(torch.equal, torch.autograd.grad(y.square().sum(), (x, layer.weight)), expected))


def test_a_forward_derivative_is_refused():
    layer, x = mf.nn.Linear(32, 16, recipe="nvidia"), torch.randn(16, 32)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.jvp(layer, (x,), (x,))


def test_a_second_derivative_of_the_op_is_refused():
    layer, x = mf.nn.Linear(32, 16, recipe="nvidia"), torch.randn(16, 32, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts([]))
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y, requires_grad=True), create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dx.sum().backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("packed", [False, True])
def test_compiled_autograd_follows_an_eager_forward_pass(packed):
    core, x = mf.nn.LinearCore("layer", "nvidia"), torch.randn(16, 32, requires_grad=True)
    weight = mf.quantize(torch.randn(16, 32)) if packed else torch.randn(16, 32, requires_grad=True)
    with mf.step(0):
        expected, loss = torch.autograd.grad(core(x, weight).sum(), x)[0], core(x, weight).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(x.grad, expected)


def test_a_real_layer_runs_on_fake_tensors():
    layer, mode = mf.nn.Linear(32, 16, recipe="nvidia"), FakeTensorMode()
    fakes = {name: mode.from_tensor(parameter) for name, parameter in layer.named_parameters()}
    with mode:
        torch.func.functional_call(layer, fakes, torch.randn(8, 32)).sum().backward()
    assert fakes["weight"].grad.shape == (16, 32)


def test_splits_are_checked_on_the_meta_device():
    layer = mf.nn.GroupedLinear(2, 32, 16, recipe="nvidia", device="meta")
    with pytest.raises(ValueError, match="add up to the 8 rows"):
        layer(torch.empty(8, 32, device="meta"), [3, 4])
