# streampca run configs/slurm.yaml
#
# Submits workers to SLURM, and cancels them at the end. Needs the jobqueue extra.
# scripts/fit.sbatch runs the driver itself as a batch job.
version: 1
command: fit

jobqueue: slurm  # or pbs, or lsf
workers: 2  # jobs
threads: 1  # cores in each
job_memory: 900MB
walltime: 00:30:00
# queue: compute
# account: climate
# interface: ib0
# job_directives: [--constraint=avx512]

input: ../results/demo/data.zarr
sample_dims: time
n_components: 4

checkpoint: ../results/slurm/checkpoint
model: ../results/slurm/model.zarr
scores: ../results/slurm/scores.zarr
