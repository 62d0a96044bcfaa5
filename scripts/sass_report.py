#!/usr/bin/env python3
"""The instructions that the quantizers of each recipe issue, read from the built binary, as a Markdown table."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from megafp4.train.plan import b200

# A thread of the square kernels takes 8 steps of one block in each layout. One of narrow_quads takes 32 blocks of one.
SQUARE_STEPS, SQUARE_ELEMENTS, NARROWED_ELEMENTS = 8, 128, 512
SQUARE_THREADS = 128
# For each element of the input: 2 read, and for both layouts their codes and two bytes of scale to a block.
BYTES_MOVED = {"amax": 2, "encode": 2 + 2 * (8 + 2) / 16, "narrow": 2 * (2 + 2) / 16}
NAMES = {
    f"{kernel}<(DType){index}>": f"{kernel} {dtype}"
    for kernel in ("gemm_few_rows_tiles", "decode_blocks")
    for index, dtype in enumerate(("float32", "bfloat16", "float16"))
}


def _measured_first(forward: str, weight: str, gradient: str) -> dict[str, list[str]]:
    return {
        "input": ["amax_squares<true>", f"encode_squares<{forward}, Rotated<{forward}>>"],
        "gradient": ["amax_squares<true>", f"encode_squares<{gradient}, Rotated<{gradient}>>"],
        "weight": ["amax_squares<false>", f"encode_squares<{weight}, {weight}>"],
    }


# What a layer's step launches to quantize each of its tensors in both layouts.
LAUNCHES = {
    "fast": {
        "input": ["encode_squares<WideSearch, Rotated<WideMax>>", "narrow_quads<true, false>"],
        "gradient": ["encode_squares<WideUnbiased, Rotated<WideUnbiased>>", "narrow_quads<true, true>"],
        "weight": ["encode_squares<WideSearch, WideSearch>", "narrow_quads<true, false>"],
    },
    "nvidia": _measured_first("Max", "Tiled", "Stochastic"),
    "4over6": _measured_first("FourOverSix", "FourOverSix", "FourOverSixUnbiased"),
    "search": _measured_first("Search", "Search", "SearchUnbiased"),
}


class Instruction(NamedTuple):
    """`target` is the index of the instruction that it may jump to."""

    opcode: str
    conditional: bool
    target: int | None


class Kernel(NamedTuple):
    architecture: str
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    code: list[Instruction]

    @property
    def sequence(self) -> list[str]:
        return [instruction.opcode for instruction in self.code]

    def loops(self) -> list[range]:
        return [
            range(target, index + 1)
            for index, (opcode, conditional, target) in enumerate(self.code)
            if opcode.startswith("BRA") and conditional and target is not None and target <= index
        ]

    def step_loops(self) -> list[range]:
        """The loops in which a square kernel reads its blocks from shared memory."""
        reads = {index for index, opcode in enumerate(self.sequence) if opcode.startswith(("LDS.128", "LDSM"))}
        return [loop for loop in self.loops() if not reads.isdisjoint(loop)]

    def fill_loops(self) -> list[tuple[int, range]]:
        """The loops in which a thread computes its 16 pieces of a square, each with its number of trips."""
        stores = [(self.sequence[loop.start : loop.stop].count("STS.128"), loop) for loop in self.loops()]
        return [(SQUARE_ELEMENTS // 8 // count, loop) for count, loop in stores if count]

    @property
    def per_element(self) -> float | None:
        """What a thread issues on a whole tile, for each element of the input, if it takes both sides of every branch.

        The other loops serve the tensor's edges and tiny scales, and the subroutines divisions out of range.
        """
        narrows = self.name.startswith("narrow_quads")
        if not narrows and "_squares<" not in self.name:
            return None
        calls = [target for opcode, _, target in self.code if opcode.startswith("CALL") and target is not None]
        times = [int(opcode != "NOP") for opcode, _, _ in self.code[: min(calls, default=None)]]
        trips = [(0, loop) for loop in self.loops()] + [(SQUARE_STEPS, loop) for loop in self.step_loops()]
        for count, loop in trips + self.fill_loops():
            if loop.stop <= len(times):
                times[loop.start : loop.stop] = [count] * len(loop)
        return sum(times) * 2 / NARROWED_ELEMENTS if narrows else sum(times) / SQUARE_ELEMENTS


def run(tool: str, *arguments: str | Path, cwd: str | None = None) -> str:
    """Runs cuobjdump or nvdisasm, from its wheel or else from PATH."""
    try:
        path = next(file.locate() for file in importlib.metadata.files(f"nvidia-cuda-{tool}") if file.name == tool)
    except importlib.metadata.PackageNotFoundError:
        path = shutil.which(tool) or sys.exit(f"{tool} is missing: pip install nvidia-cuda-{tool}")
    result = subprocess.run([path, *arguments], capture_output=True, text=True, cwd=cwd)
    if result.returncode:
        sys.exit(f"{tool} failed: {result.stderr}")
    return result.stdout


def built_binary() -> Path:
    try:
        return Path(importlib.import_module("megafp4.backends._cuda").__file__)
    except ModuleNotFoundError:
        sys.exit("megafp4 was built without CUDA kernels: put nvcc on PATH and run scripts/test.sh")


def short_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    name = re.sub(r"(\w+|\(anonymous namespace\))::", "", name).replace("> >", ">>")
    return NAMES.get(name, name)


def read_code(section: str) -> list[Instruction]:
    labels, lines = {}, []
    for label, address, guard, opcode, operands in re.findall(
        r"^(\S+):$|/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)([^;]*);", section, flags=re.MULTILINE
    ):
        if label:
            labels[label] = len(lines)
            continue
        if int(address, 16) != 16 * len(lines):
            raise RuntimeError(f"could not read the instruction before {address}")
        target = re.search(r"`\((\S+)\)", operands)
        conditional = bool(guard or re.search(r"\bU?P\d", operands))
        if lines and lines[-1][0].startswith("CALL") and lines[-1][2].startswith(".L"):
            # sm_80 leaves a long loop by a call over the jump back.
            lines[-1], conditional = ("BRA", *lines[-1][1:]), True
        lines.append((opcode, conditional, target and target[1]))
    return [Instruction(opcode, conditional, labels.get(target)) for opcode, conditional, target in lines]


def read_cubin(cubin: Path) -> list[Kernel]:
    usage = run("cuobjdump", "--dump-resource-usage", cubin)
    entries = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", usage)
    if not entries:
        return []
    listing = run("nvdisasm", "--print-code", "--no-dataflow", cubin)
    architecture = re.search(r"\.target\s+(sm_\w+)", listing)[1]
    # A kernel's section also holds the subroutines that it calls.
    _, *parts = re.split(r"^\s*\.section\s+\.text\.([^,\s]+)", listing, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    return [
        Kernel(
            architecture,
            short_name(symbol),
            int(registers),
            int(stack) + int(local),
            int(shared),
            read_code(sections[symbol]),
        )
        for symbol, registers, stack, shared, local in entries
    ]


def read_kernels(binary: Path, architecture: str = "") -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        run("cuobjdump", "--extract-elf", "all", binary.resolve(), cwd=folder)
        kernels = [
            kernel for found in pool.map(read_cubin, Path(folder).glob(f"*{architecture}.cubin")) for kernel in found
        ]
    return sorted(kernels, key=lambda kernel: (int(kernel.architecture.strip("sm_a")), kernel.name))


def recipe_counts(kernels: Collection[Kernel]) -> dict[tuple[str, str], list[float]]:
    """By recipe and architecture: the instructions an element of the input, the gradient and the weight."""
    counts = {(kernel.architecture, kernel.name): kernel.per_element for kernel in kernels}
    return {
        (recipe, architecture): [sum(counts[architecture, name] for name in names) for names in tensors.values()]
        for recipe, tensors in LAUNCHES.items()
        for architecture in dict.fromkeys(kernel.architecture for kernel in kernels)
    }


def recipe_table(kernels: Collection[Kernel]) -> str:
    counts, architectures = recipe_counts(kernels), list(dict.fromkeys(kernel.architecture for kernel in kernels))
    estimates = "sm_100a" in architectures
    titles = [*architectures, *["Estimated step on a B200"] * estimates]
    lines = [f"| Recipe | {' | '.join(titles)} |", "|---|" + "--:|" * len(titles)]
    for recipe in LAUNCHES:
        cells = [", ".join(f"{count:.0f}" for count in counts[recipe, architecture]) for architecture in architectures]
        cells += [f"{estimated_step(recipe, kernels):.2f}"] if estimates else []
        lines.append(f"| `{recipe}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def estimated_step(recipe: str, kernels: Collection[Kernel]) -> float:
    """A dense layer's forward and backward pass on a B200, over bfloat16's, if only these rates limited it."""
    tokens, width = 8192, 4096
    counts = {kernel.name: kernel.per_element for kernel in kernels if kernel.architecture == "sm_100a"}
    flops = 6 * tokens * width * width
    seconds = flops / b200.FP4_FLOPS
    for tensor, names in LAUNCHES[recipe].items():
        for name in names:
            each = max(
                counts[name] / b200.INSTRUCTIONS_PER_SECOND, BYTES_MOVED[name.partition("_")[0]] / b200.BYTES_PER_SECOND
            )
            seconds += each * width * (width if tensor == "weight" else tokens)
    return seconds / (flops / b200.BFLOAT16_FLOPS)


def table(kernels: Collection[Kernel]) -> str:
    lines = ["| Architecture | Kernel | Registers | Stack and local bytes | Shared bytes | Instructions | An element |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|")
    for kernel in kernels:
        per_element = f"{kernel.per_element:.1f}" if kernel.per_element else ""
        figures = kernel.registers, kernel.spilled_bytes, kernel.shared_bytes, len(kernel.code), per_element
        lines.append(f"| {kernel.architecture} | `{kernel.name}` | {' | '.join(map(str, figures))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, help="by default, the installed _cuda module")
    parser.add_argument("--kernels", action="store_true", help="list every kernel instead, with its resources")
    options = parser.parse_args()
    print((table if options.kernels else recipe_table)(read_kernels(options.binary or built_binary())))
