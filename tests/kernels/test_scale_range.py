"""A product that fits float32 comes out right, however large or small its operands and their tensor scales are."""

import pytest
import torch
from cases import assert_near, decode

import megafp4 as mf

SIZES = {"large_small": (1e37, 1e-10), "tiny_large": (1e-35, 1e37)}
# In these two, the product of the tensor scales is itself outside float32's normal range.
BOTH_EXTREME = {"both_tiny": (1e-18, 1e-18), "both_large": (3e17, 3e17)}
SCALINGS = [("tensor", "tensor"), ("row", "pow2"), ("tensor", "row")]
DEPTH = 64


def uniform(size, *shape):
    return (torch.rand(shape) * 2 - 1) * size


def operands(case, m, n):
    """[m, DEPTH] and [n, DEPTH]."""
    a_size, b_size = (SIZES | BOTH_EXTREME)[case]
    a, b = uniform(a_size, m, DEPTH), uniform(b_size, n, DEPTH)
    if case == "both_large":
        # Outliers that meet only zeros raise the tensor scales, and leave the product as it is.
        a[:, 0], a[:, 16], b[:, 0], b[:, 16] = 6e22, 0, 0, 6e22
    return a, b


def product(a, b):
    return decode(a) @ decode(b).T


def skip_documented_limit(device, case, scalings):
    if case in BOTH_EXTREME and "row" not in scalings and mf.backends.get_backend(device).swizzles(device):
        pytest.skip("PyTorch's FP4 products multiply the two tensor scales in float32")


@pytest.mark.parametrize("scalings", SCALINGS, ids="-".join)
@pytest.mark.parametrize("case", SIZES | BOTH_EXTREME)
def test_packed_times_packed(device, case, scalings):
    skip_documented_limit(device, case, scalings)
    # From 128 rows and columns on, a GPU without FP4 tensor cores uses cuBLAS.
    for m, n in ((5, 20), (128, 128)):
        pairs = zip(operands(case, m, n), scalings, strict=True)
        a, b = (mf.quantize(x.to(device), mf.QuantSpec(tensor_scale=scaling)) for x, scaling in pairs)
        assert_near(mf.gemm(a, b), product(a, b))
    assert_near(mf.gemm(a, b, torch.bfloat16), product(a, b), 2**-8)


