"""Megatron-LM's own training loop, `megatron.training.pretrain`, in NVFP4. It needs Megatron-Core 0.21.

    torchrun --standalone --nproc-per-node 2 examples/megatron_lm.py --save checkpoints --load checkpoints

It takes Megatron-LM's flags, and trains a small model on this file's text. What megafp4 adds is marked `# megafp4`.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config

from megafp4.megatron import enable, gpt_block_spec, run_megatron_on_cpu

LENGTH = 32
FLAGS = f"""
    --num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4 --swiglu --disable-bias-linear
    --normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --seq-length {LENGTH} --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size 256
    --micro-batch-size 2 --global-batch-size 8 --train-iters 20 --lr 2e-3 --lr-decay-style constant
    --log-interval 1 --eval-interval 5 --eval-iters 1 --save-interval 10 --num-workers 0
    --transformer-impl local --no-rope-fusion --no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""
CPU_FLAGS = "--distributed-backend gloo --use-cpu-initialization"


def datasets(sizes: list[int], vp_stage: int | None = None) -> list[torch.Tensor]:
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    generator = torch.Generator().manual_seed(0)
    return [windows[torch.randint(len(windows), (size,), generator=generator)] for size in sizes]


datasets.is_distributed = True  # every rank reads its own batches


def loss_function(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    total, count = token_losses.float().sum(), token_losses.new_tensor(token_losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches: Any, model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
    tokens = next(batches).to(next(model.parameters()).device)
    return model(tokens[:, :-1].contiguous(), None, None, labels=tokens[:, 1:].contiguous()), loss_function


def add_flags(parser: Any) -> Any:
    parser.add_argument("--recipe", default="fast")
    return parser


def main() -> None:
    sys.argv[1:1] = FLAGS.split()
    if not torch.cuda.is_available():
        sys.argv[1:1] = CPU_FLAGS.split()
        run_megatron_on_cpu()  # megafp4: only without a GPU
    dataset_utils.compile_helpers = lambda: None  # a wheel has them compiled, and has no Makefile
    arguments = parse_and_validate_args(add_flags)
    config = pretrain_cfg_container_from_args(arguments)

    config.model.transformer_layer_spec = gpt_block_spec  # megafp4
    config.model.pre_wrap_hooks.append(functools.partial(enable, recipe=arguments.recipe))  # megafp4

    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
