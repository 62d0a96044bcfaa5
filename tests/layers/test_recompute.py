"""A recompute draws its original call's noise."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import megafp4 as mf
from megafp4.moe import MoELayer

RANDOM = mf.load_recipe("fast", [f"{name}.rounding=unbiased_fast" for name in ("input", "weight", "input_t")])


def run_again(ctx, x, gradient):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        ctx.function(x).backward(gradient)
    return None, x.grad


class Recompute(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return run_again(ctx, *ctx.saved_tensors, gradient)


class WithoutContext(torch.autograd.Function):
    forward = staticmethod(lambda function, x: function(x))
    backward = staticmethod(Recompute.backward)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]
        ctx.save_for_backward(inputs[1])


class NotACheckpoint(torch.autograd.Function):
    """Saves a tensor, and so may set off a non-reentrant recompute."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0 * ctx.saved_tensors[0]


def own_hooks(function, x):
    """A non-reentrant checkpoint as other libraries write it."""
    numbers, tensors = itertools.count(), []

    def unpack(number):
        if not tensors:
            keep = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensors.append(tensor.detach()), id)
            with torch.enable_grad(), keep:
                function(x)
        return tensors[number]

    with torch.autograd.graph.saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(x)


reentrant, non_reentrant = (functools.partial(checkpoint, use_reentrant=flag) for flag in (True, False))
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "another name": Recompute.apply,
    "a misleading name": lambda f, x: non_reentrant(lambda x: NotACheckpoint.apply(f(x)), x),
    "no ctx": WithoutContext.apply,
    "own hooks": own_hooks,
    "offloading inside": lambda f, x: non_reentrant(lambda x: offloaded(f, x).sin().asin(), x),
}


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


def plain(function, x):
    return function(x)


def gradients(layer, forward, microbatches=3, stepped=True, evaluations=1, steps=2):
    """All of a step's forward passes come before its first backward pass, which runs under the wrong microbatch."""
    mf.manual_seed(0)
    layer.zero_grad()
    x, found = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).requires_grad_(), []
    at = mf.step if stepped else lambda *_: contextlib.nullcontext()
    for step in range(steps):
        losses = []
        for microbatch in range(microbatches):
            with at(step, microbatch):
                losses.append(forward(x).square().sum())
            with torch.no_grad():
                for _ in range(evaluations):
                    layer(x)
        for loss in losses:
            with at(step, 999):
                loss.backward()
            found += [x.grad.clone(), *(parameter.grad.clone() for parameter in layer.parameters())]
            layer.zero_grad()
    return found


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("recipe", ["fast", RANDOM], ids=["fast", "random"])
@pytest.mark.parametrize("stepped", [False, True])
def test_any_calls_in_a_block_are_repeated(kind, recipe, stepped):
    layer = mf.nn.Linear(16, 16, bias=False, recipe=recipe)

    def block(x):
        with torch.no_grad():
            constant = layer(x)
        return layer(layer(x).tanh() + constant).tanh()

    def model(wrap):
        around = (lambda f, x: f(x).sin().asin()) if kind == "offloading inside" and wrap is plain else wrap
        return lambda x: around(block, x)

    assert_equal(*(gradients(layer, model(wrap), stepped=stepped) for wrap in (CHECKPOINTS[kind], plain)))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([reentrant, non_reentrant], repeat=2)))
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("stepped", [False, True])
def test_nested_checkpoints_that_share_a_layer(outer, inner, stepped):
    layer = mf.nn.Linear(16, 16, bias=False, recipe=RANDOM)

    def model(outer, inner):
        return lambda x: outer(lambda x: inner(lambda x: layer(x).tanh(), inner(layer, x.sin())), x)

    assert_equal(*(gradients(layer, model(*wraps), stepped=stepped) for wraps in ((outer, inner), (plain, plain))))


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
@pytest.mark.parametrize(("microbatches", "evaluations"), [(300, 0), (1, 300)])
def test_hundreds_of_calls_before_the_backward_pass(wrap, microbatches, evaluations):
    layer = mf.nn.Linear(16, 16, bias=False, recipe=RANDOM)
    run = functools.partial(gradients, layer, microbatches=microbatches, evaluations=evaluations, steps=1)
    assert_equal(run(functools.partial(wrap, layer)), run(layer))


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant, WithoutContext.apply, own_hooks])
def test_a_block_that_enters_its_own_steps(wrap):
    layer = mf.nn.Linear(16, 16, bias=False, recipe=RANDOM)

    def block(x):
        for microbatch in (5, 6):
            with mf.step(0, microbatch):
                x = layer(x)
        return x

    assert_equal(gradients(layer, functools.partial(wrap, block)), gradients(layer, block))


