"""A vocabulary that tensor parallelism does not divide."""

import pytest
from ranks import run_ranks
from trainers import assert_same_run, branch_at_step_2, train_each

from megafp4.train.checkpoint.files import CheckpointFiles

ODD = "model=tiny_dense model.num_layers=2 model.vocab_size=259 recipe=none"


@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        (2, "", "parallel.tp=2"),
        pytest.param(4, "", "parallel.tp=2 optimizer.distributed=true", marks=pytest.mark.slow),
        pytest.param(4, "model.tie_embeddings=true", "parallel.tp=2 parallel.pp=2", marks=pytest.mark.slow),
        pytest.param(4, "model.tie_embeddings=true", "parallel.tp=4", marks=pytest.mark.slow),
    ],
)
def test_padding_changes_no_loss_and_checkpoints_move_both_ways(ranks, model, layout, tmp_path):
    one, padded = tmp_path / "one", tmp_path / "padded"
    branch_at_step_2(one, tmp_path / "to_padded")
    branch_at_step_2(padded, tmp_path / "to_one")
    run_ranks(1, train_each, [(one, f"{ODD} {model}")])
    run_ranks(ranks, train_each, [(folder, f"{ODD} {model} {layout}") for folder in (padded, tmp_path / "to_padded")])
    run_ranks(1, train_each, [(tmp_path / "to_one", f"{ODD} {model}")])
    assert_same_run(padded, one, 1e-4)
    for name in ("to_padded", "to_one"):
        assert_same_run(tmp_path / name, one, 1e-4, first_step=3)
    files = CheckpointFiles(tmp_path / "to_padded/checkpoints/step_00000004")
    for key in (key for key in files.shapes if "embedding" in key or "output_layer" in key):
        padding = files.read(key, ())[259:]
        assert len(padding) and not padding.any(), key
