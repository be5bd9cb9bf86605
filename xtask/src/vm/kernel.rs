//! The kernels that the VM can boot, which are Debian's cloud kernels.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::setup::{
    debian::{DEBIAN_11, DEBIAN_12, DebianArchive},
    tools,
};

#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub enum GuestKernel {
    /// It has neither drop reasons nor tcx
    #[value(name = "5.10")]
    Oldest,
    /// It has no tcx
    #[value(name = "6.1")]
    Usual,
    #[value(name = "6.12")]
    Newest,
    /// 6.12 for arm64
    Arm64,
}

impl GuestKernel {
    fn series(self) -> &'static str {
        match self {
            Self::Oldest => "5.10",
            Self::Usual => "6.1",
            Self::Newest | Self::Arm64 => "6.12",
        }
    }

    /// Downloads and unpacks the newest kernel of its series, unless one is cached. Returns its folder
    /// and its release.
    pub fn fetch(self) -> Result<(PathBuf, String)> {
        let series = self.series();
        let architecture = if self == Self::Arm64 { "arm64" } else { "amd64" };
        let name = format!("linux-{series}-{architecture}");
        let folder = tools::install_once(&name, &name, "from Debian's packages", |folder| {
            let debian = if self == Self::Oldest { DEBIAN_11 } else { DEBIAN_12 };
            let archive = DebianArchive::open(debian, architecture)?;
            let names = archive.names_starting(&format!("linux-image-{series}."))?;
            let numbers = |name: &&str| {
                name.split(['.', '-'])
                    .filter_map(|part| part.parse::<u32>().ok())
                    .collect::<Vec<_>>()
            };
            let ending = format!("-cloud-{architecture}-unsigned");
            let package = names.lines().filter(|name| name.ends_with(&ending)).max_by_key(numbers);
            archive.unpack(package.with_context(|| format!("Debian has no {name}"))?, folder)
        })?;
        let modules = fs::read_dir(folder.join("lib/modules"))?.next();
        let release = modules.context("the kernel package has no modules")??.file_name();
        Ok((folder, release.to_string_lossy().into_owned()))
    }

    /// The emulator with its machine, and the name of that machine's console.
    pub fn machine(self) -> (&'static str, &'static str) {
        match self {
            Self::Oldest | Self::Usual => ("qemu-system-x86_64 -smp 2", "ttyS0"),
            // On two emulated CPUs 6.12 sometimes panics at boot: one runs code that the other is patching.
            Self::Newest => ("qemu-system-x86_64 -smp 1", "ttyS0"),
            Self::Arm64 => ("qemu-system-aarch64 -machine virt -cpu cortex-a72 -smp 2", "ttyAMA0"),
        }
    }
}
