//! A pod was given a nameserver that is not cluster DNS.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::{DropCause, Journey, Origin, Unsent},
    diagnose::{
        evidence::{Blamed, Confidence, Evidence, Impact, MAX_AFFECTED, Subject, Words},
        finding::Finding,
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg, Outcome},
    },
    facts::{ClientRef, Contact, Facts, Inside, PodFacts, PodId},
    phrases::listed,
    time::Time,
};

/// What a pod was given in place of cluster DNS.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Misdirection {
    /// Some other address, which is often another cluster's.
    NotClusterDns,
    /// The node's own resolver.
    NodeResolverFallback,
    /// A loopback address where nothing listens.
    Loopback,
    /// An address of a family that the pod has no route for.
    WrongFamily,
}

/// Why this query's nameserver is wrong, if it is.
pub fn misdirection(journey: &Journey, facts: &Facts) -> Option<Misdirection> {
    let nameserver = journey.asked.to.ip;
    let expected = facts.cluster_dns();
    if expected.is_empty()
        || (expected.contains(&nameserver) && journey.unsent != Some(Unsent::NoRoute))
    {
        return None;
    }
    // Another Service in front of the same resolvers still counts as cluster DNS.
    if journey.forwarded.is_some_and(|route| facts.cluster.backend(route.to.ip).is_some()) {
        return None;
    }
    match journey.origin {
        Origin::Pod(pod) if Leg::of(journey, facts) == Leg::Client => {
            let reason = wrongly_given(nameserver, facts.pods.get(&pod)?, facts)?;
            // A query to loopback is seen only when it is dropped, and a busy listener drops some
            // too. Only the lack of a socket shows that nothing listens.
            let found_no_socket =
                journey.dropped.is_some_and(|dropped| dropped.by.cause == DropCause::NoSocket);
            (reason != Misdirection::Loopback || found_no_socket).then_some(reason)
        }
        // A file says nothing about its clients, so --cluster-dns is taken to hold for all of them.
        Origin::File if !nameserver.is_loopback() => {
            wrongly_given(nameserver, &PodFacts::default(), facts)
        }
        _ => None,
    }
}

/// Why `pod` should not have been told to ask `nameserver`. The answer is `None` if the nameserver
/// is a right one, or if the pod's resolv.conf does not name it.
pub fn wrongly_given(nameserver: IpAddr, pod: &PodFacts, facts: &Facts) -> Option<Misdirection> {
    let inside = pod.inside.as_ref();
    let was_given = inside.and_then(|inside| inside.leads_to(nameserver)).unwrap_or(true);
    let was_chosen = match &pod.identity {
        Some(identity) => !identity.cluster_first || identity.chosen.contains(&nameserver),
        // The pod's dnsPolicy will be known in a moment, so it gets the benefit of the doubt.
        None => facts.cluster.contact == Contact::Starting,
    };
    let is_allowed = facts.settings.allowed.iter().any(|net| net.contains(&nameserver));
    if !was_given || was_chosen || is_allowed {
        return None;
    }
    if nameserver.is_loopback() {
        return inside.is_none_or(|inside| !inside.listens).then_some(Misdirection::Loopback);
    }
    let has_route =
        inside.is_none_or(
            |inside| if nameserver.is_ipv4() { inside.routes_v4 } else { inside.routes_v6 },
        );
    if !has_route {
        return Some(Misdirection::WrongFamily);
    }
    let is_nodes_resolver = facts.node.nameservers.contains(&nameserver);
    let is_link_local = matches!(nameserver, IpAddr::V4(ip) if ip.is_link_local());
    let is_node_local_cache = facts.is_local(nameserver) && (is_link_local || !is_nodes_resolver);
    // A cluster that is moving to Cloud DNS has both that and its Service for a time.
    let is_the_other_one = facts.node.own_dns.is_some()
        && facts.cluster.service.as_ref().is_some_and(|it| it.addresses.contains(&nameserver));
    let is_cluster_dns = facts.is_cluster_dns(nameserver)
        || facts.cluster.backend(nameserver).is_some()
        || is_the_other_one;
    if is_node_local_cache || is_cluster_dns {
        None
    } else if is_nodes_resolver {
        Some(Misdirection::NodeResolverFallback)
    } else {
        Some(Misdirection::NotClusterDns)
    }
}