@pytest.mark.parametrize("size", [4, 128])
def test_rows_of_very_different_size_each_keep_their_precision(device, size):
    sizes = torch.tensor([1e37, 1e-30, 1e-18, 1.0]).repeat(size // 4)[:, None]
    a, b = (mf.quantize((torch.rand(size, DEPTH) * sizes).to(device), mf.QuantSpec(tensor_scale="row")) for _ in "ab")
    # That includes Inf and zero where the result does not fit.
    torch.testing.assert_close(mf.gemm(a, b).cpu(), product(a, b).float(), rtol=1e-5, atol=1e-44)


@pytest.mark.parametrize("size", [4, 128])
def test_zero_stays_zero_under_the_largest_scales(device, size):
    skip_documented_limit(device, "both_large", ())
    a, b = uniform(3e38, size, 32), uniform(3e38, size, 32)
    a[:, :16], b[:, 16:] = 0, 0
    assert not mf.gemm(mf.quantize(a.to(device)), mf.quantize(b.to(device))).any()


@pytest.mark.parametrize("scalings", SCALINGS, ids="-".join)
@pytest.mark.parametrize("case", SIZES | BOTH_EXTREME)
def test_grouped_in_all_three_directions(device, grouped_tolerance, case, scalings):
    skip_documented_limit(device, case, scalings)
    a_spec, b_spec = (mf.QuantSpec(tensor_scale=scaling) for scaling in scalings)
    # The second group has its large operand on the other side.
    groups = [operands(case, 16, 16), operands(case, 16, 16)[::-1]]
    left, right = (torch.stack(side).to(device) for side in zip(*groups, strict=True))
    a_rows, b_rows = mf.split_quantize(left, [16] * 2, a_spec), mf.split_quantize(right, [16] * 2, b_spec)
    a_columns = mf.split_quantize(left.mT, [DEPTH] * 2, a_spec, transpose=True)
    b_columns = mf.split_quantize(right.mT, [DEPTH] * 2, b_spec, transpose=True)
    for a, b in ((a_rows, b_rows), (a_rows, b_columns), (a_columns, b_columns)):
        expected = torch.stack([product(*pair) for pair in zip(a, b, strict=True)])
        assert_near(mf.grouped_gemm(a, b).view(expected.shape), expected, grouped_tolerance)
    total = expected.flip(-1).float().to(device)
    assert_near(mf.grouped_gemm(a, b, accumulate_into=total), expected + expected.flip(-1), grouped_tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("a_size", "b_size"), [(1e37, 1e-10), (3e38, 1e-3), (3e38, 1e-34), (1e-10, 1e37), (1e-30, 1e37), (1e-18, 1e-18)]
)
def test_floating_point_times_packed(device, dtype, a_size, b_size):
    # One row, a few and many each have a path of their own.
    for rows, scaling in ((1, "tensor"), (5, "row"), (20, "tensor"), (20, "row")):
        a, weight = uniform(a_size, rows, DEPTH).to(dtype), uniform(b_size, 2, 20, DEPTH).to(device)
        spec = mf.QuantSpec(tensor_scale=scaling)
        b = mf.quantize(weight[0], spec)
        assert_near(mf.gemm(a.to(device), b), a.double() @ decode(b).T)
    stack = mf.split_quantize(weight, [20, 20], spec)
    expected = torch.cat([x @ decode(b).T for x, b in zip(a.double().split([1, 19]), stack, strict=True)])
    assert_near(mf.grouped_gemm(a.to(device), stack, m_splits=[1, 19]), expected)


@pytest.mark.parametrize("rows", [1, 5, 20])
@pytest.mark.parametrize(
    ("dtype", "a_size", "b_size"),
    [(torch.float16, 6e4, 1e-30), (torch.float16, 1e-4, 1e37), (torch.bfloat16, 1e-36, 1e37)],
)
def test_the_ends_of_the_narrow_types(device, rows, dtype, a_size, b_size):
    a, b = uniform(a_size, rows, DEPTH).to(dtype), mf.quantize(uniform(b_size, 20, DEPTH).to(device))
    assert_near(mf.gemm(a.to(device), b), a.double() @ decode(b).T)


def exact_gradient(size, rows, cols):
    """One magnitude, once in any 16 rows of a column, so that random rounding keeps it with or without a rotation."""
    chosen = (torch.arange(rows)[:, None] + torch.arange(cols)) % 16 == 0
    return torch.randn(rows, cols).sign() * chosen * 1.5 * torch.tensor(size).log2().floor().exp2()


def layer_products(recipe, x, weight, dy):
    """y, dx and dW in float64, from the operands as the recipe quantizes them."""

    def values(matrix, name):
        spec, transposed = getattr(recipe, name), name.endswith("_t")
        if spec is not None:
            return decode(mf.quantize(matrix, spec, transpose=transposed))
        # Without a spec of their own, these are the forward pass's values.
        found = values(matrix, name[:-2]) if name in ("input_t", "weight_t") else matrix.double()
        return found.T if transposed else found

    with mf.use_backend("cpu"):
        return (
            values(x, "input") @ values(weight, "weight").T,
            values(dy, "gradient") @ values(weight, "weight_t").T,
            values(dy, "gradient_t") @ values(x, "input_t").T,
        )


LAYER_SIZES = {
    "large_input": (1e37, 1e-10, 1e-10),
    "large_weight": (1e-10, 1e37, 1e-10),
    "large_gradient": (1e-10, 1e-10, 1e37),
    "both_tiny": (1e-18, 1e-18, 1e-18),
}


def check_layer(device, tolerance, name, case, dtype, groups, side):
    """A dense layer for `groups=None`. Each group has `side` rows, and a square weight of that side."""
    skip_documented_limit(device, case, ())
    recipe, (x_size, weight_size, dy_size), count = mf.load_recipe(name), LAYER_SIZES[case], groups or 1
    x, weight = (uniform(size, count * side, side).to(dtype) for size in (x_size, weight_size))
    dy = exact_gradient(dy_size, count * side, side).to(dtype)
    options = {"bias": False, "recipe": recipe, "device": device, "dtype": dtype}
    layer = mf.nn.GroupedLinear(groups, side, side, **options) if groups else mf.nn.Linear(side, side, **options)
    layer.weight.data.copy_(weight.view_as(layer.weight))
    inputs = x.clone().to(device).requires_grad_()
    y = layer(inputs, [side] * groups) if groups else layer(inputs)
    y.backward(dy.to(device))
    by_group = [layer_products(recipe, *parts) for parts in zip(*(t.split(side) for t in (x, weight, dy)), strict=True)]
    for found, expected in zip((y, inputs.grad, layer.weight.grad), zip(*by_group, strict=True), strict=True):
        assert_near(found.view(-1, side), torch.cat(expected), 2**-6 if dtype == torch.bfloat16 else tolerance)


# Every recipe and every case once. The other pairs run with --full.
QUICK = {
    "fast": "large_input",
    "nvidia": "both_tiny",
    "4over6": "large_weight",
    "search": "large_gradient",
    "qat": "large_input",
}
LAYERS = [
    pytest.param(recipe, case, marks=[pytest.mark.slow] * (case != QUICK[recipe]))
    for recipe in QUICK
    for case in LAYER_SIZES
]


@pytest.mark.parametrize(("recipe", "case"), LAYERS)
def test_layers_forward_and_backward(device, grouped_tolerance, recipe, case):
    for dtype in (torch.float32, torch.bfloat16):
        check_layer(device, 1e-5, recipe, case, dtype, None, 16)
        check_layer(device, grouped_tolerance, recipe, case, dtype, 2, 16)


@pytest.mark.parametrize(("recipe", "case"), LAYERS)
def test_layers_large_enough_for_cublas(cuda_device, recipe, case):
    if mf.backends.backend_name(cuda_device).startswith(("cuda_emulated:sm_10", "cuda_emulated:sm_12")):
        pytest.skip("Blackwell takes the same path at every size")
    for dtype in (torch.float32, torch.bfloat16):
        check_layer(cuda_device, 1e-5, recipe, case, dtype, None, 128)
