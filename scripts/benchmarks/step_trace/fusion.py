"""Inductor's own graph passes, fusions for a GPU and calling code, with a note in the place of each kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from step_trace.operators import SMALL
from step_trace.timeline import Launch, timeline

# What Triton's launcher takes of the host's time, beside the driver.
LAUNCHER_SECONDS = 5e-6


def fused_kernel(name: str, size: int, *integers: torch.Tensor) -> None:
    with timeline.paused(-LAUNCHER_SECONDS), torch._C._DisableTorchDispatch():
        timeline.add(Launch(name, size))
        for each in integers:  # they may serve as indices
            if each.numel() <= SMALL:
                each.zero_()


class NotingScheduling(SIMDScheduling):
    get_backend_features = TritonScheduling.get_backend_features

    def codegen_node(self, node: Any) -> None:
        parts, integers = node.get_nodes(), []
        names = {part.get_name() for part in parts}
        for buffer in (buffer for part in parts for buffer in part.get_outputs()):
            is_alias = buffer.get_mutations() or buffer.get_aliases()
            if not is_alias and self.scheduler.can_buffer_be_removed_through_fusion(buffer.get_name(), names):
                V.graph.removed_buffers.add(buffer.get_name())
            elif not is_alias and not buffer.node.get_dtype().is_floating_point:
                integers.append(buffer.get_name())
        for part in parts:
            part.mark_run()
        name = "compiled reduction" if node.is_reduction() else "compiled pointwise"
        arguments = ", ".join([repr(name), str(node.get_read_write_buffers_sizes()), *integers])
        V.graph.wrapper_code.add_import_once("from step_trace.fusion import fused_kernel")
        V.graph.wrapper_code.writeline(f"fused_kernel({arguments})")
        self.free_buffers_in_scheduler()

    codegen_combo_kernel = codegen_node


@contextlib.contextmanager
def fusing_as_for_a_gpu() -> Iterator[None]:
    common.init_backend_registration()
    settings = {
        "cpu_backend": "triton",
        "fx_graph_cache": False,
        "compile_threads": 1,
        "inplace_buffers": False,
        "force_pointwise_cat": True,
        "triton.mix_order_reduction": False,
    }
    with (
        config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(common.device_codegens["cpu"], "scheduling", NotingScheduling),
    ):
        yield
