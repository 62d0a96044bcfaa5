"""The backend suite must fail on a kernel with a bug. Each test rebuilds one file of a copy of csrc."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SANITIZE = ROOT / "scripts/sanitize.sh"
BUILD = ROOT / "build/sanitized"

pytestmark = pytest.mark.emulator


def plant(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} must hold {old!r} exactly once"
    path.write_text(text.replace(old, new))


def build_with_fault(folder, stem, old, new, header=None):
    """Repeats the sanitized build's own commands for one source, and links it with the other objects."""
    source = shutil.copytree(ROOT / "csrc", folder / "csrc") / f"cuda/{stem}.cu"
    plant(source.with_name(header or source.name), old, new)
    subprocess.run([SANITIZE, "--build"], check=True)
    shutil.copy(next(BUILD.glob("_cpu.*.so")), folder)
    module = next(BUILD.glob("_cuda_emulated.*.so")).name
    commands = subprocess.check_output(["ninja", "-t", "commands", module], cwd=BUILD, text=True).splitlines()
    sound = f"CMakeFiles/_cuda_emulated.dir/emulated/{stem}.cpp.o"
    faulty = shlex.quote(str(folder / "faulty.o"))
    (compiler,) = (command.partition(f"-o {sound}")[0] for command in commands if f"-o {sound}" in command)
    linker = commands[-1].replace(sound, faulty).replace(f"-o {module}", f"-o {shlex.quote(str(folder / module))}")
    for command in (
        f"{compiler} -iquote {shlex.quote(str(folder / 'csrc'))} -o {faulty} -x c++ -c {shlex.quote(str(source))}",
        linker,
    ):
        subprocess.run(command, shell=True, cwd=BUILD, check=True)


def run_suite(extensions, backend, test):
    command = [SANITIZE, "--run", extensions, "-x", "-p", "no:cacheprovider", f"--backend={backend}", test]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_fault_needs_its_place(tmp_path):
    with pytest.raises(AssertionError, match="exactly once"):
        build_with_fault(tmp_path, "dequantize", "no such text", "")


@pytest.mark.slow
def test_an_overrun_is_caught(tmp_path):
    # One element past the end of each row. Only the last row's leaves the buffer.
    build_with_fault(tmp_path, "dequantize", "if (col + i < out.cols)", "if (col + i <= out.cols)")
    test = "tests/kernels/test_quantize.py::test_any_size_equals_pad_compute_slice"
    result = run_suite(tmp_path, "cuda_emulated:sm_90", test)
    assert result.returncode != 0
    for sign in ("AddressSanitizer: heap-buffer-overflow", "WRITE of size", "dequantize_words"):
        assert sign in result.stdout, result.stdout


@pytest.mark.slow
def test_a_missing_barrier_is_caught(tmp_path):
    build_with_fault(tmp_path, "encode_recipes", "__syncthreads();", "", header="encode_squares.cuh")
    test = "tests/kernels/test_quantize.py::test_extreme_magnitudes_give_the_reference_bytes"
    backend = "cuda_emulated:sm_100"
    result = run_suite(tmp_path, backend, test)
    # Wrong bytes, and only from bfloat16, which is all that this kernel takes.
    assert result.returncode == 1, result.stdout
    for sign in ("assert_same_bytes", "dtype = torch.bfloat16", "1 failed"):
        assert sign in result.stdout, result.stdout
    sound = run_suite(BUILD, backend, test)
    assert sound.returncode == 0, sound.stdout
