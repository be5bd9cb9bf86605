# For those with a container engine; `cargo xtask image` needs none.
FROM rust:1.95-bookworm AS build
COPY . /src
RUN cargo install --locked --path /src/agent --root /out

FROM debian:bookworm-slim
COPY --from=build /out/bin/whydns /usr/bin/whydns
COPY LICENSE-MIT LICENSE-APACHE /usr/share/doc/whydns/
ENTRYPOINT ["/usr/bin/whydns"]
CMD ["agent"]
