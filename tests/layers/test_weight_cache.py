"""The quantized copy of a weight: always its own, never stale, and gone when it is of no use."""

import copy
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from traffic import count_launches

import megafp4 as mf

X = torch.randn(32, 32, generator=torch.Generator().manual_seed(1))


def fresh(weight, recipe="nvidia", **options):
    return mf.nn.LinearCore("layer", recipe)(X, weight.detach().clone(), **options)


def encodings(run):
    return count_launches(run)[0].count("encode")


def quantized_bytes():
    gc.collect()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.uint8)


@pytest.mark.parametrize("trainable", [False, True])
def test_one_weight_is_never_taken_for_another(trainable):
    core, base = mf.nn.LinearCore("layer", "nvidia"), torch.nn.Parameter(torch.randn(64, 32), trainable)
    memory = np.zeros((32, 32), dtype=np.float32)

    def at_one_address(values):
        memory[:] = values.detach().numpy()
        return torch.from_numpy(memory)

    def after_an_update(view):
        with torch.no_grad():
            base.mul_(1.5)
        return view(base)[:32]

    weights = [
        *(lambda scale=scale: base[:32] * scale for scale in (1, 3, 5)),
        *(lambda scale=scale: at_one_address(base[:32] * scale) for scale in (1, 3)),
        lambda: base[:32],
        lambda: base[:32].t(),
        lambda: base[32:],
        lambda: base[::2],
        *[lambda: after_an_update(lambda weight: weight.data), lambda: after_an_update(torch.Tensor.detach)] * 2,
        lambda: after_an_update(lambda weight: weight.data),
        lambda: after_an_update(lambda weight: weight.data),
    ]
    with mf.step(0):
        for index, make in enumerate(weights):
            weight = make()
            assert torch.equal(core(X, weight), fresh(weight)), index
            del weight


def test_the_weights_that_share_its_scale_are_watched_too():
    core, weight, other = mf.nn.LinearCore("layer", "nvidia"), *map(torch.nn.Parameter, torch.randn(2, 16, 32))
    with mf.step(0):
        for others in ([], [other], [other * 7]):
            assert torch.equal(core(X, weight, fused_with=others), fresh(weight, fused_with=others))
        core(X, weight, fused_with=[other])
        with torch.no_grad():
            other.mul_(11)
        assert torch.equal(core(X, weight, fused_with=[other]), fresh(weight, fused_with=[other]))


def fused_adam(model, layer):
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def swap_and_switch(model, layer):
    layer.weight.data.copy_(torch.randn(16, 32))
    model.eval()


def swap_and_drop(model, layer):
    layer.weight.data.copy_(torch.randn(16, 32))
    mf.drop_cached_weights(model)


def new_memory(model, layer):
    for _ in range(2):  # the second may get the first address again
        layer.weight.data = torch.randn(16, 32)


@pytest.mark.parametrize("change", [fused_adam, swap_and_switch, swap_and_drop, new_memory])
@pytest.mark.parametrize("converted", [False, True])
def test_a_change_within_a_step_is_seen(change, converted):
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 16, False) if converted else mf.nn.Linear(32, 16, False, recipe="nvidia")
    )
    layer = (mf.convert(model, "nvidia") if converted else model)[0]
    with mf.step(0):
        before = model(X)
        before.sum().backward()
        change(model, layer)
        assert torch.equal(model(X), fresh(layer.weight)) and not torch.equal(model(X), before)


def test_a_bare_core_sees_an_evaluation_begin_and_end():
    core, weight = mf.nn.LinearCore("layer", "nvidia"), torch.randn(16, 32, requires_grad=True)
    with mf.step(0):
        for gradients in (True, False, True):
            weight.data.copy_(torch.randn(16, 32))
            with torch.set_grad_enabled(gradients):
                assert torch.equal(core(X, weight), fresh(weight))


@pytest.mark.parametrize("recipe", ["fast", "qat"])
@pytest.mark.parametrize("stepped", [False, True])
def test_a_running_total_of_losses_keeps_no_copies(recipe, stepped):
    layer, x, total, sizes = mf.nn.Linear(32, 256, recipe=recipe), X.clone().requires_grad_(), 0, []
    for step in range(4):
        if stepped:
            with mf.step(step):
                loss = layer(x).sum()
        else:
            loss = layer(x).sum()
        loss.backward()
        total = total + loss
        sizes += [quantized_bytes()] * (step in (1, 3))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("end", ["weight", "dtype", "drop", "outside"])
