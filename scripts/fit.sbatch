#!/bin/bash
# Run a config's driver as a batch job:  sbatch scripts/fit.sbatch configs/slurm.yaml
# Submit from an environment that has streampca. With a checkpoint in the config, a job that is
# requeued or submitted again goes on from where it stopped.
#SBATCH --job-name=streampca-driver
#SBATCH --cpus-per-task=1
#SBATCH --mem=1G
#SBATCH --time=24:00:00
#SBATCH --requeue
# Warn the driver a minute before the limit, so that it cancels its workers.
#SBATCH --signal=B:TERM@60
set -eu
exec streampca run "${1:?give the path of a config}"
