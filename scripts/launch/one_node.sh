#!/usr/bin/env bash
# Trains on every GPU of this node: scripts/launch/one_node.sh [hydra overrides]
set -euo pipefail
source "$(dirname "$0")/common.sh"
run_torchrun --standalone -m megafp4.train "$@"
