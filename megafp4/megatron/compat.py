"""Everything that depends on Megatron-Core's version or on its private names."""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as torch_checkpoint
from megatron.core.dist_checkpointing.strategies import torch as torch_strategy
from megatron.core.transformer.moe import moe_utils


def mend_router_without_transformer_engine() -> None:
    """In 0.16.1 the router reads a name that is defined only where TransformerEngine is installed."""
    vars(moe_utils).setdefault("te_general_gemm", None)


def experts_for_spec(experts_class: type) -> Any:
    """What a spec provider's `grouped_mlp_modules` returns for an experts class that has no submodule specs."""
    return experts_class, None


class InProcessSaveStrategy(torch_strategy.TorchDistSaveShardedStrategy):
    """Writes Megatron's `torch_dist` format from the calling process.

    The stock strategy forks writers and spawns a queue server even for a blocking save. Those outlive a killed job.
    """

    def __init__(self) -> None:
        super().__init__("torch_dist", 1)

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        by_key, _, _ = torch_strategy._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        torch_checkpoint.save(
            torch_strategy.mcore_to_pyt_state_dict(by_key, False),
            storage_writer=torch_checkpoint.FileSystemWriter(checkpoint_dir, sync_files=True),
            planner=torch_strategy.MCoreSavePlanner(flatten_state_dict=False),
        )
