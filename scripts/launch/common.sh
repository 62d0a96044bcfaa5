# shellcheck shell=bash
# Sourced by the launch scripts. MEGAFP4_PYTHON names a Python that has megafp4; without it, .venv is set up and used.

if [ -z "${MEGAFP4_PYTHON:-}" ]; then
  source "$(dirname "${BASH_SOURCE[0]}")/../setup.sh"
  setup_venv run
  MEGAFP4_PYTHON=python
fi

if [ -z "${RANKS_PER_NODE:-}" ]; then
  RANKS_PER_NODE=$("$MEGAFP4_PYTHON" -m megafp4.machine.gpus)
  if [ "$RANKS_PER_NODE" = 0 ]; then
    echo "error: this node has no GPU, or hides them; to train on its CPU, set RANKS_PER_NODE" >&2
    exit 1
  fi
fi

run_torchrun() { exec "$MEGAFP4_PYTHON" -m torch.distributed.run --nproc-per-node "$RANKS_PER_NODE" "$@"; }
