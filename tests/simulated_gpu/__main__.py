"""One rank of the trainer on the simulated GPU. Start several with torchrun."""

import argparse
import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import simulated_gpu


def _take_waits() -> dict[str, int]:
    from simulated_gpu import syncs

    waits = {f"{function}: {reason}": count for (function, reason), count in sorted(syncs.counts.items())}
    syncs.counts.clear()
    return waits


def _record_steps(steps: list[dict[str, Any]]) -> None:
    """Add what the host does as it launches each step, and where it has waited since the step before."""
    from torch._dynamo.utils import counters

    from megafp4.train.loop import Trainer
    from simulated_gpu import kernels

    train_step = Trainer.train_step

    def recording(trainer: Trainer, step: int) -> Any:
        record = {"step": step, "runs": 1 + sum(each["step"] == step for each in steps), "syncs_before": _take_waits()}
        kernels.launches.clear()
        graphs = counters["stats"]["unique_graphs"]
        row = train_step(trainer, step)
        record |= {"syncs": _take_waits(), "launches": dict(kernels.launches)}
        steps.append(record | {"graphs": counters["stats"]["unique_graphs"] - graphs})
        return row

    Trainer.train_step = recording


def _spoil_step(spoiled: int) -> None:
    from megafp4.train import loop

    set_learning_rate = loop.set_learning_rate

    def spoiling(scheduler: Any, step: int) -> float:
        """It runs between the backward pass and the update."""
        if step == spoiled:
            parameter = next(iter(scheduler.optimizer.chained_optimizers[0].float16_groups[0]))
            parameter.main_grad.fill_(float("nan"))
        return set_learning_rate(scheduler, step)

    loop.set_learning_rate = spoiling


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m simulated_gpu", description=__doc__)
    parser.add_argument("--sm", type=int, default=90, help="the compute capability, as in 100")
    parser.add_argument("--report", type=Path, metavar="FOLDER", help="write each step's waits to rank_<rank>.json")
    parser.add_argument("--spoil-step", type=int, metavar="STEP", help="put a NaN into this step's gradient")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()

    # Both need a real GPU, and Megatron would take them if they are installed.
    sys.modules.update(apex=None, transformer_engine=None)
    gc.disable()  # for the imports, as the trainer does
    simulated_gpu.install(arguments.sm)
    from megafp4.train.command import rank
    from simulated_gpu import disguise

    rank.prepare_megatron()
    disguise.share_generator_with_megatron()
    steps: list[dict[str, Any]] = []
    _record_steps(steps)
    if arguments.spoil_step:
        _spoil_step(arguments.spoil_step)
    gc.freeze()
    gc.enable()
    status = rank.main(arguments.overrides)
    if arguments.report:
        arguments.report.mkdir(parents=True, exist_ok=True)
        (arguments.report / f"rank_{os.environ.get('RANK', 0)}.json").write_text(json.dumps(steps, indent=1))
    return status


if __name__ == "__main__":
    sys.exit(main())
