"""Megatron's transformer layer, with what megafp4 adds to saving and loading it."""

from typing import Any

from megatron.core.tensor_parallel import CheckpointWithoutOutput
from megatron.core.transformer import TransformerLayer

from megafp4.megatron.checkpoint_keys import adopt_transformer_engine_names
from megafp4.megatron.progress import StepCount

# Every spec's checkpoints have this entry. A new one would keep other specs from loading ours, and ours theirs.
_PROGRESS_KEY = "self_attention.linear_proj._extra_state"


class CheckpointedLayer(TransformerLayer):
    """A `TransformerLayer` that saves how far training has come, and that loads TransformerEngine's state dicts too.

    Attributes:
        progress: Shared by a chunk's layers once `enable` is called. It is None in a loop that counts for itself.
    """

    progress: StepCount | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attention.linear_proj._register_state_dict_hook(self._save_progress)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, CheckpointWithoutOutput):
            value.fp8 = False  # before 0.21, its default means FP8, which needs TransformerEngine
        super().__setattr__(name, value)

    def _save_progress(self, linear: Any, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
        if self.progress is not None:
            state_dict[f"{prefix}_extra_state"] = self.progress.to_extra_state()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        adopt_transformer_engine_names(self, state_dict, prefix)
        if (loaded := StepCount.from_extra_state(state_dict.get(prefix + _PROGRESS_KEY))) is not None:
            self.progress = self.progress or loaded
            self.progress.move_to(loaded.steps, loaded.microbatches)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