/// What the node's other pods show about a wrong resolv.conf.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Neighbours {
    /// A pod that is newer than all the wrong ones has cluster DNS, so the kubelet is right now.
    NewerAreRight,
    /// Only one pod is wrong, but it is the newest, so the kubelet may have changed before it came.
    OlderAreRight,
}

impl Neighbours {
    fn of(nameserver: IpAddr, facts: &Facts) -> Option<Self> {
        let mut wrong = Vec::new();
        let mut newest_right = None;
        for (&id, pod) in &facts.pods {
            let Some(given) = pod.inside.as_ref().and_then(|it| it.nameservers.as_ref()) else {
                continue;
            };
            let is_the_kubelets = pod.identity.as_ref().is_none_or(|it| it.uses_only_cluster_dns());
            if is_the_kubelets && given.contains(&nameserver) {
                wrong.extend((!pod.serves_dns()).then_some(id));
            } else if is_the_kubelets && given.iter().any(|&ip| facts.is_cluster_dns(ip)) {
                newest_right = newest_right.max(Some(id));
            }
        }
        // Pods are numbered in the order in which their interfaces were made.
        if newest_right? > *wrong.iter().max()? {
            Some(Self::NewerAreRight)
        } else {
            (wrong.len() == 1).then_some(Self::OlderAreRight)
        }
    }
}

#[derive(Default)]
pub struct WrongNameserverRule;

impl Rule for WrongNameserverRule {
    type Reason = Misdirection;
    type Detail = ();

    const EACH_CLIENT_MUST_RECOVER: bool = true;
    const FOLLOWS_DETOURS: bool = false;

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::WrongNameserver(reason) = judged.outcome else { return None };
        Some(Clue::against(judged.journey.asked.to, reason))
    }

    /// A pod that has been fixed asks another nameserver, so any query of its own counts.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        judged.leg == Leg::Client && brief.case.has_same_client(judged, brief.facts)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let example = &brief.case.example;
        let clients = brief.case.clients.values().map(|hit| &hit.client);
        let pod = brief.case.latest_client().and_then(|it| brief.facts.pods.get(&it.pod()?));
        let inside = pod.and_then(|pod| pod.inside.as_ref());
        Cause::from(WrongNameserver {
            file: inside.and_then(|it| FileFlaw::of(it, example.nameserver.ip, brief.facts)),
            reason: brief.reason,
            nameserver: example.nameserver.ip,
            asked: Some(brief.blamed()),
            neighbours: Neighbours::of(example.nameserver.ip, brief.facts),
            cluster_dns: brief.facts.cluster_dns().into(),
            may_be_chosen: example.origin == Origin::File
                || may_be_default_policy(brief.reason, clients),
        })
    }
}

/// The finding for `pods` whose resolv.conf names `nameserver`, although they have not asked it yet.
pub fn misconfigured(
    nameserver: IpAddr,
    reason: Misdirection,
    pods: &[PodId],
    now: Time,
    facts: &Facts,
) -> Finding {
    let client = |&pod: &PodId| {
        let identity = facts.pods.get(&pod).and_then(|pod| pod.identity.as_ref());
        let address = identity.and_then(|identity| identity.addresses.first().copied());
        ClientRef::new(address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), Some(pod), facts)
    };
    let mut affected: Vec<_> = pods.iter().map(client).collect();
    affected.sort();
    let evidence = WrongNameserver {
        reason,
        nameserver,
        asked: None,
        file: None,
        neighbours: Neighbours::of(nameserver, facts),
        cluster_dns: facts.cluster_dns().into(),
        may_be_chosen: may_be_default_policy(reason, affected.iter()),
    };
    affected.truncate(MAX_AFFECTED);
    let time = facts.calendar.date(now);
    let impact = Impact {
        node: facts.node.name.clone(),
        nameserver: Some(nameserver),
        since: time,
        clients: pods.len(),
        affected,
        ..Impact::default()
    };
    Finding::open(time, evidence.into(), impact)
}

