#!/usr/bin/env bash
# Sets everything up, then trains: scripts/train.sh [hydra overrides]
#
# With no overrides it trains tiny_moe with the fast recipe on two tensor-parallel ranks, or on one rank if the
# machine has one GPU. Given parallel.tp, .pp, .ep or .dp, it starts the ranks which that layout needs.
set -euo pipefail

source "$(dirname "$0")/setup.sh"
setup_venv run
exec python -m megafp4.train.command.launch "$@"
