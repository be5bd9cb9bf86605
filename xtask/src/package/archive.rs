//! Builds and checks the release archive, which is for an operator's laptop.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};

use super::{LICENCES, copy, dist_folder, report, tar};
use crate::{
    process::{Run, command},
    root,
};

/// Builds the release archive: the binary, its name as a kubectl plugin, completions and manual.
pub fn build(whydns: &Path) -> Result<PathBuf> {
    let name = format!(
        "whydns-{}-{}-{}",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    );
    let files = tempfile::tempdir()?;
    let path = dist_folder()?.join(format!("{name}.tar.gz"));
    let folder = files.path();
    copy(whydns, folder, "bin/whydns")?;
    symlink("whydns", folder.join("bin/kubectl-whydns"))?;
    for document in LICENCES.into_iter().chain(["README.md"]) {
        copy(&root().join(document), folder, &format!("share/doc/whydns/{document}"))?;
    }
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

    let mut archive = GzEncoder::new(File::create(&path)?, Compression::default());
    std::io::Write::write_all(&mut archive, &tar(folder, &name)?)?;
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
