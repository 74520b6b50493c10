# streampca run configs/transform.yaml
#
# Projects data onto the model that laptop.yaml saves, in two worker processes.
version: 1
command: transform

model: ../results/laptop/model.zarr
input: ../results/demo/data.zarr
output: ../results/laptop/whitened.nc  # the suffix chooses netCDF
whiten: true
modes: 2

workers: 2
