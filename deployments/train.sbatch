#!/bin/bash
# Runs Baguan on several nodes, and puts itself back in the queue until that is done. `baguan submit` queues this
# for each group of stages. To use it by hand, once everything up to `synthesis` is done:
#   sbatch train.sbatch CONFIG --until downstream [--set ...]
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

baguan run --set runtime.device=cuda --set runtime.ranks=auto "$@" --set "runtime.nodes=$SLURM_JOB_NUM_NODES" &
run=$!

checkpoint() {
  kill -TERM "$run"
  wait "$run"
}
# Five minutes before the time limit. A pre-empted job gets SIGTERM, and Slurm requeues it by itself.
trap 'checkpoint || scontrol requeue "$SLURM_JOB_ID"; exit 0' USR1
trap 'checkpoint; exit $?' TERM

wait "$run"
