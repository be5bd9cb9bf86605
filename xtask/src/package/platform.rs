//! The platforms that a release is for, and the static binaries for those that run Linux.

use std::{env::consts, fs, path::Path};

use anyhow::Result;

use crate::{
    process::{Run, cargo},
    setup::{ebpf, tools},
    target,
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub struct Platform {
    /// These two are as Kubernetes, registries and krew spell them.
    pub os: &'static str,
    pub architecture: &'static str,
    /// The architecture as Rust and QEMU spell it.
    pub machine: &'static str,
}

pub const PLATFORMS: [Platform; 4] = [
    Platform { os: "linux", architecture: "amd64", machine: "x86_64" },
    Platform { os: "linux", architecture: "arm64", machine: "aarch64" },
    Platform { os: "darwin", architecture: "amd64", machine: "x86_64" },
    Platform { os: "darwin", architecture: "arm64", machine: "aarch64" },
];

impl Platform {
    pub fn linux() -> impl Iterator<Item = Self> {
        PLATFORMS.into_iter().filter(|platform| platform.os == "linux")
    }

    pub fn native() -> Self {
        Self::linux().find(|it| it.machine == consts::ARCH).expect("whydns needs x86-64 or arm64")
    }

    /// The name of its binary in a release, which is also the name that `--ephemeral` looks for.
    pub fn binary(self) -> String {
        format!("whydns-{}-{}", self.os, self.architecture)
    }

    /// Builds this Linux platform's static binary into `folder`.
    pub fn build(self, folder: &Path) -> Result<()> {
        // The flags reach only the last crate, so the others are shared with an ordinary build.
        let arguments = "rustc --release --locked --package whydns --bin whydns";
        let (mut build, built) = if self == Self::native() {
            (cargo(arguments), target().join("release/whydns"))
        } else {
            let triple = format!("{}-unknown-linux-gnu", self.machine);
            let compiler = format!("{}-linux-gnu-gcc", self.machine);
            let package = format!("g++-{}-linux-gnu", self.machine.replace('_', "-"));
            tools::apt(&[(&compiler, &package)])?;
            let mut build = ebpf::cargo_with_library(&format!(
                "{arguments} --target {triple} -Z build-std --config 'target.{triple}.linker=\"{compiler}\"'"
            ))?;
            // In the usual folder, build scripts would run again now, and once more for the next build.
            let own_folder = target().join("cross");
            build.arg("--target-dir").arg(&own_folder);
            (build, own_folder.join(triple).join("release/whydns"))
        };
        build.args(["--", "-C", "target-feature=+crt-static", "-C", "strip=symbols"]).run()?;
        fs::create_dir_all(folder)?;
        Ok(fs::copy(built, folder.join(self.binary())).map(drop)?)
    }
}
