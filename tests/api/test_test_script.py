"""What scripts/test.sh and .ci/run start, with stand-ins for the tools, and which tests pytest's arguments select."""

import os
import shutil
import subprocess
import sys

import pytest
from other_versions import ROOT

LINTERS = {"ruff", "mypy", "lint-imports", "clang-format"}
STAND_IN = '#!/bin/sh\nname=${0##*/}\necho "$name" "$@" >>"$CALLS"\necho "$name spoke"\n[ "$name" != "$FAILING" ]\n'
PYTEST = "pytest -q -n 2 --dist worksteal"


@pytest.fixture
def run_script(tmp_path):
    """Gives a function that returns the result of a script, the linters that it ran, and its other calls."""
    for folder in ("bin", "scripts", ".ci", "csrc", "tests"):
        (tmp_path / folder).mkdir()
    for script in ("scripts/test.sh", ".ci/run"):
        shutil.copy(ROOT / script, tmp_path / script)
    (tmp_path / "scripts/setup.sh").write_text(f"MEGAFP4_ROOT='{tmp_path}'\nsetup_venv() {{ :; }}\n")
    for tool in ("scripts/sanitize.sh", *(f"bin/{name}" for name in (*LINTERS, "pytest"))):
        (tmp_path / tool).write_text(STAND_IN)
        (tmp_path / tool).chmod(0o755)

    def run(command, failing=""):
        script, *arguments = command.split()
        path, log = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", tmp_path / "calls"
        environment = {"PATH": path, "CALLS": str(log), "FAILING": failing}
        result = subprocess.run([tmp_path / script, *arguments], env=environment, capture_output=True, text=True)
        calls = log.read_text().splitlines()
        linters = LINTERS & {call.split()[0] for call in calls}
        return result, linters, [call for call in calls if call.split()[0] not in LINTERS]

    return run


@pytest.mark.parametrize(
    ("command", "linters", "others"),
    [
        ("scripts/test.sh", LINTERS, [PYTEST]),
        ("scripts/test.sh --full", LINTERS, [f"{PYTEST} --full", "sanitize.sh --full"]),
        ("scripts/test.sh tests/hf -x", set(), [f"{PYTEST} tests/hf -x"]),
        ("scripts/test.sh --full tests/hf", set(), [f"{PYTEST} --full tests/hf"]),
        (".ci/run", LINTERS, [PYTEST, "sanitize.sh"]),
    ],
)
def test_each_command_runs_its_steps_and_no_others(run_script, command, linters, others):
    result, *calls = run_script(command)
    assert (result.returncode, *calls) == (0, linters, others), result.stderr


@pytest.mark.parametrize("command", ["scripts/test.sh --full", ".ci/run"])
@pytest.mark.parametrize("step", [*sorted(LINTERS), "pytest", "sanitize.sh"])
def test_a_step_that_fails_is_heard_and_fails_the_script(run_script, command, step):
    result, *_ = run_script(command, failing=step)
    assert result.returncode != 0 and f"{step} spoke" in result.stdout


SAMPLE = """
import pytest
def test_quick(): pass
@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 2])
def test_slow(n): pass
"""


def test_a_slow_test_runs_if_it_is_named(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nmarkers = slow\npythonpath = '{ROOT / 'tests'}'\n")
    for name in "abc":
        (tmp_path / f"test_{name}.py").write_text(SAMPLE)
    arguments = ["test_a.py", "./test_b.py::test_slow", f"{tmp_path}/test_c.py::test_slow[2]"]
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--co", "-q", *arguments], cwd=tmp_path, text=True
    )
    selected = [
        "test_a.py::test_quick",
        "test_b.py::test_slow[1]",
        "test_b.py::test_slow[2]",
        "test_c.py::test_slow[2]",
    ]
    assert [line for line in output.splitlines() if "::" in line] == selected
