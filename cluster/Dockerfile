# From the repository's root:
#   docker build --file cluster/Dockerfile --tag mercury-serve:0.1.0 .
#   docker build --file cluster/Dockerfile --target cuda --tag mercury-serve:0.1.0-cuda .
# torch's and TensorRT's wheels bring CUDA's libraries, and the node brings the driver.

FROM python:3.11-slim-bookworm AS base
# KubeRay's own probes use bash and wget, and Ray's cluster launcher rsync.
# The native back end compiles its kernels for the node's processor, and Triton its launchers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv \
    && useradd --create-home --uid 10001 --user-group mercury \
    && install --directory --owner mercury --group mercury /cache /home/mercury/.local
# Unless this file exists, a Ray head probes the cloud providers' metadata addresses.
RUN echo '{}' > /home/mercury/ray_bootstrap_config.yaml \
    && chown mercury:mercury /home/mercury/ray_bootstrap_config.yaml
ENV XDG_CACHE_HOME=/cache \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR=mercury_serve.deploy.ray_compat.patch_serve \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    ORT_DISABLE_TELEMETRY=1 \
    UV_SYSTEM_PYTHON=1 \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    UV_CONSTRAINT=/source/constraints.txt
WORKDIR /home/mercury
EXPOSE 8000
CMD ["mercury", "serve", "--host", "0.0.0.0"]

FROM base AS cuda
RUN --mount=target=/source uv pip install '/source[postgres,tensorrt]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache/triton
USER 10001:10001

FROM base AS cpu
RUN --mount=target=/source uv pip install --torch-backend cpu '/source[postgres]'
USER 10001:10001
