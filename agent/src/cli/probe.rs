//! `whydns resolve` and `probe`, the commands that have agents send queries.

use std::collections::BTreeSet;

use anyhow::Result;
use whydns_core::{health::Health, probe::TypedName};

use super::{
    ExitStatus,
    agents::{AgentOptions, needs},
    fleet::{GroupOptions, PodOptions},
};
use crate::{
    client::{
        aws, config,
        ephemeral::{AgentsWanted, Purpose},
        fleet::{self, LiveFleet},
        resolve::NameInquiry,
    },
    protocol::{
        answers::FleetFinding,
        probe::{Libc, ProbeRequest},
        values::object_name,
    },
    render::{
        self,
        output::{Format, print},
    },
};

#[derive(clap::Args)]
pub struct ResolveCommand {
    #[command(flatten)]
    pod: PodOptions,

    /// The name, as the application has it
    name: TypedName,

    /// Search as this library does [default: the one in the pod's image, or else glibc]
    #[arg(long, value_enum, ignore_case = true)]
    libc: Option<Libc>,

    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,
}

impl ResolveCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.agents.connect().await?;
        let (pod, node) = self.pod.locate(&cluster).await?;
        let needs = needs(Purpose::Resolve, [node.clone()]);
        let work = async {
            let fleet = LiveFleet::find(&cluster, None).await?.for_sending().await?;
            let mut inquiry =
                NameInquiry::gather(&cluster, &fleet, (&pod, node), self.name, self.libc).await?;
            // What the agents said is worth printing even if AWS cannot be asked.
            let examined = if self.pod.aws {
                aws::examine(&cluster, &mut inquiry.of_pod).await
            } else {
                Ok(())
            };
            let resolution = inquiry.into_answer();
            print(self.output, &resolution, render::resolve::print)?;
            examined.map(|()| exit_status(resolution.conclusion.cause.is_none()))
        };
        self.agents.during(&cluster, needs, work).await
    }
}

#[derive(clap::Args)]
pub struct ProbeCommand {
    /// Probe only from this node; may be repeated [default: from every node]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Vec<String>,

    /// A name outside the cluster to ask for as well, which tests the upstream
    #[arg(long)]
    name: Option<TypedName>,

    #[command(flatten)]
    groups: GroupOptions,

    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,
}

impl ProbeCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.agents.connect().await?;
        let nodes = BTreeSet::from_iter(self.node);
        let group_by = self.groups.group_by;
        let needs =
            AgentsWanted { group_by: group_by.clone(), ..needs(Purpose::Probe, nodes.clone()) };
        let work = async {
            let fleet = LiveFleet::find(&cluster, group_by.as_deref()).await?.for_sending().await?;
            fleet.ensure_has(&nodes)?;
            let request = ProbeRequest { asked_by: cluster.user_name().await, name: self.name };
            let mut answer = fleet::probe::gather(&fleet, &nodes, &request).await?;
            let status = &mut answer.matrix.status;
            if status.findings.iter().any(FleetFinding::may_be_the_resolvers) {
                status.configuration = config::resolver::clues(&cluster, None).await;
            }
            print(self.output, &answer, render::probe::print)?;
            Ok(exit_status(answer.matrix.status.healthy == Health::Healthy))
        };
        self.agents.during(&cluster, needs, work).await
    }
}

fn exit_status(resolved_everywhere: bool) -> ExitStatus {
    if resolved_everywhere { ExitStatus::Success } else { ExitStatus::Fault }
}
