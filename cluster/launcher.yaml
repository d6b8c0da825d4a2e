# `ray up cluster/launcher.yaml` starts Ray in Docker on machines that you reach by SSH.
# docs/operations.md has the steps. Put in your own addresses, user and image.
cluster_name: mercury

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2
max_workers: 2

# Ray copies its token and this key into the container as their owner, so that user must have the image's id.
auth:
  ssh_user: mercury  # With user id 10001, in the group docker.
  ssh_private_key: ~/.ssh/mercury  # The head starts the workers with it.
auth_mode: token

docker:
  image: mercury-serve:0.2.0-cuda
  container_name: mercury
  pull_before_run: false
  run_options:
    - --ulimit nofile=65536:65536
    - --volume mercury-cache:/cache
    - --volume mercury-state:/home/mercury/.local
    # Each machine has this folder, with `keys.yaml`.
    - --volume /etc/mercury:/etc/mercury:ro
  worker_run_options:
    - --gpus all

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
