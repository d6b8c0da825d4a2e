# mercury serve --config examples/small-device.yaml
# For a laptop or an edge box. docs/memory.md explains these settings.
lite: true
precision: int4
kv_cache_dtype: int8
max_model_len: 2048
kv_cache_tokens: 2048
max_sequences: 4
chunk_size: 32
self_check: false
batch_api: false
response_store_seconds: 0
