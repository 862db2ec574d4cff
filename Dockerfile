FROM python:3.11-slim-bookworm

# Triton and the CPU kernels compile at the first start.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_CONSTRAINT=/etc/tailrace-constraints.txt
COPY deploy/constraints.txt /etc/tailrace-constraints.txt

# For GPUs, leave this empty: PyPI's build brings CUDA's libraries and Triton with it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

ARG EXTRAS=tracing
COPY pyproject.toml README.md /src/
COPY app /src/app
RUN pip install "/src[$EXTRAS]" && rm -rf /src

RUN useradd --uid 10001 --create-home tailrace && install --directory --owner tailrace /cache
USER 10001
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

ENV TAILRACE_HOST=0.0.0.0 TAILRACE_PORT=8000
EXPOSE 8000
# The start period covers a first download.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m --retries=6 \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['TAILRACE_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tailrace"]
CMD ["serve"]
