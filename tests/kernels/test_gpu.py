"""What only a real GPU can show: CUDA graphs, host syncs, streams and a second device."""

import contextlib

import pytest
import torch
from cases import assert_near

import megafp4 as mf
from megafp4.backends.cuda.trials import SPECIALISED
from megafp4.moe import MoELayer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Only gradients are rounded at random. It is spelled out so that these tests need no PyYAML.
RECIPE = mf.Recipe(
    input=mf.QuantSpec("4over6"),
    weight=mf.QuantSpec(block=(16, 16)),
    gradient=mf.QuantSpec(rounding="stochastic"),
    weight_t=mf.QuantSpec(block=(16, 16)),
    gradient_t=mf.QuantSpec(rounding="stochastic", hadamard=True),
    input_t=mf.QuantSpec(hadamard=True),
)
_INPUT, _WEIGHT, _GRADIENT = SPECIALISED[:3]
FAST = mf.Recipe("fast", _INPUT[0], _WEIGHT[0], _GRADIENT[0], _WEIGHT[1], _GRADIENT[1], _INPUT[1])
SPLITS = ([100, 0, 56, 144], [0, 299, 1, 0], [75, 75, 75, 75])
KINDS = ("grouped", "moe")


@pytest.fixture(autouse=True, params=["cuda", "cuda:safe"])
def backend(request):
    with mf.use_backend(request.param):
        yield


class Work:
    """A layer's forward and backward pass, on buffers that keep their addresses."""

    def __init__(self, kind, device="cuda"):
        torch.manual_seed(0)
        self.layer = {
            "dense": lambda: mf.nn.Linear(128, 128, recipe=RECIPE, name="layer"),
            "grouped": lambda: mf.nn.GroupedLinear(4, 128, 128, recipe=RECIPE, name="layer"),
            "moe": lambda: MoELayer(128, 64, 4, 2, recipe=RECIPE, name="layer"),
        }[kind]().to(device)
        self.x, self.dy = torch.randn(300, 128).to(device).requires_grad_(), torch.randn(300, 128).to(device)
        self.splits = [torch.tensor(SPLITS[0], device=device)] if kind == "grouped" else []

    def __call__(self):
        """The output, then the gradients."""
        y = self.layer(self.x, *self.splits)
        return [y.detach(), *torch.autograd.grad(y, (self.x, *self.layer.parameters()), self.dy)]

    @torch.no_grad()
    def change(self, sizes):
        """New splits and weights, and new tokens, which a router sends elsewhere."""
        self.x.normal_()
        for parameter in self.layer.parameters():
            parameter.mul_(1.1)
        for splits in self.splits:
            splits.copy_(torch.tensor(sizes))


def capture(work):
    """A function that replays `work`, and returns copies of its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        results = work()

    def replay():
        graph.replay()
        return [result.clone() for result in results]

    return replay


def assert_all_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs)


def assert_other_noise(first, second):
    assert_near(first[0], second[0])
    assert 0.01 < (first[1] - second[1]).norm() / first[1].norm() < 0.5


@contextlib.contextmanager
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", KINDS)
def test_replays_follow_new_splits_and_draw_new_noise(kind):
    work, twin = Work(kind), Work(kind)
    replay = capture(work)
    # The twin makes as many passes, the warm-up included, and so draws the same noise.
    twin()
    for seed, sizes in enumerate(SPLITS):
        for each in (work, twin):
            torch.manual_seed(seed)
            each.change(sizes)
        first, second = replay(), replay()
        assert_other_noise(first, second)
        assert_all_near(first, twin())
        assert_all_near(second, twin())


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_takes_the_noise_of_the_step_around_it(kind):
    work = Work(kind)
    with mf.step(0):
        replay = capture(work)
    for step, sizes in enumerate(SPLITS, start=1):
        work.change(sizes)
        with mf.step(step):
            first = replay()
            assert_all_near(first, work())
            assert_all_near(first, replay())
        with mf.step(step, microbatch=1):
            assert_other_noise(first, replay())


@pytest.mark.parametrize("kind", ["dense", *KINDS])
def test_nothing_waits_for_the_device(kind):
    work = Work(kind)
    work()
    with syncs_raise():
        work()
        with mf.step(1):
            work()
        with pytest.raises(RuntimeError, match="synchronizing"):
            work.dy.sum().item()


@pytest.mark.parametrize("kind", ["dense", "grouped"])
@pytest.mark.parametrize("recipe", [FAST, mf.Recipe()], ids=["fast", "none"])
def test_bfloat16_through_pytorchs_products_neither_waits_nor_resists_capture(kind, recipe):
    work = Work(kind)
    work.layer.bfloat16().recipe = recipe
    work.x, work.dy = work.x.detach().repeat(4, 1).bfloat16().requires_grad_(), work.dy.repeat(4, 1).bfloat16()
    work.splits = [4 * splits for splits in work.splits]
    with mf.step(0):
        replay = capture(work)
        with syncs_raise():
            expected = work()
        for ours, theirs in zip(replay(), expected, strict=True):
            assert_near(ours, theirs, 2**-6)


def test_splits_from_the_host_do_not_wait_either():
    work = Work("grouped")
    expected = work()[0]
    work.splits = [SPLITS[0]]
    with syncs_raise():
        found = work()[0]
    assert_near(found, expected)


def test_splits_from_the_host_are_refused_in_a_graph():
    work = Work("grouped")
    work.splits = [SPLITS[0]]
    with pytest.raises(RuntimeError, match="as a tensor on the GPU"):
        capture(work)


@pytest.mark.parametrize("kind", ["dense", *KINDS])
def test_kernels_run_on_the_current_stream(kind):
    work, stream = Work(kind), torch.cuda.Stream()
    with mf.step(0):
        expected = work()
    work = Work(kind)
    x = work.x.detach().clone()
    work.x.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), mf.step(0):
        # The input arrives late, so a kernel on any other stream would read zeros.
        torch.cuda._sleep(10**9)
        work.x.detach().copy_(x)
        found = work()
    stream.synchronize()
    assert_all_near(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["dense", *KINDS])
def test_kernels_run_on_the_tensors_device(kind):
    with torch.cuda.device(1), mf.step(0):
        expected = Work(kind, "cuda:1")()
    with torch.cuda.device(0), mf.step(0):
        found = Work(kind, "cuda:1")()
        assert torch.cuda.current_device() == 0
    assert all(result.device == torch.device("cuda:1") for result in found)
    assert_all_near(found, expected)


def test_products_on_two_streams_keep_their_own_tensor_scales():
    x = torch.randn(2048, 2048, device="cuda")
    operands, streams = [mf.quantize(x), mf.quantize(1000 * x)], [torch.cuda.current_stream(), torch.cuda.Stream()]
    expected, found = [mf.gemm(operand, operand) for operand in operands], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            # Both streams fill up meanwhile, and then run side by side.
            torch.cuda._sleep(10**8)
    for _ in range(4):
        for stream, operand in zip(streams, operands, strict=True):
            with torch.cuda.stream(stream):
                found.append(mf.gemm(operand, operand))
    torch.cuda.synchronize()
    assert_all_near(found, expected * 4)
