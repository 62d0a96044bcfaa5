"""One rank of the trainer on the simulated GPU. Start several with torchrun."""

import argparse
import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import simulated_gpu


def _record_steps(steps: list[dict[str, Any]]) -> None:
    """Add each step's waits and launches, up to the start of the next step: so all but the last step's."""
    from megafp4.train.loop import Trainer
    from simulated_gpu import kernels, syncs

    train_step = Trainer.train_step

    def recording(trainer: Trainer, step: int) -> dict[str, Any]:
        waits = {f"{function}: {reason}": count for (function, reason), count in sorted(syncs.counts.items())}
        steps.append({"step": step - 1, "syncs": waits, "launches": dict(kernels.launches)})
        syncs.counts.clear()
        kernels.launches.clear()
        return train_step(trainer, step)

    Trainer.train_step = recording


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m simulated_gpu", description=__doc__)
    parser.add_argument("--sm", type=int, default=90, help="the compute capability, as in 100")
    parser.add_argument("--report", type=Path, metavar="FOLDER", help="write each step's waits to rank_<rank>.json")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()

    # Both need a real GPU, and Megatron would take them if they are installed.
    sys.modules.update(apex=None, transformer_engine=None)
    gc.disable()  # for the imports, as the trainer does
    simulated_gpu.install(arguments.sm)
    from megafp4.train import cli
    from simulated_gpu import disguise

    cli.prepare_megatron()
    disguise.share_generator_with_megatron()
    steps: list[dict[str, Any]] = []
    _record_steps(steps)
    gc.freeze()
    gc.enable()
    status = cli.main(arguments.overrides)
    if arguments.report:
        arguments.report.mkdir(parents=True, exist_ok=True)
        (arguments.report / f"rank_{os.environ.get('RANK', 0)}.json").write_text(json.dumps(steps[1:], indent=1))
    return status


if __name__ == "__main__":
    sys.exit(main())
