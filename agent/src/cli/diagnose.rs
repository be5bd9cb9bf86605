//! `whydns diagnose`.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use whydns_core::{
    probe::TypedName,
    wire::{dns::Qtype, printable},
};
use whydns_diagnose::model::{Inquiry, PodTarget, Question, Topic};

use super::{
    ExitStatus,
    agents::needs,
    evidence::{AnswerOptions, from_cluster, lacks},
    pod::{container_id, target_of},
    window::WindowOptions,
};
use crate::{
    flags::{object_name, pod_ref::PodRef},
    gather::{
        LiveFleet,
        ephemeral::{
            Purpose,
            twin::{Twin, with_twin},
        },
        gather,
        remote::ApiServer,
    },
    render::answer::Layout,
    saved::Gathered,
};

/// The most pods of a workload whose agents are asked which of them fail.
const MAX_PODS: usize = 24;

#[derive(clap::Args)]
pub struct DiagnoseCommand {
    /// POD, NAMESPACE/POD, or a workload such as deploy/NAME [default: the whole cluster]
    target: Option<PodRef>,
    /// The name, as the application has it [default: those that have failed]
    name: Option<TypedName>,
    /// The target's namespace, or without a target the only one to look at
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,
    /// The container whose resolv.conf and C library count [default: the one that kubectl picks]
    #[arg(short, long, requires = "target", value_parser = object_name)]
    container: Option<String>,
    /// The type of record, such as SRV [default: addresses]
    #[arg(long = "type", value_name = "TYPE", requires = "name", value_parser = record_type)]
    qtype: Option<u16>,
    /// Also read the path's security groups and network ACLs, with your own aws command
    #[arg(long)]
    aws: bool,
    /// Send the queries from a copy of the pod; a namespace's admin may do that, under Pod Security restricted
    #[arg(long, group = "starts_pods", requires = "target", conflicts_with_all = ["aws", "since", "until", "from"])]
    unprivileged: bool,

    #[command(flatten)]
    window: WindowOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

fn record_type(typed: &str) -> Result<u16, &'static str> {
    Qtype::parse(typed.trim())
        .map(|qtype| qtype.0)
        .ok_or("give a type such as A, AAAA, SRV, TXT or PTR")
}

/// The offer that follows a refusal for lack of rights.
pub fn way_in(program: &str, arguments: &str) -> String {
    format!(
        "\nThis needs only the rights of a namespace's admin:\n  {program} diagnose {arguments} --unprivileged"
    )
}

impl DiagnoseCommand {
    pub fn way_in(&self, program: &str) -> Option<String> {
        let name = self.name.as_ref().map_or("NAME".into(), ToString::to_string);
        (!self.unprivileged).then(|| {
            way_in(
                program,
                &format!("POD {name} -n {}", self.namespace.as_deref().unwrap_or("NAMESPACE")),
            )
        })
    }

