# streampca run configs/mjo.yaml
#
# An index of the Madden-Julian Oscillation, from daily outgoing radiation and two zonal winds. It is
# that of Wheeler and Hendon (2004), with a band-pass in place of their running mean.
version: 1
command: fit

input: ../data/tropics_*.nc
variables: [olr, u850, u200]
sample_dims: time

select: {lat: -15..15}
average: lat
harmonics: 3  # removes the seasonal cycle
band: [20, 100]  # in days
standardize: field

n_components: 2  # the amplitude is their length, and the phase their angle
whiten: true

model: ../results/mjo/model.nc
scores: ../results/mjo/index.csv
