#!/usr/bin/env bash
# From the checkout: sbatch --nodes=4 --gpus-per-node=8 scripts/launch/slurm.sh [hydra overrides]
# A requeued job resumes from its newest checkpoint.
#SBATCH --job-name=megafp4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${SLURM_JOB_ID:?submit this script with sbatch}"

# Slurm runs a copy of this file, so its own path says nothing.
launcher=${MEGAFP4_CHECKOUT:-$SLURM_SUBMIT_DIR}/scripts/launch/multi_node.sh
if [ ! -x "$launcher" ]; then
  echo "error: $launcher is missing; submit from the checkout, or set MEGAFP4_CHECKOUT" >&2
  exit 1
fi

# The batch script runs on the job's first node.
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${MASTER_ADDR:-$SLURMD_NODENAME}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
exec srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' megafp4 "$launcher" "$@"
