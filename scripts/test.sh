#!/usr/bin/env bash
# Linters, the quick tests and the sanitizers. --full adds the slow checks.
# Other arguments go to pytest, and leave the sanitizers out.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup_venv dev
cd "$MEGAFP4_ROOT"

sanitizes=false
[[ $* != "" && $* != --full ]] || sanitizes=true
# The linters leave a core idle. If this build fails, the one that sanitize.sh repeats below says why.
if $sanitizes; then nice scripts/sanitize.sh --build >/dev/null 2>&1 & fi

ruff check .
ruff format --check .
mypy
lint-imports --no-cache >/dev/null || lint-imports --no-cache
find csrc tests \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror
pytest -q -n 2 --dist worksteal "$@"
if $sanitizes; then
  scripts/sanitize.sh "$@"
fi
