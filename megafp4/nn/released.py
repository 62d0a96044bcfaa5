"""What a layer that an earlier release pickled names, and where that is now."""

import sys

from megafp4.clock import PassCounter
from megafp4.nn import noise, operands
from megafp4.nn.input_scale import InputScale


class History:
    """Was always stored empty, and is dropped on loading."""


sys.modules["megafp4.nn.history"] = sys.modules[__name__]
vars(noise)["PassCounter"] = PassCounter
vars(operands)["InputScale"] = InputScale
