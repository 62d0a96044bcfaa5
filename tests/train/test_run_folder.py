"""A run folder that is not as the trainer left it, and what a run records for watching."""

import gzip
import json
import os
import shutil

import pytest
import torch
import transformers
from megatron.core.transformer.moe import moe_utils
from ranks import run_ranks
from torch.utils.flop_counter import FlopCounterMode
from trainers import make_trainer, read_rows, run

from megafp4.train.checkpoint.manifest import list_checkpoints
from megafp4.train.command.loading import load_config
from megafp4.train.logs import run_folder
from megafp4.train.logs.sinks import open_sinks
from megafp4.train.logs.speed import peak_tflops
from megafp4.train.model.hugging_face import hf_config


@pytest.fixture(scope="module")
def config():
    return load_config(["wandb.mode=disabled", "recipe=none"])


def log_around(folder, config, meddle):
    with run_folder.claim(folder, config) as lock, open_sinks(folder, config, 0, lock) as (metrics, _):
        for step in (1, 2):
            metrics.write({"step": step})
        meddle()
        metrics.write({"step": 3})
        with pytest.raises(ValueError, match="in use by another job"), run_folder.claim(folder, config):
            pass
    return [row["step"] for row in read_rows(folder)]


@pytest.mark.parametrize("fate", ["removed", "moved", "only the metrics removed"])
def test_a_folder_that_goes_missing_is_reported_and_no_row_is_lost(tmp_path, config, capsys, fate):
    folder = tmp_path / "run"
    meddle = {"removed": lambda: shutil.rmtree(folder), "moved": lambda: folder.rename(tmp_path / "elsewhere")}
    assert log_around(folder, config, meddle.get(fate, lambda: (folder / "metrics.jsonl").unlink())) == [1, 2, 3]
    assert "was removed, moved or replaced" in capsys.readouterr().out
    assert run_folder.settings_of_run(folder)["recipe"]["name"] == "none"


def test_metrics_that_are_cut_short_are_reported_and_stay_readable(tmp_path, config, capsys):
    assert log_around(tmp_path, config, lambda: os.truncate(tmp_path / "metrics.jsonl", 15)) == [1, 3]
    with open_sinks(tmp_path, config, resumed_step=5):
        output = capsys.readouterr().out
    assert "was cut short" in output and "lacks rows before step 6" in output


def test_a_job_whose_folder_another_has_taken_stops_and_leaves_it_alone(tmp_path, config):
    folder = tmp_path / "run"
    with run_folder.claim(folder, config) as lock, open_sinks(folder, config, 0, lock) as (metrics, _):
        shutil.rmtree(folder)
        with run_folder.claim(folder, config), pytest.raises(ValueError, match="in use by another job"):
            metrics.write({"step": 1})
        assert os.listdir(folder) == [".lock"]


@pytest.mark.parametrize("left", ["", "\0" * 99, "model:\n  name: tiny_m", "model: {"], ids=repr)
def test_files_that_a_power_cut_has_left_empty_or_short_are_written_again(tmp_path, config, left):
    log_around(tmp_path, config, lambda: None)
    (tmp_path / "config.yaml").write_text(left)
    (tmp_path / "wandb_run_id").write_text("")
    with run_folder.claim(tmp_path, config), open_sinks(tmp_path, config, resumed_step=3):
        assert (
            run_folder.settings_of_run(tmp_path)["recipe"]["name"] == "none" and (tmp_path / "wandb_run_id").read_text()
        )
    assert len(read_rows(tmp_path)) == 3 and (tmp_path / "config.yaml.damaged").read_text() == left


def test_a_run_that_starts_over_with_another_seed_is_another_run_in_wandb(tmp_path):
    ids = []
    for seed in (0, 0, 1):
        log_around(tmp_path, load_config(["wandb.mode=disabled", f"train.seed={seed}"]), lambda: None)
        ids.append((tmp_path / "wandb_run_id").read_text())
    assert ids[0] == ids[1] != ids[2]


def test_a_link_to_nowhere_is_refused_before_training(tmp_path, config):
    (tmp_path / "checkpoints").symlink_to("/purged/scratch")
    with pytest.raises(ValueError, match="checkpoints is a link to /purged"), run_folder.claim(tmp_path, config):
        pass


def train_in_odd_ways(root):
    with pytest.raises(FloatingPointError, match="not finite for 2 steps in a row"):
        run(make_trainer(root / "never_finite", "train.steps=2 model.init_std=1e30"))
    run(make_trainer(root / "first", "train.steps=2 run.profile_steps=[2]"))
    (root / "branch/checkpoints").mkdir(parents=True)
    (root / "branch/checkpoints/step_00000002").symlink_to(root / "first/checkpoints/step_00000002")
    run(make_trainer(root / "branch", "checkpoint.keep=1"))

    trainer = make_trainer(root / "counted", "recipe=none train.micro_batch_size=4 train.recompute=none")
    row = trainer.train_step(1)
    (logged,) = moe_utils.get_moe_layer_wise_logging_tracker().values()
    return row, trainer.config.model, logged["values"].mean().item() / 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    return root, *run_ranks(1, train_in_odd_ways, root)[0]


def test_nothing_is_saved_before_an_update_and_a_linked_checkpoint_is_only_unlinked(trained):
    names = {each: list_checkpoints(trained[0] / each / "checkpoints") for each in ("never_finite", "first", "branch")}
    assert [[path.name[-1] for path in paths] for paths in names.values()] == [[], ["2"], ["4"]]
    assert (names["first"][0] / "megafp4.json").exists()


def test_the_chosen_step_has_a_trace(trained):
    (trace,) = (trained[0] / "first/traces").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert trace.name == "step_00000002_rank_0.json.gz" and "Optimizer.step#AdamW.step" in names


def test_a_rows_figures_agree_with_pytorchs_count_and_megatrons_log(trained):
    root, row, model, balancing_loss = trained
    settings = transformers.AutoConfig.for_model(**hf_config(model, "float32", 32))
    same_model = transformers.AutoModelForCausalLM.from_config(settings, experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        same_model(torch.randint(256, (8, 32))).logits.sum().backward()
    counted_flops = counter.get_total_flops()
    assert row["balancing_loss"] == pytest.approx(balancing_loss, rel=1e-5)
    assert row["tflops_per_rank"] * row["step_seconds"] * 1e12 == pytest.approx(counted_flops, rel=0.05)
    assert 0.1 < row["peak_memory_gib"] < 8 and "mfu" not in row
    assert [each["tokens_seen"] for each in read_rows(root / "branch")] == [3 * 256, 4 * 256]


def test_only_a_known_whole_gpu_has_a_peak():
    names = ["H100 80GB HBM3", "H100 PCIe", "GB200", "B200", "A100-SXM4-80GB MIG 1g.10gb", "GeForce RTX 3090"]
    assert [peak_tflops(f"NVIDIA {name}") for name in names] == [989, 756, 2500, 2250, None, None]
