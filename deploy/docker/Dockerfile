# From the repository's root: docker build -f deploy/docker/Dockerfile -t labfabric .
FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 7400 --create-home --home-dir /var/lib/labfabric labfabric
COPY --from=build /usr/local/bin/labfabric /usr/local/bin/
USER labfabric
WORKDIR /var/lib/labfabric
VOLUME /var/lib/labfabric
ENTRYPOINT ["labfabric"]
CMD ["demo"]
