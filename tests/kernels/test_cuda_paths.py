"""What only the CUDA backend has: the choice of paths, the self-checks, and splits that stay on the device."""

import pytest
import torch
from both_layouts import packed_pair
from cases import assert_near

import megafp4 as mf
from megafp4.backends import get_backend
from megafp4.backends.cuda.paths import Gemm, choose_paths
from megafp4.backends.kernels import move_rows, multiply_floats
from megafp4.moe import MoELayer
from megafp4.nn import arguments
from megafp4.ops.groups import gemm_alignment, row_groups

BUILT = (80, 90, 100, 103, 120, 121)


@pytest.mark.parametrize(
    ("sm", "dense", "grouped"),
    [(sm, Gemm.CUBLAS, Gemm.DECODING) for sm in (80, 86, 89, 90)]
    + [(sm, Gemm.SCALED_MM, Gemm.SCALED_GROUPED_MM) for sm in (100, 103, 107)]
    + [(sm, Gemm.BLOCK_SCALED, Gemm.BLOCK_SCALED) for sm in (120, 121)],
)
def test_each_gpu_has_a_path(sm, dense, grouped):
    paths = choose_paths(sm, BUILT, safe=False)
    assert (paths.choose(True, False, 4096, 4096), paths.choose(True, True, 4096, 4096)) == (dense, grouped)
    assert (paths.choose(False, False, 16, 4096), paths.choose(False, False, 17, 4096)) == (Gemm.FEW_ROWS, Gemm.CUBLAS)
    safe = choose_paths(sm, BUILT, safe=True)
    assert set(safe[:5]) == {Gemm.DECODING, Gemm.FEW_ROWS, Gemm.FLOATS} and not (safe.specialised or safe.writes_values)


def test_other_gpus_are_refused():
    for sm in (75, 110):
        with pytest.raises(RuntimeError, match=f"no kernels for compute capability {sm / 10}"):
            choose_paths(sm, BUILT, safe=False)
    with pytest.raises(RuntimeError, match="MEGAFP4_CUDA_ARCHS=121"):
        choose_paths(121, [120], safe=False)


def test_bad_splits_on_the_device_give_nan(cuda_device, dirty_memory):
    x = torch.ones(200, 32, device=cuda_device)
    groups = row_groups(torch.tensor([150, 51], device=cuda_device), 200, gemm_alignment(cuda_device), cuda_device)
    specs = (mf.QuantSpec(), None)
    a = packed_pair(x, groups, specs)[0]
    b = mf.split_quantize(x[:32], [16, 16]).packed.stacked(2, 16, False)
    for left in (a, x):
        assert get_backend(cuda_device).product(left, b, groups, False, torch.float32).isnan().all()
    assert move_rows(get_backend(cuda_device), x.new_ones(groups.padded_rows, 8), groups, False).isnan().all()


def test_bad_splits_on_the_device_give_a_nan_weight_gradient(cuda_device: torch.device) -> None:
    if get_backend(cuda_device).swizzles(cuda_device):
        pytest.skip("PyTorch's grouped product is used here")
    x = torch.ones(200, 32, device=cuda_device)
    groups = row_groups(torch.tensor([150, 51], device=cuda_device), 200, gemm_alignment(cuda_device), cuda_device)
    specs = (None, mf.QuantSpec())
    columns = packed_pair(x, groups, specs)[1]
    backend = get_backend(cuda_device)
    assert backend.add_contracted(columns, columns, groups, x.new_zeros(2, 32, 32)).isnan().all()
    half = x.bfloat16()
    for left, right in ((half, half[:64].view(2, 32, 32)), (half.t(), half)):
        assert multiply_floats(backend, left, right, groups, half.dtype).isnan().all()


def test_moe_training_agrees_with_the_cpu_backend(cuda_device, grouped_tolerance, monkeypatch):
    def train(device):
        torch.manual_seed(0)
        layer = MoELayer(64, 32, 3, 2, recipe="4over6", name="moe").to(device)
        x, optimizer, losses = torch.randn(48, 64).to(device), torch.optim.SGD(layer.parameters(), 2.0), []
        for step in range(4):
            optimizer.zero_grad()
            with mf.step(step):
                losses.append((layer(x) - x.roll(1, dims=1)).square().mean())
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses), layer.experts.linear_fc1.weight

    with mf.use_backend("cpu"):
        expected_losses, expected_weight = train("cpu")
    # The emulator's tensors are on the host, so it would read the splits there. Take the route of a GPU.
    monkeypatch.setattr(arguments, "read_splits", lambda splits, count: splits)
    losses, weight = train(cuda_device)
    assert expected_losses[-1] < 0.98 * expected_losses[0]
    assert_near(losses, expected_losses, grouped_tolerance)
    # A result in bfloat16 moves later codes by a whole step.
    assert_near(weight, expected_weight, 1e-4 if grouped_tolerance < 1e-4 else 0.1)


def test_operands_at_any_address(cuda_device):
    a, b = torch.randn(1 + 5 * 64, device=cuda_device)[1:].view(5, 64), mf.quantize(torch.randn(24, 64).to(cuda_device))

    def shifted(tensor):
        flat = tensor.view(torch.uint8).flatten()
        return torch.cat([flat[:1], flat])[1:].view(tensor.shape)

    moved = mf.NVFP4Tensor(shifted(b.codes), shifted(b.scales), b.tensor_scale)
    assert torch.equal(moved.dequantize(), b.dequantize())
    assert torch.equal(mf.gemm(moved, moved), mf.gemm(b, b))
    assert torch.equal(mf.gemm(a, moved), mf.gemm(a.clone(), b))


@pytest.mark.slow
def test_offsets_beyond_32_bits(native_device):
    if mf.backends.backend_name(native_device) not in ("cpu", "cuda", "cuda_emulated:sm_100"):
        pytest.skip("two thousand million elements take too long here")
    x = torch.zeros(2**18 + 1, 8192, dtype=torch.bfloat16, device=native_device)
    x[-1] = torch.randn(8192)
    assert torch.equal(mf.split_quantize(x, [2**18, 1])[1].dequantize(), mf.quantize(x[-1:]).dequantize())
    assert torch.equal(mf.nn.RowPadding(2)(x, [2**18, 1])[0][2**18], x[-1])
