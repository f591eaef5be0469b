# Towpath with HAProxy and the example app. docs/guides/docker.md shows how to add an app of your own.

# Debian's archive drops a version when it is replaced, so a pinned one would break the build.
# hadolint global ignore=DL3008

FROM debian:12-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY towpath towpath
RUN python3 -m venv /opt/towpath && /opt/towpath/bin/pip install --no-cache-dir .

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl haproxy python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 towpath \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/towpath --no-log-init towpath \
    && install -d -o towpath -g towpath -m 700 /var/lib/towpath
COPY --from=build /opt/towpath /opt/towpath
COPY deploy/docker/entrypoint /usr/local/bin/towpath-entrypoint
COPY examples/hello /app

# Towpath's environment comes last, so that an app's `python3` is not Towpath's.
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/towpath/bin \
    HOME=/var/lib/towpath \
    TOWPATH_STATE_DIR=/var/lib/towpath/state \
    TOWPATH_BIND=0.0.0.0
USER 10001:10001
WORKDIR /app
VOLUME /var/lib/towpath
EXPOSE 7400 8000 8443 9000 9443

# A node is healthy when its proxy is, and a controller when its API is.
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
    CMD ["sh", "-c", "curl -fsm 2 --noproxy '*' http://127.0.0.1:${TOWPATH_HTTP_PORT:-8000}/-/healthz || curl -fsm 2 --noproxy '*' http://127.0.0.1:7400/healthz"]
# With -s, tini adopts orphans also where it is not process 1, as under `docker run --init`.
ENTRYPOINT ["tini", "-s", "--", "towpath-entrypoint"]
CMD ["up", "apps.yaml"]
