# Debian's etcd, which is the one that the tests run.

# hadolint global ignore=DL3008
FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-client etcd-server \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 -m 700 /data
ENV ETCD_DATA_DIR=/data
USER 10001:10001
VOLUME /data
HEALTHCHECK --interval=5s --timeout=10s --start-period=30s CMD ["etcdctl", "endpoint", "health"]
ENTRYPOINT ["etcd"]