/// Whether the pods may have `dnsPolicy: Default`, which only the Kubernetes API could rule out.
fn may_be_default_policy<'a>(
    reason: Misdirection,
    mut clients: impl Iterator<Item = &'a ClientRef>,
) -> bool {
    reason == Misdirection::NodeResolverFallback && clients.all(|client| client.pod.is_none())
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WrongNameserver {
    reason: Misdirection,
    nameserver: IpAddr,
    /// The server that the pods asked. It is `None` if only their resolv.conf was read.
    asked: Option<Blamed>,
    cluster_dns: Vec<IpAddr>,
    /// Whether the pods may have chosen this nameserver, for all that whydns can see.
    may_be_chosen: bool,
    neighbours: Option<Neighbours>,
    file: Option<FileFlaw>,
}

/// How a resolv.conf that does name cluster DNS has led a pod elsewhere.
#[derive(Clone, Copy, Debug, Deserialize, IntoStaticStr, Serialize)]
#[serde(rename_all = "snake_case")]
enum FileFlaw {
    /// Not every user may read it.
    Private,
    /// It names the wrong nameserver too.
    BesideClusterDns,
}

impl FileFlaw {
    fn of(inside: &Inside, nameserver: IpAddr, facts: &Facts) -> Option<Self> {
        if !inside.nameservers.iter().flatten().any(|&ip| ip == nameserver) {
            return inside.has_private_file.then_some(Self::Private);
        }
        // Both must be in one file, since a pod's containers can have different ones.
        let named = &inside.resolv_conf.as_ref()?.nameservers;
        let has_cluster_dns = named.iter().any(|&ip| facts.is_cluster_dns(ip));
        (has_cluster_dns && named.contains(&nameserver)).then_some(Self::BesideClusterDns)
    }
}

impl Evidence for WrongNameserver {
    const REASONS: &[&str] = Misdirection::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn confidence(&self) -> Confidence {
        if self.may_be_chosen { Confidence::Suspected } else { Confidence::Observed }
    }

    fn subject(record: &FindingRecord) -> Subject {
        Subject::of(record.nameserver)
    }

    fn variant(&self) -> &'static str {
        self.file.map_or("", Into::into)
    }

    fn words(&self, impact: &Impact) -> Words {
        let who = impact.who();
        let nameserver = self.nameserver;
        match self.file {
            Some(FileFlaw::Private) => Words::new(
                format!(
                    "{who} asked {nameserver}, where nothing listens. A library does that when it \
                     cannot read resolv.conf, and not every user may read this one"
                ),
                format!(
                    "The container runtime makes that file. Check its version and its umask on {}, \
                     and any volume over /etc; then recreate the pod",
                    impact.node()
                ),
            ),
            Some(FileFlaw::BesideClusterDns) => Words::new(
                format!(
                    "{who} asked {nameserver}, which its resolv.conf names beside cluster DNS. A \
                     client believes whichever answers, and only cluster DNS knows the cluster's names"
                ),
                format!(
                    "Take {nameserver} out of the kubelet's clusterDNS, or whatever else adds it, \
                     and let CoreDNS forward to it. If it is intended, pass --allow-nameserver"
                ),
            ),
            None => self.words_given_neighbours(impact),
        }
    }
}

impl WrongNameserver {
    fn words_given_neighbours(&self, impact: &Impact) -> Words {
        let Words { seen, next_step, .. } = self.words_without_neighbours(impact);
        let node = impact.node();
        let is_the_nodes_file =
            matches!(self.reason, Misdirection::NodeResolverFallback | Misdirection::Loopback);
        match self.neighbours {
            Some(Neighbours::NewerAreRight) => Words::new(
                seen,
                format!(
                    "Recreate the pods that are named, which keep the resolv.conf that they started \
                     with. A newer pod on {node} has the right one, so the kubelet needs no change"
                ),
            ),
            // A container runtime can give one container the node's file, but no other wrong one.
            Some(Neighbours::OlderAreRight) if is_the_nodes_file => Words::new(
                seen,
                format!(
                    "Recreate that pod, since the others on {node} have the right resolv.conf. Only \
                     if the new one is wrong too: {next_step}"
                ),
            ),
            _ => Words::new(seen, next_step),
        }
    }

