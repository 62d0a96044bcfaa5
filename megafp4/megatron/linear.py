"""Megatron's tensor-parallel linears with NVFP4 arithmetic. Parameters and checkpoint keys are the stock ones."""

from typing import Any

import torch
from megatron.core import tensor_parallel

from megafp4.nn import LinearCore, Plan
from megafp4.nn.core import CoreOwner


class RecipeLinear(CoreOwner):
    """A linear that computes through a `LinearCore`.

    Megatron does not tell a linear its name or its layer, so `apply_recipe` makes the core after the build.
    """

    plan: Plan
    core: LinearCore | None = None

    def multiply(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, m_splits: Any = None
    ) -> torch.Tensor:
        if self.core is None:
            raise RuntimeError("this layer has no recipe: call megafp4.megatron.apply_recipe(model, recipe) first")
        return self.core(x, weight, bias, m_splits)


def _refuse_unsupported(layer: Any) -> None:
    if layer.is_expert:
        raise ValueError("routed experts need megafp4's GroupedExperts, which NVFP4SpecProvider selects")
    if layer.config.defer_embedding_wgrad_compute and getattr(layer, "grad_output_buffer", None) is not None:
        raise ValueError("an NVFP4 linear cannot defer its weight gradient (defer_embedding_wgrad_compute)")


class ColumnParallelLinear(RecipeLinear, tensor_parallel.ColumnParallelLinear):
    """Output features are sharded. The core gathers the input and reduces its gradient."""

    def __init__(self, input_size: int, output_size: int, *, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, stride=stride, **kwargs)
        _refuse_unsupported(self)
        if self.disable_grad_reduce:
            raise ValueError("an NVFP4 linear always reduces its input gradient (disable_grad_reduce)")
        # Megatron builds a gated fc1 with stride 2: each rank holds its share of the gate, then of the up projection.
        self.plan = Plan(split="column", group=self.tp_group, sequence_parallel=self.sequence_parallel, segments=stride)

    def forward(
        self, input_: torch.Tensor, weight: torch.Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.weight if weight is None else weight
        output = self.multiply(input_, weight, None if self.skip_bias_add else self.bias)
        if self.gather_output if runtime_gather_output is None else runtime_gather_output:
            output = tensor_parallel.gather_from_tensor_model_parallel_region(output, group=self.tp_group)
        return output, self.bias if self.skip_bias_add else None


class RowParallelLinear(RecipeLinear, tensor_parallel.RowParallelLinear):
    """Input features are sharded. The core reduces the output and gathers its gradient."""

    def __init__(self, input_size: int, output_size: int, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, **kwargs)
        _refuse_unsupported(self)
        self.plan = Plan(split="row", group=self.tp_group, sequence_parallel=self.sequence_parallel)

    def forward(self, input_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not self.input_is_parallel:
            input_ = tensor_parallel.scatter_to_tensor_model_parallel_region(input_, group=self.tp_group)
        output = self.multiply(input_, self.weight)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        # Added here because Megatron itself sums this bias's gradient over sequence-parallel ranks.
        return output + self.bias, None
