//! `whydns explain` and `resolve`, the commands that are about one pod.

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use whydns_core::{
    phrases::listed,
    probe::{Libc, TypedName},
};
use whydns_diagnose::model::{PodTarget, Question, Topic};

use super::{
    ExitStatus,
    agents::needs,
    evidence::{AnswerOptions, from_cluster, lacks},
    window::{WindowOptions, lately},
};
use crate::{
    flags::{
        object_name,
        pod_ref::{OwnerKind, PodRef},
    },
    gather::{
        LiveFleet,
        ephemeral::Purpose,
        remote::{ApiServer, NoSuchPod},
    },
    kubernetes::{
        is_on_host_network,
        view::pods::{cgroup_uid, workload},
    },
    render::answer::Layout,
    saved::Gathered,
};

#[derive(clap::Args)]
pub struct PodOptions {
    /// POD, NAMESPACE/POD, or a workload such as deploy/NAME
    #[arg(required_unless_present = "from")]
    pod: Option<PodRef>,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,
    /// Also read the path's security groups and network ACLs, with your own aws command
    #[arg(long)]
    aws: bool,
}

impl PodOptions {
    async fn locate(&self, cluster: &ApiServer) -> Result<(Pod, PodTarget)> {
        let named = self.pod.as_ref().context("name a pod")?;
        let (pod, node) = cluster.locate(named, self.namespace.as_deref()).await?;
        let target = target_of(&pod, node);
        Ok((pod, target))
    }

    /// Whether `target` is the pod that was named, as any is if none was.
    fn means(&self, target: &PodTarget) -> bool {
        self.pod.as_ref().is_none_or(|named| means(named, self.namespace.as_ref(), target))
    }

    /// The pod that a file was saved for, or else the one that was named if a finding there lists it.
    fn find_in(&self, saved: &Gathered) -> Option<PodTarget> {
        if let Topic::Pod(target) = &saved.question.topic
            && self.means(target)
        {
            return Some(target.clone());
        }
        self.pod.as_ref()?;
        for (key, answer) in &saved.evidence.reports.0 {
            let observations = answer.iter().flat_map(|answer| &answer.report.observations);
            for client in observations.flat_map(|it| &it.impact.affected) {
                let Some((namespace, pod)) = client.namespace.as_deref().zip(client.pod.as_deref())
                else {
                    continue;
                };
                let target = PodTarget {
                    namespace: namespace.into(),
                    pod: pod.into(),
                    workload: client.workload.as_deref().map(Into::into),
                    node: Some(key.node.clone()),
                    ..PodTarget::default()
                };
                if self.means(&target) {
                    return Some(target);
                }
            }
        }
        None
    }
}

pub fn target_of(pod: &Pod, node: String) -> PodTarget {
    PodTarget {
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        workload: Some(workload(pod)),
        node: Some(node),
        uid: cgroup_uid(pod).unwrap_or_default(),
        host_network: is_on_host_network(pod),
        container_id: None,
    }
}

/// Whether `target` is what was `named`. `namespace` is the value of `-n`.
pub fn means(named: &PodRef, namespace: Option<&String>, target: &PodTarget) -> bool {
    named.meanings.iter().any(|choice| {
        let name = if choice.kind == OwnerKind::Pod {
            Some(&target.pod)
        } else {
            target.workload.as_ref()
        };
        name == Some(&choice.name)
            && choice.namespace.iter().chain(namespace).all(|it| *it == target.namespace)
    })
}

