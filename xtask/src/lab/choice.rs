//! Chooses live tests by their level and their names.

use std::path::PathBuf;

use anyhow::Result;
use wildmatch::WildMatch;

use crate::setup::Profile;

/// The scenarios or cluster steps that are asked for. With nothing set, they are the quick ones.
#[derive(Clone, Default, clap::Args)]
pub struct TestChoice {
    /// Run every test and not only the quick ones, against the release build
    #[arg(long)]
    pub full: bool,
    /// Run the tests whose names contain one of these, such as drops:: or 'healthy::*/v6'
    pub patterns: Vec<String>,
}

impl TestChoice {
    /// Builds the binary that these tests run against.
    pub fn build(&self) -> Result<PathBuf> {
        Profile::for_tests(self.full).build()
    }

    /// Returns the arguments that pass this choice on to another xtask process.
    pub fn arguments(&self) -> Vec<String> {
        self.full.then(|| "--full".into()).into_iter().chain(self.patterns.clone()).collect()
    }

    /// Says whether the test `name` is to run.
    pub fn includes(&self, name: &str, is_quick: bool) -> bool {
        if self.patterns.is_empty() {
            return is_quick || self.full;
        }
        let glob = |pattern: &String| WildMatch::new(&format!("*{}*", pattern.to_lowercase()));
        self.patterns.iter().any(|pattern| glob(pattern).matches(name))
    }
}

/// Turns a test function's path into the name that the test is printed and chosen by, which is
/// `MODULE::NAME/VARIANT`.
pub fn test_name(path: &str, variant: &str) -> String {
    let (modules, function) = path.rsplit_once("::").expect("a test is inside a module");
    let module = modules.rsplit("::").next().unwrap_or(modules);
    format!("{module}::{function}/{variant}")
}
