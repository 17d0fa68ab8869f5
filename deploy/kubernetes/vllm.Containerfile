# vLLM's image with the client added. From the repository's root:
# docker build -f deploy/kubernetes/vllm.Containerfile -t vllm-kvcached:0.4.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# The extension is built against an old glibc, so that it loads in the engine's image.
FROM rust:1-slim-bookworm AS rust

FROM python:3.11-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source/client

FROM $VLLM_IMAGE
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl \
    && python3 -I -c "import kvcached._native"
