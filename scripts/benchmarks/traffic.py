"""Counts what a layer sends, what it saves for its backward pass and what it launches. The tests use it too."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megafp4.backends import get_backend


@dataclass
class Event:
    """A collective and the bytes that this rank puts in; or one of megafp4's kernels, with 0."""

    name: str
    bytes: int = 0


@dataclass
class Traffic:
    forward: list[Event] = field(default_factory=list)
    backward: list[Event] = field(default_factory=list)
    saved_bytes: int = 0

    def collectives(self, name: str = "") -> list[Event]:
        return [event for event in self.forward + self.backward if event.name.startswith(f"c10d.{name}")]


@contextlib.contextmanager
def _on_launch(note: Callable[[str], object]) -> Iterator[None]:
    """Calls `note` with the name of each kernel that the CPU tensors' backend launches."""
    backend: Any = get_backend(torch.device("cpu"))
    launch = getattr(backend, "_launch", None)  # the reference backend launches none
    backend._launch = lambda kernel, *args: (note(kernel), launch(kernel, *args))
    try:
        yield
    finally:
        del backend._launch


class _Recorder(TorchDispatchMode):
    def __init__(self, events: list[Event]) -> None:
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.strip("_")
        if op.namespace == "c10d":
            sent = args[0][0] if name == "allreduce" else args[1]
            sent = sent[0] if isinstance(sent, list) else sent
            kind = "amax" if name == "allreduce" and sent.dtype == torch.int32 else name.removesuffix("_base")
            self.events.append(Event(f"c10d.{kind}", sent.nbytes if isinstance(sent, torch.Tensor) else 0))
        return op(*args, **(kwargs or {}))


def observe(forward: Callable[[], torch.Tensor]) -> Traffic:
    """One forward and backward pass. Parameters do not count as saved, since they exist anyway."""
    traffic = Traffic()

    def count(tensor: torch.Tensor) -> torch.Tensor:
        traffic.saved_bytes += 0 if isinstance(tensor, torch.nn.Parameter) else tensor.nbytes
        return tensor

    with _Recorder(traffic.forward), _on_launch(lambda kernel: traffic.forward.append(Event(kernel))):  # noqa: SIM117
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            out = forward()
    with _Recorder(traffic.backward), _on_launch(lambda kernel: traffic.backward.append(Event(kernel))):
        out.backward(torch.randn_like(out))
    return traffic


class _TorchKernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and not op.is_view and "empty" not in name:
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def count_launches(run: Callable[[], object]) -> tuple[list[str], list[str]]:
    """The kernels that the CPU tensors' backend launches, and the PyTorch ops around them that compute or copy."""
    ours: list[str] = []
    with _on_launch(ours.append), _TorchKernels() as theirs:
        run()
    return ours, theirs.names
