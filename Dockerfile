# Rayloom for one machine or for KubeRay: docker build -t rayloom .
# It has never been built. docs/clusters.md says how it is used.
FROM python:3.12-slim-bookworm

# Triton builds its launcher with gcc at the first start. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# Its own layer, since torch and its CUDA libraries take gigabytes and change rarely.
RUN pip install --no-cache-dir 'torch>=2.11'
COPY . /source
RUN pip install --no-cache-dir /source && rm -rf /source

RUN useradd --create-home --uid 1000 rayloom && install --directory --owner rayloom /cache
USER 1000
WORKDIR /home/rayloom
# Mount a volume at /cache to keep models and compiled GPU kernels between starts.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
# KubeRay replaces this with `ray start`.
ENTRYPOINT ["rayloom", "serve", "--host", "0.0.0.0"]
