# Adds the hooks to an SGLang image, and changes none of its packages. From the repository's root:
# docker build -f deploy/docker/engine.Dockerfile --build-arg ENGINE_IMAGE=IMAGE -t sglang-kvwatch .
ARG ENGINE_IMAGE
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY kvwatch /source/kvwatch
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM ${ENGINE_IMAGE}
COPY --from=build /wheels /tmp/kvwatch-wheels
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-deps --no-index /tmp/kvwatch-wheels/*.whl \
    && python3 -c "import kvwatch.engine_hooks.sglang.plugin"
ENV KVWATCH_DIR=/var/lib/kvwatch
