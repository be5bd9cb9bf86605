//! Writes container images, without a container engine.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{LICENCES, copy, dist_folder, install, report, tar};
use crate::root;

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

/// Builds the image `whydns:dev`, and returns its path.
pub fn build(whydns: &Path) -> Result<PathBuf> {
    let path = dist_folder()?.join("whydns-image.tar");
    write_whydns(whydns, "dev", &path)?;
    report(path)
}

/// Writes an image that has the binary and this machine's C library, and nothing else to run.
pub fn write_whydns(whydns: &Path, tag: &str, path: &Path) -> Result<()> {
    let files = tempfile::tempdir()?;
    install(whydns, files.path(), "usr/bin/whydns")?;
    for licence in LICENCES {
        copy(&root().join(licence), files.path(), &format!("usr/share/doc/whydns/{licence}"))?;
    }
    for notice in ["/usr/share/doc/libc6/copyright", "/usr/share/doc/libgcc-s1/copyright"]
        .into_iter()
        .filter(|notice| Path::new(notice).exists())
    {
        copy(Path::new(notice), files.path(), notice)?;
    }
    write_image(files.path(), &format!("whydns:{tag}"), &["/usr/bin/whydns"], &["agent"], path)
}
