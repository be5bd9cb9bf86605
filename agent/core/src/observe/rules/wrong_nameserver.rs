//! A pod was given a nameserver that is not cluster DNS.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{
    rule::{CaseView, Event, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Confidence, Server, SignalData, Subject},
};
use crate::{
    correlate::Origin,
    facts::{ClientRef, Facts, Inside, PodId},
    observe::{
        impact::{Impact, MAX_AFFECTED},
        verdict::{Judged, Leg, Misdirection, Outcome},
    },
    time::Time,
};

/// What the node's other pods show about a wrong resolv.conf.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Neighbours {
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
                wrong.extend((!facts.is_resolver(pod)).then_some(id));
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
    type Signal = WrongNameserver;

    const OPTIONS: RuleOptions = RuleOptions {
        each_client_must_recover: true,
        follows_detours: false,
        ..RuleOptions::DEFAULT
    };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        let Outcome::WrongNameserver(reason) = judged.outcome else { return None };
        Some(RuleMatch::against(judged.journey.asked.to, reason))
    }

    /// A pod that has been fixed asks another nameserver, so any query of its own counts.
    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        judged.leg == Leg::Client && view.case.has_same_client(judged, view.facts)
    }

    fn signal(view: &CaseView<'_, Self>) -> WrongNameserver {
        let example = &view.case.example;
        let clients = view.case.clients.values().map(|hit| &hit.client);
        let pod = view.case.latest_client().and_then(|it| view.facts.pods.get(&it.pod()?));
        let inside = pod.and_then(|pod| pod.inside.as_ref());
        WrongNameserver {
            file: inside.and_then(|it| FileFlaw::of(it, example.nameserver.ip, view.facts)),
            reason: view.reason,
            nameserver: example.nameserver.ip,
            asked: Some(view.named_server()),
            neighbours: Neighbours::of(example.nameserver.ip, view.facts),
            cluster_dns: view.facts.cluster_dns().into(),
            may_be_chosen: example.origin == Origin::File
                || may_be_default_policy(view.reason, clients),
        }
    }
}

/// The signal and the impact for `pods` whose resolv.conf names `nameserver`, although they have not asked it yet.
pub fn misconfigured(
    nameserver: IpAddr,
    reason: Misdirection,
    pods: &[PodId],
    now: Time,
    facts: &Facts,
) -> (WrongNameserver, Impact) {
    let client = |&pod: &PodId| {
        let identity = facts.pods.get(&pod).and_then(|pod| pod.identity.as_ref());
        let address = identity.and_then(|identity| identity.addresses.first().copied());
        ClientRef::new(address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), Some(pod), facts)
    };
    let mut affected: Vec<_> = pods.iter().map(client).collect();
    affected.sort();
    let signal = WrongNameserver {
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
    (signal, impact)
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
    pub reason: Misdirection,
    pub nameserver: IpAddr,
    /// The server that the pods asked. It is `None` if only their resolv.conf was read.
    pub asked: Option<Server>,
    pub cluster_dns: Vec<IpAddr>,
    /// Whether the pods may have chosen this nameserver, for all that whydns can see.
    pub may_be_chosen: bool,
    pub neighbours: Option<Neighbours>,
    pub file: Option<FileFlaw>,
}

/// How a resolv.conf that does name cluster DNS has led a pod elsewhere.
#[derive(Clone, Copy, Debug, Deserialize, IntoStaticStr, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileFlaw {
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

impl SignalData for WrongNameserver {
    const REASONS: &[&str] = Misdirection::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn confidence(&self) -> Confidence {
        if self.may_be_chosen { Confidence::Suspected } else { Confidence::Observed }
    }

    fn subject(&self, impact: &Impact) -> Subject {
        Subject::Nameserver(impact.nameserver)
    }

    fn variant(&self) -> &'static str {
        self.file.map_or("", Into::into)
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
                Ask(Queries { fate: UNROUTABLE, ..direct("[fd00::a]:53") }),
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
}
