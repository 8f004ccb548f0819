# From the repository's root: docker build -f deploy/docker/agent.Dockerfile -t kvwatch .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY kvwatch /source/kvwatch
COPY requirements/pins.txt /source/
RUN python -m venv /opt/kvwatch \
    && /opt/kvwatch/bin/pip install --no-cache-dir --constraint /source/pins.txt /source \
    # A .pth file of one dependency writes to the environment on its first run.
    && /opt/kvwatch/bin/kvwatch --version

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/kvwatch /opt/kvwatch
COPY deploy/docker/keep-running /usr/local/bin/
RUN groupadd --gid 19710 kvwatch \
    && useradd --uid 19710 --gid 19710 --no-create-home --shell /usr/sbin/nologin kvwatch \
    && install --directory --owner 19710 --group 19710 --mode 2770 /var/lib/kvwatch
ENV PATH=/opt/kvwatch/bin:$PATH \
    KVWATCH_DIR=/var/lib/kvwatch \
    KVWATCH_LOG_FORMAT=json \
    NVIDIA_DRIVER_CAPABILITIES=utility
USER 19710:19710
VOLUME /var/lib/kvwatch
EXPOSE 19710
ENTRYPOINT ["kvwatch"]
CMD ["run", "--listen", "0.0.0.0:19710"]
