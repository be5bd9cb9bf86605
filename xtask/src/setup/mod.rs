//! Installs the tools that the tasks need, and builds whydns.

pub mod ebpf;
pub mod released;
pub mod tools;

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    process::{Run, cargo},
    target,
};

/// Builds the release binary, on a fresh build of the kernel programs.
pub fn build() -> Result<PathBuf> {
    ebpf::build()?;
    build_agent()
}

/// Builds the release binary with the checked-in kernel programs, which needs only stable Rust.
pub fn build_agent() -> Result<PathBuf> {
    cargo("build --release --locked --package whydns").run()?;
    Ok(target().join("release/whydns"))
}
