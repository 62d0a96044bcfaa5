"""A converted model's SwiGLU MLP runs as one pass, with the results of its three linears."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from traffic import count_launches

import megafp4 as mf
from megafp4.moe.swiglu import swiglu_linears
from megafp4.nn.core import Projection


class MLP(torch.nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(48, 64, bias=bias) for _ in range(2))
        self.down_proj, self.act_fn = torch.nn.Linear(64, 48, bias=bias), torch.nn.SiLU()

    def forward(self, x):
        down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return down_proj


class Reordered(MLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * F.silu(self.up_proj(x)))


class Scaled(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


class DropsInTraining(MLP):
    def forward(self, x):
        return self.down_proj(F.dropout(self.act_fn(self.gate_proj(x)) * self.up_proj(x), 0.5, self.training))


class Residual(MLP):
    def forward(self, x):
        return x + self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Squared(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.gate_proj(x))


class Decorated(MLP):
    forward = torch.no_grad()(MLP.forward)


def checks_its_input(forward, check=torch.is_tensor):
    def checked(self, x):
        assert check(x)
        return forward(self, x)

    return checked


class Checked(MLP):
    forward = checks_its_input(MLP.forward)


class Observed(MLP):
    def forward(self, x):
        self.act_fn(x)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


DOUBLES = False


class FollowsAGlobal(MLP):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return 2 * y if DOUBLES else y


class AsksForASetting(MLP):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return 2 * y if getattr(self, "training", False) else y


class AsksPyTorch(MLP):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return 2 * y if torch.is_tensor(y) else y


class Remembers(MLP):
    def forward(self, x):
        self.last = y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y


def results(model, x, dy):
    with mf.step(0):
        y = model(x)
        wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
        return y, *torch.autograd.grad(y, wanted, dy)


def one_by_one(model):
    model = copy.deepcopy(model)
    model.down_proj.register_forward_hook(lambda *_: None)
    return model


def is_fused(model):
    x = torch.randn(20, 48, dtype=model.gate_proj.weight.dtype)
    return "encode_produced" in count_launches(lambda: model(x))[0]


@pytest.mark.parametrize("kind", [MLP, Reordered])
def test_it_gives_the_results_of_the_three_linears(device, dirty_memory, kind):
    model = mf.convert(kind().to(device, torch.bfloat16), "fast")
    x, dy = torch.randn(2, 3, 11, 48, device=device).bfloat16()
    found, expected = (results(each, x.requires_grad_(), dy) for each in (model, one_by_one(model)))
    assert torch.equal(found[0], expected[0]) and torch.equal(found[-1], expected[-1])
    # PyTorch rounds the activation's gradient once more, which flips a few codes.
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).float().norm() <= 0.05 * theirs.float().norm()


@pytest.mark.parametrize("frozen", ["gate_proj", "up_proj", "down_proj", "gate_proj up_proj"])
def test_a_frozen_linear_leaves_the_other_gradients_as_they_are(frozen):
    model, (x, dy) = mf.convert(MLP(), "fast"), torch.randn(2, 20, 48)
    for name in frozen.split():
        getattr(model, name).requires_grad_(False)
    torch.testing.assert_close(results(model, x, dy), results(one_by_one(model), x, dy))


def test_no_activation_passes_through_pytorch():
    model, x = mf.convert(MLP(), "fast"), torch.randn(20, 48, requires_grad=True)
    ours, theirs = count_launches(lambda: model(x).sum().backward())
    assert ours.count("encode_produced") == 3 and not [name for name in theirs if "silu" in name or "mul" in name]


def test_only_a_plain_swiglu_is_joined():
    for other in (
        Scaled(),
        DropsInTraining(),
        Residual(),
        Squared(),
        MLP(bias=True),
        Decorated(),
        Checked(),
        Observed(),
        FollowsAGlobal(),
        AsksForASetting(),
        AsksPyTorch(),
        Remembers(),
    ):
        assert not is_fused(mf.convert(other, "fast")), other
    assert type(mf.convert(MLP(), "search")) is MLP and type(mf.convert(MLP(), "fast", exclude=["up_proj"])) is MLP
    model = mf.convert(MLP(), "fast")
    assert is_fused(model) and not is_fused(one_by_one(model))
    model.act_fn = torch.nn.GELU()
    assert not is_fused(model)


def test_it_survives_copies_and_is_undone():
    model, x = mf.convert(MLP(), "fast"), torch.randn(48)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), mf.convert(copy.deepcopy(model), "fast")):
        assert is_fused(other) and torch.equal(other(x), model(x)) and torch.equal(other(x=x), model(x))
    assert type(model).__name__ == "MLP" and isinstance(model, MLP)
    assert type(mf.unconvert(model)) is MLP and vars(model).keys() == vars(MLP()).keys()


def test_it_compiles_whole():
    model, (x, dy) = mf.convert(MLP(), "fast"), torch.randn(2, 2, 10, 48)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, results(compiled, x.requires_grad_(), dy), results(model, x, dy)))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qat", "fast"])
def test_inductor_keeps_what_a_later_weight_gradient_reads(recipe):
    gain, mixer, x = (
        each.requires_grad_() for each in (torch.ones(64), torch.randn(64, 64) / 8, torch.randn(2048, 64))
    )
    gradients = torch.zeros(2, 3, 64, 64)
    mlps = [[], []]
    for index, projections in enumerate(mlps):
        for name, main_grad in (("first", gradients[index, :2].view(128, 64)), ("second", gradients[index, 2])):
            weight = torch.nn.Parameter(torch.randn(main_grad.shape) / 8)
            weight.main_grad = main_grad
            projections.append(Projection(mf.nn.LinearCore(f"{name} {index}", recipe, fuse_main_grad=True), weight))

    def model(x):
        for projections in mlps:
            x = F.rms_norm(x + swiglu_linears(projections, x), (64,), gain) @ mixer
        return x

    results = []
    for run in (model, torch.compile(model, fullgraph=True)):
        gradients.zero_()
        with mf.step(0):
            run(x).square().sum().backward()
        results.append(gradients.clone())
    assert ((results[1] - results[0]).norm(dim=(2, 3)) < 0.05 * results[0].norm(dim=(2, 3))).all()
