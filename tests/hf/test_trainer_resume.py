"""A converted model under `transformers.Trainer`."""

import sys

import pytest
import torch
import transformers
from commands import succeed
from tiny_models import tiny_model

import megafp4 as mf


def trained(folder, checkpoint=None):
    model = mf.convert(tiny_model("llama"), "fast")
    tokens = torch.randint(50, (8, 16), generator=torch.Generator().manual_seed(0))
    sizes = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **sizes)
    examples = [{"input_ids": each, "labels": each} for each in tokens]
    transformers.Trainer(model, arguments, train_dataset=examples).train(checkpoint)
    return model.state_dict()


def test_a_resumed_run_draws_the_noise_of_one_that_never_stopped(tmp_path):
    expected = trained(tmp_path / "straight")
    found = trained(tmp_path / "resumed", str(tmp_path / "straight/checkpoint-2"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


IMPORTED_LATE = """
import sys, megafp4 as mf, transformers
model = mf.nn.Linear(16, 16, recipe="fast")
assert "transformers.trainer" not in sys.modules
trainer = transformers.Trainer(model, transformers.TrainingArguments(sys.argv[1], use_cpu=True, report_to=[]))
print([type(each).__module__ for each in trainer.callback_handler.callbacks])
"""


@pytest.mark.slow
def test_a_trainer_that_is_imported_after_the_model_was_built_is_followed_too(tmp_path):
    assert "megafp4" in succeed(sys.executable, "-c", IMPORTED_LATE, str(tmp_path))
