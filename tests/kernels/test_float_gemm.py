"""The grouped GEMM of floating-point operands, against float64."""

import itertools
import math

import pytest
import torch
from cases import DTYPES, assert_near

from megafp4.backends import get_backend

DIRECTIONS = ["forward", "input gradient", "weight gradient"]


def multiply(a: torch.Tensor, b: torch.Tensor, splits: list[int], out: torch.Tensor, accumulate: bool) -> torch.Tensor:
    offsets = torch.tensor([0, *itertools.accumulate(splits)], device=out.device)
    get_backend(out.device).float_gemm_kernel(a, b, offsets, out, accumulate)
    return out


def exact_product(a: torch.Tensor, b: torch.Tensor, splits: list[int]) -> torch.Tensor:
    a, b = a.cpu().double(), b.cpu().double()
    if b.dim() == 3:
        return torch.cat([rows @ weight for rows, weight in zip(a.split(splits), b, strict=True)])
    return torch.stack([left @ right for left, right in zip(a.split(splits, 1), b.split(splits), strict=True)])


def among_nans(values: torch.Tensor, start: int, padding: int) -> torch.Tensor:
    """A copy with `padding` after each row, `start` elements into its buffer. A stray read finds NaN."""
    *outer, width = values.shape
    buffer = values.new_full((start + math.prod(outer) * (width + padding),), math.nan)
    return buffer[start:].view(*outer, width + padding)[..., :width].copy_(values)


def operands(
    direction: str,
    splits: list[int],
    n: int,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    starts: tuple[int, int] = (0, 0),
    padding: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of a product with n columns, where k is the other size that is not grouped."""
    rows, count = sum(splits), len(splits)
    right = {"forward": (count, n, k), "input gradient": (count, k, n), "weight gradient": (rows, n)}[direction]
    a, b = (
        among_nans(torch.randn(shape).to(device, dtype), start, padding)
        for shape, start in zip(((rows, k), right), starts, strict=True)
    )
    return a.t() if direction == "weight gradient" else a, b.mT if direction == "forward" else b


def assert_product(a: torch.Tensor, b: torch.Tensor, splits: list[int]) -> None:
    expected = exact_product(a, b, splits)
    assert_near(multiply(a, b, splits, torch.full(expected.shape, math.nan, device=a.device), False), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_several_tiles_and_more_slabs_than_stages(
    cuda_device: torch.device, direction: str, dtype: torch.dtype
) -> None:
    splits = [0, 3, 229, 0]
    assert_product(*operands(direction, splits, 136, 168, dtype, cuda_device), splits)


@pytest.mark.parametrize("k", [32, 64, 96, 128])
def test_contractions_that_end_as_the_pipeline_fills(cuda_device: torch.device, k: int) -> None:
    assert_product(*operands("forward", [5], 8, k, torch.bfloat16, cuda_device), [5])


def test_more_tiles_than_a_band(cuda_device: torch.device) -> None:
    splits = [1] * 10 + [130]
    assert_product(*operands("forward", splits, 264, 8, torch.bfloat16, cuda_device), splits)


@pytest.mark.parametrize(
    ("n", "k", "starts", "padding"),
    [
        pytest.param(1, 1, (0, 0), 0, id="one column"),
        pytest.param(35, 133, (0, 0), 0, id="odd sizes"),
        pytest.param(35, 131, (0, 0), 5, id="aligned rows that end inside a vector"),
        pytest.param(24, 128, (1, 0), 8, id="a unaligned"),
        pytest.param(24, 128, (0, 4), 8, id="b unaligned"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_any_size_and_alignment(
    cuda_device: torch.device, direction: str, dtype: torch.dtype, n: int, k: int, starts: tuple[int, int], padding: int
) -> None:
    splits = [7, 66]
    assert_product(*operands(direction, splits, n, k, dtype, cuda_device, starts, padding), splits)


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_the_weights_may_lie_at_any_distance(cuda_device: torch.device, direction: str) -> None:
    splits = [2, 3, 4]
    a, b = operands(direction, splits, 16, 40, torch.bfloat16, cuda_device)
    assert_product(a, b[:1].expand_as(b), splits)
    apart = b.new_full((3 * b.numel(),), math.nan).as_strided(b.shape, (b.stride(0) + 3, *b.stride()[1:]))
    assert_product(a, apart.copy_(b), splits)


def test_float32_keeps_every_bit(cuda_device: torch.device) -> None:
    a, b = torch.randn(9, 20).to(cuda_device), torch.eye(20, device=cuda_device)[None]
    assert torch.equal(multiply(a, b, [9], torch.empty_like(a), False), a)


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_the_float32_result_is_written_or_added(
    cuda_device: torch.device, direction: str, dtype: torch.dtype, out_dtype: torch.dtype
) -> None:
    splits = [19, 0, 2]
    a, b = operands(direction, splits, 72, 24, dtype, cuda_device)
    product = multiply(a, b, splits, torch.empty(exact_product(a, b, splits).shape, device=cuda_device), False)
    for start, accumulate in itertools.product((0, 1), (False, True)):
        buffer = torch.randn(product.numel() + 16 * 72).to(cuda_device, out_dtype)
        expected, inside = buffer.clone(), slice(start, start + product.numel())
        expected[inside] = product.flatten() + accumulate * buffer[inside].float()
        multiply(a, b, splits, buffer[inside].view(product.shape), accumulate)
        assert torch.equal(buffer, expected), (start, accumulate)


@pytest.mark.parametrize(("splits", "n", "k"), [([0, 0], 8, 8), ([2, 1], 0, 8), ([2, 1], 8, 0)])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_empty_shapes(cuda_device: torch.device, dtype: torch.dtype, splits: list[int], n: int, k: int) -> None:
    for direction in DIRECTIONS:
        assert_product(*operands(direction, splits, n, k, dtype, cuda_device), splits)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_nan_stays_in_its_group(cuda_device: torch.device, dtype: torch.dtype) -> None:
    splits = [3, 2, 3]
    a, b = operands("weight gradient", splits, 8, 8, dtype, cuda_device)
    a[:, 3], b[4] = math.nan, math.inf
    out = multiply(a, b, splits, torch.empty(3, 8, 8, device=cuda_device), False)
    assert out[1].isnan().all()
    assert out[::2].isfinite().all()


@pytest.mark.parametrize("wrong", [[0, 0], [2**40, 1]])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_bad_splits_give_nan(cuda_device: torch.device, direction: str, dtype: torch.dtype, wrong: list[int]) -> None:
    a, b = operands(direction, [130, 1], 9, 130, dtype, cuda_device)
    out = torch.zeros(exact_product(a, b, [130, 1]).shape, dtype=dtype, device=cuda_device)
    assert multiply(a, b, wrong, out, accumulate=True).isnan().all()
