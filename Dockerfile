ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE requirements.lock ./
COPY client client
COPY service service
RUN python3 -m venv /opt/shardserve \
    && /opt/shardserve/bin/pip install --no-cache-dir --constraint requirements.lock . \
    && /opt/shardserve/bin/shardserve --version | grep 'parser: native'

FROM ${BASE}
RUN useradd --uid 10001 shardserve && install -d -o shardserve /cache /data
COPY --from=build /opt/shardserve /opt/shardserve
ENV PATH=/opt/shardserve/bin:/usr/local/bin:/usr/bin:/bin \
    SHARDSERVE_HOST=0.0.0.0 \
    SHARDSERVE_CACHE_DIR=/cache
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["shardserve"]
CMD ["serve", "/data"]
