//! Builds and checks the release archive, which is for an operator's laptop.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};

use super::{VERSION, copy, copy_notices, dist_folder, platform::Platform, report, tar};
use crate::{
    process::{Run, command},
    root,
};

/// The name of a platform's archive without its ending, and of the folder in it.
pub fn name(platform: Platform) -> String {
    format!("whydns-{VERSION}-{}-{}", platform.os, platform.machine)
}

/// Builds the archive of `whydns`, which is a binary for this machine.
pub fn build(whydns: &Path) -> Result<PathBuf> {
    let files = tempfile::tempdir()?;
    copy(whydns, files.path(), "bin/whydns")?;
    complete(files.path(), whydns, Platform::native(), &dist_folder()?)
}

/// Builds a platform's archive in `folder`, which has the release's binaries.
pub fn of_release(platform: Platform, folder: &Path) -> Result<PathBuf> {
    let files = tempfile::tempdir()?;
    copy_binaries(platform, folder, &files.path().join("bin"))?;
    complete(files.path(), &folder.join(Platform::native().binary()), platform, folder)
}

/// Copies a platform's binary, and beside it those that `--ephemeral` sends to other kinds of node.
pub(super) fn copy_binaries(platform: Platform, from: &Path, to: &Path) -> Result<()> {
    copy(&from.join(platform.binary()), to, "whydns")?;
    let mut others = Platform::linux().filter(|other| *other != platform).map(Platform::binary);
    others.try_for_each(|name| copy(&from.join(&name), to, &name))
}

/// Adds the name of the kubectl plugin, the completions and the manual to the binaries in `folder`,
/// and packs it into `out`. It runs `whydns` to write those.
fn complete(folder: &Path, whydns: &Path, platform: Platform, out: &Path) -> Result<PathBuf> {
    symlink("whydns", folder.join("bin/kubectl-whydns"))?;
    copy_notices(folder, "share/doc/whydns")?;
    copy(&root().join("README.md"), folder, "share/doc/whydns/README.md")?;
    let places = [
        ("bash", "bash-completion/completions/whydns"),
        ("zsh", "zsh/site-functions/_whydns"),
        ("fish", "fish/vendor_completions.d/whydns.fish"),
    ];
    for (shell, place) in places {
        let script = folder.join("share").join(place);
        fs::create_dir_all(script.parent().context("no folder")?)?;
        fs::write(script, Command::new(whydns).args(["completions", shell]).read()?)?;
    }
    fs::create_dir_all(folder.join("share/man/man1"))?;
    Command::new(whydns).arg("man").arg(folder.join("share/man/man1")).run()?;
    let name = name(platform);
    compress(folder, &name, out.join(format!("{name}.tar.gz")))
}

/// Writes `folder` to `path` as a gzipped tar file, in which it is called `prefix`.
pub(super) fn compress(folder: &Path, prefix: &str, path: PathBuf) -> Result<PathBuf> {
    let mut archive = GzEncoder::new(File::create(&path)?, Compression::default());
    std::io::Write::write_all(&mut archive, &tar(folder, prefix)?)?;
    archive.finish()?;
    report(path)
}

/// Unpacks the archive, and checks that what is in it works.
pub fn check(archive: &Path) -> Result<()> {
    let unpacked = tempfile::tempdir()?;
    command("tar --extract --strip-components=1 --file")
        .arg(archive)
        .current_dir(&unpacked)
        .run()?;
    let help = Command::new(unpacked.path().join("bin/kubectl-whydns")).arg("--help").read()?;
    ensure!(help.contains("Usage: kubectl whydns"), "the plugin does not know its name:\n{help}");
    for (file, text) in [
        ("man/man1/whydns-trace.1", r"\-\-failures"),
        ("bash-completion/completions/whydns", "--cluster-dns"),
    ] {
        ensure!(
            fs::read_to_string(unpacked.path().join("share").join(file))?.contains(text),
            "{file} lacks {text}"
        );
    }
    Ok(())
}