#[derive(clap::Args)]
pub struct ExplainCommand {
    #[command(flatten)]
    pod: PodOptions,
    #[command(flatten)]
    window: WindowOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

impl ExplainCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let agents = &self.answer.agents;
        if let Some(mut saved) = self.answer.files.load()? {
            let target = self.pod.find_in(&saved).ok_or_else(|| lacks(&saved, "that pod"))?;
            saved.question.topic = Topic::Pod(target);
            return self.answer.conclude(&saved, Layout::Explain);
        }
        let window = self.window.request()?;
        let cluster = agents.connect().await?;
        let NoSuchPod { namespace, name } = match self.pod.locate(&cluster).await {
            // A StatefulSet's pod may have had a namesake at that time, and on another node.
            Ok((pod, target))
                if window.until.is_some_and(|until| {
                    pod.creation_timestamp().is_some_and(|created| created.0 > until)
                }) =>
            {
                NoSuchPod { namespace: target.namespace, name: target.pod }
            }
            Ok((_, target)) => {
                let needs = needs(Purpose::History, target.node.clone());
                return agents.during(&cluster, needs, self.ask(&cluster, target)).await;
            }
            Err(error) => error.downcast()?,
        };
        // An agent that starts now knows nothing of the past.
        if agents.are_temporary() {
            return Err(NoSuchPod { namespace, name }.into());
        }
        self.ask(&cluster, PodTarget { namespace, pod: name, ..PodTarget::default() }).await
    }

    async fn ask(&self, cluster: &ApiServer, target: PodTarget) -> Result<ExitStatus> {
        // Temporary agents have listened for a while by now, and the time must include that.
        let question = self.answer.files.question(Topic::Pod(target), self.window.request()?);
        let fleet = LiveFleet::find(cluster, None).await?;
        let gathered =
            from_cluster(cluster, &fleet, Question { may_ask_aws: self.pod.aws, ..question })
                .await?;
        self.answer.conclude(&gathered, Layout::Explain)
    }
}

#[derive(clap::Args)]
pub struct ResolveCommand {
    #[command(flatten)]
    pod: PodOptions,
    /// The name, as the application has it
    #[arg(required_unless_present = "from")]
    name: Option<TypedName>,
    /// Search as this library does [default: the one that the container uses]
    #[arg(long, ignore_case = true, conflicts_with = "from", value_parser = PossibleValuesParser::new(["glibc", "musl", "go"]).try_map(|it| it.to_lowercase().parse::<Libc>()))]
    libc: Option<Libc>,
    /// The container whose library and files count [default: the one that kubectl would choose]
    #[arg(short, long, conflicts_with = "from", value_parser = object_name)]
    container: Option<String>,
    #[command(flatten)]
    answer: AnswerOptions,
}

impl ResolveCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let Self { pod, name, libc, container, answer } = self;
        if let Some(saved) = answer.files.load()? {
            let is_that_lookup = matches!(&saved.question.topic, Topic::Lookup { target, name: asked, .. }
                if pod.means(target) && name.is_none_or(|name| name.to_string().eq_ignore_ascii_case(&asked.to_string())));
            return if is_that_lookup {
                answer.conclude(&saved, Layout::Resolve)
            } else {
                Err(lacks(&saved, "that lookup"))
            };
        }
        let name = name.context("give a name to look up")?;
        let cluster = answer.agents.connect().await?;
        let (object, target) = pod.locate(&cluster).await?;
        let target =
            PodTarget { container_id: container_id(&object, container.as_deref())?, ..target };
        let needs = needs(Purpose::Resolve, target.node.clone());
        let work = async {
            let fleet = LiveFleet::find(&cluster, None).await?.for_sending().await?;
            let question = Question::new(Topic::Lookup { target, name, libc }, lately());
            let gathered =
                from_cluster(&cluster, &fleet, Question { may_ask_aws: pod.aws, ..question })
                    .await?;
            answer.conclude(&gathered, Layout::Resolve)
        };
        answer.agents.during(&cluster, needs, work).await
    }
}

/// The runtime's ID of the container that was `named`, or else of the one that kubectl would choose if that runs.
pub fn container_id(pod: &Pod, named: Option<&str>) -> Result<Option<String>> {
    let all = pod
        .status
        .iter()
        .flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten());
    let id_of = |container: &ContainerStatus| {
        Some(container.container_id.as_deref()?.rsplit('/').next()?.to_owned())
    };
    let Some(name) = named else {
        let first = pod.spec.as_ref().and_then(|spec| Some(&spec.containers.first()?.name));
        let usual = pod.annotations().get("kubectl.kubernetes.io/default-container").or(first);
        let runs =
            |it: &&ContainerStatus| it.state.as_ref().is_some_and(|state| state.running.is_some());
        return Ok(all.filter(runs).find(|it| Some(&it.name) == usual).and_then(id_of));
    };
    let container = all.clone().find(|it| it.name == name).with_context(|| {
        format!(
            "{} has no container {name}, only {}",
            pod.name_any(),
            listed(all.map(|it| &it.name))
        )
    })?;
    id_of(container)
        .map(Some)
        .with_context(|| format!("the container {name} of {} has not started", pod.name_any()))
}
