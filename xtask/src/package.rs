//! What is shipped: the image and the release archive.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    process::{Run, command},
    root, target,
};

const LICENCES: [&str; 2] = ["LICENSE-MIT", "LICENSE-APACHE"];

fn dist_folder() -> Result<PathBuf> {
    let folder = target().join("dist");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Copies `program` to `destination` below `root`, with the shared libraries that it needs.
pub fn install(program: &Path, root: &Path, destination: &str) -> Result<()> {
    // ldd fails on a static program, which needs nothing.
    let needs = command("ldd").arg(program).read().unwrap_or_default();
    let libraries: BTreeSet<_> =
        needs.split_whitespace().filter(|word| word.starts_with('/')).collect();
    libraries.into_iter().try_for_each(|library| copy(Path::new(library), root, library))?;
    copy(program, root, destination)
}

fn copy(from: &Path, root: &Path, to: &str) -> Result<()> {
    let to = root.join(to.trim_start_matches('/'));
    fs::create_dir_all(to.parent().context("no folder")?)?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display())).map(drop)
}

/// A tar of `folder`, under `prefix`, that is the same whenever and by whomever it is made.
fn tar(folder: &Path, prefix: &str) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.append_dir_all(prefix, folder)?;
    Ok(archive.into_inner()?)
}

/// Writes the files in `folder` as an image of one layer, in the format of `docker save`.
pub fn write_image(
    folder: &Path,
    tag: &str,
    entrypoint: &[&str],
    default: &[&str],
    path: &Path,
) -> Result<()> {
    let layer = tar(folder, ".")?;
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": {"Entrypoint": entrypoint, "Cmd": default, "Env": ["PATH=/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{:x}", Sha256::digest(&layer))]},
    });
    let config = config.to_string();
    let config_name = format!("{:x}.json", Sha256::digest(&config));
    let manifest =
        json!([{"Config": config_name, "RepoTags": [tag], "Layers": ["layer.tar"]}]).to_string();
    let mut image = tar::Builder::new(File::create(path)?);
    for (name, bytes) in [
        ("manifest.json", manifest.as_bytes()),
        (&config_name, config.as_bytes()),
        ("layer.tar", &layer),
    ] {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        image.append_data(&mut header, name, bytes)?;
    }
    Ok(image.finish()?)
}

/// Builds `whydns:dev`: the binary and this machine's C library, and nothing else to run.
pub fn image(whydns: &Path) -> Result<PathBuf> {
    let files = tempfile::tempdir()?;
    let path = dist_folder()?.join("whydns-image.tar");
    install(whydns, files.path(), "usr/bin/whydns")?;
    for licence in LICENCES {
        copy(&root().join(licence), files.path(), &format!("usr/share/doc/whydns/{licence}"))?;
    }
    for notice in ["/usr/share/doc/libc6/copyright", "/usr/share/doc/libgcc-s1/copyright"]
        .into_iter()
        .filter(|it| Path::new(it).exists())
    {
        copy(Path::new(notice), files.path(), notice)?;
    }
    write_image(files.path(), "whydns:dev", &["/usr/bin/whydns"], &["agent"], &path)?;
    report(path)
}

/// Builds the release archive: the binary, its name as a kubectl plugin, completions and manual.
pub fn dist(whydns: &Path) -> Result<PathBuf> {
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
        fs::write(script, std::process::Command::new(whydns).args(["completions", shell]).read()?)?;
    }
    fs::create_dir_all(folder.join("share/man/man1"))?;
    std::process::Command::new(whydns).arg("man").arg(folder.join("share/man/man1")).run()?;

    let mut archive = GzEncoder::new(File::create(&path)?, Compression::default());
    std::io::Write::write_all(&mut archive, &tar(folder, &name)?)?;
    archive.finish()?;
    report(path)
}

fn report(path: PathBuf) -> Result<PathBuf> {
    eprintln!(
        "Wrote {} ({:.1} MiB)",
        path.display(),
        fs::metadata(&path)?.len() as f64 / f64::from(1 << 20)
    );
    Ok(path)
}

/// Unpacks the archive, and checks that what is in it works.
pub fn check_dist(archive: &Path) -> Result<()> {
    let unpacked = tempfile::tempdir()?;
    command("tar --extract --strip-components=1 --file")
        .arg(archive)
        .current_dir(&unpacked)
        .run()?;
    let help = std::process::Command::new(unpacked.path().join("bin/kubectl-whydns"))
        .arg("--help")
        .read()?;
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
