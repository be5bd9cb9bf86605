//! Says why nodes have no running agent, and what to do about it.

use whydns_core::phrases::quoted;

use crate::{
    model::{Absence, AbsentAgents, MissingAgents, ObjectName},
    reader::Reader,
    survey::Survey,
};

pub fn missing(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<MissingAgents> {
    if survey.silent.is_empty() {
        return Vec::new();
    }
    match reader.missing_agents() {
        Ok(absent) => absent.iter().map(in_words).collect(),
        Err(_) if reader.evidence.missing_agents.is_none() => Vec::new(),
        Err(why) => vec![MissingAgents {
            cause: Absence::Unknown,
            nodes: survey.silent.iter().map(|it| it.node.clone()).collect(),
            message: format!("the agents' DaemonSet and Events could not be read: {why}"),
            next_step: "see `kubectl describe daemonsets --all-namespaces -l app.kubernetes.io/name=whydns`".into(),
        }],
    }
}

fn in_words(absent: &AbsentAgents) -> MissingAgents {
    let state = absent.pod.as_ref().map(|pod| {
        let trouble =
            pod.trouble().map_or("is being replaced".into(), |trouble| trouble.to_string());
        format!("{} {trouble}", pod.metadata.name)
    });
    let message = match (absent.cause, state, absent.quote.clone()) {
        (Absence::NotInstalled, ..) => "no whydns DaemonSet was found".into(),
        (Absence::NotSelected, ..) => "the DaemonSet does not select that node".into(),
        (Absence::Unknown, Some(state), Some(quote)) => format!("{state}: {quote}"),
        (_, state, quote) => {
            quote.or(state).unwrap_or("the DaemonSet has not made its pod yet".into())
        }
    };
    MissingAgents {
        cause: absent.cause,
        nodes: absent.nodes.clone(),
        message,
        next_step: remedy(absent),
    }
}

fn remedy(absent: &AbsentAgents) -> String {
    let Some(ObjectName { namespace, name }) = &absent.daemon_set else {
        return "add --ephemeral to this command, or install the chart".into();
    };
    let namespace = quoted(namespace);
    let daemon_set = format!("daemonset/{}", quoted(name));
    let pod = absent.pod.as_ref().map(|pod| format!("pod/{}", quoted(&pod.metadata.name)));
    let object = pod.as_ref().unwrap_or(&daemon_set);
    // The controller waits longer after each refusal, up to a quarter of an hour.
    let retry = format!("then run `kubectl -n {namespace} rollout restart {daemon_set}`");
    match absent.cause {
        Absence::NotSelected => "widen the chart's nodeSelector, affinity or tolerations".into(),
        Absence::PodSecurity => format!(
            "run `kubectl label --overwrite namespace {namespace} \
             pod-security.kubernetes.io/enforce=privileged`, and {retry}"
        ),
        Absence::Quota => format!(
            "make room in the quota that `kubectl -n {namespace} describe resourcequota` shows, \
             or fit the chart's resources and priorityClassName to it, and {retry}"
        ),
        Absence::Refused => {
            format!("have that rule admit privileged pods in {namespace}, and {retry}")
        }
        Absence::Scheduling => {
            "free what the node lacks, or set the chart's priorityClassName, or for a port \
                                that is taken its metrics.port"
                .into()
        }
        Absence::ImagePull => "push the image where the nodes can pull it, and set the chart's \
                               image.repository, image.tag and imagePullSecrets"
            .into(),
        Absence::Crashing => format!("see `kubectl -n {namespace} logs --previous {object}`"),
        Absence::NotInstalled | Absence::Starting | Absence::Unknown => {
            format!("see `kubectl -n {namespace} describe {object}`")
        }
    }
}
