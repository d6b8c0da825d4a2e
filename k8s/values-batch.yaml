# Only a batch job. Give it after a file that describes the workers, such as values-8gpu.yaml.
serve: false
batch:
  input: s3://bucket/in.parquet
  output: s3://bucket/out.parquet
  args: [--finish-by, 6h, --min-quality, medium]
