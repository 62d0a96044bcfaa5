# shellcheck shell=bash
# Sourced by the other scripts. `setup_venv run` or `setup_venv dev` makes .venv, builds the kernels and activates it.
# Each step is skipped while the files that it depends on are unchanged.

MEGAFP4_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

_digest() { (cd "$MEGAFP4_ROOT" && pwd && find "$@" -type f -print0 | sort -z | xargs -0 sha256sum) | sha256sum; }

# _is_current STAMP DIGEST
_is_current() { [ "$(cat "$MEGAFP4_ROOT/.venv/$1.stamp" 2>/dev/null)" = "$2" ]; }
_mark_current() { echo "$2" >"$MEGAFP4_ROOT/.venv/$1.stamp"; }

_logged() {
  local log=$MEGAFP4_ROOT/.venv/setup.log
  "$@" >"$log" 2>&1 || {
    tail -n 40 "$log" >&2
    echo "set-up failed; the whole log is $log" >&2
    exit 1
  }
}

_requirements() {
  python - "$MEGAFP4_ROOT/pyproject.toml" "$1" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    config = tomllib.load(file)
extras = config["project"]["optional-dependencies"].values() if sys.argv[2] == "dev" else []
print(*config["build-system"]["requires"], "ninja", *config["project"]["dependencies"], *sum(extras, []), sep="\n")
PYTHON
}

_install() {
  local tier=$1 venv=$MEGAFP4_ROOT/.venv packages sources gpus
  packages=$(_digest pyproject.toml constraints.txt)
  if ! _is_current dev "$packages" && ! _is_current "$tier" "$packages"; then
    echo "Installing dependencies into $venv" >&2
    _requirements "$tier" >"$venv/requirements.txt"
    _logged python -m pip install -c "$MEGAFP4_ROOT/constraints.txt" -r "$venv/requirements.txt"
    _mark_current "$tier" "$packages"
  fi
  # Training needs only this machine's GPUs. The tests build every architecture, and the emulator.
  local archs=${MEGAFP4_CUDA_ARCHS:-} emulator=ON
  [ "$tier" = dev ] || archs=${archs:-native} emulator=OFF
  sources="$(_digest pyproject.toml CMakeLists.txt csrc) ${MEGAFP4_CUDA_ARCHS:-} $(command -v nvcc || true)"
  gpus=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -u || true)
  if ! _is_current build "dev $sources $gpus" && ! _is_current build "$tier $sources $gpus"; then
    echo "Building the kernels" >&2
    _logged python -m pip install -v --no-build-isolation --no-deps -Cbuild-dir="$MEGAFP4_ROOT/build/dev" \
      -Ccmake.define.MEGAFP4_CUDA_ARCHS="$archs" -Ccmake.define.MEGAFP4_EMULATOR=$emulator -e "$MEGAFP4_ROOT"
    _mark_current build "$tier $sources $gpus"
  fi
}

_create_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "megafp4 needs Python 3.11 or later: name one in the PYTHON variable" >&2
    exit 1
  }
  _logged "$python" -m venv "$MEGAFP4_ROOT/.venv"
}

setup_venv() {
  local venv=$MEGAFP4_ROOT/.venv lock
  mkdir -p "$venv"
  # Several nodes or terminals may start from one checkout at once.
  exec {lock}>"$venv/setup.lock"
  flock "$lock"
  [ -x "$venv/bin/pip" ] || _create_venv
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
  _install "$1"
  exec {lock}>&-
}
