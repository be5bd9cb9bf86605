//! Turns findings into Kubernetes Events on the pods that they hit, and on the node.

use std::time::Duration;

use foldhash::HashMap;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time as ApiTime},
};
use kube::{Api, Client, api::PostParams};
use tokio::sync::mpsc;
use whydns_core::{
    facts::Facts,
    observe::{
        FindingState, Update,
        rules::{Kind, Severity},
    },
    phrases::quoted,
    time::Time,
};
use whydns_diagnose::{describe, model::Finding};

use crate::{daemon::hub::Listener, kubernetes};

/// How many Events a node may post at once.
const BURST: u32 = 25;
/// After a burst, a node may post one Event in each such time.
const INTERVAL: Duration = Duration::from_secs(12);
/// How soon one object can get an Event for the same kind of fault again.
const REPEAT: Duration = Duration::from_secs(300);
/// The same for a lookup that keeps failing without being a fault.
const REPEAT_NOTICE: Duration = Duration::from_secs(3600);
/// The most pods that get an Event for one finding.
const PODS_PER_FINDING: usize = 3;
/// The longest message. It is the limit of the newer Events API, which readers may rely on.
const MAX_MESSAGE: usize = 1024;

/// Posts Events in the background. Those that cannot be posted are dropped.
pub fn listener(client: Client, clock: fn() -> Time) -> Listener {
    let (sender, mut queue) = mpsc::channel::<Event>(BURST as usize);
    tokio::spawn(async move {
        while let Some(event) = queue.recv().await {
            let api = Api::<Event>::namespaced(
                client.clone(),
                event.metadata.namespace.as_deref().unwrap_or_default(),
            );
            if let Err(error) = api.create(&PostParams::default(), &event).await {
                tracing::warn!(
                    "an Event was not posted: {}",
                    kubernetes::explain(&error, "create events")
                );
            }
        }
    });
    // Notices have an allowance of their own, so that they cannot crowd out a fault.
    let [mut of_faults, mut of_notices] = [REPEAT, REPEAT_NOTICE].map(Limit::new);
    Box::new(move |update, _, facts| {
        let is_a_notice = update.observation.severity == Severity::Notice;
        let limit = if is_a_notice { &mut of_notices } else { &mut of_faults };

        for object in objects(update, facts) {
            let news = (update.observation.title(), update.observation.is_open());
            if limit.allows((object.uid.clone(), news), clock()) {
                let _ = sender.try_send(event(&describe(&update.observation), object));
            }
        }
    })
}

/// The objects that get an Event for a finding: a few of its pods, and the node if it is the cause
/// of a fault. A notice gets none unless a lookup keeps failing. Nor does a finding that has hit nobody.
/// Only a fault gets another when it resolves.
fn objects(Update { observation, client_ids }: &Update, facts: &Facts) -> Vec<ObjectReference> {
    let reference = |kind: &str, namespace: Option<&str>, name: &str, uid: &str| ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: namespace.map(Into::into),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    };
    let is_a_failing_lookup = [Kind::LookupFailed, Kind::StoppedResolving]
        .iter()
        .any(|kind| observation.signal.kind() == *kind);
    let is_worth_telling = (observation.severity != Severity::Notice || is_a_failing_lookup)
        && observation.impact.queries > 0;
    let is_news =
        observation.state == FindingState::Open || observation.severity == Severity::Fault;
    if !is_news || !is_worth_telling {
        return Vec::new();
    }
    let pods = client_ids.iter().filter_map(|client_id| {
        facts.pods.get(&client_id.pod()?).filter(|pod| pod.gone.is_none())?.identity.as_ref()
    });
    let pods = pods
        .take(PODS_PER_FINDING)
        .map(|pod| reference("Pod", Some(&pod.namespace), &pod.name, &pod.uid));
    // `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
    let is_cause_of_fault =
        observation.severity == Severity::Fault && observation.caused_by.is_none();
    let node = if is_cause_of_fault { observation.impact.node.as_deref() } else { None };
    let node = node.map(|node| reference("Node", None, node, node));
    node.into_iter().chain(pods).collect()
}

