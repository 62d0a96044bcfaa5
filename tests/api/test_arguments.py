import subprocess
import sys

import pytest
import torch

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.moe import MoELayer

X = torch.ones(32, 32)
Q = mf.quantize(X)
ROWS, COLUMNS = mf.split_quantize(X, [16, 16]), mf.split_quantize(X, [16, 16], transpose=True)


class Tagged(torch.Tensor):
    pass


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def backward_after_freeing(name):
    layer, gradient = mf.nn.Linear(32, 32, bias=False, recipe="4over6"), X.clone()
    y = layer(X.clone().requires_grad_())
    freed(layer.weight if name == "weight" else gradient)
    y.backward(gradient)


def experts(**plan):
    return mf.nn.GroupedLinear(2, 16, 16, recipe="qat", plan=mf.nn.Plan(**plan))


REFUSALS = [
    (ValueError, "scale_rule must be one of", lambda: QuantSpec("min")),
    (ValueError, "unbiased", lambda: QuantSpec("4over6", rounding="stochastic")),
    (ValueError, "tensor_scale='row'", lambda: QuantSpec(block=(16, 16), tensor_scale="row")),
    (TypeError, "x must be float32", lambda: mf.quantize(X.double())),
    (TypeError, "spec must be a QuantSpec", lambda: mf.quantize(X, "max")),
    (ValueError, "amax must not be negative", lambda: mf.quantize(X, amax=-1.0)),
    (ValueError, "amax must have 1", lambda: mf.quantize(X, amax=torch.ones(2))),
    (ValueError, "add up to the 32 rows", lambda: mf.split_quantize(X, [16, 17])),
    (ValueError, "m_splits must be at least 0", lambda: mf.split_quantize(X, torch.tensor([-1, 33]))),
    (TypeError, "m_splits must hold integers", lambda: mf.split_quantize(X, torch.tensor([16.0, 16.0]))),
    (IndexError, "out of range", lambda: ROWS[2]),
    (ValueError, "scales must have shape", lambda: mf.NVFP4Tensor(Q.codes, Q.scales[1:], 1.0)),
    (ValueError, "contracted dimension", lambda: mf.gemm(mf.quantize(X[:, :16]), Q)),
    (ValueError, "Hadamard", lambda: mf.gemm(mf.quantize(X, QuantSpec(hadamard=True)), Q)),
    (TypeError, "w_packed", lambda: mf.nvfp4_gemm(X, Q.codes.int(), Q.scales, 1.0)),
    (ValueError, "equal size", lambda: mf.grouped_gemm(ROWS, mf.split_quantize(X, [1, 31]))),
    (ValueError, "same m_splits", lambda: mf.grouped_gemm(COLUMNS, mf.split_quantize(X, [0, 32], transpose=True))),
    (ValueError, "accumulate_into", lambda: mf.grouped_gemm(COLUMNS, COLUMNS, accumulate_into=X)),
    (ValueError, "must have 3 entries", lambda: mf.nn.RowPadding(3)(X, [16, 16])),
    (ValueError, "padded must have the 64 rows", lambda: mf.nn.RowUnpadding(2)(X, [16, 16])),
    (ValueError, "must have 16 features", lambda: mf.nn.Linear(16, 16, recipe="nvidia")(X)),
    (ValueError, "top_k", lambda: MoELayer(16, 16, 2, 3, recipe="nvidia")),
    (ValueError, "unknown backend", lambda: mf.use_backend("tpu").__enter__()),
    (ValueError, "no instruction set", lambda: mf.use_backend("cpu:mmx").__enter__()),
    (ValueError, "unknown recipe 'nvida'.*nvidia", lambda: mf.load_recipe("nvida")),
    (ValueError, r"unknown key recipe\.weight\.rule", lambda: mf.load_recipe("nvidia", ["weight.rule=max"])),
    (ValueError, "both operands of the weight gradient", lambda: mf.load_recipe("nvidia", ["input_t.hadamard=false"])),
    (ValueError, "matches no layer", lambda: mf.Recipe(exclude=("fc3",)).check_patterns(["mlp.fc1"])),
    (ValueError, "weight must have memory", lambda: backward_after_freeing("weight")),
    (ValueError, "the gradient must have memory", lambda: backward_after_freeing("gradient")),
    (ValueError, "x must have memory", lambda: mf.quantize(freed(X.clone().as_subclass(Tagged)))),
    (ValueError, "amax must fit", lambda: mf.quantize(X, amax=10**400)),
    (TypeError, "m_splits must be a list", lambda: mf.split_quantize(X, {30, 2})),
    (TypeError, "dtype must be float32", lambda: mf.nn.Linear(16, 16, recipe="qat", dtype=torch.int32)),
    (ValueError, "device must be", lambda: mf.nn.Linear(16, 16, recipe="qat", device="gpu")),
    (TypeError, "plan must be a Plan", lambda: mf.nn.GroupedLinear(2, 16, 16, recipe="qat", plan=None)),
    (ValueError, "total_experts", lambda: experts(first_expert=5, total_experts=2)),
    (ValueError, "segments", lambda: experts(segments=0)),
    (ValueError, "aux_loss_coeff", lambda: MoELayer(16, 16, 2, 1, recipe="qat", aux_loss_coeff=-1)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[message for _, message, _ in REFUSALS])
def test_bad_arguments_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_recipe_overrides():
    recipe = mf.load_recipe("4over6", ["weight.block=[16,16]", "recipe.input.error=mae", "gradient=null"])
    assert recipe.weight == QuantSpec("4over6", block=(16, 16))
    assert recipe.input == QuantSpec("4over6", error="mae")
    assert recipe.gradient is None


@pytest.mark.parametrize(("depth", "left_out"), [(6, []), (7, [6]), (20, [17, 18, 19])])
def test_the_last_layers_stay_in_high_precision(depth, left_out):
    recipe = mf.load_recipe("nvidia")
    assert [index for index in range(depth) if not recipe.for_layer("fc", index, depth).enabled] == left_out


def test_patterns_match_whole_parts_of_a_name():
    recipe = mf.load_recipe("nvidia", ["exclude=[layers.1, '*_qkv']"])
    names = ["layers.1.fc", "layers.10.fc", "layers.2.linear_qkv"]
    assert [recipe.for_layer(name).enabled for name in names] == [False, True, False]


def test_importing_loads_no_heavy_dependency():
    code = "import sys, megafp4, megafp4.moe; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "megafp4.nn" in loaded
    assert not {"megatron", "wandb", "transformers", "hydra"} & set(loaded)


def test_later_experts_are_initialized_as_in_the_whole_stack():
    torch.manual_seed(0)
    later = experts(first_expert=1).weight
    torch.manual_seed(0)
    assert torch.equal(later, mf.nn.GroupedLinear(3, 16, 16, recipe="qat").weight[1:])
