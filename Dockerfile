# Any Debian-like image whose python3 is 3.11 or newer. CUDA's libraries come with torch.
ARG BASE=docker.io/library/debian:12.11-slim
FROM ${BASE}

# Triton and Inductor compile at run time, so the compilers and Python's headers stay in the image.
# Debian drops old builds from its archive, so its packages are pinned by the release alone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir uv==0.14.1
ENV PATH=/opt/venv/bin:$PATH

# The major version of CUDA: 13, or 12 for drivers below 580 and GPUs older than Turing.
ARG CUDA=13
WORKDIR /app
COPY requirements.txt ./
COPY scripts/install_requirements.sh scripts/
RUN sh scripts/install_requirements.sh "$CUDA" --python /opt/venv/bin/python --no-cache --compile-bytecode \
    && python -c "import torch, torchaudio; assert torch.version.cuda.startswith('$CUDA.')"

COPY . .
RUN pip install --no-cache-dir --no-deps --no-build-isolation -e . \
    && chmod -R a+rX /app \
    && install -d -m 1777 /data /outputs \
    && ln -s /outputs outputs \
    && find /tmp -mindepth 1 -delete

# A driver for any minor version of CUDA runs the libraries of the same major version.
ENV NVIDIA_REQUIRE_CUDA="cuda>=${CUDA}.0" \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    XDG_CACHE_HOME=/outputs/.cache
VOLUME ["/data", "/outputs"]
USER 1000:1000
ENTRYPOINT ["/bin/sh", "/app/scripts/entrypoint.sh"]
