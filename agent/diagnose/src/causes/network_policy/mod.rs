//! A network policy keeps the clients from their nameserver.
//!
//! It is confirmed if the policies deny every client that was looked at, and the packets are dropped where
//! those policies are enforced: on the client's node for egress, and on the DNS pod's node for ingress.
//! Queries that get past that place refute it, whatever the policies say.

mod advice;
mod calico;
mod calico_selector;
mod cilium;
mod cluster_wide;
mod evaluate;
mod flow;
mod kubernetes;
mod outline;
#[cfg(test)]
mod tests;

use whydns_core::{
    correlate::Direction,
    facts::{ClientRef, environment::Cni},
    observe::{
        Impact,
        rules::{Signal, unanswered::Unseen},
    },
};

use crate::model::Stage;
use std::collections::BTreeSet;

use crate::{
    case::{Case, Hop, Trouble},
    model::{Clients, LossCause, PolicySide, Reading, kubernetes::Pod},
    reader::Reader,
    signals::Circumstances,
    weight::{Symptom, Weight},
};

pub use advice::ProxyPolicy;
pub use evaluate::{Judgement, Nameserver, judge};
pub use flow::{NAME_LABEL, Selector};
pub use outline::PolicyOutline;

pub const CODE: &str = "network_policy";

/// How many of a symptom's workloads are looked at.
const WORKLOADS: usize = 3;

/// How far the queries of a symptom got.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Reach {
    /// A firewall or a program dropped them on their own node.
    DroppedAtHome,
    /// They were not seen leaving their node, and no drop was seen.
    Unseen,
    /// They left their node, and nothing tells what became of them.
    Left,
    NeverArrived,
    DroppedAtTheBackend,
    /// They reached the resolver.
    Delivered,
}

impl Reach {
    fn of(symptom: &Symptom<'_>) -> Option<Self> {
        let is_filtered = symptom.drop().is_some_and(|drop| {
            drop.reason.may_be_a_policy()
                && drop.direction == Direction::Query
                && drop.pod_interface.is_none()
        });
        Some(match (symptom.signal(), symptom.loss.map(|loss| loss.cause)) {
            (Signal::DroppedOnNode(_), _) if is_filtered => Self::DroppedAtHome,
            (Signal::Unanswered(it), _) if it.unseen != Unseen::Client => Self::Unseen,
            _ if !symptom.is_lost() => return None,
            (_, None) => Self::Left,
            (_, Some(LossCause::PathBlocked)) => Self::NeverArrived,
            (_, Some(LossCause::DroppedOnBackendNode)) if is_filtered => Self::DroppedAtTheBackend,
            (_, Some(LossCause::DroppedOnBackendNode)) if symptom.drop().is_none() => Self::Left,
            (_, Some(LossCause::DroppedOnBackendNode)) => return None,
            (_, Some(LossCause::SilentResolver | LossCause::ReturnPathBlocked)) => Self::Delivered,
        })
    }

    /// The sides whose policies could have stopped the queries there.
    fn sides(self, backend_may_be_local: bool) -> &'static [PolicySide] {
        match self {
            Self::DroppedAtHome | Self::Unseen if backend_may_be_local => {
                &[PolicySide::Egress, PolicySide::Ingress]
            }
            Self::DroppedAtHome | Self::Unseen => &[PolicySide::Egress],
            Self::Left | Self::DroppedAtTheBackend => &[PolicySide::Ingress],
            Self::NeverArrived | Self::Delivered => &[],
        }
    }
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let reach = Reach::of(symptom)?;
    let Symptom { impact, reader, .. } = *symptom;
    let transport = impact.transport?;
    // A resolver's own node knows its clients elsewhere only by their addresses.
    let clients = one_of_each_workload(&impact.affected);
    if !symptom.is_current()
        || (clients.is_empty() && !matches!(reach, Reach::DroppedAtHome | Reach::Unseen))
    {
        return None;
    }
    let sides = reach.sides(backend_may_be_local(impact, reader));
    if sides.is_empty() {
        let why = if reach == Reach::Delivered {
            "reached the resolver"
        } else {
            "left their node, and never reached the backend's"
        };
        return Some(Weight::RuledOut(format!("A NetworkPolicy: the queries {why}")));
    }

    let report = reader.report_at_hand(impact.node(), Clients::All);
    let is_local =
        |ip: &_| report.is_some_and(|it| it.report.environment.local_nameservers.contains(ip));
    let server = if let Some(ip) = impact.nameserver.filter(is_local) {
        Nameserver::OnTheNode(ip)
    } else if impact.hints.is_cluster_dns {
        Nameserver::ClusterDns(impact.nameserver)
    } else {
        Nameserver::Other(impact.destination()?)
    };
    let readings: Vec<_> = clients
        .iter()
        .map(|client| judge_client(client, server, impact.environment.cni, reader))
        .collect();
    let mut denied = Vec::new();
    let mut allowed = 0;
    let mut doubted = None;
    for reading in readings {
        match reading {
            Ok(Some(Judgement { denials, doubt, .. })) => match denials
                .into_iter()
                .find(|it| sides.contains(&it.side) && it.transports.contains(&transport))
            {
                Some(denial) => denied.push(denial),
                None => {
                    allowed += 1;
                    doubted = doubted.or(doubt);
                }
            },
            Ok(None) => {}
            Err(why) => return Some(Weight::Possible(format!("A NetworkPolicy: {why}"))),
        }
    }

    let was_dropped = matches!(reach, Reach::DroppedAtHome | Reach::DroppedAtTheBackend);
    Some(match (&denied[..], allowed) {
        ([], 0) => Weight::Possible(
            "A NetworkPolicy: the clients are not pods that whydns can look up".into(),
        ),
        ([], _) if let Some(doubt) = doubted => {
            Weight::Possible(format!("A network policy: {doubt}"))
        }
        ([], _) if reach == Reach::Left => Weight::RuledOut(
            "A NetworkPolicy: the queries left their node, and none denies them at the server"
                .into(),
        ),
        ([], _) => Weight::RuledOut("A NetworkPolicy: none denies these queries".into()),
        ([first, ..], 0) if was_dropped => {
            let mut distinct = Vec::from_iter(&denied);
            distinct.dedup_by_key(|denial| &denial.policies);
            let message =
                Vec::from_iter(distinct.iter().map(|denial| denial.message.as_str())).join(". ");
            let next_step =
                Vec::from_iter(distinct.iter().map(|denial| denial.next_step.as_str())).join(". ");
            Weight::confirmed(Stage::Node, first.policies.join(" "), message, next_step)
        }
        ([first, ..], 0) => Weight::likely(
            format!("{}, so that is the likely cause", first.message),
            &first.next_step,
        ),
        ([first, ..], _) => Weight::Possible(format!(
            "{}. That does not account for the other clients",
            first.message
        )),
    })
}

