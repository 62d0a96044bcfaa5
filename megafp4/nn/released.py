"""What a layer that an earlier release pickled names, and where that is now."""

import sys

from megafp4.clock import PassCounter

__all__ = ["History", "PassCounter"]


class History:
    """Was always stored empty, and is dropped on loading."""


sys.modules["megafp4.nn.history"] = sys.modules["megafp4.nn.noise"] = sys.modules[__name__]
