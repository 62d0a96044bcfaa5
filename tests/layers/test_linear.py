import contextlib
import dataclasses
import functools
import pickle

import pytest
import torch
from cases import assert_near, decode
from torch.utils.checkpoint import checkpoint

import megafp4 as mf
from megafp4 import QuantSpec

NEAREST = mf.load_recipe("4over6", [f"{operand}.rounding=nearest" for operand in ("gradient", "gradient_t")])
ALL_RANDOM = mf.load_recipe(
    "4over6", [f"{name}.rounding=unbiased" for name in ("input", "weight", "weight_t", "input_t")]
)


def expected_products(recipe, x, weight, dy):
    """The three GEMMs from public quantizations and float64 products."""

    def operand(tensor, spec, transpose):
        plain = tensor.detach().t() if transpose else tensor.detach()
        padded = torch.nn.functional.pad(plain.cpu().double(), (0, -plain.shape[1] % 16))
        return padded if spec is None else decode(mf.quantize(tensor, spec, transpose))

    return (
        operand(x, recipe.input, False) @ operand(weight, recipe.weight, False).T,
        operand(dy, recipe.gradient, False) @ operand(weight, recipe.weight_t, True).T,
        operand(dy, recipe.gradient_t, True) @ operand(x, recipe.input_t, True).T,
    )


def run(layer, x, *args, dy=None):
    x = x.detach().requires_grad_()
    y = layer(x, *args)
    return y, *torch.autograd.grad(y, (x, layer.weight), torch.ones_like(y).cumsum(-1).sin() if dy is None else dy)


def all_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


RECIPES = [
    NEAREST,
    mf.load_recipe("none"),
    mf.Recipe(
        **dict.fromkeys(
            ("input", "weight", "gradient", "weight_t", "gradient_t", "input_t"), QuantSpec(tensor_scale="row")
        )
    ),
    mf.Recipe(weight=QuantSpec(block=(16, 16)), weight_t=QuantSpec(block=(16, 16)), input_t=QuantSpec()),
    mf.Recipe(input=QuantSpec(), gradient=QuantSpec(tensor_scale="row"), gradient_t=QuantSpec(tensor_scale="row")),
]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("rows", [1, 17, 130])
def test_the_three_gemms(device, dirty_memory, recipe, rows):
    layer = mf.nn.Linear(48, 40, bias=False, recipe=recipe, device=device)
    x, dy = torch.randn(rows, 48).to(device), torch.randn(rows, 40).to(device)
    for found, expected in zip(run(layer, x, dy=dy), expected_products(recipe, x, layer.weight, dy), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_grouped_equals_one_linear_for_each_group(device, dirty_memory, grouped_tolerance, recipe):
    splits = [17, 0, 40]
    layer = mf.nn.GroupedLinear(3, 48, 40, recipe=recipe, device=device)
    x, dy = torch.randn(57, 48).to(device), torch.randn(57, 40).to(device)
    y, dx, dw = run(layer, x, torch.tensor(splits, device=device), dy=dy)
    each = [
        expected_products(recipe, *group) for group in zip(x.split(splits), layer.weight, dy.split(splits), strict=True)
    ]
    assert_near(y, torch.cat([group[0] for group in each]), grouped_tolerance)
    assert_near(dx, torch.cat([group[1] for group in each]), grouped_tolerance)
    assert_near(dw, torch.stack([group[2] for group in each]), grouped_tolerance)


def test_empty_experts(device, dirty_memory):
    layer = mf.nn.GroupedLinear(3, 32, 32, bias=True, recipe="nvidia", device=device)
    x = torch.randn(48, 32).to(device)
    assert run(layer, x, [16, 16, 16])[2][1].any()
    assert not run(layer, x, [16, 0, 32])[2][1].any()
    y, _, dw = run(layer, x[:0], [0, 0, 0])
    assert y.shape == (0, 32) and not dw.any()


def test_bias_gradients(default_device):
    for layer, args in (
        (mf.nn.Linear(32, 16, recipe="nvidia"), (torch.randn(16, 32),)),
        (mf.nn.GroupedLinear(2, 32, 16, bias=True, recipe="nvidia"), (torch.randn(32, 32), [16, 16])),
    ):
        layer(*args).sum().backward()
        assert (layer.bias.grad == 16).all()


def test_input_of_any_rank_stride_and_type(default_device):
    layer = mf.nn.Linear(48, 16, recipe=NEAREST, dtype=torch.bfloat16)
    x = torch.randn(5, 3, 96, dtype=torch.bfloat16).transpose(0, 1)[..., ::2]
    y, dx, dw = run(layer, x)
    assert y.dtype == dx.dtype == dw.dtype == torch.bfloat16
    assert all_equal((y.flatten(0, 1), dx.flatten(0, 1), dw), run(layer, x.reshape(15, 48)))


def test_only_the_four_bit_input_is_saved():
    layer, saved = mf.nn.Linear(256, 256, recipe="4over6"), []
    x = torch.randn(512, 256, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(x)
    assert sum(tensor.nbytes for tensor in saved if tensor is not layer.weight) == x.numel() * 9 // 16 + 4


def test_fused_weight_gradients_add_up(device):
    core, weight = (
        mf.nn.LinearCore("fused", NEAREST, fuse_main_grad=True),
        torch.randn(16, 32).to(device).requires_grad_(),
    )
    weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight), False
    x, dy = torch.randn(20, 32).to(device), torch.randn(20, 16).to(device)
    for _ in range(2):
        core(x, weight).backward(dy)
    assert weight.grad_added_to_main_grad
    assert_near(weight.main_grad, 1 + 2 * expected_products(NEAREST, x, weight, dy)[2])


def test_a_layer_built_on_the_meta_device(default_device):
    layer, twin = (
        mf.nn.Linear(32, 16, recipe="nvidia", name="a", device="meta"),
        mf.nn.Linear(32, 16, recipe="nvidia", name="a"),
    )
    assert layer(torch.empty(4, 32, device="meta")).shape == (4, 16)
    layer.to_empty(device=default_device).load_state_dict(twin.state_dict())
    x = torch.randn(20, 32)
    assert all_equal(run(layer, x), run(twin, x))


def test_an_evaluation_leaves_no_trace(default_device):
    layer, x = mf.nn.Linear(32, 16, recipe="nvidia"), torch.randn(20, 32)
    fresh = pickle.loads(pickle.dumps(layer))
    with torch.inference_mode():
        layer(x)
    assert all_equal(run(layer, x), run(fresh, x))
    with mf.step(1):
        with torch.no_grad():
            layer(x)
        assert all_equal(run(layer, x), run(fresh, x))


def test_weights_are_never_stale(default_device):
    layer, x = mf.nn.Linear(32, 16, bias=False, recipe="nvidia"), torch.randn(20, 32)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)
    with mf.step(0):
        layer(x)
        layer.load_state_dict({"weight": layer.weight * 2})
        assert torch.equal(layer(x), 4 * before)
    layer.weight.data.mul_(2)
    with mf.step(1):
        assert torch.equal(layer(x), 8 * before)
    layer.weight.grad = -layer.weight.detach()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    with mf.step(2):
        assert torch.equal(layer(x), 16 * before)


