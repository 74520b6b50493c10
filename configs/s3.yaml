# streampca run configs/s3.yaml
#
# Reads from and writes to an object store. Needs the cloud extra. Put your own bucket here.
# Credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws/credentials, and
# another server's address from AWS_ENDPOINT_URL.
version: 1
command: fit

input: s3://your-bucket/data.zarr
sample_dims: time
n_components: 4
storage_options:
  region: us-east-1
  # anon: true  # for a public bucket

workers: 2
threads: 2  # more threads than cores hides the network's latency

checkpoint: s3://your-bucket/checkpoint
model: s3://your-bucket/model.zarr
scores: s3://your-bucket/scores.zarr
