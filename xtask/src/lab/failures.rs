//! Keeps the logs and the recordings of a live test that has failed, which would otherwise vanish with
//! its sandbox.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Result;

use super::sandbox::SCRATCH;
use crate::root;

/// Where they are kept, from the top of the checkout.
pub const FOLDER: &str = "target/failures";

/// The file in the sandbox that has the evidence of the latest answer.
pub const SAVED_EVIDENCE: &str = "evidence.json";

/// Returns the folder of the test `name`, from the top of the checkout.
fn folder_of(name: &str) -> PathBuf {
    let place = if super::in_vm() { "vm." } else { "" };
    Path::new(FOLDER).join(format!("{place}{}", name.replace("::", ".").replace('/', ".")))
}

/// Removes what an earlier failure of the test `name` left.
pub fn forget(name: &str) {
    let _ = fs::remove_dir_all(root().join(folder_of(name)));
}

/// Keeps the sandbox's logs and recordings that have changed `since` then, and returns the words that
/// say where they are and how to replay them.
pub fn keep(name: &str, since: SystemTime) -> String {
    let folder = folder_of(name);
    let mut kept = match copy(&root().join(&folder), since) {
        Ok(kept) => kept,
        Err(error) => return format!("cannot keep its logs in {}: {error}", folder.display()),
    };
    kept.sort();
    let mut words = format!("Its logs are in {}.", folder.display());
    for recording in kept.iter().filter(|name| name.ends_with(".recording")) {
        let path = folder.join(recording);
        words += &format!("\nReplay: cargo run -- trace --replay {}", path.display());
    }
    words
}

/// Copies them to `folder` and gives them to the owner of the checkout. Returns their names.
fn copy(folder: &Path, since: SystemTime) -> Result<Vec<String>> {
    fs::create_dir_all(folder)?;
    let owner = root().metadata()?;
    let give = |path: &Path| chown(path, Some(owner.uid()), Some(owner.gid()));
    folder.ancestors().take_while(|folder| *folder != root()).try_for_each(give)?;
    let mut kept = Vec::new();
    for entry in fs::read_dir(SCRATCH)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_evidence =
            name.ends_with(".log") || name.ends_with(".recording") || name == SAVED_EVIDENCE;
        if is_evidence && entry.metadata()?.modified()? >= since {
            fs::copy(entry.path(), folder.join(&name))?;
            give(&folder.join(&name))?;
            kept.push(name);
        }
    }
    Ok(kept)
}