fn event(finding: &Finding, object: ObjectReference) -> Event {
    let capitalised = |word: &str| word[..1].to_uppercase() + &word[1..];
    let next_step = match finding.caused_by {
        Some(_) => "This is only a symptom. `whydns status` names the cause",
        None => &finding.next_step,
    };
    let (reason, mut message) = if finding.is_open() {
        let kind: String = finding.kind.to_string().split('_').map(capitalised).collect();
        let command =
            object.namespace.as_ref().zip(object.name.as_ref()).map(|(namespace, pod)| {
                format!(
                    ". `whydns diagnose {} NAME -n {} --unprivileged` tries the name that fails",
                    quoted(pod),
                    quoted(namespace)
                )
            });
        (
            format!("DNS{kind}"),
            format!("{}. Next: {next_step}{}", finding.message, command.unwrap_or_default()),
        )
    } else {
        let since = finding.since.strftime("%F %T");
        let until = finding.time.strftime("%F %T");
        let message = format!(
            "{} has resolved. It was open from {since} to {until} UTC: {}",
            finding.title(),
            finding.message
        );
        ("DNSResolved".into(), message)
    };
    message.truncate(message.floor_char_boundary(MAX_MESSAGE));
    let node = finding.node.as_deref().map(String::from);
    Event {
        metadata: ObjectMeta {
            generate_name: Some("whydns-".into()),
            namespace: Some(object.namespace.clone().unwrap_or("default".into())),
            ..ObjectMeta::default()
        },
        involved_object: object,
        type_: Some(
            if finding.is_fault() && finding.is_open() { "Warning" } else { "Normal" }.into(),
        ),
        reason: Some(reason),
        message: Some(message),
        count: Some(1),
        first_timestamp: Some(ApiTime(finding.time)),
        last_timestamp: Some(ApiTime(finding.time)),
        source: Some(EventSource { component: Some("whydns".into()), host: node.clone() }),
        reporting_component: Some("whydns".into()),
        reporting_instance: node,
        ..Event::default()
    }
}

/// An object's UID, with a finding's title and whether that finding is open.
type Occasion = (Option<String>, (String, bool));

/// The limits on how many Events this node posts.
struct Limit {
    /// How soon one object can get the same Event again.
    repeat: Duration,
    /// When the allowance will be whole again.
    refilled: Time,
    /// When each object last got an Event with each title. Only Events that were allowed are kept,
    /// so the allowance also bounds the size of this map.
    recent: HashMap<Occasion, Time>,
}

impl Limit {
    fn new(repeat: Duration) -> Self {
        Self { repeat, refilled: Time::default(), recent: HashMap::default() }
    }

    fn allows(&mut self, subject: Occasion, now: Time) -> bool {
        self.recent.retain(|_, sent| now < *sent + self.repeat);
        let refilled = self.refilled.max(now) + INTERVAL;
        let allowed = refilled <= now + INTERVAL * BURST && !self.recent.contains_key(&subject);
        if allowed {
            self.refilled = refilled;
            self.recent.insert(subject, now);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use whydns_core::testing::{
        rig::Rig,
        scenario::{play, prelude::*},
    };

    use super::*;

    #[test]
    fn a_notice_is_told_to_nobody_and_a_symptom_only_to_its_pods() {
        const LOST: Queries = Queries { fate: Lost, count: 3, ..ONE };
        let mut rig = Rig::default();
        let steps = [
            Given(kubernetes),
            Ask(Queries { fate: Answered(5), pod: 3, backend: LOCAL_BACKEND, ..ONE }),
            Ask(LOST),
            Ask(Queries { backend: OTHER_BACKEND, pod: 2, ..LOST }),
        ];
        play(&mut rig, &steps);
        let told = |update| {
            objects(update, &rig.engine.facts).into_iter().filter_map(|it| it.name).collect()
        };
        let told: Vec<Vec<_>> = rig.engine.tracker.open().map(told).collect();
        assert_eq!(told, [&["node-a", "api-1"][..], &["api-2"], &[]]);
    }

    #[test]
    fn a_fault_is_told_to_the_node_and_to_the_pods_that_it_hits() {
        let mut rig = Rig::default();
        play(&mut rig, &[Given(kubernetes), Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE })]);
        let update = rig.engine.tracker.open().next().unwrap();
        let objects = objects(update, &rig.engine.facts).into_iter();
        let events: Vec<_> =
            objects.map(|object| event(&describe(&update.observation), object)).collect();
        insta::assert_snapshot!("events", serde_json::to_string_pretty(&events).unwrap());
    }

    #[test]
    fn events_are_limited_for_each_object_and_in_all() {
        let mut limit = Limit::new(REPEAT);
        let mut allowed = |pods: std::ops::Range<u32>, seconds| {
            let now = Time(0) + Duration::from_secs(seconds);
            pods.filter(|pod| {
                limit.allows((Some(pod.to_string()), ("path_blocked".into(), true)), now)
            })
            .count()
        };
        assert_eq!(
            [allowed(0..100, 0), allowed(0..100, 24), allowed(0..1, 299), allowed(0..1, 300)],
            [25, 2, 0, 1]
        );
    }
}
