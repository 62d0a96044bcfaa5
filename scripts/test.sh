#!/usr/bin/env bash
#   test.sh               the linters and the quick tests
#   test.sh --full        the linters, all tests, and the sanitizers
#   test.sh ARGS          only the quick tests that pytest's ARGS select, and any slow one that they name by its node id
#   test.sh --full ARGS   only the tests that ARGS select, slow ones included
set -euo pipefail
source "$(dirname "$0")/setup.sh"
setup_venv dev
cd "$MEGAFP4_ROOT"

tests=(pytest -q -n 2 --dist worksteal "$@")
[[ $* == "" || $* == --full ]] || exec "${tests[@]}"

ruff check .
ruff format --check .
lint-imports --no-cache >/dev/null || lint-imports --no-cache
find csrc tests \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror

# Without its cache mypy takes a minute on one core, so it runs beside the tests and reports after them.
mypy_log=$(mktemp)
trap 'rm -f "$mypy_log"; jobs -pr | xargs -r kill' EXIT
mypy >"$mypy_log" 2>&1 &
status=0
"${tests[@]}" || status=$?
wait $! || status=$?
cat "$mypy_log"
[ $status = 0 ] || exit $status

[ "$*" != --full ] || scripts/sanitize.sh --full
