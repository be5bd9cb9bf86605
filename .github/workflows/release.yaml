# Publishes a release when a tag such as v0.1.0 is pushed. It needs the repository variable REGISTRY
# (HOST/PATH), and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  macos:
    runs-on: macos-latest
    strategy:
      matrix:
        include:
          - {target: aarch64-apple-darwin, name: whydns-darwin-arm64}
          - {target: x86_64-apple-darwin, name: whydns-darwin-amd64}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95 && rustup target add ${{ matrix.target }}
      - run: cargo build --release --locked --package whydns --target ${{ matrix.target }}
      - run: cp target/${{ matrix.target }}/release/whydns ${{ matrix.name }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: ${{ matrix.name }}

  publish:
    needs: macos
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: prebuilt
          merge-multiple: true
      - run: rustup default 1.95
      - name: The tag must be the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      # Both skopeo and helm read Docker's credentials.
      - name: Log in to the registry
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: printenv REGISTRY_PASSWORD | docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
      - name: Build, and push the image and the chart
        run: >-
          cargo xtask release --prebuilt prebuilt --push "$REGISTRY"
          --download-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --generate-notes target/dist/*
