#!/bin/bash
# Trains on several nodes, and puts itself back in the queue until the pipeline is done:
#   baguan run CONFIG --until ingest        # on a node with internet
#   sbatch train.sbatch CONFIG [--set ...]
# Add your partition and account. `forecaster.partitions` must be a multiple of the nodes.
#SBATCH --job-name=baguan
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

baguan run "$@" --set "runtime.nodes=$SLURM_JOB_NUM_NODES" --set runtime.ranks=auto &
run=$!

checkpoint() {
  kill -TERM "$run"
  wait "$run"
}
# Five minutes before the time limit. A pre-empted job gets SIGTERM, and Slurm requeues it by itself.
trap 'checkpoint || scontrol requeue "$SLURM_JOB_ID"; exit 0' USR1
trap 'checkpoint; exit $?' TERM

wait "$run"
