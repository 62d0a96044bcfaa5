"""Weight gradients that a backward op leaves to an op of their own.

Megatron's `main_grad`s are views of one buffer. Inductor lets an op write only one view of a buffer in place, and for
any other it copies the buffer. So a backward op adds to one `main_grad`, and returns a ticket for each further one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megafp4.ops.library import define

# By the address of the ticket, from one op of a graph to the next.
_waiting: dict[int, Callable[[Tensor], Any]] = {}


def ticket_for(add_to: Callable[[Tensor], Any], like: Tensor) -> Tensor:
    """Return the tensor with which `add_weight_gradient` calls `add_to(main_grad)`."""
    ticket = like.new_empty(1)
    _waiting[ticket.data_ptr()] = add_to
    return ticket


def _add_weight_gradient(ticket: Tensor, reads: list[Tensor], main_grad: Tensor) -> None:
    """`reads` are the backward op's arguments, which the waiting work may still use. So their memory is not reused."""
    _waiting.pop(ticket.data_ptr())(main_grad)


add_weight_gradient = define(
    "add_weight_gradient",
    "(Tensor ticket, Tensor[] reads, Tensor(a!) main_grad) -> ()",
    _add_weight_gradient,
    lambda *_: None,
)
