#!/bin/bash
# Runs a script that uses @parallelize() on every node of the job:
#
#   sbatch examples/job.sbatch examples/tutorial/3_fault_tolerant.py 50 5
#
# Add your cluster's own options, such as --gpus-per-node=4 and --cpus-per-task=32.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:TERM@60

# No srun: torchfoo starts the ranks. `exec` lets Slurm's signal reach Python.
exec python "$@"
