"""Quantizing as a layer does it, for the kernels' tests."""

from megafp4.backends import get_backend
from megafp4.backends.encoding import Encoder, Target
from megafp4.format import UNSHARDED, Draw, Form, Layouts, QuantizedOperand


def start(x, groups, specs, draw=None, placement=UNSHARDED, form=Form.PACKED, backend=""):
    targets = Layouts(*(spec and Target(spec, form, key) for spec, key in zip(specs, (3, -4), strict=True)))
    encoder = Encoder(get_backend(x.device, backend), targets)
    return encoder.start(QuantizedOperand(x.shape, groups), x, Draw(0, draw), placement)


def packed_pair(*args, **kwargs):
    operand = start(*args, **kwargs).finish()
    return [layout and layout.packed for layout in (operand.rowwise, operand.transposed)]
