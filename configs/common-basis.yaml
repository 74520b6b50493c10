# streampca run configs/common-basis.yaml
#
# One set of patterns for several climate models on the same grid and dates, one to a file. Each loses
# its own seasonal cycle and trend, so that their scores can be compared.
version: 1
command: fit

input: ../data/tas_*.nc
variables: tas
concat_dim: model
sample_dims: [model, time]

groupby: [model, time.month]
detrend: [time, model]
feature_weights: coslat
n_components: 4

model: ../results/common-basis/model.nc
scores: ../results/common-basis/scores.nc