def test_a_recompute_runs_on_its_calls_backend():
    layer, x = mf.nn.GroupedLinear(2, 16, 16, recipe="fast"), torch.randn(20, 16, requires_grad=True)
    with mf.use_backend("reference"), mf.step(0):
        outputs = layer(x, [3, 17]), non_reentrant(layer, x, [3, 17])
    with mf.use_backend("cpu:portable"):
        assert_equal(*(torch.autograd.grad(y.sum(), (x, layer.weight)) for y in outputs))


def every_other_op():
    turns = {False: itertools.count(), True: itertools.count()}
    return lambda ctx, op: op.namespace == "megafp4" and next(turns[ctx.is_recompute]) % 2 == 0


POLICIES = {
    "our ops": lambda: lambda ctx, op: op.namespace == "megafp4",
    "every other of our ops": every_other_op,
    "allocations": lambda: lambda ctx, op: "empty" in str(op),
    "everything": lambda: lambda ctx, op: True,
    "nothing": lambda: lambda ctx, op: False,
}


def selective(saves, function, x):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(ctx, op) else CheckpointPolicy.PREFER_RECOMPUTE

    return non_reentrant(function, x, context_fn=lambda: create_selective_checkpoint_contexts(policy))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("recipe", ["fast", "nvidia", "qat", "none"])
def test_any_policy_of_a_selective_checkpoint(policy, recipe):
    first, second = mf.nn.Linear(16, 32, recipe=recipe), mf.nn.GroupedLinear(2, 32, 16, bias=True, recipe=recipe)

    class Block(torch.nn.ModuleList):
        def forward(self, x):
            return second(first(x).tanh(), [5, 11]) + first.core(first.core.operand("input", x), first.weight)[:, :16]

    block = Block([first, second])
    assert_equal(gradients(block, lambda x: selective(POLICIES[policy](), block, x)), gradients(block, block))


def test_a_policy_that_saves_our_ops_saves_their_work(monkeypatch):
    layer, x = MoELayer(16, 16, 3, 2, recipe="fast", name="moe"), torch.randn(16, 16, requires_grad=True)
    with mf.step(0):
        outputs = layer(x), selective(POLICIES["our ops"](), layer, x)
    monkeypatch.setattr("megafp4.moe.swiglu_passes.forward_pass", None)
    assert_equal(*(torch.autograd.grad(y.sum(), (x, *layer.parameters())) for y in outputs))


@pytest.mark.parametrize("policy", POLICIES)
def test_any_policy_around_a_router_with_a_bias(policy):
    layer = MoELayer(16, 16, 3, 2, recipe="qat", score_function="sigmoid", bias_update_rate=0.01)
    x = torch.randn(16, 16, requires_grad=True)
    outputs = selective(POLICIES[policy](), layer, x), layer(x)
    assert_equal(*(torch.autograd.grad(y.sum(), (x, *layer.parameters())) for y in outputs))


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
@pytest.mark.parametrize("block", [lambda: mf.use_backend("reference"), lambda: mf.stats.Collector().paused()])
def test_a_function_that_opens_a_block_before_its_first_layer(wrap, block):
    layer = mf.nn.Linear(16, 16, bias=False, recipe="fast")

    def function(x):
        with block():
            return layer(x)

    assert_equal(gradients(layer, functools.partial(wrap, function)), gradients(layer, function))


def test_a_compiled_recompute_after_a_switch_is_refused():
    layer = mf.nn.Linear(16, 16, recipe=mf.load_recipe("fast", ["high_precision_from=2"]))
    with mf.step(1):
        y = reentrant(torch.compile(layer, backend="aot_eager"), torch.randn(16, 16, requires_grad=True))
    with mf.step(2), pytest.raises(RuntimeError, match="before the recipe switches"):
        y.sum().backward()
