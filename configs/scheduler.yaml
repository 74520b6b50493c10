# streampca run configs/scheduler.yaml
#
# Joins a Dask cluster that is already running, and leaves it running. For example:
#   dask scheduler --scheduler-file results/scheduler.json
#   dask worker --scheduler-file results/scheduler.json
# The scheduler and the workers need this version of streampca, and the same paths.
version: 1
command: fit

scheduler_file: ../results/scheduler.json  # or   scheduler: tcp://HOST:8786

input: ../results/demo/data.zarr
sample_dims: time
n_components: 4

checkpoint: ../results/scheduler/checkpoint  # if the job dies, run it again to resume
model: ../results/scheduler/model.zarr
