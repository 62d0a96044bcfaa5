"""Exports run in llama.cpp, which shares no code with us. docs/export.md says how to install it."""

import llama_cpp_check as check
import pytest
import safetensors.torch
import torch
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import megafp4 as mf

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = check.TEXT, 256, 2


@pytest.fixture(scope="module")
def tokenizer():
    try:
        check.find_llama_cpp()
    except FileNotFoundError as error:
        pytest.skip(f"llama.cpp is not installed: {error}")
    return AutoTokenizer.from_pretrained(MODEL)


def assert_agrees(export):
    ours, theirs = check.our_perplexity(export, *JOB), check.their_perplexity(export, *JOB)
    print(f"{export.name}: llama.cpp {theirs:.3f}, mf.hf.load {ours:.3f}")
    assert theirs == pytest.approx(ours, rel=check.TOLERANCE)
    return theirs


def test_llama_cpp_runs_a_calibrated_dense_model(tokenizer, tmp_path):
    recipe = mf.load_recipe("qat", ["exclude_last_fraction=0"])
    model = mf.convert(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), recipe)
    mf.calibrate(model, [tokenizer(check.TEXT, return_tensors="pt").input_ids[:, -256:]])
    assert assert_agrees(mf.hf.export(model, tmp_path / "dense")) < 30


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_llama_cpp_runs_a_calibrated_moe_model(format, tokenizer, tmp_path):
    # llama.cpp needs input widths that are multiples of 64, and a tokenizer that it knows.
    sizes = {"vocab_size": len(tokenizer), "moe_intermediate_size": 64, "norm_topk_prob": True}
    model, rows = tiny_model("qwen3_moe", **sizes), tokenizer(check.TEXT, return_tensors="pt").input_ids[0, :512]
    rows = rows.view(2, 1, 256)
    # A model that knows nothing has the same perplexity whatever its experts compute.
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for row in [*rows] * 10:
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    mf.calibrate(mf.convert(model, "qat"), rows)
    export = mf.hf.export(model, tmp_path / format, format, tokenizer=tokenizer)
    theirs = assert_agrees(export)

    # The check would notice a wrong scale in the experts of one layer.
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(export / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if "layers.1.mlp.experts" in name and name.endswith(("up_proj.weight_global_scale", "up_proj.weight_scale_2")):
            tensor *= 2
    safetensors.torch.save_file(tensors, export / "model.safetensors")
    with pytest.warns(UserWarning, match="different tensor scales"):
        assert theirs != pytest.approx(check.our_perplexity(export, *JOB), rel=3 * check.TOLERANCE)
