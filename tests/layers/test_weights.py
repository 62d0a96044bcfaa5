"""A layer's 4-bit weight: never stale, made once while it is held, and gone when it is of no use."""

import contextlib
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from traffic import count_launches

import megafp4 as mf
from megafp4.moe import MoELayer
from megafp4.nn.owners import cores_in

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


def through_data(model, layer):
    layer.weight.data.copy_(torch.randn(16, 32))


def through_numpy(model, layer):
    layer.weight.detach().numpy()[:] *= 3


def loaded(model, layer):
    model.load_state_dict({"0.weight": torch.randn(16, 32)})


def new_memory(model, layer):
    for _ in range(2):  # the second may get the first address again
        layer.weight.data = torch.randn(16, 32)


@pytest.mark.parametrize("change", [fused_adam, through_data, through_numpy, loaded, new_memory])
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


def test_only_holding_keeps_a_copy_and_dropping_frees_it():
    layer, start = mf.nn.Linear(32, 256, recipe="fast"), quantized_bytes()
    with mf.step(0):
        layer(X.clone().requires_grad_()).sum().backward()
    assert quantized_bytes() == start
    with mf.hold_weights(layer):
        layer(X)
    assert quantized_bytes() - start == layer.weight.numel() * 9 // 8
    mf.drop_cached_weights(layer)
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


REQUANTIZING = mf.load_recipe("nvidia", ["backward_from=forward"])
RANDOM_WEIGHT = mf.load_recipe("nvidia", ["weight.rounding=stochastic"])


@pytest.mark.parametrize("recipe", ["fast", "nvidia", "qat", "none", REQUANTIZING, RANDOM_WEIGHT])
@pytest.mark.parametrize("kind", ["converted", "moe"])
def test_held_weights_give_the_same_bytes_in_the_same_buffers(kind, recipe):
    model = mf.convert(Gated(), recipe) if kind == "converted" else MoELayer(32, 16, 3, 2, recipe=recipe)
    x, addresses = X.clone().requires_grad_(), []

    def microbatch(step, index):
        with mf.step(step, index):
            y = model(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, *model.parameters()))

    for step in range(2):
        expected = [microbatch(step, index) for index in range(2)]
        with mf.step(step), mf.hold_weights(model):
            torch.testing.assert_close([microbatch(step, index) for index in range(2)], expected, rtol=0, atol=0)
            held = [tensor for core in cores_in(model) for tensor in core.quantized_weight.tensors]
        addresses.append([tensor.data_ptr() for tensor in held if tensor is not None])
        for parameter in model.parameters():
            parameter.data.normal_()
    assert addresses[0] == addresses[1] and bool(addresses[0]) == (recipe != "none")


def test_a_held_weight_is_quantized_at_no_call():
    model, x = mf.convert(Gated(), "fast"), X.clone().requires_grad_()
    assert encodings(lambda: model(x).sum().backward()) == 8
    with mf.hold_weights(model):
        assert encodings(lambda: model(x).sum().backward()) == 4
    assert encodings(lambda: model(x).sum().backward()) == 8


def test_a_change_to_a_held_weight_is_an_error_and_a_load_is_seen():
    layer = mf.nn.Linear(32, 16, bias=False, recipe="nvidia")
    layer(X).sum().backward()
    before = layer.weight.detach().clone()
    with pytest.raises(RuntimeError, match="end the block first"), mf.hold_weights(layer):
        fused_adam(layer, layer)
    assert torch.equal(layer.weight, before)
    with pytest.raises(RuntimeError, match=r"changed inside mf\.hold_weights"), mf.hold_weights(layer), torch.no_grad():
        layer.weight.mul_(2)
    with contextlib.suppress(RuntimeError), mf.hold_weights(layer):
        layer.load_state_dict({"weight": before})
        found = layer(X)
    assert torch.equal(found, fresh(before))


def test_no_tensor_of_the_users_is_marked():
    layer, x = mf.nn.Linear(32, 16, recipe="fast").requires_grad_(False), X.clone().requires_grad_()
    address = layer.weight.data_ptr()
    with mf.step(0), mf.hold_weights(layer):
        layer(x).sum().backward()
    assert not vars(layer.weight) and not vars(x) and not torch._C._is_cow_tensor(layer.weight)
    assert layer.weight.data_ptr() == address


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