def test_a_resumed_loop_repeats_the_straight_one(default_device):
    x = torch.randn(32, 32)

    def train(steps, state):
        mf.manual_seed(0)
        layer = mf.nn.Linear(32, 16, recipe=ALL_RANDOM, name="layer")
        layer.load_state_dict(state)
        with torch.no_grad():
            layer(x)
        for step in steps:
            with mf.step(step):
                layer(x).square().mean().backward()
            torch.optim.SGD(layer.parameters(), lr=0.1).step()
            layer.zero_grad()
        return layer.state_dict()

    start = torch.nn.Linear(32, 16).state_dict()
    assert all_equal(train([2, 3], train([0, 1], start)).values(), train(range(4), start).values())


def test_noise_follows_seed_name_step_and_microbatch(default_device):
    weight, x = torch.randn(16, 32), torch.randn(32, 32)

    def gradient(seed=0, name="a", step=0, microbatch=0):
        mf.manual_seed(seed)
        layer = mf.nn.Linear(32, 16, bias=False, recipe="nvidia", name=name)
        layer.load_state_dict({"weight": weight})
        with mf.step(step, microbatch):
            return run(layer, x)[2]

    assert torch.equal(gradient(), gradient())
    for change in ({"seed": 1}, {"name": "b"}, {"step": 1}, {"microbatch": 1}):
        assert not torch.equal(gradient(), gradient(**change))
    assert not torch.equal(gradient(name=None), gradient(name=None))


def test_outside_a_step_each_call_draws_new_noise():
    layer, x = mf.nn.Linear(32, 16, recipe=ALL_RANDOM), torch.randn(32, 32)
    first, second = run(layer, x), run(layer, x)
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    mf.manual_seed(0)
    assert all_equal(run(layer, x), first)


@pytest.mark.parametrize("recipe", ["nvidia", ALL_RANDOM, dataclasses.replace(NEAREST, input_t=ALL_RANDOM.input_t)])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stepped", [False, True])
def test_recompute_repeats_the_noise(default_device, recipe, reentrant, stepped):
    model = torch.nn.Sequential(
        mf.nn.Linear(32, 48, recipe=recipe), torch.nn.Tanh(), mf.nn.Linear(48, 16, recipe=recipe)
    )
    x = torch.randn(32, 32, requires_grad=True)

    def gradients(forward):
        mf.manual_seed(0)
        model.zero_grad()
        for step in range(2):
            if stepped:
                with mf.step(step):
                    y = forward(x)
            else:
                y = forward(x)
            y.square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert all_equal(gradients(model), gradients(lambda x: checkpoint(model, x, use_reentrant=reentrant)))


@pytest.mark.parametrize("recipe", ["nvidia", ALL_RANDOM])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stepped", [False, True])
def test_pipelined_recompute_finds_its_microbatch(recipe, reentrant, stepped):
    layer, x = mf.nn.Linear(32, 16, recipe=recipe), torch.randn(32, 32, requires_grad=True)

    def gradients(wrap):
        mf.manual_seed(0)
        layer.zero_grad()
        outputs = []
        for microbatch in range(3):
            with mf.step(0, microbatch) if stepped else contextlib.nullcontext():
                outputs.append(wrap(lambda x: layer(x).tanh(), x).sum())
            with torch.no_grad():
                layer(x)
        for output in outputs:
            output.backward()
        return layer.weight.grad

    expected, once = gradients(lambda f, x: f(x)), functools.partial(checkpoint, use_reentrant=reentrant)
    assert torch.equal(gradients(once), expected)
    assert torch.equal(gradients(lambda f, x: once(functools.partial(once, f), x)), expected)


def test_a_narrow_grouped_bias_gradient_does_not_stall():
    layer = mf.nn.GroupedLinear(2, 16, 16, bias=True, recipe="nvidia", dtype=torch.bfloat16)
    layer(torch.randn(1024, 16).bfloat16(), [1000, 24]).sum().backward()
    assert layer.bias.grad[:, 0].tolist() == [1000, 24]
