#!/usr/bin/env bash
# Linters and the quick tests. --full adds the slow checks; other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup_venv dev
cd "$MEGAFP4_ROOT"

ruff check .
ruff format --check .
mypy
lint-imports --no-cache >/dev/null || lint-imports --no-cache
find csrc tests \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror
pytest -q -n 2 --dist worksteal "$@"
