"""Distillation and calibration in the trainer, against transformers and one rank."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from chats import save_chat_model
from ranks import run_ranks
from tiny_models import tiny_model
from trainers import assert_same_run, branch_at_step_2, make_trainer, read_rows, train_each

from megafp4.report import read_runs
from megafp4.train.command.loading import load_config
from megafp4.train.model.pretrained import load_pretrained


def tuning(model, extra=""):
    return f"train.from_pretrained={model} train.global_batch_size=4 {extra}"


def first_step_of_another_student(folder, teacher, student, layouts):
    rows = []
    for layout in layouts:
        trainer = make_trainer(folder, tuning(teacher, f"recipe=none train.distillation=0.75 {layout}"))
        load_pretrained(trainer.chunks, trainer.config.model, str(student))
        rows.append(trainer.train_step(1))
    return rows, trainer.training_data.batch(0, 4)


def test_the_distillation_loss_and_its_gradient_are_transformers(tmp_path):
    teacher = save_chat_model(tmp_path / "teacher", vocab_size=259, num_hidden_layers=4)
    student = tiny_model("llama", vocab_size=259, num_hidden_layers=4, initializer_range=0.15)
    student.save_pretrained(tmp_path / "student")
    layouts = ["parallel.tp=2", "parallel.pp=2 parallel.virtual_stages=2", "parallel.cp=2 train.micro_batch_size=2"]
    (rows, tokens), _ = run_ranks(2, first_step_of_another_student, tmp_path, teacher, tmp_path / "student", layouts)

    taught = transformers.AutoModelForCausalLM.from_pretrained(teacher)(tokens[:, :-1]).logits.detach().flatten(0, 1)
    found = student(tokens[:, :-1]).logits.flatten(0, 1).log_softmax(-1)
    loss = 0.75 * F.kl_div(found, taught.softmax(-1), reduction="batchmean")
    loss += 0.25 * F.nll_loss(found, tokens[:, 1:].flatten())
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in student.parameters()])
    for row in rows:
        assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


@pytest.mark.parametrize("extra", ["", pytest.param("train.dtype=bfloat16 parallel.pp=2", marks=pytest.mark.slow)])
def test_a_distilled_moe_resumes_exactly_and_the_teacher_is_in_no_statistic(tmp_path, extra):
    model = save_chat_model(tmp_path / "model", "qwen3_moe")
    distilling = tuning(model, f"recipe=qat train.distillation=1 {extra}")
    runs = [(tmp_path / "whole", distilling), (tmp_path / "plain", tuning(model, f"recipe=qat {extra}"))]
    branch_at_step_2(tmp_path / "whole", tmp_path / "resumed")
    run_ranks(1 + bool(extra), train_each, [*runs, (tmp_path / "resumed", distilling)])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 0, first_step=3)

    rows, plain = read_rows(tmp_path / "whole"), read_rows(tmp_path / "plain")
    assert 0 < rows[0]["loss"] < 0.2 * plain[0]["loss"] and rows[0]["initial_val_loss"] == plain[0]["initial_val_loss"]
    assert ["initial_val_loss" in row for row in rows] == [True, False, False, False]
    assert read_runs([tmp_path / "whole"])[0].val_loss[0] == rows[0]["initial_val_loss"]
    counts = [sum(value for key, value in each[1].items() if key.endswith("/tokens")) for each in (rows, plain)]
    assert counts[0] == counts[1] > 0


def with_outliers(folder):
    """A few input channels of each linear are large, and their weights small, as in real models."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_chat_model(folder, "qwen3_moe"))
    with torch.no_grad():
        for layer in model.model.layers:
            layer.input_layernorm.weight[::16] *= 20
            for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
                linear.weight[:, ::16] /= 20
    model.save_pretrained(folder)
    return folder


def first_losses(root, model, settings):
    return [make_trainer(root / "run", tuning(model, each)).train_step(1)["loss"] for each in settings]


def test_calibration_keeps_the_function_and_brings_nvfp4_closer_to_it(tmp_path):
    common = "train.distillation=1 train.calibration_tokens=256 parallel.pp=2"
    settings = [f"{common} {each}" for each in ("recipe=none train.calibrate=true", "train.calibrate=true", "")]
    (exact, calibrated, plain), _ = run_ranks(2, first_losses, tmp_path, with_outliers(tmp_path / "model"), settings)
    assert abs(exact) < 1e-5 < calibrated < 0.6 * plain
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.calibrate=true", "train.calibrate needs a model to start from"),
        ("train.distillation=0.5", "train.distillation needs a model to start from"),
        ("train.distillation=2", "train.distillation must be from 0 to 1"),
    ],
)
def test_bad_settings_are_refused(override, message):
    with pytest.raises(ValueError, match=message):
        load_config([override])
