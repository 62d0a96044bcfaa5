"""Rounding noise by default: different wherever gradients are averaged, and going on after a resume."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard

import megafp4 as mf
from megafp4.parallel import gather_objects

X, DY = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))


def input_gradient(model):
    x = X.clone().requires_grad_()
    model(x).backward(DY)
    return x.grad


def new_model(name=None):
    torch.manual_seed(0)
    return torch.nn.Sequential(mf.nn.Linear(32, 32, recipe="fast", name=name))


def all_differ(tensors):
    return len({tuple(each.flatten().tolist()) for each in tensors}) == len(tensors)


@pytest.mark.parametrize(("name", "stepped"), [(None, False), (None, True), ("layer", False)])
def test_deep_copies_differ(name, stepped):
    model = new_model(name)
    first = copy.deepcopy(model)
    with mf.step(0) if stepped else contextlib.nullcontext():
        assert all_differ([input_gradient(each) for each in (model, first, copy.deepcopy(model), copy.deepcopy(first))])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_plain_loop_goes_on_after_a_resume(compiled):
    model, file = new_model("layer"), io.BytesIO()
    before = [input_gradient(model) for _ in range(2)]
    torch.save(model.state_dict(), file)
    after = [input_gradient(model) for _ in range(2)]
    assert all_differ(before + after)

    resumed = new_model("layer")
    resumed.load_state_dict(state := torch.load(io.BytesIO(file.getvalue())))
    run = torch.compile(resumed, fullgraph=True, backend="aot_eager") if compiled else resumed
    assert all(torch.equal(input_gradient(run), each) for each in after)
    torch.nn.Sequential(torch.nn.Linear(32, 32)).load_state_dict(state)  # the keys are a plain model's


def test_swapping_a_moving_average_in_does_not_rewind_the_noise():
    model, gradients = new_model(), []
    input_gradient(model)
    average = copy.deepcopy(model)
    for _ in range(3):
        gradients.append(input_gradient(model))
        own = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(average.state_dict())
        model.load_state_dict(own)
    assert all_differ(gradients)


def test_a_model_of_fake_tensors_has_a_state_and_a_copy():
    with FakeTensorMode():
        model = new_model()
        assert model.state_dict().keys() == {"0.weight", "0.bias"}
        assert copy.deepcopy(model[0].core).name == model[0].name


def check_ranks():
    for wrap in (lambda model: model, torch.nn.parallel.DistributedDataParallel, fully_shard):
        model = wrap(mf.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)), "fast"))
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, 0.5)
        assert all_differ(gather_objects(input_gradient(model)))
        with mf.step(1, microbatch=0):
            assert not all_differ(gather_objects(input_gradient(model)))
        if type(model) is not torch.nn.Sequential:
            with mf.step(1):
                assert all_differ(gather_objects(input_gradient(model)))

    # The shards of one layer see one batch, and so must round its gradient alike.
    torch.manual_seed(0)
    row = mf.nn.RowParallelLinear(64, 32, recipe="fast", tp_group=dist.group.WORLD)
    torch.nn.init.constant_(row.weight, 0.5)
    assert not all_differ(gather_objects(input_gradient(row)))


def test_data_parallel_ranks_differ_and_tensor_parallel_ones_agree():
    run_ranks(2, check_ranks)
