"""Checkpoints under TransformerEngine's names. It cannot run here, so Megatron's own layers write them."""

import dataclasses

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron_adapter import small_gpt as gpt
from ranks import run_ranks

from megafp4.megatron import accept_either_norm_name
from megafp4.megatron.compat import InProcessSaveStrategy

# Where `get_gpt_layer_with_transformer_engine_spec` keeps the weight of each norm that it fuses into a linear.
QKV = {"input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight"}
MLP = {"pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"}
LATENT = {
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
}
MODELS = {
    "dense": ({}, [QKV | MLP] * 2),
    "MoE": (gpt.MOE, [QKV] * 2),
    "DeepSeek": (gpt.DEEPSEEK, [LATENT | MLP, LATENT]),
}
FP8_STATE = torch.arange(9, dtype=torch.uint8)


def build_stock(options):
    (stock,) = gpt.build_chunks(gpt.start(**options), gpt.ReferenceProvider(), seed=3)
    for number, (name, parameter) in enumerate(stock.named_parameters()):
        if "norm" in name:  # they all start as ones
            parameter.data.fill_(2 + number)
    return stock


def save(model, folder, fused_by_layer):
    for layer, fused in zip(model.decoder.layers, fused_by_layer, strict=True):
        layer.submodules_config = dataclasses.replace(layer.submodules_config, sharded_state_dict_keys_map=fused)
    entries = model.sharded_state_dict()
    for entry in nested_values(entries):
        if isinstance(entry, ShardedObject):
            entry.data = FP8_STATE
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(entries, str(folder), sharded_strategy=InProcessSaveStrategy())


def check_sharded_checkpoints(root):
    accept_either_norm_name()
    for name, (options, fused_by_layer) in MODELS.items():
        stock = build_stock(options)
        expected = gpt.whole_tensors([stock])
        save(stock, root / f"{name}-fused", fused_by_layer)
        save(stock, root / f"{name}-apart", [{}, {}])
        config = gpt.start(**options, tp=2)
        for kind in ("fused", "apart"):
            (ours,) = gpt.build_chunks(config)
            ours.load_state_dict(dist_checkpointing.load(ours.sharded_state_dict(), str(root / f"{name}-{kind}")))
            torch.testing.assert_close(gpt.whole_tensors([ours]), expected, rtol=0, atol=0)

    stored = dist_checkpointing.load_tensors_metadata(str(root / "MoE-fused"))
    assert "decoder.layers.pre_mlp_layernorm.weight" in stored


def test_sharded_checkpoints_load_with_either_name_for_a_norm(tmp_path):
    run_ranks(2, check_sharded_checkpoints, tmp_path)


def as_transformer_engines(stock, fused_by_layer):
    state = {}
    for key, value in stock.state_dict().items():
        for layer, fused in enumerate(fused_by_layer):
            for own, other in fused.items():
                key = key.replace(f"layers.{layer}.{own}", f"layers.{layer}.{other}")
        if ".local_experts." in key:
            prefix, _, rest = key.partition(".local_experts.")
            expert, linear, kind = rest.split(".")
            key = f"{prefix}.{linear}.{kind}{expert if kind == 'weight' else ''}"
        state[key] = FP8_STATE if key.endswith("_extra_state") and ".layers." in key else value
    return state | {"decoder.layers.0.self_attention.core_attention._extra_state": FP8_STATE}


def check_plain_state_dicts():
    for options, fused_by_layer in MODELS.values():
        stock = build_stock(options)
        (ours,) = gpt.build_chunks(stock.config)
        state = as_transformer_engines(stock, fused_by_layer)
        ours.load_state_dict(state)
        torch.testing.assert_close(gpt.whole_tensors([ours]), gpt.whole_tensors([stock]), rtol=0, atol=0)
    del state["decoder.layers.1.pre_mlp_layernorm.weight"]
    with pytest.raises(RuntimeError, match=r"Missing.*pre_mlp_layernorm"):
        ours.load_state_dict(state)


def test_plain_state_dicts_load_with_transformer_engines_names():
    run_ranks(1, check_plain_state_dicts)
