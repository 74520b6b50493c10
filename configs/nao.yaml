# streampca run configs/nao.yaml
#
# The winter North Atlantic Oscillation, from monthly sea-level pressure (Hurrell, 1995).
version: 1
command: fit

input: ../data/slp_*.nc
variables: slp
sample_dims: time

select:
  lat: 20..80
  lon: -90..40
  time.month: [12, 1, 2, 3]
resample: YS-DEC  # one mean for each winter, dated by its December
base_period: {time: 1991..2020}
feature_weights: coslat

n_components: 2
orient: {lat: 38, lon: -9}  # positive where Lisbon's pressure is high
whiten: true

model: ../results/nao/model.nc
scores: ../results/nao/index.csv
