import os
import tempfile

import pytest


def pytest_configure(config):
    """Keeps tokenized corpora and downloads out of the user's own cache.

    A fixture would be too late for the fork server that starts ranks, which keeps the environment it began with.
    """
    folder, patch = tempfile.TemporaryDirectory(prefix="megafp4-cache-"), pytest.MonkeyPatch()
    patch.setenv("XDG_CACHE_HOME", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture
def cpu_without_wandb_login(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no netrc"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
