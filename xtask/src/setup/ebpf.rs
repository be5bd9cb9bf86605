//! Builds the kernel programs on stable Rust, and keeps the checked-in object in step with its
//! sources.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::tools;
use crate::{
    process::{Run, cargo, command, find},
    root, target,
};

const LINKER_VERSION: &str = "0.13.0";
const OBJECT: &str = "agent/bpf/whydns.o";
/// The file that holds the hash of the sources from which the checked-in object was built.
const STAMP: &str = "agent/bpf/sources.sha256";

/// Builds the programs, and updates the checked-in object and its record of the sources.
pub fn build() -> Result<()> {
    bpf_cargo("build")?.run()?;
    for (path, content) in
        [(OBJECT, fs::read(built("whydns-bpf"))?), (STAMP, sources_hash()?.into_bytes())]
    {
        // A file that has not changed is not written, which spares the agent a rebuild.
        if fs::read(root().join(path)).ok().as_ref() != Some(&content) {
            eprintln!("Updated {path}");
            fs::write(root().join(path), content)?;
        }
    }
    Ok(())
}

/// Fails if the sources have changed since the checked-in object was built.
pub fn check_current() -> Result<()> {
    let recorded = fs::read_to_string(root().join(STAMP)).unwrap_or_default();
    ensure!(
        recorded == sources_hash()?,
        "{OBJECT} is older than its sources: run `cargo xtask ebpf` and commit the result"
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    bpf_cargo("clippy")?.args(["--", "--deny", "warnings"]).run()
}

/// Returns the path at which a build leaves the object of this name.
pub fn built(name: &str) -> PathBuf {
    target().join("bpfel-unknown-none/ebpf").join(name)
}

fn sources_hash() -> Result<String> {
    let mut paths = vec![root().join("ebpf/Cargo.toml"), root().join("common/Cargo.toml")];
    for folder in ["ebpf/src", "common/src"] {
        paths.extend(fs::read_dir(root().join(folder))?.flatten().map(|entry| entry.path()));
    }
    paths.sort();
    let mut hash = Sha256::new();
    for path in paths {
        hash.update(path.strip_prefix(root())?.as_os_str().as_encoded_bytes());
        hash.update(fs::read(&path)?);
    }
    Ok(format!("{:x}\n", hash.finalize()))
}

fn sysroot() -> Result<PathBuf> {
    Ok(command("rustc --print sysroot").read()?.trim().into())
}

/// Makes a stable cargo command that can build the standard library, for a target that the
/// toolchain lacks.
pub fn cargo_with_library(arguments: &str) -> Result<Command> {
    let mut cargo = cargo(arguments);
    cargo.env("RUSTC_BOOTSTRAP", "1");
    if let Some(library) = library_sources(&sysroot()?)? {
        // This variable is cargo's only way to take the library's sources from outside the
        // toolchain, which is not ours to change.
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    }
    Ok(cargo)
}

/// Makes a command that runs cargo's `verb` on the kernel programs.
fn bpf_cargo(verb: &str) -> Result<Command> {
    let arguments = "--locked --package whydns-ebpf --features bpf --profile ebpf --target bpfel-unknown-none -Z build-std=core";
    let mut cargo = cargo_with_library(&format!("{verb} {arguments}"))?;
    let sysroot = sysroot()?;
    let path = [linker(&sysroot)?.into_os_string(), env::var_os("PATH").unwrap_or_default()]
        .join(":".as_ref());
    // The linker uses Rust's own LLVM.
    cargo.env("PATH", path).env("LD_LIBRARY_PATH", sysroot.join("lib"));
    Ok(cargo)
}

/// Returns a field of `rustc -vV`.
fn rustc(field: &str) -> Result<String> {
    let text = command("rustc -vV").read()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("rustc does not give its {field}"))?.to_owned())
}

/// Installs the standard library's sources if they are missing. Returns their folder if that is
/// outside the toolchain.
fn library_sources(sysroot: &Path) -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let release = rustc("release")?;
    let name = format!("rust-src-{release}");
    if sysroot.join(LIBRARY).exists() {
        return Ok(None);
    }
    if !tools::cache().join(&name).exists() && find("rustup").is_some() {
        eprintln!("Installing with rustup: rust-src");
        if command("rustup component add rust-src").read().is_ok() {
            return Ok(None);
        }
    }
    Ok(Some(tools::conda(&name, &[&format!("rust-src={release}")])?.join(LIBRARY)))
}

/// Returns the folder of a `bpf-linker` that was built against this toolchain's LLVM, and builds it
/// if need be.
fn linker(sysroot: &Path) -> Result<PathBuf> {
    let prefix = tools::cache().join(format!("bpf-linker-{LINKER_VERSION}-{}", rustc("release")?));
    if !prefix.join("bin/bpf-linker").exists() {
        eprintln!(
            "Installing bpf-linker {LINKER_VERSION} into {}, which takes a minute or two",
            prefix.display()
        );
        let llvm = tempfile::tempdir()?;
        let mut libraries = fs::read_dir(sysroot.join("lib"))?.flatten();
        let library =
            libraries.find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."));
        let library = library
            .context("this Rust toolchain has no LLVM library of its own; use one from rustup")?;
        fs::create_dir(llvm.path().join("lib"))?;
        for name in [library.file_name(), "libLLVM.so".into()] {
            symlink(library.path(), llvm.path().join("lib").join(name))?;
        }
        let version = rustc("LLVM version")?;
        let major = version.split('.').next().unwrap_or_default();
        // The linker leaves all the real work to LLVM, so it is not worth optimising.
        let install = format!(
            "install bpf-linker@{LINKER_VERSION} --debug --locked --no-default-features --features llvm-{major} --root"
        );
        cargo(&install).arg(&prefix).env("LLVM_PREFIX", llvm.path()).read()?;
    }
    Ok(prefix.join("bin"))
}