def test_the_copy_goes(end):
    layer, start = mf.nn.Linear(32, 256, recipe="fast"), quantized_bytes()
    with mf.step(0):
        layer(X.clone().requires_grad_()).sum().backward()
    assert quantized_bytes() - start == layer.weight.numel() * 9 // 8
    match end:
        case "weight":
            layer.weight = torch.nn.Parameter(torch.zeros(256, 32))
        case "dtype":
            layer.bfloat16()
        case "drop":
            mf.drop_cached_weights(layer)
        case "outside":
            layer(X)
    assert quantized_bytes() == start


def test_a_graph_that_is_kept_can_run_backward_twice():
    layer, x = mf.nn.Linear(32, 16, recipe="qat"), X.clone().requires_grad_()
    with mf.step(0):
        loss = layer(x).square().sum()
    mf.drop_cached_weights(layer)
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=keep)[0] for keep in (True, False)))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = torch.nn.Linear(32, 16), torch.nn.Linear(32, 16)

    def forward(self, x):
        return self.gate_proj(x) * self.up_proj(x)


@pytest.mark.parametrize("recipe", ["fast", "nvidia"])
def test_a_frozen_weight_is_quantized_once_until_it_is_written_to(recipe):
    model, x = mf.convert(Gated(), recipe).requires_grad_(False), X.clone().requires_grad_()
    adapter = torch.optim.SGD([x], lr=0)

    def train(step, model=model):
        with mf.step(step):
            y = model(x)
        adapter.step()
        return y, *torch.autograd.grad(y.sum(), x)

    assert [encodings(lambda step=step: train(step)) for step in range(3)] == [6, 4, 4]
    # As a teacher's moving average is updated. The shared tensor scale changes the other layer too.
    model.up_proj.weight.data.mul_(3)
    torch.testing.assert_close(train(3), train(3, copy.deepcopy(model)), rtol=0, atol=0)


def test_a_frozen_weight_that_numpy_can_write_to_is_quantized_at_each_step():
    layer = mf.nn.Linear(32, 16, bias=False, recipe="nvidia").requires_grad_(False)
    view = layer.weight.numpy()
    for step in range(3):
        view *= 3
        with mf.step(step):
            assert torch.equal(layer(X), fresh(layer.weight))


def test_frozen_weights_in_one_buffer_all_see_a_write_to_it():
    buffer, cores = torch.randn(2, 16, 32), [mf.nn.LinearCore("layer", "nvidia") for _ in range(2)]
    for step in range(2):
        with mf.step(step):
            assert all(torch.equal(core(X, weight), fresh(weight)) for core, weight in zip(cores, buffer, strict=True))
        buffer.data.normal_()


def test_a_frozen_weight_with_random_rounding_gets_each_steps_noise():
    recipe = mf.load_recipe("nvidia", ["weight.rounding=stochastic"])
    core, weight = mf.nn.LinearCore("layer", recipe), torch.randn(16, 32)
    for step in range(2):
        with mf.step(step):
            assert torch.equal(core(X, weight), fresh(weight, recipe))


def frozen_shards():
    layer = mf.nn.ColumnParallelLinear(32, 64, recipe="nvidia", tp_group=dist.group.WORLD).requires_grad_(False)
    outputs = []
    for step, microbatch in ((0, 0), (0, 1), (1, 0)):
        if dist.get_rank() == 0:
            layer.weight.data_ptr()  # as a rank that saves or logs may do
        with mf.step(step, microbatch):
            outputs.append(layer(X))
    dist.all_reduce(ones := torch.ones(3))
    assert torch.equal(outputs[0], outputs[2]) and (ones == 2).all()


def test_ranks_that_share_an_amax_requantize_together():
    run_ranks(2, frozen_shards)


def test_a_frozen_weights_memory_can_be_freed_and_filled_again():
    core, weight = mf.nn.LinearCore("layer", "nvidia"), torch.randn(16, 32)
    for step in range(2):
        with mf.step(step):
            assert torch.equal(core(X, weight), fresh(weight))
        # As FSDP does between passes.
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(weight.nbytes)
        weight.normal_()
