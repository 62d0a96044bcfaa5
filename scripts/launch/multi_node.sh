#!/usr/bin/env bash
# Run it on each node, with the same overrides and a run.dir that all nodes share:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=<node 0> scripts/launch/multi_node.sh [hydra overrides]
set -euo pipefail
: "${NNODES:?set it to the number of nodes}"
: "${NODE_RANK:?set it to the number of this node, from 0}"
: "${MASTER_ADDR:?set it to the address of node 0}"
source "$(dirname "$0")/common.sh"
run_torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" \
  --master-port "${MASTER_PORT:-29500}" -m megafp4.train "$@"
