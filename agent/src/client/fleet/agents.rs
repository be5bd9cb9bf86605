//! The agents of a real cluster, which are reached through its API server.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::{Fleet, NodeGroups, dns_pods, dns_service, missing};
use crate::{
    client::remote::{AgentPod, ApiServer, ensure_among},
    protocol::{
        answers::{DnsPod, MissingAgents, ServiceCheck, SilentNode},
        api,
        kubernetes::{group_of, why_unsupported},
    },
};

pub struct LiveFleet<'a> {
    cluster: &'a ApiServer,
    nodes: NodeGroups,
    unsupported: Vec<SilentNode>,
    /// The agents, by the names of their nodes.
    agents: BTreeMap<String, AgentPod>,
    /// A token that all of them accept.
    token: String,
    /// The same for sending queries, once that has been asked for.
    token_to_send: String,
}

impl<'a> LiveFleet<'a> {
    /// Lists the nodes and the agents. `group_by` is the label that names a node's group.
    pub async fn find(cluster: &'a ApiServer, group_by: Option<&str>) -> Result<Self> {
        let (mut nodes, mut agents) =
            tokio::try_join!(cluster.node_labels(), cluster.agents(None))?;
        let running = agents.iter().filter(|agent| agent.trouble.is_none());
        let with_agents: BTreeSet<_> = running.map(|agent| &agent.node).collect();
        let mut unsupported = Vec::new();
        nodes.retain(|(name, labels)| {
            let reason = why_unsupported(labels).filter(|_| !with_agents.contains(name));
            unsupported
                .extend(reason.map(|it| SilentNode { node: name.clone(), reason: it.into() }));
            reason.is_none()
        });
        let nodes: NodeGroups =
            nodes.into_iter().map(|(name, labels)| (name, group_of(&labels, group_by))).collect();
        if let Some(label) = group_by {
            let is_in_use = nodes.is_empty() || nodes.values().any(Option::is_some);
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
        Ok(Self { cluster, nodes, unsupported, agents, token, token_to_send: String::new() })
    }

    /// Gets the permission to have the agents send queries.
    pub async fn for_sending(mut self) -> Result<Self> {
        if let Some(agent) = self.agents.values().find(|agent| agent.trouble.is_none()) {
            self.token_to_send = self.cluster.token_to_send(agent).await?;
        }
        Ok(self)
    }

    /// Fails unless the cluster has each of these nodes.
    pub fn ensure_has<'n>(&self, named: impl IntoIterator<Item = &'n String>) -> Result<()> {
        let all = || self.nodes.keys().chain(self.unsupported.iter().map(|it| &it.node)).cloned();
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
    fn nodes(&self) -> &NodeGroups {
        &self.nodes
    }

    async fn get<T: DeserializeOwned>(
        &self,
        node: &str,
        url: &str,
        deadline: Instant,
    ) -> Result<T> {
        if let Some(unsupported) = self.unsupported.iter().find(|it| it.node == node) {
            bail!("{}", unsupported.reason);
        }
        let agent =
            self.running_agent(node).inspect_err(|_| self.cluster.lacked_an_agent.set(true))?;
        let (token, remedy) = if api::sends_queries(url) {
            (&self.token_to_send, "--node")
        } else {
            (&self.token, "--prometheus")
        };
        ensure!(Instant::now() < deadline, "there was no time left to ask it; try {remedy}");
        let tunnel = timeout_at(deadline, agent.forward(self.cluster)).await;
        let tunnel = tunnel
            .map_err(|_| anyhow!("the API server opened no port-forward to its agent in time"))??;
        let answer = timeout_at(deadline, agent.get_through(tunnel, token, url)).await;
        answer.map_err(|_| anyhow!("its agent did not answer in time"))?
    }

    async fn dns_pods(&self) -> Result<Vec<DnsPod>> {
        dns_pods::list(self.cluster).await
    }

    fn unsupported(&self) -> &[SilentNode] {
        &self.unsupported
    }

    async fn dns_service(&self) -> ServiceCheck {
        dns_service::check(self.cluster).await
    }

    async fn missing_agents(&self) -> Vec<MissingAgents> {
        let without = self.nodes.keys().filter(|node| self.running_agent(node).is_err());
        let without: Vec<_> = without.cloned().collect();
        // A temporary agent that did not start has already said why.
        if without.is_empty() || self.cluster.temporary.get().is_some() {
            return Vec::new();
        }
        missing::explain(self.cluster, without).await
    }
}
