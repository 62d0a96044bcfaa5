"""From transformers' DeepSeek-V3 into the trainer, and out again."""

import dataclasses

import pytest
import torch
import transformers
from ranks import run_ranks
from tiny_models import TOKENS, decoded_weights, distance, logits, tiny_model
from trainers import make_trainer, run

import megafp4 as mf
from megafp4.export import main as export
from megafp4.hf.tokenizer import byte_tokenizer
from megafp4.train.command.loading import load_config
from megafp4.train.model.hugging_face import hf_config, model_settings

SHORT = "train.steps=2 validation.batches=1 stats.every=0 train.global_batch_size=2"
PLAIN = {"q_lora_rank": None, "rope_parameters": None, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "squares.txt"
    path.write_text("".join(f"{n} squared is {n * n}. " for n in range(200)))
    return f"{SHORT} data.path={path}"


def saved_model(folder, **changes):
    model = tiny_model("deepseek_v3", **changes)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def megatron_logits(trainer):
    trainer.gpt.eval()
    found = trainer.gpt(TOKENS.repeat(1, 2)[:, :32], None, None, runtime_gather_output=True)
    trainer.gpt.train()
    return found[:, : TOKENS.shape[1], : trainer.config.model.vocab_size].float()


def logits_before_and_after(runs):
    results = []
    for folder, overrides in runs:
        trainer = make_trainer(folder, overrides)
        before = megatron_logits(trainer)
        run(trainer)
        results.append((before, megatron_logits(trainer)))
    return results


@pytest.mark.parametrize(
    ("ranks", "layout", "changes"),
    [
        pytest.param(2, "parallel.tp=2", {"vocab_size": 259}, id="tp=2, 259 tokens"),
        pytest.param(1, "", PLAIN | {"tie_word_embeddings": True}, id="plain", marks=pytest.mark.slow),
        pytest.param(2, "parallel.ep=2", {}, id="ep=2", marks=pytest.mark.slow),
    ],
)
def test_logits_match_transformers_going_in_and_coming_out(ranks, layout, changes, short, tmp_path):
    original = saved_model(tmp_path / "in", **changes)
    overrides = f"{short} recipe=none optimizer.lr=3e-3 train.from_pretrained={tmp_path / 'in'} {layout}"
    ((before, after),) = run_ranks(ranks, logits_before_and_after, [(tmp_path / "run", overrides)])[0]
    assert distance(before, logits(original)) < 1e-5
    assert export([str(tmp_path / "run"), str(tmp_path / "out"), "--format=float"]) == 0
    trained, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert distance(after, logits(trained)) < 1e-5 and distance(after, before) > 0.1
    assert model_settings(str(tmp_path / "out")) | {"name": "in"} == model_settings(str(tmp_path / "in"))


def train_in_nvfp4(root, overrides):
    """Returns the logits with only the weights in NVFP4; and a held-out batch and its loss with the inputs too."""
    ((_, w4a16),) = logits_before_and_after([(root / "w4a16", f"{overrides} recipe.input=null")])
    trainer = make_trainer(root / "w4a4", overrides)
    run(trainer)
    return w4a16, trainer.validation_data.batch(0, 2), trainer.validate(3)


def test_nvfp4_exports_hold_the_forward_pass_and_one_scale_for_the_down_projections(short, tmp_path, capsys):
    base = f"{short} model=tiny_deepseek recipe=qat"
    ((w4a16, batch, w4a4_loss),) = run_ranks(1, train_in_nvfp4, tmp_path, base)
    for format in ("compressed-tensors", "modelopt"):
        assert export([str(tmp_path / "w4a16"), str(tmp_path / format), f"--format={format}", "--weights-only"]) == 0
        assert distance(logits(mf.hf.load(tmp_path / format)), w4a16) < 1e-5

    assert export([str(tmp_path / "w4a4"), str(tmp_path / "served")]) == 0
    # Static activation scales are not those that each batch had in training.
    served = logits(mf.hf.load(tmp_path / "served"), batch[:, :-1]).transpose(1, 2)
    assert torch.nn.functional.cross_entropy(served, batch[:, 1:]).item() == pytest.approx(w4a4_loss, rel=0.01)
    checkpoint = mf.hf.Checkpoint(tmp_path / "served")
    for layer in (0, 1):
        query, key = (f"model.layers.{layer}.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa"))
        assert checkpoint[f"{query}.weight"].tensor_scale == checkpoint[f"{key}.weight"].tensor_scale
        assert checkpoint.input_amax(query) == checkpoint.input_amax(key) > 0

    # Calibrating the run again changes no weight, and servers get this one as floats.
    assert export([str(tmp_path / "w4a4"), str(tmp_path / "again"), "--calibrate", "--calibration-tokens=64"]) == 0
    torch.testing.assert_close(decoded_weights(tmp_path / "again"), decoded_weights(tmp_path / "served"))
    assert not checkpoint.is_quantized("model.layers.0.self_attn.kv_b_proj")

    (tmp_path / "half.yaml").write_text("weight: {}\nexclude: ['*linear_q_down_proj']")
    assert export([str(tmp_path / "w4a4"), str(tmp_path / "refused"), f"--recipe={tmp_path / 'half.yaml'}"]) == 1
    assert "a server runs them as one matrix" in capsys.readouterr().err


def loaded_bias(folder, overrides):
    trainer = make_trainer(folder, overrides)
    bias = trainer.gpt.decoder.layers[1].mlp.router.expert_bias.clone()
    run(trainer)
    return bias


@pytest.mark.slow
def test_the_bias_keeps_float32_in_a_bfloat16_run(short, tmp_path):
    original = saved_model(tmp_path / "in").model.layers[1].mlp.gate.e_score_correction_bias
    overrides = f"{short} train.from_pretrained={tmp_path / 'in'} train.dtype=bfloat16 model.router_bias_rate=0"
    overrides += " optimizer.lr=3e-3"
    assert torch.equal(run_ranks(1, loaded_bias, tmp_path / "run", overrides)[0], original)
    assert export([str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    served = mf.hf.load(tmp_path / "out")
    assert torch.equal(served.model.layers[1].mlp.gate.e_score_correction_bias, original)
    assert logits(served).isfinite().all()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tiny_deepseek", {"router": "softmax"}, "DeepSeek-V3, which has experts and model.router=sigmoid"),
        ("tiny_deepseek", {"shared_expert_hidden_size": 96}, "1 or more times model.ffn_hidden_size"),
        ("tiny_deepseek", {"top_k": 4}, "ranks a group of experts by its two best"),
        ("tiny_moe", {"router": "sigmoid"}, "Qwen3-MoE, which has model.router=softmax"),
        ("tiny_moe", {"dense_layers": 1}, "Qwen3-MoE, which has model.dense_layers=0"),
    ],
)
def test_a_model_that_transformers_would_run_otherwise_is_not_exported(name, changes, message):
    with pytest.raises(ValueError, match=message):
        hf_config(dataclasses.replace(load_config([f"model={name}"]).model, **changes), "float32", 128)
