"""bfloat16 layers at sizes where a GPU hands their products to PyTorch, and what runs around those products."""

import contextlib

import pytest
import torch
from cases import assert_near
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import megafp4 as mf
from megafp4.backends import get_backend
from megafp4.backends.kernels import multiply_floats
from megafp4.format import RowGroups
from megafp4.nn import arguments

SPLITS = [301, 0, 470]
PRODUCTS = {"mm_float32", "add_mm_float32", "grouped_mm", "scaled_mm", "add_scaled_grouped_mm", "scaled_grouped_mm"}
MIXED = mf.load_recipe("fast", ["input=null", "weight_t=null", "input_t=null", "gradient_t.hadamard=false"])
REQUANTIZING = mf.load_recipe("fast", ["backward_from=forward"])


class Step:
    """Two microbatches of a dense or a grouped layer."""

    def __init__(self, recipe, grouped, device, fused=False):
        generator = torch.Generator().manual_seed(0)
        rows, *shape = (sum(SPLITS), 3, 32, 64) if grouped else (160, 128, 192)
        self.x, self.weight, self.dy = (
            torch.randn(size, generator=generator).bfloat16().to(device).requires_grad_()
            for size in ((rows, shape[-1]), shape, (rows, shape[-2]))
        )
        self.splits = torch.tensor(SPLITS, device=device) if grouped else None
        self.core = mf.nn.LinearCore("layer", recipe, fuse_main_grad=fused)
        if fused:
            self.weight.main_grad = torch.ones(shape, device=device)

    def microbatch(self, index, stepped=True):
        with mf.step(0, index) if stepped else contextlib.nullcontext():
            y = self.core(self.x, self.weight, m_splits=self.splits)
        dx, dw = torch.autograd.grad(y, (self.x, self.weight), self.dy.detach(), allow_unused=True)
        return y, dx, self.weight.main_grad if dw is None else dw

    def results(self, stepped):
        mf.manual_seed(0)
        return [*self.microbatch(0, stepped), *self.microbatch(1, stepped)] if stepped else self.microbatch(0, False)


@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize(
    ("recipe", "stepped", "fused"),
    [
        ("fast", True, True),
        ("fast", False, False),
        ("nvidia", True, True),
        ("none", False, True),
        ("qat", False, False),
        pytest.param("nvidia", False, False, marks=pytest.mark.slow),
        pytest.param(MIXED, True, True, id="mixed", marks=pytest.mark.slow),
        pytest.param(REQUANTIZING, True, False, id="requantizing", marks=pytest.mark.slow),
    ],
)
def test_they_agree_with_the_cpu(cuda_device, dirty_memory, recipe, stepped, fused, grouped):
    with mf.use_backend("cpu"):
        expected = Step(recipe, grouped, "cpu", fused).results(stepped)
    for ours, theirs in zip(Step(recipe, grouped, cuda_device, fused).results(stepped), expected, strict=True):
        assert_near(ours, theirs, 2**-6)


@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_statistics_see_the_same_bytes(cuda_device, grouped):
    def statistics(device):
        step = Step("fast", grouped, device, fused=True)
        with mf.stats.Collector(every=1) as collector:
            step.microbatch(0)
        return collector.reduce()

    with mf.use_backend("cpu"):
        expected = statistics("cpu")
    assert len(expected) > 6 and statistics(cuda_device) == pytest.approx(expected, rel=1e-2)


class Work(TorchDispatchMode):
    """Our launches, PyTorch's products, and whatever else touches a tensor of 1,000 elements or more."""

    def __init__(self, backend, monkeypatch):
        super().__init__()
        self.names, self._hidden = [], False
        for name in {*PRODUCTS, "_launch"}.intersection(dir(backend)):
            monkeypatch.setattr(backend, name, self._counted(name, getattr(backend, name)))

    def _counted(self, name, function):
        def run(*args, **kwargs):
            self.names.append(args[0] if name == "_launch" else name)
            self._hidden = True
            try:
                return function(*args, **kwargs)
            finally:
                self._hidden = False

        return run

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        large = isinstance(result, torch.Tensor) and result.numel() >= 1000
        if large and not (self._hidden or op.is_view or "empty" in name):
            self.names.append(name)
        return result