    pub async fn run(self) -> Result<ExitStatus> {
        let Self { answer, window, .. } = &self;
        if let Some(saved) = answer.files.load()? {
            let is_the_same = matches!(&saved.question.topic, Topic::Diagnosis(inquiry)
                if (self.name.is_none() || self.name == inquiry.name) && self.target.as_ref().is_none_or(|named| inquiry.pods.iter().any(|pod| super::pod::means(named, self.namespace.as_ref(), pod))));
            return if is_the_same {
                answer.conclude(&saved, Layout::Diagnose)
            } else {
                Err(lacks(&saved, "that investigation"))
            };
        }
        window.request()?;
        let cluster = answer.agents.connect().await?;
        let (originals, pods): (Vec<_>, Vec<_>) = self.pods(&cluster).await?.into_iter().unzip();
        if self.unprivileged {
            return self.run_unprivileged(&cluster, &originals[0], pods[0].clone()).await;
        }

        let purpose = match (&self.target, &self.name) {
            (None, _) => Purpose::Probe,
            (_, None) => Purpose::History,
            _ => Purpose::Resolve,
        };
        let needs = needs(
            purpose,
            std::collections::BTreeSet::from_iter(pods.iter().filter_map(|pod| pod.node.clone())),
        );
        let work = async {
            let fleet = LiveFleet::find(&cluster, None).await?.for_sending_if_allowed().await;
            let mut window = window.request()?;
            // The queries that are still open are waited for only if a pod's experiments find nothing.
            window.wait &= window.until.is_some() || pods.is_empty();
            if pods.is_empty() {
                window.namespace = self.namespace.as_deref().map(Into::into);
            }
            let inquiry = Inquiry { pods, name: self.name.clone(), qtype: self.qtype };
            let question = Question {
                may_ask_aws: self.aws,
                ..Question::new(Topic::Diagnosis(inquiry), window)
            };
            answer.conclude(&from_cluster(&cluster, &fleet, question).await?, Layout::Diagnose)
        };
        answer.agents.during(&cluster, needs, work).await
    }

    async fn run_unprivileged(
        &self,
        cluster: &ApiServer,
        original: &Pod,
        target: PodTarget,
    ) -> Result<ExitStatus> {
        let file =
            format!("whydns-{}-{}.json", target.pod, Timestamp::now().strftime("%Y%m%d-%H%M%S"));
        let inquiry = Inquiry { pods: vec![target], name: self.name.clone(), qtype: self.qtype };
        let work = async |twin: &Twin| {
            let question = Question {
                is_unprivileged: true,
                ..Question::new(Topic::Diagnosis(inquiry), self.window.request()?)
            };
            let gathered =
                Gathered { evidence: gather(cluster, twin, None, &question).await?, question };
            let status = self.answer.conclude(&gathered, Layout::Diagnose)?;
            if gathered.diagnose().investigation.is_some_and(|it| it.handover.is_some()) {
                let given = self.answer.files.save.as_deref();
                if given.is_none() {
                    gathered.save(file.as_ref())?;
                }
                let file = given.map_or(file, |path| path.display().to_string());
                eprintln!(
                    "whydns: hand over {} with that text. `whydns diagnose --from` reads it",
                    printable(&file)
                );
            }
            Ok(status)
        };
        with_twin(cluster, &self.answer.agents.temporary, original, super::interruption, work).await
    }

    /// The target's pods that are on a node. Those that are not ready come first, and then the newest.
    async fn pods(&self, cluster: &ApiServer) -> Result<Vec<(Pod, PodTarget)>> {
        let Some(named) = &self.target else { return Ok(Vec::new()) };
        let (mut pods, _) = cluster.find_pods(named, self.namespace.as_deref()).await?;
        let first = pods[0].name_any();
        pods.retain(|pod| {
            !matches!(
                pod.status.as_ref().and_then(|it| it.phase.as_deref()),
                Some("Succeeded" | "Failed")
            )
        });
        pods.sort_by_key(|pod| {
            (
                pod.metadata.deletion_timestamp.is_some(),
                is_ready(pod),
                std::cmp::Reverse(pod.creation_timestamp()),
            )
        });
        let mut targets = Vec::new();
        let mut unusable = None;
        for pod in pods {
            let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else {
                continue;
            };
            match container_id(&pod, self.container.as_deref()) {
                Ok(container_id) => {
                    let target = PodTarget { container_id, ..target_of(&pod, node) };
                    targets.push((pod, target));
                }
                Err(error) => unusable = Some(error),
            }
        }
        if let Some(error) = unusable.filter(|_| targets.is_empty()) {
            return Err(error);
        }
        targets.truncate(MAX_PODS);
        anyhow::ensure!(
            !targets.is_empty(),
            "{first} has ended or is not on a node yet, so nothing can be tried from it; `whydns explain` has what was seen"
        );
        Ok(targets)
    }
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}
