"""A converted model under `transformers.Trainer`."""

import torch
import transformers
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
