"""What keeps a large run affordable: each rank draws, writes and waits for no more than it must."""

import math
import pickle
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import make_trainer, run

from megafp4.train.checkpoint.files import CheckpointFiles
from megafp4.train.checkpoint.pieces import as_boxes
from megafp4.train.runtime import chores


def test_boxes_cover_a_run_of_elements_exactly():
    draw = random.Random(0)
    for _ in range(300):
        shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
        whole = torch.arange(math.prod(shape))
        start, stop = sorted(draw.choices(range(len(whole) + 1), k=2))
        boxes = list(as_boxes(whole[start:stop], start, shape))
        assert sum(box.numel() for _, box in boxes) == stop - start and len(boxes) < 2 * len(shape)
        for corner, box in boxes:
            assert torch.equal(box, whole.view(shape)[tuple(map(slice, corner, map(sum, zip(corner, box.shape))))])  # noqa: B905


class CountDraws(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += result.numel() if torch.Tag.nondeterministic_seeded in operator.tags else 0
        return result


def count_draws(folder):
    wide = "model=tiny_dense model.num_layers=1 model.ffn_hidden_size=2048 model.vocab_size=4096 train.steps=1"
    shares, first_losses = [], []
    for name, layout in (("sharded", "parallel.tp=2"), ("whole", "parallel.dp=2"), ("sharded", "parallel.tp=2")):
        with CountDraws() as draws:
            trainer = make_trainer(folder / name, f"{wide} {layout} recipe=none validation.every=0")
        shares.append(draws.count / sum(weight.numel() for weight in trainer.gpt.parameters()))
        first_losses += [trainer.validate(0)] if draws.count else []
        run(trainer)
    return shares, first_losses


def test_a_rank_draws_its_own_shards_of_the_same_weights_and_nothing_when_it_resumes(tmp_path):
    for (sharded, whole, resumed), losses in run_ranks(2, count_draws, tmp_path):
        # The attention's matrices are smaller than a tile, and so are drawn whole.
        assert 0.99 < whole <= 1 < sharded < 1.05 and resumed == 0
        assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def save_both_ways(folder):
    for distributed in (True, False):
        settings = f"optimizer.distributed={distributed} model.num_experts=33 model.num_layers=1 train.steps=1"
        run(make_trainer(folder / str(distributed), f"{settings} recipe=none optimizer.max_grad_norm=0"))


def test_each_rank_writes_its_own_share_of_the_state_in_few_chunks(tmp_path):
    run_ranks(2, save_both_ways, tmp_path)
    shared, plain = (CheckpointFiles(tmp_path / name / "checkpoints/step_00000001") for name in ("True", "False"))
    assert shared.shapes == plain.shapes
    for key in shared.shapes:
        for index in shared.indices(key):
            torch.testing.assert_close(shared.read(key, index), plain.read(key, index), rtol=1e-6, atol=0)

    index = pickle.loads((shared.folder / ".metadata").read_bytes())
    state = [place for item, place in index.storage_data.items() if item.fqn.startswith("optimizer.")]
    first, second = (sum(each.length for each in state if each.relative_path == f"__{n}_0.distcp") for n in (0, 1))
    assert first == pytest.approx(second, rel=0.05)
    assert max(len(index.state_dict_metadata[key].chunks) for key in shared.shapes) < 10


def log_slowly(folder):
    class SlowSink:
        def write(self, row):
            time.sleep(3)

    trainer = make_trainer(folder, "parallel.tp=2 train.steps=2 validation.every=0")
    trainer.train_step(1)
    timeout = timedelta(seconds=2)
    chores.connect_hosts(timeout)
    dist.barrier()
    trainer.run([SlowSink()] * (dist.get_rank() == 0))

    # A rank that gives no sign of life is still found out.
    if dist.get_rank() == 1:
        time.sleep(3)
    else:
        with pytest.raises(RuntimeError, match="Timed out"), chores.unhurried():
            pass


def test_one_ranks_chores_do_not_time_the_others_out(tmp_path):
    run_ranks(2, log_slowly, tmp_path)
    assert (tmp_path / "checkpoints/step_00000002").exists()
