# Any Debian-based image with Python 3.11 or later, its venv module and its headers.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=arrow,cloud
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE requirements.lock ./
COPY client client
COPY service service
# The C extension is optional to pip, and an image without it would only be slow.
RUN python3 -m venv /opt/shardserve \
    && /opt/shardserve/bin/pip install --no-cache-dir --constraint requirements.lock ".[${EXTRAS}]" \
    && /opt/shardserve/bin/shardserve --version | grep 'parser: native'

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin shardserve \
    && install -d /data \
    && install -d -o shardserve -g root -m 775 /cache
COPY --from=build /opt/shardserve /opt/shardserve
COPY --chmod=644 deploy/healthcheck.py /opt/shardserve/healthcheck.py
ENV PATH=/opt/shardserve/bin:/usr/local/bin:/usr/bin:/bin \
    SHARDSERVE_HOST=0.0.0.0 \
    SHARDSERVE_CACHE_DIR=/cache
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python3", "/opt/shardserve/healthcheck.py"]
ENTRYPOINT ["shardserve"]
CMD ["serve", "/data"]
