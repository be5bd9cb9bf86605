//! Asks many agents at once, within a deadline.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use whydns_core::history::{NodeReport, ReportRequest};

use crate::{
    client::remote::{AgentPod, ApiServer, ask},
    protocol::{api, kubernetes::group_of},
};

/// Each is a connection to the API server, and a descriptor: macOS allows 256 by default.
const AT_ONCE: usize = 100;
const PER_AGENT: Duration = Duration::from_secs(4);
const DEADLINE: Duration = Duration::from_secs(7);

/// A node that gave no report.
#[derive(Clone, Debug, Serialize)]
pub struct Silent {
    pub node: String,
    pub reason: String,
}

/// The cluster's nodes and agents, and the means to ask them.
pub struct Fleet<'a> {
    pub cluster: &'a ApiServer,
    /// Each node's group.
    pub nodes: BTreeMap<String, Option<String>>,
    agents: BTreeMap<String, AgentPod>,
    token: String,
}

pub struct Reported {
    pub report: NodeReport,
    /// How far ahead of ours the node's clock is, at the least and at the most.
    pub clock: (SignedDuration, SignedDuration),
}

#[derive(Default)]
pub struct Survey {
    pub reports: BTreeMap<String, Reported>,
    pub silent: Vec<Silent>,
}

impl<'a> Fleet<'a> {
    pub async fn find(cluster: &'a ApiServer, group_by: Option<&str>) -> Result<Self> {
        let api = Api::<Node>::all(cluster.client.clone());
        let all = ListParams::default();
        let (nodes, mut agents) =
            tokio::try_join!(ask("list nodes", api.list_metadata(&all)), cluster.agents(None))?;
        let nodes: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.name_any(), group_of(node.labels(), group_by))).collect();
        if let Some(label) = group_by {
            anyhow::ensure!(
                nodes.is_empty() || nodes.values().any(Option::is_some),
                "no node has the label {label}"
            );
        }
        // During an upgrade, the one that runs comes last and wins.
        agents.sort_by_key(|agent| agent.trouble.is_none());
        let token = match agents.last().filter(|agent| agent.trouble.is_none()) {
            Some(agent) => cluster.token(agent).await?,
            None => String::new(),
        };
        Ok(Self {
            cluster,
            nodes,
            agents: agents.into_iter().map(|agent| (agent.node.clone(), agent)).collect(),
            token,
        })
    }

    /// Asks the agent on `node` one question.
    pub async fn get<T: serde::de::DeserializeOwned>(
        &self,
        node: &str,
        url: &str,
        deadline: Instant,
    ) -> Result<T> {
        let agent = self.agents.get(node).ok_or_else(|| anyhow::anyhow!("it has no agent"))?;
        if let Some(trouble) = &agent.trouble {
            anyhow::bail!("its agent is not running ({trouble})");
        }
        anyhow::ensure!(
            Instant::now() < deadline,
            "there was no time left to ask it; try --prometheus"
        );
        let answer = timeout_at(
            deadline.min(Instant::now() + PER_AGENT),
            agent.get(self.cluster, &self.token, url),
        )
        .await;
        answer.map_err(|_| anyhow::anyhow!("its agent did not answer in time"))?
    }

    pub async fn survey(&self, nodes: Vec<String>, request: &ReportRequest) -> Result<Survey> {
        let url = &api::url(api::REPORT, request);
        let deadline = Instant::now() + DEADLINE;
        let total = nodes.len();
        let one = async |node: String| {
            let before = Timestamp::now();
            let report = self.get::<NodeReport>(&node, url, deadline).await;
            (
                node,
                report.map(|report| Reported {
                    clock: (
                        report.now.duration_since(Timestamp::now()),
                        report.now.duration_since(before),
                    ),
                    report,
                }),
            )
        };
        let mut answers = stream::iter(nodes).map(one).buffer_unordered(AT_ONCE);
        let mut survey = Survey::default();
        let shows_progress = total > 10 && io::stderr().is_terminal();
        while let Some((node, answer)) = answers.next().await {
            match answer {
                Ok(reported) => _ = survey.reports.insert(node, reported),
                // It would be the same for every node.
                Err(error) if error.is::<crate::client::remote::Forbidden>() => return Err(error),
                Err(error) => survey.silent.push(Silent { node, reason: format!("{error:#}") }),
            }
            if shows_progress {
                eprint!("asked {} of {total} nodes\r", survey.reports.len() + survey.silent.len());
            }
        }
        if shows_progress {
            eprint!("\x1b[K");
        }
        survey.silent.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(survey)
    }
}

impl Survey {
    /// Whether every node that was asked answered, and could see how its queries ended.
    pub fn saw_everything(&self) -> bool {
        let mut spots = self.reports.values().flat_map(|reported| &reported.report.blind_spots);
        self.silent.is_empty() && !spots.any(|spot| spot.code.hides_outcomes())
    }
}
