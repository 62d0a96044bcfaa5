#!/usr/bin/env python3
"""Registers, spills and static SASS instructions of the built CUDA kernels, as a Markdown table."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# kThreadRows × kThreadCols in encode_rows.cu. Their loops are unrolled.
ROW_ELEMENTS = 128
NAMES = {
    "encode_rows<(Rule)0, false>": "encode_rows max",
    "encode_rows<(Rule)1, true>": "encode_rows 4over6 fast",
    "encode_rows<(Rule)1, false>": "encode_rows 4over6 exact",
    "gemm_few_rows_tiles<(DType)0>": "gemm_few_rows_tiles float32",
    "gemm_few_rows_tiles<(DType)1>": "gemm_few_rows_tiles bfloat16",
    "gemm_few_rows_tiles<(DType)2>": "gemm_few_rows_tiles float16",
}


class Kernel(NamedTuple):
    architecture: str
    name: str
    registers: int
    spilled_bytes: int
    opcodes: Counter[str]
    sequence: tuple[str, ...]

    @property
    def per_element(self) -> float | None:
        """Every instruction counts: subroutines, and the padding at the end too."""
        return self.opcodes.total() / ROW_ELEMENTS if self.name.startswith("encode_rows") else None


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
    name = re.sub(r"(\w+|\(anonymous namespace\))::", "", name)
    return NAMES.get(name, name)


def read_cubin(cubin: Path) -> list[Kernel]:
    usage = run("cuobjdump", "--dump-resource-usage", cubin)
    entries = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    if not entries:
        return []
    listing = run("nvdisasm", "--print-code", "--no-dataflow", cubin)
    architecture = re.search(r"\.target\s+(sm_\w+)", listing)[1]
    # A kernel's section also holds the subroutines that it calls.
    _, *parts = re.split(r"^\s*\.section\s+\.text\.([^,\s]+)", listing, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    kernels = []
    for symbol, registers, stack, local in entries:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", sections[symbol])
        if [int(address, 16) for address, _ in lines] != list(range(0, 16 * max(len(lines), 1), 16)):
            raise RuntimeError(f"could not read every instruction of {symbol}")
        sequence = tuple(opcode for _, opcode in lines)
        name, spilled = short_name(symbol), int(stack) + int(local)
        kernels.append(Kernel(architecture, name, int(registers), spilled, Counter(sequence), sequence))
    return kernels


def read_kernels(binary: Path) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        run("cuobjdump", "--extract-elf", "all", binary.resolve(), cwd=folder)
        kernels = [kernel for found in pool.map(read_cubin, Path(folder).iterdir()) for kernel in found]
    return sorted(kernels, key=lambda kernel: (int(kernel.architecture.strip("sm_a")), kernel.name))


def table(kernels: Collection[Kernel]) -> str:
    lines = ["| Architecture | Kernel | Registers | Stack and local bytes | Instructions | An element |"]
    lines.append("|---|---|--:|--:|--:|--:|")
    for kernel in kernels:
        per_element = f"{kernel.per_element:.1f}" if kernel.per_element else ""
        figures = f"{kernel.registers} | {kernel.spilled_bytes} | {kernel.opcodes.total()} | {per_element}"
        lines.append(f"| {kernel.architecture} | `{kernel.name}` | {figures} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, help="by default, the installed _cuda module")
    print(table(read_kernels(parser.parse_args().binary or built_binary())))
