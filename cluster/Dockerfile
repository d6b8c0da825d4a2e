# From the repository's root:
#   docker build --file cluster/Dockerfile --tag mercury-serve:0.2.0 .
#   docker build --file cluster/Dockerfile --target cuda --tag mercury-serve:0.2.0-cuda .
# torch's and TensorRT's wheels bring CUDA's libraries, and the node brings the driver.

FROM python:3.11-slim-bookworm AS base
# KubeRay's own probes use bash and wget, and Ray's cluster launcher ssh and rsync.
# The native back end compiles its kernels for the node's processor, and Triton its launchers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv \
    && useradd --create-home --uid 10001 --user-group mercury \
    && install --directory --owner mercury --group mercury /cache /home/mercury/.local /home/mercury/.ray
# Unless this file exists, a Ray head probes the cloud providers' metadata addresses.
RUN echo '{}' > /home/mercury/ray_bootstrap_config.yaml \
    && chown mercury:mercury /home/mercury/ray_bootstrap_config.yaml
COPY constraints.txt pyproject.toml /opt/mercury/
ENV XDG_CACHE_HOME=/cache \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT=1000000 \
    __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR=mercury_serve.deploy.ray_compat.patch_serve \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    ORT_DISABLE_TELEMETRY=1 \
    UV_SYSTEM_PYTHON=1 \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    UV_CONSTRAINT=/opt/mercury/constraints.txt
WORKDIR /home/mercury
EXPOSE 8000
CMD ["mercury", "serve", "--host", "0.0.0.0"]

FROM base AS cuda
RUN uv pip install --requirements /opt/mercury/pyproject.toml --extra postgres --extra tensorrt
RUN --mount=target=/source uv pip install --no-deps /source
# GKE mounts the driver in /usr/local/nvidia, and tells no program of it.
ENV HOME=/home/mercury \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    CUDA_CACHE_PATH=/cache/cuda \
    TRITON_CACHE_DIR=/cache/triton
USER 10001:10001

FROM base AS cpu
# Without a route to PyTorch's own index, name another source of its CPU wheel, such as `--find-links URL`.
ARG TORCH_SOURCE="--torch-backend cpu"
RUN uv pip install $TORCH_SOURCE --requirements /opt/mercury/pyproject.toml --extra postgres
RUN --mount=target=/source uv pip install --no-deps /source
ENV HOME=/home/mercury
USER 10001:10001
