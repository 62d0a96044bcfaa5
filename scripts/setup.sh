# shellcheck shell=bash
# Sourced by the other scripts. `setup_venv run` or `setup_venv dev` makes .venv, builds the kernels and activates it.
# Each step is skipped while the files that it depends on are unchanged.

MEGAFP4_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# NVIDIA's PyTorch container sets this variable. Each of its releases gets an environment and a build folder of its
# own, since one checkout is often used both inside and outside it.
_container=${NVIDIA_PYTORCH_VERSION:+-nvidia-$NVIDIA_PYTORCH_VERSION}
MEGAFP4_VENV=$MEGAFP4_ROOT/.venv$_container

_digest() { (cd "$MEGAFP4_ROOT" && pwd && find "$@" -type f -print0 | sort -z | xargs -0 sha256sum) | sha256sum; }

# _is_current STAMP DIGEST
_is_current() { [ "$(cat "$MEGAFP4_VENV/$1.stamp" 2>/dev/null)" = "$2" ]; }
_mark_current() { echo "$2" >"$MEGAFP4_VENV/$1.stamp"; }

_logged() {
  local log=$MEGAFP4_VENV/setup.log
  "$@" >"$log" 2>&1 || {
    tail -n 40 "$log" >&2
    echo "set-up failed; the whole log is $log" >&2
    exit 1
  }
}

_install() {
  local tier=$1 venv=$MEGAFP4_VENV packages sources gpus
  gpus=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -u || true)
  packages=$(_digest pyproject.toml constraints.txt)
  [[ $gpus != *10.* ]] || packages+=" sm100"
  if ! _is_current dev "$packages" && ! _is_current "$tier" "$packages"; then
    echo "Installing dependencies into $venv" >&2
    python "$MEGAFP4_ROOT/scripts/requirements.py" "$tier" "$gpus" || {
      [ -z "$_container" ] || rm "$venv/bin/pip" # so that the next attempt starts over, perhaps with another Python
      exit 1
    }
    _logged python -m pip install -c "$venv/constraints.txt" -r "$venv/requirements.txt"
    _mark_current "$tier" "$packages"
  fi
  # Training needs only this machine's GPUs. The tests build every architecture, and the emulator.
  local archs=${MEGAFP4_CUDA_ARCHS:-} emulator=ON
  [ "$tier" = dev ] || archs=${archs:-native} emulator=OFF
  sources="$(_digest pyproject.toml CMakeLists.txt csrc) ${MEGAFP4_CUDA_ARCHS:-} $(command -v nvcc || true)"
  if ! _is_current build "dev $sources $gpus" && ! _is_current build "$tier $sources $gpus"; then
    echo "Building the kernels" >&2
    _logged python -m pip install -v --no-build-isolation --no-deps -Cbuild-dir="$MEGAFP4_ROOT/build/dev$_container" \
      -Ccmake.define.pybind11_DIR="$(python -m pybind11 --cmakedir)" \
      -Ccmake.define.MEGAFP4_CUDA_ARCHS="$archs" -Ccmake.define.MEGAFP4_EMULATOR=$emulator -e "$MEGAFP4_ROOT"
    _mark_current build "$tier $sources $gpus"
  fi
}

# _borrow_packages PYTHON: unlike --system-site-packages, this also works where that Python is in a venv itself.
_borrow_packages() {
  local site tool
  site=$("$MEGAFP4_VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$1" -c 'import site
for folder in site.getsitepackages(): print(f"import site; site.addsitedir({folder!r})")' >"$site/container.pth"
  # The container's own commands start its own Python, which does not see megafp4. pip is last, and marks the end.
  for tool in torchrun:torch.distributed.run pytest:pytest mypy:mypy pip:pip; do
    printf '#!/bin/sh\nexec "${0%%/*}/python" -P -m %s "$@"\n' "${tool#*:}" >"$MEGAFP4_VENV/bin/${tool%:*}"
    chmod +x "$MEGAFP4_VENV/bin/${tool%:*}"
  done
}

_create_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "megafp4 needs Python 3.11 or later: name one in the PYTHON variable" >&2
    exit 1
  }
  if [ -n "$_container" ]; then
    rm -f "$MEGAFP4_VENV"/bin/python*
    _logged "$python" -m venv --without-pip "$MEGAFP4_VENV"
    _borrow_packages "$python"
  else
    _logged "$python" -m venv "$MEGAFP4_VENV"
  fi
}

setup_venv() {
  local venv=$MEGAFP4_VENV lock
  mkdir -p "$venv"
  # Several nodes or terminals may start from one checkout at once.
  exec {lock}>"$venv/setup.lock"
  flock "$lock"
  [ -x "$venv/bin/pip" ] || _create_venv
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
  _install "$1"
  exec {lock}>&-
}
