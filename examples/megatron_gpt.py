"""A plain Megatron-Core training script that adopts megafp4's linears, and keeps its own attention and norms.

    torchrun --standalone --nproc-per-node 2 examples/megatron_gpt.py

All ranks are tensor-parallel. What megafp4 adds is marked `# megafp4`.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention

from megafp4.megatron import NVFP4SpecProvider, enable, gpt_block_spec, run_megatron_on_cpu

SEQUENCES, LENGTH = 8, 32


class MyNorm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps)


class MyProvider(NVFP4SpecProvider):  # megafp4: the linears are inherited
    def core_attention(self) -> type:
        return DotProductAttention

    def layer_norm(self, *args: Any, **kwargs: Any) -> type:
        return MyNorm


def start_ranks() -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        run_megatron_on_cpu()  # megafp4: only without a GPU
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return device


def build_model(device: torch.device) -> GPTModel:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=256,
        num_attention_heads=4,
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=device.type == "cpu",
    )
    spec = gpt_block_spec(config, MyProvider())  # megafp4
    return GPTModel(config, spec, vocab_size=256, max_sequence_length=LENGTH, position_embedding_type="rope").to(device)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on this file's text.")
    parser.add_argument("--recipe", default="fast")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    device = start_ranks()
    model = enable(build_model(device), arguments.recipe)  # megafp4
    layer = model.decoder.layers[0]
    kept = f"{type(layer.self_attention.core_attention).__name__} and {type(layer.input_layernorm).__name__}"
    say(f"NVFP4 linears, with {kept}")

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    generator = torch.Generator().manual_seed(0)
    for step in range(1, arguments.steps + 1):
        tokens = windows[torch.randint(len(windows), (SEQUENCES,), generator=generator)].to(device)
        loss = model(tokens[:, :-1].contiguous(), None, None, labels=tokens[:, 1:].contiguous()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        say(f"step {step}  loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
