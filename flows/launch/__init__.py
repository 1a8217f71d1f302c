"""Running jobs in other processes: on Dask, under torchrun and on Slurm."""
