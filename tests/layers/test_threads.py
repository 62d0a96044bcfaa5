"""Blocks that set something for the whole process may end in any order."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import megafp4 as mf

X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def noise():
    layer = mf.nn.LinearCore("layer", mf.load_recipe("nvidia", ["input.rounding=stochastic"]))
    return layer(X, X).tolist()


def recorded_by(collectors):
    mf.nn.LinearCore("layer", "nvidia")(X, X)
    return [bool(collector.reduce()) for collector in collectors]


def settings():
    """Two blocks, and how a thread tells which holds."""
    collectors = mf.stats.Collector(every=1), mf.stats.Collector(every=1)
    return {
        "step": (mf.step(1), mf.step(2), noise),
        "backend": (mf.use_backend("reference"), mf.use_backend("cpu:portable"), lambda: mf.backends.describe("cpu")),
        "collector": (*collectors, lambda: recorded_by(collectors)),
    }


@pytest.mark.parametrize("kind", ["step", "backend", "collector"])
def test_overlapping_blocks_keep_to_their_threads_and_do_not_leak(kind):
    first, second, look = settings()[kind]
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:

        def on(thread, function, *args):
            return thread.submit(function, *args).result()

        outside = look()
        on(a, first.__enter__)
        in_first = on(a, look)
        on(b, second.__enter__)
        in_second, first_again = on(b, look), on(a, look)
        on(a, first.__exit__, None, None, None)
        second_again = on(b, look)
        on(b, second.__exit__, None, None, None)
        assert outside != in_first != in_second != outside
        assert (first_again, second_again) == (in_first, in_second)
        assert look() == on(a, look) == on(b, look) == outside


def test_a_worker_thread_follows_its_callers_step():
    found = []
    with mf.step(3):
        worker = threading.Thread(target=lambda: found.append(noise()))
        worker.start()
        worker.join()
        assert found == [noise()]
