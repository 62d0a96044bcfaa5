import gc
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import gpu_packages
import pytest
import torch

import megafp4 as mf

EMULATED = [f"cuda_emulated:{variant}" for variant in ("sm_80", "sm_90,reversed", "sm_100", "sm_120")]


def every_backend():
    slower = [f"cpu:{name}" for name in mf.backends.cpu_instruction_sets()[1:]]
    return ["reference", "cpu", *slower, *EMULATED] + ["cuda", "cuda:safe"] * torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the backend tests on this one only; may be repeated")
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")
    parser.addoption("--extensions", metavar="DIR", help="use the _cpu and _cuda_emulated modules built in this folder")


def pytest_configure(config):
    gpu_packages.hide()
    if folder := config.getoption("--extensions"):
        for name in ("megafp4.backends._cpu", "megafp4.backends._cuda_emulated"):
            spec = PathFinder.find_spec(name, [str(Path(folder).resolve())])
            if spec is None:
                raise pytest.UsageError(f"{folder} holds no build of {name}")
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def is_named(item, config):
    """Whether an argument is the test's node id, with or without its parameters."""
    own_name = item.nodeid.partition("::")[2]
    return any(
        name in (own_name, own_name.partition("[")[0]) and item.path.samefile(config.invocation_params.dir / file)
        for file, _, name in (argument.partition("::") for argument in config.args)
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = {item for item in items if "slow" in item.keywords and not is_named(item, config)}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_collection_finish():
    # Otherwise each full garbage collection walks all that the test modules imported, for half a second.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    mf.manual_seed(0)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.getoption("--backend") or every_backend(), indirect=True)


@pytest.fixture
def device(request):
    """Runs the test on each backend, and gives the device that its tensors belong on."""
    family, folder = request.param.partition(":")[0], request.config.getoption("--extensions")
    device = torch.device("cuda" if family == "cuda" else "cpu")
    with mf.use_backend(request.param):
        if folder and family in ("cpu", "cuda_emulated"):
            assert Path(mf.backends.get_backend(device)._extension.__file__).parent == Path(folder).resolve()
        yield device


@pytest.fixture
def default_device(device):
    """On each backend, with new tensors made on its device."""
    with device:
        yield device


@pytest.fixture
def grouped_tolerance(device):
    """PyTorch's grouped FP4 product gives bfloat16."""
    return 2**-7 if mf.backends.get_backend(device).swizzles(device) else 1e-5


@pytest.fixture
def native_device(device):
    if mf.backends.backend_name(device) == "reference":
        pytest.skip("compares a native backend with the reference")
    return device


@pytest.fixture
def cuda_device(device: torch.device) -> torch.device:
    if not mf.backends.backend_name(device).startswith("cuda"):
        pytest.skip("for the CUDA backends")
    return device


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fills every new buffer with 0x7F bytes, which decode to NaN scales and huge floats."""

    def dirty(allocate):
        def run(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            tensor.untyped_storage().fill_(0x7F)
            return tensor

        return run

    for owner, name in ((torch.Tensor, "new_empty"), (torch, "empty"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, dirty(getattr(owner, name)))
