//! Builds the released whydns from the repository's history, so that today's can be tested with it.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use super::{Profile, tools};
use crate::{
    package::image,
    process::{Run, cargo, command},
    root, target,
};

/// The commit whose command, agent and chart today's must keep working with.
const COMMIT: &str = "a9c8e2d";
const NAME: &str = "released";
/// The tag of its image.
pub const TAG: &str = "released";

/// The folder that [`build`] fills. It has the binary `whydns`, its `image.tar`, and the `source`.
pub fn folder() -> PathBuf {
    tools::cache().join(NAME)
}

/// Fills the folder, unless that has been done before.
pub fn build() -> Result<()> {
    let fill = |folder: &std::path::Path| {
        let source = folder.join("source");
        let archive = folder.join("source.tar");
        fs::create_dir_all(&source)?;
        let mut export = command(&format!("git archive {COMMIT} --output"));
        let exported = export.arg(&archive).current_dir(root()).read();
        exported.context("this needs a clone with the repository's whole history")?;
        tar::Archive::new(fs::File::open(&archive)?).unpack(&source)?;

        // Sharing today's target folder saves building the dependencies again. The different
        // optimisation level keeps cargo from mistaking one version's crates for the other's.
        let mut build = cargo("build --release --locked --package whydns");
        for package in ["whydns", "whydns-common"] {
            build.args(["--config", &format!("profile.release.package.{package}.opt-level=1")]);
        }
        build.arg("--target-dir").arg(target()).current_dir(&source).run()?;
        let binary = folder.join("whydns");
        fs::copy(target().join("release/whydns"), &binary)?;
        // This puts today's binary back in that place.
        Profile::Release.build_agent()?;
        image::write_whydns(&binary, TAG, &folder.join("image.tar"))
    };
    tools::install_once(NAME, COMMIT, "from git", fill).map(drop)
}
