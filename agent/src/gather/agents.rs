//! The agents of a real cluster, which are reached through its API server.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};
use whydns_diagnose::model::{ClusterNode, Unread};

use crate::{
    api,
    gather::{
        ephemeral::twin::Twin,
        remote::{AgentPod, ApiServer, ensure_among},
    },
    kubernetes::{group_of, why_unsupported},
};

/// A cluster's nodes, and the means to ask their agents.
pub trait Fleet {
    /// They are in the order of their names.
    fn nodes(&self) -> &[ClusterNode];

    /// Asks the agent on `node` one question.
    async fn get<T: DeserializeOwned>(&self, node: &str, url: &str, deadline: Instant)
    -> Result<T>;

    /// The nodes on which an installed agent should be running, and is not.
    fn nodes_without_agents(&self) -> Vec<String> {
        Vec::new()
    }
}

impl Fleet for Twin {
    fn nodes(&self) -> &[ClusterNode] {
        std::slice::from_ref(&self.node)
    }

    async fn get<T: DeserializeOwned>(&self, _: &str, url: &str, _: Instant) -> Result<T> {
        self.get(url).await
    }
}

/// For a question that can do without agents.
impl<F: Fleet> Fleet for Option<F> {
    fn nodes(&self) -> &[ClusterNode] {
        self.as_ref().map_or(&[], F::nodes)
    }

    async fn get<T: DeserializeOwned>(
        &self,
        node: &str,
        url: &str,
        deadline: Instant,
    ) -> Result<T> {
        self.as_ref().context("there are no agents")?.get(node, url, deadline).await
    }
}

pub struct LiveFleet<'a> {
    cluster: &'a ApiServer,
    nodes: Vec<ClusterNode>,
    /// The agents, by the names of their nodes.
    agents: BTreeMap<String, AgentPod>,
    /// A token that all of them accept.
    token: String,
    /// The same for sending queries, once that has been asked for.
    token_to_send: String,
    /// Why there is no such token, if it was refused.
    refusal: Option<Unread>,
}

impl<'a> LiveFleet<'a> {
    /// Lists the nodes and the agents. `group_by` is the label that names a node's group.
    pub async fn find(cluster: &'a ApiServer, group_by: Option<&str>) -> Result<Self> {
        let (labelled, mut agents) = tokio::try_join!(cluster.node_labels(), cluster.agents(None))?;
        let running = agents.iter().filter(|agent| agent.trouble.is_none());
        let with_agents: BTreeSet<_> = running.map(|agent| &agent.node).collect();
        let mut nodes = Vec::new();
        for (node, labels) in labelled {
            let unsupported = if with_agents.contains(&node) {
                None
            } else {
                why_unsupported(&labels).map(Unread::new)
            };
            nodes.push(ClusterNode { node, group: group_of(&labels, group_by), unsupported });
        }
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        if let Some(label) = group_by {
            let is_in_use = nodes.iter().all(|it| it.unsupported.is_some())
                || nodes.iter().any(|it| it.group.is_some());
            ensure!(is_in_use, "no node has the label {label}");
        }
        // During an upgrade a node has two agents. The one that runs is sorted last, so that it
        // replaces the other in the map.
        agents.sort_by_key(|agent| agent.trouble.is_none());
        let token = match agents.last().filter(|agent| agent.trouble.is_none()) {
            Some(agent) => cluster.token(agent).await?,
            None => String::new(),
        };
        let agents = agents.into_iter().map(|agent| (agent.node.clone(), agent)).collect();
        Ok(Self { cluster, nodes, agents, token, token_to_send: String::new(), refusal: None })
    }

    /// Gets the permission to have the agents send queries.
    pub async fn for_sending(mut self) -> Result<Self> {
        self.get_token_to_send().await?;
        Ok(self)
    }

    /// The same for a command that can do without. Each request to send then fails, with the reason.
    pub async fn for_sending_if_allowed(mut self) -> Self {
        self.refusal = super::reading(self.get_token_to_send().await).err();
        self
    }

    async fn get_token_to_send(&mut self) -> Result<()> {
        if let Some(agent) = self.agents.values().find(|agent| agent.trouble.is_none()) {
            self.token_to_send = self.cluster.token_to_send(agent).await?;
        }
        Ok(())
    }

    pub fn has_agents(&self) -> bool {
        self.agents.values().any(|agent| agent.trouble.is_none())
    }

    /// Fails unless the cluster has each of these nodes.
    pub fn ensure_has<'n>(&self, named: impl IntoIterator<Item = &'n String>) -> Result<()> {
        let all = || self.nodes.iter().map(|it| it.node.clone());
        named.into_iter().try_for_each(|node| ensure_among(node, all()))
    }

    fn running_agent(&self, node: &str) -> Result<&AgentPod> {
        let agent = self.agents.get(node).context("it has no agent")?;
        if let Some(trouble) = &agent.trouble {
            bail!("its agent is not running ({trouble})");
        }
        Ok(agent)
    }
}

impl Fleet for LiveFleet<'_> {
    fn nodes(&self) -> &[ClusterNode] {
        &self.nodes
    }

    async fn get<T: DeserializeOwned>(
        &self,
        node: &str,
        url: &str,
        deadline: Instant,
    ) -> Result<T> {
        if let Some(why) = self.refusal.as_ref().filter(|_| crate::api::sends_queries(url)) {
            bail!("{why}");
        }
        if let Ok(at) = self.nodes.binary_search_by_key(&node, |it| &it.node)
            && let Some(why) = &self.nodes[at].unsupported
        {
            bail!("{why}");
        }
        let agent =
            self.running_agent(node).inspect_err(|_| self.cluster.lacked_an_agent.set(true))?;
        let (token, remedy) = if api::sends_queries(url) {
            (&self.token_to_send, "try --node")
        } else {
            (&self.token, "status, paths and report can use --prometheus")
        };
        ensure!(Instant::now() < deadline, "there was no time left to ask it; {remedy}");
        let tunnel = timeout_at(deadline, agent.forward(self.cluster)).await;
        let tunnel = tunnel
            .map_err(|_| anyhow!("the API server opened no port-forward to its agent in time"))??;
        let answer = timeout_at(deadline, agent.get_through(tunnel, token, url)).await;
        answer.map_err(|_| anyhow!("its agent did not answer in time"))?
    }

    fn nodes_without_agents(&self) -> Vec<String> {
        // A temporary agent that did not start has already said why.
        if self.cluster.temporary.get().is_some() {
            return Vec::new();
        }
        let without = self
            .nodes
            .iter()
            .filter(|it| it.unsupported.is_none() && self.running_agent(&it.node).is_err());
        without.map(|it| it.node.clone()).collect()
    }
}
