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