    fn words_without_neighbours(&self, impact: &Impact) -> Words {
        let who = impact.who();
        let nameserver = self.nameserver;
        let opening = match (&self.asked, self.reason) {
            (None, _) => format!("The resolv.conf of {who} names {nameserver}"),
            (Some(server), Misdirection::WrongFamily) => format!("{who} tried to ask {server}"),
            (Some(server), _) => format!("{who} asked {server}"),
        };
        let expected = listed(&self.cluster_dns);
        let set = format!("Set the kubelet's clusterDNS on {} to", impact.node());
        let recreate =
            "then restart the kubelet and recreate the pods, which keep their old resolv.conf";
        match self.reason {
            Misdirection::NotClusterDns => Words::new(
                format!("{opening}, but cluster DNS is {expected}"),
                format!(
                    "{set} {expected} (see the node group's bootstrap script), {recreate}. \
                     If {nameserver} is intended, pass --allow-nameserver"
                ),
            ),
            Misdirection::NodeResolverFallback => {
                let why = if self.may_be_chosen {
                    ". The kubelet likely fell back to it, though dnsPolicy: Default looks the same \
                     without the Kubernetes API"
                } else if self.neighbours.is_some() {
                    ""
                } else {
                    ". The kubelet falls back to it when it has no valid clusterDNS"
                };
                Words::new(
                    format!(
                        "{opening}, the node's own resolver, instead of cluster DNS at {expected}, \
                         so cluster names fail{why}"
                    ),
                    format!(
                        "{set} {expected}, as a list with one address an item and not a \
                         comma-joined string; {recreate}"
                    ),
                )
            }
            Misdirection::Loopback => Words::new(
                format!(
                    "{opening}, the pod's own loopback, where nothing listens; \
                     cluster DNS is {expected}"
                ),
                format!(
                    "The pod likely got the resolv.conf of a node with a stub resolver. {set} \
                     {expected} and its resolvConf to /run/systemd/resolve/resolv.conf; {recreate}"
                ),
            ),
            Misdirection::WrongFamily => {
                let missing = if nameserver.is_ipv4() { "IPv4" } else { "IPv6" };
                let usable = if nameserver.is_ipv4() { "IPv6" } else { "IPv4" };
                Words::new(
                    format!(
                        "{opening}, but the pod has no {missing} route, so no packet can be sent"
                    ),
                    format!("{set} the DNS Service's {usable} address; {recreate}"),
                )
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::testing::scenario::prelude::*;

    const OTHER_CLUSTER: Queries = direct("10.100.0.10:53");

    /// Pod 1 has the node's resolv.conf, and the pod with the number `right` has the kubelet's.
    fn one_is_wrong(facts: &mut Facts, right: u32) {
        resolv_conf(facts, SERVICE);
        let inside = facts.pods[&POD].inside.clone();
        facts.pods.entry(PodId(right)).or_default().inside = inside;
        resolv_conf(facts, VPC_RESOLVER);
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a newer pod with the right file clears the kubelet",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| one_is_wrong(facts, 2)),
                Ask(direct(VPC_RESOLVER)),
            ],
            verdicts: &[("wrong_nameserver/node_resolver_fallback", 1)],
            findings: &["+wrong_nameserver/node_resolver_fallback"],
        },
        Scenario {
            name: "an older one makes recreating the pod the first step",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| one_is_wrong(facts, 0)),
                Ask(direct(VPC_RESOLVER)),
            ],
            verdicts: &[("wrong_nameserver/node_resolver_fallback", 1)],
            findings: &["+wrong_nameserver/node_resolver_fallback"],
        },
        Scenario {
            name: "a file that not every user may read explains a query to loopback",
            steps: &[
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Given(|facts, _| {
                    facts
                        .pods
                        .entry(POD)
                        .or_default()
                        .inside
                        .get_or_insert_default()
                        .has_private_file = true;
                }),
                Ask(Queries { fate: DroppedInClient(NO_SOCKET), ..direct("127.0.0.1:53") }),
            ],
            verdicts: &[("wrong_nameserver/loopback", 1)],
            findings: &["+wrong_nameserver/loopback"],
        },
        Scenario {
            name: "a second nameserver beside cluster DNS is named as that",
            steps: &[
                Given(|facts, _| {
                    whole_resolv_conf(facts, "nameserver 172.20.0.10\nnameserver 10.100.0.10")
                }),
                Ask(OTHER_CLUSTER),
            ],
            verdicts: &[("wrong_nameserver/not_cluster_dns", 1)],
            findings: &["+wrong_nameserver/not_cluster_dns"],
        },
        Scenario {
            name: "another cluster's address is wrong until the pod asks the right one",
            steps: &[
                Ask(Queries { fate: Lost, ..OTHER_CLUSTER }),
                Wait(1000),
                Ask(ONE),
                Wait(8000),
            ],
            verdicts: &[("ok", 1), ("wrong_nameserver/not_cluster_dns", 1)],
            findings: &["+wrong_nameserver/not_cluster_dns", "-wrong_nameserver/not_cluster_dns"],
        },
        Scenario {
            name: "the node's resolver is wrong even though it answers",
            steps: &[Given(kubernetes), Ask(direct(VPC_RESOLVER))],
            verdicts: &[("wrong_nameserver/node_resolver_fallback", 1)],
            findings: &["+wrong_nameserver/node_resolver_fallback"],
        },
        Scenario {
            name: "without the API, the node's resolver is only suspected",
            steps: &[Ask(direct(VPC_RESOLVER))],
            verdicts: &[("wrong_nameserver/node_resolver_fallback", 1)],
            findings: &["+wrong_nameserver/node_resolver_fallback"],
        },
        Scenario {
            name: "loopback is wrong if nothing listens there",
            steps: &[Ask(Queries { fate: DroppedInClient(NO_SOCKET), ..direct("127.0.0.53:53") })],
            verdicts: &[("wrong_nameserver/loopback", 1)],
            findings: &["+wrong_nameserver/loopback"],
        },
        Scenario {
            name: "an IPv6 nameserver is wrong for a pod that has only IPv4 routes",
            steps: &[
                Given(|facts, _| resolv_conf(facts, "[fd00::a]:53")),
                Ask(Queries { fate: Unroutable, ..direct("[fd00::a]:53") }),
            ],
            verdicts: &[("wrong_nameserver/wrong_family", 1)],
            findings: &["+wrong_nameserver/wrong_family"],
        },
        Scenario {
            name: "a pod may ask a server that is not in its resolv.conf",
            steps: &[Given(|facts, _| resolv_conf(facts, SERVICE)), Ask(OTHER_CLUSTER)],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
        Scenario {
            name: "a pod with dnsPolicy Default may ask the node's resolver",
            steps: &[
                Given(|facts, _| {
                    let pod = facts.pods.get_mut(&POD).unwrap();
                    pod.identity = Some(PodIdentity::default().into());
                }),
                Ask(direct(VPC_RESOLVER)),
            ],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
        Scenario {
            name: "an allowed nameserver is left alone",
            steps: &[
                Given(|facts, _| facts.settings.allowed = vec!["10.100.0.0/16".parse().unwrap()]),
                Ask(OTHER_CLUSTER),
            ],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];

    #[test]
    fn a_resolv_conf_is_judged_before_its_pod_asks() {
        let facts = crate::testing::rig::facts();
        let nameserver = [10, 100, 0, 10].into();
        let reason = wrongly_given(nameserver, &facts.pods[&POD], &facts).unwrap();
        let record = misconfigured(nameserver, reason, &[POD], Time(0), &facts).record();
        assert_eq!(record.title(), "wrong_nameserver/not_cluster_dns");
        assert_eq!(
            record.message,
            "The resolv.conf of the pod on eni1 names 10.100.0.10, but cluster DNS is 172.20.0.10"
        );
    }
}
