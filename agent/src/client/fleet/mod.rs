//! The whole cluster's answer: asks the agents, merges their findings, and has one node's agent
//! check another's story.

#![forbid(unsafe_code)]

mod corroborate;
pub mod coverage;
mod dns_pods;
pub mod explain;
pub mod merge;
pub mod paths;
mod prometheus;
pub mod status;
pub mod survey;

use std::time::Duration;

use super::remote::ClusterOptions;
use crate::{protocol::values::duration, render::output::Format};

pub use merge::Merged;
pub use survey::Fleet;

/// The flags of every command that looks back.
#[derive(Clone, Debug, clap::Args)]
pub struct Window {
    /// How far to look back; agents remember an hour
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    pub since: Duration,

    /// Text, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    pub output: Format,

    #[command(flatten)]
    pub cluster: ClusterOptions,
}

/// The flags of the commands that ask every node.
#[derive(Clone, Debug, clap::Args)]
pub struct Scope {
    /// The node label that names its group [default: EKS's, eksctl's, Karpenter's, GKE's or AKS's]
    #[arg(long, value_name = "LABEL", value_parser = |text: &str| Ok::<_, String>(text.trim().to_owned()))]
    pub group_by: Option<String>,

    /// Read the Prometheus that scrapes the agents, instead of asking each node
    #[arg(long, value_name = "URL", value_parser = prometheus::url)]
    pub prometheus: Option<hyper::Uri>,
}

/// `false` for an open fault; `None` if there is none, but not everything was seen.
fn health<'a>(mut findings: impl Iterator<Item = &'a Merged>, all_seen: bool) -> Option<bool> {
    if findings.any(Merged::is_open_fault) { Some(false) } else { all_seen.then_some(true) }
}
