# `ray up cluster/launcher.yaml` starts Ray in Docker on machines that you reach by SSH.
# docs/operations.md has the steps. Put in your own addresses, user and image.
cluster_name: mercury

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2
max_workers: 2

auth:
  ssh_user: ubuntu

docker:
  image: mercury-serve:0.1.0-cuda
  container_name: mercury
  pull_before_run: false
  run_options:
    - --ulimit nofile=65536:65536
    - --volume mercury-cache:/cache
    - --volume mercury-state:/home/mercury/.local
    # Each machine has this folder, with `ray-token` and `keys.yaml`, readable by user 10001.
    - --volume /etc/mercury:/etc/mercury:ro
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/mercury/ray-token

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Here the head also holds the gateways, so that losing a worker cuts no connection.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port 6379 --num-cpus 0 --num-gpus 0 --resources '{"gateway": 4, "ledger": 1}'
    --autoscaling-config ~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address "$RAY_HEAD_IP:6379"
