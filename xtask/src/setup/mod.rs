//! Installs the tools that the tasks need, and builds whydns.

pub mod debian;
pub mod ebpf;
pub mod tools;

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    package::platform::Platform,
    process::{Run, cargo},
    target,
};

/// A way to compile whydns.
#[derive(Clone, Copy)]
pub enum Profile {
    /// None of whydns is optimised, so it builds soonest. That is fast enough for a demo.
    Sketch,
    /// Only the code that handles packets is optimised, so it builds in half the time. Its
    /// assertions and overflow checks are on.
    Quick,
    /// It is the static binary that users get.
    Release,
}

impl Profile {
    /// Returns the profile that tests run against, with or without `--full`.
    pub fn for_tests(full: bool) -> Self {
        if full { Self::Release } else { Self::Quick }
    }

    /// Builds whydns on a fresh build of the kernel programs, and returns the binary's path.
    pub fn build(self) -> Result<PathBuf> {
        ebpf::build()?;
        self.build_agent()
    }

    /// Builds whydns with the checked-in kernel programs, which needs only stable Rust.
    pub fn build_agent(self) -> Result<PathBuf> {
        let arguments = match self {
            Self::Sketch => {
                "--config profile.dev.package.whydns-core.opt-level=0 --config profile.dev.package.whydns-diagnose.debug=false \
                 --config profile.dev.package.whydns.debug=false --config profile.dev.package.whydns.strip=true \
                 --config profile.dev.package.whydns.incremental=false"
            }
            // With this feature it shares all its dependencies with `cargo test`.
            Self::Quick => {
                "--features whydns-diagnose/testing --config profile.dev.package.whydns.opt-level=1 \
                 --config profile.dev.package.whydns.debug=false --config profile.dev.package.whydns.strip=true"
            }
            Self::Release => return Platform::native().build(&target().join("dist")),
        };
        cargo(&format!("build --locked --package whydns {arguments}")).run()?;
        Ok(target().join("debug/whydns"))
    }
}
