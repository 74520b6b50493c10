# streampca run configs/laptop.yaml
#
# Fits the data that `streampca demo --folder results/demo` writes, on this machine's threads.
# Keys are the flags of `streampca fit`, with _ for -. Relative paths start at this file's folder.
version: 1
command: fit

input: ../results/demo/data.zarr  # or a pattern, such as ~/data/sst_*.nc
variables: temperature
sample_dims: time

n_components: 4
feature_weights: coslat
groupby: time.month  # removes the seasonal cycle
detrend: time
memory_limit: 2GB

model: ../results/laptop/model.zarr
scores: ../results/laptop/scores.zarr
# report: ../results/laptop/report.html  # needs the plot extra