QUANTIZE = ["encode", "narrow_scales"]


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("recipe", "sm", "grouped", "product", "decodes"),
    [
        ("fast", 100, False, ["scaled_mm"], 0),
        ("fast", 100, True, ["scaled_grouped_mm"], 0),
        ("fast", 90, False, ["addmm_"], 1),
        ("fast", 90, True, ["grouped_mm"], 1),
        ("none", 90, True, ["grouped_mm"], 0),
        ("none", 80, True, ["gemm_floats"], 0),
    ],
)
def test_nothing_runs_around_the_gemms(monkeypatch, recipe, sm, grouped, product, decodes):
    with mf.use_backend(f"cuda_emulated:sm_{sm}"):
        step = Step(recipe, grouped, "cpu")
        if sm == 100 and grouped:
            # The transposed scales of experts with 64 or fewer rows past a multiple of 128 are swizzled again.
            step.weight, step.dy = torch.randn(3, 96, 64).bfloat16().requires_grad_(), torch.randn(771, 96).bfloat16()
        with Work(get_backend(torch.device("cpu")), monkeypatch) as work:
            step.microbatch(0, stepped=False)
    quantizing = QUANTIZE * 4 * (recipe == "fast")
    # One expert has no rows, and its gradient has to be cleared.
    fills = ["fill_unwritten"] * ("grouped_mm" in product[0])
    assert sorted(work.names) == sorted(quantizing + fills + product * 3 + ["decode_operand"] * decodes)


@pytest.mark.emulator
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_sm_100_adds_weight_gradients_in_float32_with_nothing_between(monkeypatch, grouped):
    totals = {}
    for name in ("cuda_emulated:sm_100", "cuda_emulated:sm_100,no_cudnn", "reference"):
        torch.manual_seed(0)
        weight = torch.randn(*[3] * grouped, 48, 64).bfloat16().requires_grad_()
        core, weight.main_grad = mf.nn.LinearCore("layer", "fast", fuse_main_grad=True), torch.randn(weight.shape)
        x, dy = torch.randn(256, 64).bfloat16(), torch.randn(256, 48).bfloat16()
        with mf.use_backend(name), mf.step(0):
            out = core(x, weight, m_splits=[200, 0, 56] if grouped else None)
            if name.endswith("sm_100"):
                with Work(get_backend(torch.device("cpu")), monkeypatch) as work:
                    out.backward(dy)
                assert work.names == [*QUANTIZE, "add_scaled_grouped_mm"]
            else:
                out.backward(dy)
        totals[name] = weight.main_grad
    fused, apart, expected = totals.values()
    torch.testing.assert_close(fused, expected, rtol=0, atol=1e-4)
    assert torch.allclose(apart, expected, rtol=0, atol=1e-4) != grouped, "PyTorch's grouped product rounds"


@pytest.mark.emulator
def test_a_dense_product_forbids_sums_in_bfloat16_and_leaves_the_setting_as_it_was():
    settings, seen = torch.backends.cuda.matmul, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend([settings.allow_bf16_reduced_precision_reduction] * ("addmm" in op.__name__))
            return op(*args, **kwargs or {})

    with mf.use_backend("cuda_emulated:sm_90"), Watch():
        Step("fast", False, "cpu").microbatch(0)
    assert seen == [False] * 3 and settings.allow_bf16_reduced_precision_reduction


@pytest.mark.emulator
def test_only_four_bits_are_kept_where_the_quantizer_writes_values():
    with mf.use_backend("cuda_emulated:sm_90"):
        step, saved = Step("fast", False, "cpu"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda part: saved.append(part) or part, lambda part: part):
            step.microbatch(0)
        step.core.hold_weight(step.weight)
    assert sum(part.nbytes for part in saved if part is not step.weight) == step.x.numel() * 9 // 16 + 4
    cached = step.core.quantized_weight.operand
    assert cached.source is cached.rowwise.values is cached.transposed.values is None
    parts = cached.rowwise.packed[:2] + cached.transposed.packed[:2]
    assert sum(part.nbytes for part in parts) == step.weight.numel() * 9 // 8


