//! Finds the agents with the operator's kubeconfig, and reaches them by port-forward.

mod agent;
pub mod trace;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{Node, Pod, ServiceAccount},
};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use whydns_core::phrases::{listed, quoted};

use crate::protocol::{api, kubernetes, values::object_name};

pub use agent::AgentPod;

/// How long one request to the API server may take.
const PATIENCE: Duration = Duration::from_secs(15);
/// The shortest life that Kubernetes gives a token, in seconds.
const TOKEN_LIFE: i64 = 600;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterOptions {
    /// The kubeconfig file [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace that the agents run in [default: found by label]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    agent_namespace: Option<String>,
}

impl ClusterOptions {
    /// Refuses these flags for a command that works on this machine, where they would do nothing.
    pub fn refuse_without_node(&self) -> Result<()> {
        let given =
            self.kubeconfig.is_some() || self.context.is_some() || self.agent_namespace.is_some();
        ensure!(
            !given,
            "--kubeconfig, --context and --agent-namespace go with --node; --node-name reads KUBECONFIG"
        );
        Ok(())
    }
}

/// The error for something that RBAC does not let the operator do. It holds a phrase for that act.
#[derive(Debug)]
pub struct Forbidden(pub String);

impl std::fmt::Display for Forbidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "you have no permission to {}: ask to be added to the whydns chart's `users`, or bound to its whydns-user roles",
            self.0
        )
    }
}

impl std::error::Error for Forbidden {}

/// A connection to the cluster's API server, with the operator's credentials.
pub struct ApiServer {
    pub client: Client,
    agent_namespace: Option<String>,
}

/// Waits for a request, and explains its failure. `act` says what it does, such as "list nodes".
pub async fn ask<T>(act: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(PATIENCE, request).await;
    answer.map_err(|_| anyhow!("the API server does not answer an attempt to {act}"))?.map_err(
        |error| match kubernetes::status(&error) {
            Some(403) => Forbidden(act.into()).into(),
            _ => anyhow!(kubernetes::explain(&error, act)),
        },
    )
}

impl ApiServer {
    pub async fn new(options: &ClusterOptions) -> Result<Self> {
        let choice = KubeConfigOptions {
            context: options.context.as_deref().map(|name| name.trim().into()),
            ..KubeConfigOptions::default()
        };
        let loaded = match &options.kubeconfig {
            Some(path) => {
                async {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await
                }
                .await
            }
            None => Config::from_kubeconfig(&choice).await,
        };
        let in_a_pod = || {
            Config::incluster()
                .ok()
                .filter(|_| options.kubeconfig.is_none() && options.context.is_none())
        };
        let mut config = loaded
            .or_else(|error| in_a_pod().ok_or(anyhow!("cannot use the kubeconfig: {error}")))?;
        config.connect_timeout = Some(PATIENCE / 2);
        let client = Client::try_from(config)
            .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
        Ok(Self { client, agent_namespace: options.agent_namespace.clone() })
    }

    /// The agents' pods, on one node or on all.
    pub async fn agents(&self, node: Option<&str>) -> Result<Vec<AgentPod>> {
        let (pods, act) = match &self.agent_namespace {
            Some(namespace) => (
                Api::<Pod>::namespaced(self.client.clone(), namespace),
                format!("list pods in {namespace}"),
            ),
            None => (
                Api::all(self.client.clone()),
                "list pods in all namespaces (--agent-namespace needs only one)".into(),
            ),
        };
        let mut selection = ListParams::default().labels(api::LABEL);
        selection.field_selector = node.map(|node| format!("spec.nodeName={node}"));
        let agents: Vec<_> =
            ask(&act, pods.list(&selection)).await?.iter().filter_map(AgentPod::of).collect();
        // Anyone can put the label on a pod of their own, so only the operator can say which are real.
        let namespaces: std::collections::BTreeSet<_> =
            agents.iter().map(|agent| &agent.namespace).collect();
        ensure!(
            namespaces.len() <= 1,
            "there are whydns agents in {}: choose with --agent-namespace",
            listed(namespaces)
        );
        Ok(agents)
    }

    /// The running agent on `node`.
    pub async fn agent_on(&self, node: &str) -> Result<AgentPod> {
        let mut agents = self.agents(Some(node)).await?;
        // During an upgrade a node has two agents. The one that runs is sorted last.
        agents.sort_by_key(|agent| agent.trouble.is_none());
        match agents.pop() {
            Some(AgentPod { trouble: Some(trouble), namespace, name, .. }) => {
                bail!(
                    "the whydns agent on {node} is not running ({trouble}): see `kubectl -n {} describe pod {}`",
                    quoted(&namespace),
                    quoted(&name)
                )
            }
            Some(agent) => Ok(agent),
            None => {
                let nodes = ask(
                    "list nodes",
                    Api::<Node>::all(self.client.clone()).list_metadata(&ListParams::default()),
                )
                .await?;
                let mut names: Vec<_> = nodes.iter().map(ResourceExt::name_any).collect();
                ensure!(
                    !names.iter().any(|name| name == node),
                    "{node} has no whydns agent: install the chart, or check that its DaemonSet selects this node"
                );
                // The names that begin most like the one that was typed come first.
                names.sort_by_key(|name| {
                    std::cmp::Reverse(
                        name.bytes().zip(node.bytes()).take_while(|(a, b)| a == b).count(),
                    )
                });
                bail!("the cluster has no node called {node}; it has {}", listed(names))
            }
        }
    }

    /// A pod, and the node that it runs on.
    pub async fn locate(&self, namespace: &str, name: &str) -> Result<(Pod, String)> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let pod = ask(&format!("get pods in {namespace}"), pods.get_opt(name)).await?;
        let pod = pod.with_context(|| format!("there is no pod {namespace}/{name}"))?;
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
        let node = node.with_context(|| format!("{namespace}/{name} is not on a node yet"))?;
        Ok((pod, node))
    }

    /// Asks Kubernetes for a token that `agent` and the other agents of its release accept.
    pub async fn token(&self, agent: &AgentPod) -> Result<String> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &agent.namespace);
        let spec = TokenRequestSpec {
            audiences: vec![api::AUDIENCE.into()],
            expiration_seconds: Some(TOKEN_LIFE),
            bound_object_ref: None,
        };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let parameters = PostParams::default();
        let act =
            format!("create a token for the ServiceAccount {}/{}", agent.namespace, agent.reader);
        let granted: TokenRequest =
            ask(&act, accounts.create_subresource("token", &agent.reader, &parameters, &request))
                .await?;
        Ok(granted.status.context("the API server gave no token")?.token)
    }
}
