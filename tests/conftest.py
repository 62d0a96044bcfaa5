import os

import pytest
import torch

import megafp4 as mf


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if "slow" in item.keywords]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    mf.manual_seed(0)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


BACKENDS = ["reference", "cpu", "cpu:portable"]


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test on each backend, and gives the device that its tensors belong on."""
    with mf.use_backend(request.param):
        yield torch.device("cpu")


@pytest.fixture
def native_device(device):
    if mf.backends.backend_name(device) == "reference":
        pytest.skip("compares a native backend with the reference")
    return device


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fills every new buffer with 0x7F bytes, which decode to NaN scales and huge floats."""
    new_empty = torch.Tensor.new_empty

    def dirty(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        tensor.untyped_storage().fill_(0x7F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