def test_experts_in_high_precision_are_one_product_on_the_cpu_too(monkeypatch):
    step = Step("none", True, "cpu")
    with Work(get_backend(torch.device("cpu")), monkeypatch) as work:
        step.microbatch(0)
    assert work.names == ["_grouped_mm"] * 3


@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_result_can_be_changed_in_place(cuda_device, grouped, dtype):
    step = Step("fast", grouped, cuda_device)
    step.core(step.x.to(dtype), step.weight, m_splits=step.splits).relu_().sum().backward()
    assert step.x.grad.any()


@pytest.mark.parametrize("splits", [None, [256, 257]], ids=["dense", "grouped"])
def test_a_rotation_reaches_into_the_padding_of_the_contraction(cuda_device, splits):
    recipe = mf.load_recipe("fast", [f"{name}.hadamard=true" for name in ("input", "weight", "gradient", "weight_t")])
    rows, shape = (513, (2, 24, 40)) if splits else (128, (136, 152))
    x, weight, dy = (torch.randn(size).bfloat16() for size in ((rows, shape[-1]), shape, (rows, shape[-2])))

    def results(device):
        inputs = x.to(device).requires_grad_()
        y = mf.nn.LinearCore("layer", recipe)(inputs, weight.to(device), m_splits=splits)
        return y, *torch.autograd.grad(y, inputs, dy.to(device))

    with mf.use_backend("cpu"):
        expected = results("cpu")
    for ours, theirs in zip(results(cuda_device), expected, strict=True):
        assert_near(ours, theirs, 2**-6)


def test_a_large_input_where_only_its_tensor_scale_is_a_power_of_two(cuda_device):
    core = mf.nn.LinearCore("layer", mf.load_recipe("fast", ["weight.tensor_scale=tensor"]))
    x, weight = (torch.randn(128, 128) * size for size in (1e37, 1e-10))
    y = core(x.bfloat16().to(cuda_device), weight.bfloat16().to(cuda_device))
    assert_near(y, x.double() @ weight.double().T, 0.2)


def test_a_float32_weight_under_autocast_gets_an_unrounded_gradient(cuda_device):
    layer = mf.nn.Linear(128, 128, bias=False, recipe="fast", device=cuda_device)
    with torch.autocast(cuda_device.type, torch.bfloat16):
        y = layer(torch.randn(128, 128, device=cuda_device))
    y.backward(torch.randn_like(y))
    assert (layer.weight.grad != layer.weight.grad.bfloat16()).float().mean() > 0.5


def test_high_precision_experts_add_into_a_gradient_with_any_strides(cuda_device):
    step, twin = (Step("none", True, cuda_device, fused=True) for _ in range(2))
    step.weight.main_grad = step.weight.main_grad.mT.contiguous().mT
    assert_near(step.microbatch(0)[2], twin.microbatch(0)[2], 2**-7)


@pytest.mark.emulator
def test_no_kernel_is_given_fake_tensors():
    with mf.use_backend("cuda_emulated:sm_80"), FakeTensorMode():
        x, weights = torch.empty(40, 32, dtype=torch.bfloat16), torch.empty(2, 32, 16, dtype=torch.bfloat16)
        groups = RowGroups(torch.empty(2, 3, dtype=torch.int64), 40, 128)
        assert multiply_floats(get_backend(x.device), x, weights, groups, x.dtype).shape == (40, 16)


@pytest.mark.parametrize("recipe", ["fast", "none"])
def test_bad_splits_on_the_device_show_in_every_result(cuda_device, monkeypatch, recipe):
    # The emulator's tensors are on the host, so the splits would be read there.
    monkeypatch.setattr(arguments, "read_splits", lambda splits, count: splits)
    step = Step(recipe, True, cuda_device)
    step.splits = step.splits + 1
    assert all(result.isnan().all() for result in step.microbatch(0))
