#!/usr/bin/env python3
"""Estimates a whole training step on a B200, under recipe=fast and recipe=none, from a trace that needs no GPU."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for sass_report

from step_trace.trainer import Step, trace


def largest_items(step: Step, count: int) -> str:
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * 5)
    for launch, times in step.launches.items():
        figures = (
            launch.seconds * 1e3,
            1,
            (launch.bytes + launch.sent_bytes) / 1e9,
            launch.flops / 1e12,
            launch.instructions / 1e12,
        )
        totals[launch.name] = [total + times * each for total, each in zip(totals[launch.name], figures, strict=True)]
    lines = ["| Item | Share | ms | Launches | GB | TFLOP | 1e12 instructions |", "|---|" + "--:|" * 6]
    for name, figures in sorted(totals.items(), key=lambda item: -item[1][0])[:count]:
        share = figures[0] / 1e3 / step.device_seconds
        lines.append(
            f"| {name} | {share:.1%} | {' | '.join(f'{each:,.0f}' for each in figures[:4])} | {figures[4]:.1f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["preset=dense_8b"], help="of megafp4 train")
    parser.add_argument("--items", type=int, default=12, help="how many of the largest to list")
    arguments = parser.parse_intermixed_args()
    steps = {recipe: trace(*arguments.overrides, f"recipe={recipe}") for recipe in ("fast", "none")}
    print("ESTIMATES for one rank on a B200. Only the host's time is measured, and on this machine.")
    for recipe, step in steps.items():
        way = "as a CUDA graph" if step.is_replayed else "together"
        print(
            f"\nrecipe={recipe}: {sum(step.launches.values()):,.0f} launches, {step.device_seconds:.3f} s of the GPU, "
            f"{step.host_seconds:.3f} s of the host, {step.seconds:.3f} s {way}\n"
        )
        print(largest_items(step, arguments.items))
    fast, none = steps.values()
    print(
        f"\nfast is {none.device_seconds / fast.device_seconds:.2f} times as fast as none on the GPU alone, "
        f"and {none.seconds / fast.seconds:.2f} times as the trainer would run it from this host."
    )


if __name__ == "__main__":
    main()
