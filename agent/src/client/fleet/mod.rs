//! The whole cluster's answer. It asks the agents, merges their findings, and has one node's agent
//! check what another's says.
//!
//! Findings stay evidence throughout: [`merge`] gathers it, [`corroborate`], [`slowness`] and
//! [`dns_pods`] add to it, [`link`] puts symptoms under their causes, and only [`wording`] makes the
//! sentences.

mod agents;
mod corroborate;
pub mod coverage;
mod departed;
pub mod dns_pods;
mod dns_service;
pub mod explain;
mod link;
pub mod merge;
mod missing;
pub mod names;
pub mod paths;
pub mod probe;
pub mod prometheus;
mod relay;
mod slowness;
pub mod status;
pub mod survey;
pub mod traffic;
mod wording;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::protocol::answers::{DnsPod, MissingAgents, ServiceCheck, SilentNode};

pub use agents::LiveFleet;

/// Each node's name, with its node group if it has one.
pub type NodeGroups = BTreeMap<String, Option<String>>;

/// A cluster's nodes, and the means to ask about them.
pub trait Fleet {
    fn nodes(&self) -> &NodeGroups;

    /// Asks the agent on `node` one question.
    async fn get<T: DeserializeOwned>(&self, node: &str, url: &str, deadline: Instant)
    -> Result<T>;

    /// The nodes that can run no agent, each with the reason. They are not among [`Self::nodes`].
    fn unsupported(&self) -> &[SilentNode];

    async fn dns_pods(&self) -> Result<Vec<DnsPod>>;

    async fn dns_service(&self) -> ServiceCheck;

    /// Why some nodes have no running agent, if any has none.
    async fn missing_agents(&self) -> Vec<MissingAgents>;
}
