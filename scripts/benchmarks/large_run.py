"""Saving, resuming and the report, at their usual size and at ten times that; and each rank's memory as it saves."""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megafp4.recipe import recipe_from_dict
from megafp4.report import read_runs, render
from megafp4.stats.measure import STATISTICS
from megafp4.train.command.loading import load_config
from megafp4.train.command.rank import prepare_megatron
from megafp4.train.config.layout import plan_layout
from megafp4.train.logs.sinks import open_sinks
from megafp4.train.plan.sizes import count_parameters, linears

SMALL = "model.num_layers=2 data.sequence_length=32 train.global_batch_size=4 stats.every=0"
STATISTICS_EVERY = 10


def wide_row(step: int) -> dict[str, Any]:
    """A row with the keys that `moe_30b_a3b` logs by default, and random values."""
    config, draw = load_config(["model=moe_30b_a3b"]), random.Random(step)
    recipe, model, row = recipe_from_dict(config.recipe), config.model, {"step": step, "loss": 2.0}
    for layer in range(model.num_layers):
        tokens = [float(draw.randrange(9000)) for _ in range(model.num_experts)]
        for linear in linears(model, layer):
            name = f"decoder.layers.{layer}.{linear.path}"
            tensors = ("activation", "weight", "gradient") * recipe.for_layer(name, layer, model.num_layers).enabled
            row |= {f"stats/{name}/{tensor}/{each}": draw.random() for tensor in tensors for each in STATISTICS}
            for expert in range(linear.experts):
                row[f"stats/{name}/expert{expert}/tokens"] = tokens[expert]
                row[f"stats/{name}/expert{expert}/zero_weight_gradients%"] = draw.random()
    return row


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - started


@contextlib.contextmanager
def trainers(folder: Path, overrides: str) -> Iterator[Callable[[], Any]]:
    """Give a function that builds the trainer, within the default process group."""
    from megatron.core import parallel_state

    from megafp4.train.loop import Trainer
    from megafp4.train.runtime.process_groups import start_model_parallel

    config, cpu = load_config([*SMALL.split(), *overrides.split(), f"run.dir={folder}"]), torch.device("cpu")
    layout = plan_layout(config, dist.get_world_size(), nvfp4=True)
    start_model_parallel(layout, cpu, 0, timedelta(minutes=10))
    with contextlib.redirect_stdout(io.StringIO()):
        yield lambda: Trainer(config, recipe_from_dict(config.recipe), layout, cpu)
    parallel_state.destroy_model_parallel()


def save(trainer: Any) -> None:
    from megafp4.train.checkpoint.saving import save_checkpoint

    save_checkpoint(trainer.checkpoints, trainer.chunks, trainer.optimizer, trainer.progress, trainer.config)


def checkpoints(root: Path) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("| Experts a layer | Their width | Checkpoint | Save | Start and resume |\n|--:|--:|--:|--:|--:|")
    for number, (experts, width) in enumerate([(4, 32), (100, 32), (1000, 32), (100, 320)]):
        with trainers(root / str(number), f"model.num_experts={experts} model.ffn_hidden_size={width}") as build:
            trainer = build()
            trainer.train_step(1)
            saving, resuming = seconds(lambda: save(trainer)), seconds(lambda: build().resume())  # noqa: B023
        megabytes = sum(path.stat().st_size for path in trainer.checkpoints.rglob("*")) / 1e6
        if number:  # the first has paid for the imports
            print(f"| {experts:,} | {width} | {megabytes:.0f} MB | {saving:.2f} s | {resuming:.2f} s |", flush=True)
    dist.destroy_process_group()


def logs(root: Path) -> None:
    print("| Steps | metrics.jsonl | Reopening it and offline wandb | The report |\n|--:|--:|--:|--:|")
    config, wide = load_config(["wandb.mode=offline"]), wide_row(0)
    after_step = json.dumps(wide).partition(",")[2]
    for steps in (2000, 20_000):
        (folder := root / f"logs{steps}").mkdir()
        with open_sinks(folder, config, 0) as (metrics, wandb), metrics.path.open("a") as file:
            # wandb gets the statistics of the last rows only. It would take minutes to fill.
            for step in range(1, steps + 1):
                is_wide = step % STATISTICS_EVERY == 0
                file.write(f'{{"step": {step},{after_step}\n' if is_wide else f'{{"step": {step}, "loss": 2.0}}\n')
                wandb.write((wide if is_wide and step > steps - 200 else {"loss": 2.0}) | {"step": step})
        with contextlib.ExitStack() as stack:
            reopening = seconds(lambda: stack.enter_context(open_sinks(folder, config, steps - 100)))  # noqa: B023
        reporting = seconds(lambda: render(read_runs([folder])))
        print(f"| {steps:,} | {metrics.path.stat().st_size / 1e9:.1f} GB | {reopening:.1f} s | {reporting:.0f} s |")
        metrics.path.unlink()


def _status_in_bytes(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


def _save_as_rank(rank: int, root: Path) -> None:
    prepare_megatron()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=4)
    overrides = "model.num_layers=8 model.hidden_size=256 model.ffn_hidden_size=256 model.num_experts=32"
    with trainers(root / "four", f"{overrides} optimizer.distributed=true") as build:
        trainer = build()
        trainer.train_step(1)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = _status_in_bytes("VmRSS")
        save(trainer)
        peak = _status_in_bytes("VmHWM")
    (written,) = trainer.checkpoints.glob(f"*/__{rank}_0.distcp")
    time.sleep(rank / 10)
    if rank == 0:
        print(f"Adam's whole state is {8 * count_parameters(trainer.config.model) / 1e6:.0f} MB.\n")
        print("| Rank | Writes | Resident before saving | Peak while saving |\n|--:|--:|--:|--:|")
    print(
        f"| {rank} | {written.stat().st_size / 1e6:.0f} MB | {before / 1e6:.0f} MB | {peak / 1e6:.0f} MB |", flush=True
    )
    dist.barrier()


def memory(root: Path) -> None:
    ranks = [multiprocessing.get_context("spawn").Process(target=_save_as_rank, args=(n, root)) for n in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise SystemExit("a rank failed")


def main() -> None:
    parts = {"checkpoints": checkpoints, "memory": memory, "logs": logs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="logs needs 5 GB in the temporary folder")
    only = parser.parse_args().only
    prepare_megatron()
    torch.set_num_threads(1)
    for part in [parts[only]] if only else parts.values():
        with tempfile.TemporaryDirectory() as root:
            part(Path(root))
        print()


if __name__ == "__main__":
    main()