/// A trial's queries were dropped on their own node, and the policies deny the very address that they had
/// then. Some engines judge a query before it is translated, by the Service's address.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    if case.reader.question.is_unprivileged {
        return examine_unseen(case, trouble);
    }
    Hop::all(case, &trouble.site).iter().find_map(|hop| {
        let (reason, direction) = hop.flow.drop.as_ref()?;
        let pod = case.pod_at(&hop.from).filter(|pod| !pod.spec.host_network)?;
        if !reason.known()?.may_be_a_policy()
            || *direction != Direction::Query
            || hop.outcome.has_a_reply()
        {
            return None;
        }
        let ip = hop.flow.server.ip;
        let is_untranslated = case.settings.cluster_dns.contains(&ip);
        let nameserver = if case.settings.local_nameservers.contains(&ip) {
            Nameserver::OnTheNode(ip)
        } else if is_untranslated && case.settings.cni.is_some() {
            Nameserver::ClusterDns(Some(ip))
        } else {
            Nameserver::Other(ip)
        };
        let cni = case.settings.cni;
        let denial =
            judge(pod, nameserver, cni, case.reader).ok()?.denials.into_iter().find(|it| {
                it.side == PolicySide::Egress && it.transports.contains(&hop.transport)
            })?;
        let why = if is_untranslated && matches!(cni, None | Some(Cni::AwsVpc)) {
            ". This node judges the queries by the Service's address, before they are translated"
        } else {
            ""
        };
        Some(Weight::confirmed(
            Stage::Node,
            denial.policies.join(" "),
            format!("{} at {ip}{why}", denial.message),
            denial.next_step,
        ))
    })
}

/// Without an agent no drop is seen. It has to do that no query is answered, and that the policies allow none.
fn examine_unseen(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = Hop::all(case, &trouble.site).into_iter().find(|hop| !hop.outcome.has_a_reply())?;
    let pod = case.pod.as_ref().filter(|pod| !pod.spec.host_network)?;
    let ip = hop.asked.ip;
    let nameserver = if case.is_cluster_dns(ip) {
        Nameserver::ClusterDns(Some(ip))
    } else {
        Nameserver::Other(ip)
    };
    let Judgement { denials, doubt, .. } =
        match PolicyOutline::of_namespace(&pod.metadata.namespace, case.reader) {
            Ok(policies) => policies.judge(pod, nameserver),
            Err(why) => return Some(Weight::Possible(format!("A NetworkPolicy: {why}"))),
        };
    Some(match (denials.into_iter().find(|it| it.transports.contains(&hop.transport)), doubt) {
        (Some(denial), _) => Weight::confirmed(
            Stage::Node,
            denial.policies.join(" "),
            denial.message,
            denial.next_step,
        ),
        (None, Some(doubt)) => Weight::likely(
            format!("A network policy: {doubt}"),
            "Let that policy allow UDP and TCP 53 to any peer, and ask again. If that does not help, it takes the cluster's operator",
        ),
        (None, None) => Weight::RuledOut("The NetworkPolicies of this namespace".into()),
    })
}

/// The policy that sends the queries of the case's pod through Cilium's DNS proxy, if one does.
pub fn proxy_policy(case: &Case<'_>) -> Option<ProxyPolicy> {
    let cni = case.settings.cni.filter(|it| *it == Cni::Cilium)?;
    judge(case.pod.as_ref()?, Nameserver::ClusterDns(None), Some(cni), case.reader).ok()?.proxied_by
}

fn one_of_each_workload(clients: &[ClientRef]) -> Vec<&ClientRef> {
    let mut known = BTreeSet::new();
    let pods = clients.iter().filter(|client| client.pod.is_some());
    pods.filter(|client| known.insert((&client.namespace, &client.workload)))
        .take(WORKLOADS)
        .collect()
}

/// Whether the queries may have been on their way to a DNS pod on their own node.
fn backend_may_be_local(impact: &Impact, reader: &Reader<'_>) -> bool {
    match &impact.backend {
        Some(backend) => backend.node.is_some() && backend.node == impact.node,
        None => reader.dns_pods().is_ok_and(|pods| {
            pods.iter().any(|pod| pod.spec.node_name.as_deref() == impact.node.as_deref())
        }),
    }
}

/// What keeps a client from `server`, if it is a pod that still exists and that policies apply to.
fn judge_client(
    client: &ClientRef,
    server: Nameserver,
    cni: Option<Cni>,
    reader: &Reader<'_>,
) -> Reading<Option<Judgement>> {
    let pod: Option<Pod> = reader.pod_of(client)?;
    pod.map(|pod| judge(&pod, server, cni, reader)).transpose()
}
