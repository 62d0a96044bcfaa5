"""A core takes an input or a weight that is quantized already."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from cases import assert_near, decode
from ranks import run_ranks
from traffic import count_launches

import megafp4 as mf

NEAREST = mf.load_recipe("4over6", [f"{operand}.rounding=nearest" for operand in ("gradient", "gradient_t")])


def tensors(splits, device="cpu"):
    shapes = (2, 20, 48), (*([len(splits)] if splits else []), 32, 48), (2, 20, 32)
    x, weight, dy = (torch.randn(shape).to(device) for shape in shapes)
    return x.requires_grad_(), weight.requires_grad_(), dy


def results(y, dy, *inputs):
    return y, *torch.autograd.grad(y, inputs, dy)


@pytest.mark.parametrize("recipe", ["fast", "qat", "none"])
@pytest.mark.parametrize("splits", [None, [17, 0, 23]])
def test_operands_give_what_their_floats_give(device, dirty_memory, recipe, splits):
    core, (x, weight, dy) = mf.nn.LinearCore("layer", recipe), tensors(splits, device)
    with mf.step(0):
        expected = results(core(x, weight, m_splits=splits), dy, x, weight)
        found = results(core(core.operand("input", x, splits), core.operand("weight", weight)), dy, x, weight)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_layers_that_share_an_input_quantize_it_once():
    cores, (x, weight, _) = [mf.nn.LinearCore(name, "fast") for name in "qkv"], tensors(None)
    shared, frozen = cores[0].operand("input", x), cores[0].operand("weight", weight).with_source(None)
    assert count_launches(lambda: [core(shared, frozen) for core in cores])[0] == ["gemm"] * 3
    assert (shared.rowwise.spec, shared.transposed.spec) == (cores[0].recipe.input, cores[0].recipe.input_t)


@pytest.mark.parametrize("spec", [mf.QuantSpec("search"), mf.QuantSpec(tensor_scale="row")])
def test_a_packed_weight_passes_gradients_to_the_input(device, spec):
    x, weight, dy = tensors(None, device)
    packed = mf.quantize(weight, spec)
    y, dx = results(mf.nn.LinearCore("layer", "none")(x, packed), dy, x)
    assert_near(y, x.cpu().double() @ decode(packed).T)
    assert_near(dx, dy.cpu().double() @ decode(packed))
    # In 4 bits, the transposed layout is made from the decoded values.
    y, dx = results(mf.nn.LinearCore("layer", NEAREST)(x, packed), dy, x)
    assert_near(y, decode(mf.quantize(x, NEAREST.input)) @ decode(packed).T)
    transposed = mf.quantize(packed.dequantize(), NEAREST.weight_t, transpose=True)
    assert_near(dx, decode(mf.quantize(dy, NEAREST.gradient)) @ decode(transposed).T)


def test_an_input_without_floats_still_gives_the_weight_its_gradient(device):
    x, weight, dy = tensors(None, device)
    packed = mf.quantize(x, NEAREST.input)
    y, dw = results(mf.nn.LinearCore("layer", NEAREST)(packed, weight), dy, weight)
    assert_near(y, decode(packed) @ decode(mf.quantize(weight, NEAREST.weight)).T)
    columns = mf.quantize(dy, NEAREST.gradient_t, True), mf.quantize(packed.dequantize(), NEAREST.input_t, True)
    assert_near(dw, decode(columns[0]) @ decode(columns[1]).T)


def test_a_compiled_function_may_pass_operands():
    core, (x, weight, dy) = mf.nn.LinearCore("layer", NEAREST), tensors(None)

    def run(x):
        return core(core.operand("input", x.sin()), weight).cos()

    compiled = torch.compile(run, backend="aot_eager")
    torch.testing.assert_close(results(compiled(x), dy, x, weight), results(run(x), dy, x, weight))


def test_operands_that_do_not_fit_are_refused():
    core, (x, weight, _) = mf.nn.LinearCore("layer", "fast"), tensors(None)
    good, experts = core.operand("input", x), torch.randn(3, 32, 48)
    short = good.rowwise._replace(packed=good.rowwise.packed._replace(codes=good.rowwise.packed.codes[:-1]))
    rotating = mf.nn.LinearCore("layer", mf.load_recipe("nvidia", ["input.hadamard=true", "weight.hadamard=true"]))
    rotated = mf.quantize(weight, mf.QuantSpec(hadamard=True))
    for run, message in (
        (lambda: core(dataclasses.replace(good, rowwise=short), weight), "codes must be contiguous"),
        (lambda: core(dataclasses.replace(good, shape=(2, 21, 48)), weight), "must have its shape"),
        (lambda: core(dataclasses.replace(good, source=None, rowwise=None), weight), "needs a source or a rowwise"),
        (lambda: core(good, weight[:, :32]), "must have 32 features"),
        (lambda: core(good, experts, m_splits=[20, 10, 10]), "takes no m_splits"),
        (lambda: core(core.operand("input", x, [20, 20]), experts), "one group for each expert"),
        (lambda: core(x, rotated), "rotated exactly where"),
        (lambda: rotating(x, rotated), "from a rotated weight alone"),
        (lambda: core.operand("gradient", x), "role must be"),
    ):
        with pytest.raises(ValueError, match=message):
            run()


def gathered_operands():
    plan = mf.nn.Plan("column", dist.group.WORLD, sequence_parallel=True)
    torch.manual_seed(dist.get_rank())
    core, x, weight = mf.nn.LinearCore("layer", "fast", plan), *torch.randn(2, 32, 32).requires_grad_()
    dy = torch.randn(64, 32)
    with mf.step(0):
        expected = results(core(x, weight), dy, x, weight)
        found = results(core(core.operand("input", x), core.operand("weight", weight)), dy, x, weight)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_operands_under_sequence_parallelism():
    run_ranks(2, gathered_operands)
