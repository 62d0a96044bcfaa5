"""Drops the import hook of an editable megafp4, which would win over the fresh build on PYTHONPATH."""

import sys

sys.meta_path[:] = [finder for finder in sys.meta_path if not type(finder).__module__.endswith("_megafp4")]
