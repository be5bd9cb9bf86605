//! This node's kernel dropped the query or its reply.
//!
//! The kernel names conntrack's drops as it does a firewall's, so without ctnetlink's counters they are all
//! `netfilter`. So is a policy's verdict through NFQUEUE.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Details, SignalData, Subject},
};
use crate::{
    correlate::{Direction, Origin},
    facts::{Contact, Facts},
    observe::{
        cases::{ClientTraffic, Example, Hit, Threshold},
        impact::Impact,
        verdict::{ClientId, DropSource, Judged, Outcome, dead_links},
    },
    wire::packet::Transport,
};

/// How long a pod's interface can outlast its route while the pod is torn down.
const TEARDOWN: Duration = Duration::from_secs(10);
/// A pod that sends another query this long after the first has lost its reply is still at work.
const STILL_ASKING: Duration = Duration::from_secs(1);
/// How long a CNI can take to write the rules for a new pod.
const POLICY_LAG: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct DroppedOnNodeRule;

impl Rule for DroppedOnNodeRule {
    type Reason = DropSource;
    /// What was dropped, and the kernel's name for the drop.
    type Detail = (Direction, Option<&'static str>);
    type Signal = DroppedOnNode;

    const OPTIONS: RuleOptions =
        RuleOptions { each_client_must_recover: true, ..RuleOptions::DEFAULT };

    /// A rule or a route drops every packet that it meets. The rest happen to the odd one anywhere.
    fn threshold(reason: DropSource, _: &Self::Detail) -> Threshold {
        match reason {
            DropSource::ConntrackRace | DropSource::Checksum | DropSource::Other => {
                Threshold::Degree
            }
            _ => Threshold::Certain,
        }
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        let Outcome::DroppedOnNode(reason) = judged.outcome else { return None };
        // A dead link is one cause, whichever part of the kernel gave up on the packet.
        let kernel_name = if reason == DropSource::LinkDown { None } else { judged.drop_reason() };
        let server = reason.may_be_a_policy().then_some(judged.journey.asked.to);
        Some(RuleMatch::new(reason, server, (judged.direction()?, kernel_name)))
    }

    /// A pod that is torn down loses its route first, and the replies on their way to it are dropped.
    /// That is a fault only once some client has shown that it is staying.
    fn proof(view: &CaseView<'_, Self>) -> Proof {
        let (direction, kernel_name) = *view.detail;
        let example = &view.case.example;
        let is_staying = |(client_id, hit): (&ClientId, &Hit)| {
            let is_still_there = client_id.pod().is_some() && client_id.exists(view.facts);
            *client_id == ClientId::Node
                || hit.last > hit.first + STILL_ASKING
                || (is_still_there && view.now > hit.first + TEARDOWN)
        };
        let may_be_teardown = matches!(view.reason, DropSource::Routing | DropSource::Neighbour)
            && direction == Direction::Reply
            && RoutingSetting::behind(example, kernel_name, example.client.ip, view.facts)
                .is_none()
            && !view.case.clients.iter().any(is_staying);
        if !may_be_teardown {
            Proof::Full
        } else if view.case.clients.keys().any(|id| id.pod().is_some() && id.exists(view.facts)) {
            Proof::Pending
        } else {
            Proof::Notice
        }
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        view.is_same_client_and_nameserver(judged)
    }

    fn signal(view: &CaseView<'_, Self>) -> DroppedOnNode {
        let facts = view.facts;
        let example = &view.case.example;
        let (direction, kernel_name) = *view.detail;
        let target = match direction {
            Direction::Query => example.destination().ip,
            Direction::Reply => example.client.ip,
        };
        let pod = example.dropped_in.and_then(|pod| facts.pods.get(&pod));
        let was_untranslated_query = direction == Direction::Query
            && example.backend.is_none()
            && example.dropped_in.is_none();
        // IPVS drops the packets of a flow whose backend it has removed, just as a firewall would.
        let answers_the_client =
            |client_id| view.traffic.client(client_id).answered > view.case.since;
        let is_old_ipvs_flow = view.reason == DropSource::Netfilter
            && was_untranslated_query
            && facts.is_served_by_ipvs(example.nameserver.ip)
            && view.contrast.has_translated_among(view.case)
            && view.case.latest_client().is_some_and(answers_the_client);
        let was_only_new = |(&client_id, hit): (&ClientId, &Hit)| {
            let appeared = client_id.pod().and_then(|pod| facts.pods.get(&pod)?.appeared);
            let ClientTraffic { first_answered, .. } = view.traffic.client(client_id);
            appeared.is_some_and(|time| hit.last < time + POLICY_LAG) && first_answered > hit.last
        };
        let hit_only_new_pods = view.reason.may_be_a_policy()
            && facts.is_cluster_dns(example.nameserver.ip)
            && view.case.clients.iter().all(was_only_new);
        // The filter sees only IPv4 packets that come into the node.
        let may_be_filtered = view.reason == DropSource::Routing
            && matches!(kernel_name, None | Some("NOT_SPECIFIED"))
            && target.is_ipv4()
            && example.dropped_in.is_none()
            && (direction == Direction::Reply || example.origin != Origin::Node);
        DroppedOnNode {
            possible_filters: if may_be_filtered {
                reverse_path_filters(facts)
            } else {
                Vec::new()
            },
            hit_only_new_pods,
            is_old_ipvs_flow,
            reason: view.reason,
            direction,
            kernel_name: kernel_name.map(Into::into),
            pod_interface: pod.map(|pod| pod.interface.clone()),
            client: example.client.ip,
            nameserver: example.nameserver.ip,
            port: example.destination().port,
            transport: example.transport,
            target,
            service_may_be_empty: was_untranslated_query && facts.cluster.contact != Contact::Live,
            conntrack_limit: facts.node.sysctls.get("net.netfilter.nf_conntrack_max").copied(),
            dead_links: dead_links(example.exit, view.case.last_bad, facts),
            routing: (view.reason == DropSource::Routing)
                .then(|| RoutingSetting::behind(example, kernel_name, target, facts))
                .flatten(),
        }
    }
}

/// A setting of the node that makes routing drop packets.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RoutingSetting {
    /// This sysctl is zero.
    ForwardingOff(String),
    /// These `rp_filter` sysctls are not zero.
    ReversePathFilter(Vec<(String, i64)>),
}

impl RoutingSetting {
    /// The setting that explains why routing dropped a packet to `target`, if one does.
    fn behind(
        example: &Example,
        kernel_name: Option<&str>,
        target: IpAddr,
        facts: &Facts,
    ) -> Option<Self> {
        // A pod's network namespace has settings of its own, which whydns does not read.
        if example.dropped_in.is_some() {
            return None;
        }
        let sysctls = &facts.node.sysctls;
        let forwarding =
            if target.is_ipv4() { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
        if example.origin != Origin::Node && sysctls.get(forwarding) == Some(&0) {
            return Some(Self::ForwardingOff(forwarding.into()));
        }
        (kernel_name == Some("IP_RPFILTER"))
            .then(|| Self::ReversePathFilter(reverse_path_filters(facts)))
    }
}

/// The `rp_filter` sysctls that are not zero.
fn reverse_path_filters(facts: &Facts) -> Vec<(String, i64)> {
    let sysctls = facts.node.sysctls.iter();
    let filters = sysctls.filter(|(name, value)| name.ends_with(".rp_filter") && **value != 0);
    filters.map(|(name, value)| (name.clone(), *value)).collect()
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DroppedOnNode {
    pub reason: DropSource,
    pub direction: Direction,
    /// The kernel's own name for the drop, such as `NETFILTER_DROP`.
    pub kernel_name: Option<String>,
    /// The interface of the pod that the packet was dropped in, if it was not dropped by the node.
    pub pod_interface: Option<Arc<str>>,
    pub client: IpAddr,
    pub nameserver: IpAddr,
    /// The server's port, after Service translation.
    pub port: u16,
    pub transport: Transport,
    /// The address that the dropped packet was on its way to.
    pub target: IpAddr,
    /// Whether the drop could be kube-proxy's rejection of a Service that has no endpoints. Only
    /// the Kubernetes API can rule that out.
    pub service_may_be_empty: bool,
    /// Whether IPVS serves the address, and answered the same client's other flows meanwhile.
    #[serde(default)]
    pub is_old_ipvs_flow: bool,
    /// Whether each client was a new pod, and was answered only after its drops had ended.
    #[serde(default)]
    pub hit_only_new_pods: bool,
    pub conntrack_limit: Option<i64>,
    /// The uplinks that had no carrier.
    pub dead_links: Vec<Arc<str>>,
    pub routing: Option<RoutingSetting>,
    /// The `rp_filter` sysctls that could be behind a drop for which the kernel gave no reason.
    #[serde(default)]
    pub possible_filters: Vec<(String, i64)>,
}

impl SignalData for DroppedOnNode {
    const REASONS: &[&str] = DropSource::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn details(&self) -> Details {
        Details {
            direction: Some(self.direction),
            drop_reason: self.kernel_name.clone(),
            ..Details::default()
        }
    }

    /// A policy that keeps clients from one nameserver says nothing about their way to another.
    fn subject(&self, impact: &Impact) -> Subject {
        if self.reason.may_be_a_policy() {
            Subject::Nameserver(impact.nameserver)
        } else {
            Subject::Cluster
        }
    }

    fn variant(&self) -> &'static str {
        match (&self.pod_interface, &self.routing) {
            _ if self.is_old_ipvs_flow => "ipvs",
            _ if self.hit_only_new_pods => "new_pods",
            (Some(_), _) => "in_pod",
            (None, Some(RoutingSetting::ForwardingOff(_))) => "forwarding_off",
            (None, Some(RoutingSetting::ReversePathFilter(_))) => "reverse_path_filter",
            (None, None) => "",
        }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const fn query_dropped(cause: DropCause, name: &'static &'static str) -> Step {
        Ask(Queries { fate: QueryDropped(kernel_drop(cause, name)), ..ONE })
    }

    const NO_ROUTE_BACK: Step = Ask(Queries {
        fate: ReplyDropped(kernel_drop(DropCause::Routing, &"IP_INNOROUTES")),
        ..ONE
    });

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a firewall's drop stays open until the same pod is answered",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }),
                Wait(200),
                Ask(Queries { pod: 2, ..ONE }),
                Wait(9000),
                Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }),
                Wait(200),
                Ask(ONE),
                Wait(8000),
            ],
            verdicts: &[("dropped_on_node/netfilter", 2), ("ok", 2)],
            findings: &["+dropped_on_node/netfilter", "-dropped_on_node/netfilter"],
        },
        Scenario {
            name: "without the API, a drop before translation may be a Service without endpoints",
            steps: &[Ask(Queries { backend: SERVICE, fate: QueryDropped(NETFILTER), ..ONE })],
            verdicts: &[("dropped_on_node/netfilter", 1)],
            findings: &["+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "one socket that is dropped before IPVS translates it is an old flow",
            steps: &[
                Given(ipvs),
                Repeat(
                    3,
                    &[
                        Ask(Queries {
                            port: Some(4000),
                            fate: QueryDropped(NETFILTER),
                            ..direct(SERVICE)
                        }),
                        Wait(200),
                        Ask(ONE),
                        Wait(200),
                    ],
                ),
            ],
            verdicts: &[("dropped_on_node/netfilter", 3), ("ok", 3)],
            findings: &["+dropped_on_node/netfilter", "+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "a new pod that is dropped only until its first answer was ahead of its rules",
            steps: &[
                Given(kubernetes),
                Given(|facts, now| facts.pods.entry(POD).or_default().appeared = Some(now)),
                Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }),
                Wait(3000),
                Ask(ONE),
            ],
            verdicts: &[("dropped_on_node/netfilter", 1), ("ok", 1)],
            findings: &[
                "+dropped_on_node/netfilter",
                "+dropped_on_node/netfilter",
                "-dropped_on_node/netfilter",
            ],
        },
        Scenario {
            name: "dropped queries and dropped replies are two findings",
            steps: &[
                Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }),
                Ask(Queries { fate: ReplyDropped(NETFILTER), pod: 2, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/netfilter", 2)],
            findings: &["+dropped_on_node/netfilter", "+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "a drop inside a pod names the pod",
            steps: &[Ask(Queries { fate: DroppedInClient(NETFILTER), ..ONE })],
            verdicts: &[("dropped_on_node/netfilter", 1)],
            findings: &["+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "a TC program's drop points to the CNI",
            steps: &[query_dropped(DropCause::Tc, &"TC_INGRESS")],
            verdicts: &[("dropped_on_node/tc", 1)],
            findings: &["+dropped_on_node/tc"],
        },
        Scenario {
            name: "a missing route names the address",
            steps: &[query_dropped(DropCause::Routing, &"IP_INNOROUTES")],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "forwarding that is off names the sysctl",
            steps: &[
                Given(|facts, _| sysctl(facts, "net.ipv4.ip_forward", 0)),
                query_dropped(DropCause::Routing, &"IP_INADDRERRORS"),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "the reverse-path filter names its sysctls",
            steps: &[
                Given(|facts, _| sysctl(facts, "net.ipv4.conf.eth0.rp_filter", 1)),
                Ask(Queries {
                    fate: ReplyDropped(kernel_drop(DropCause::Routing, &"IP_RPFILTER")),
                    ..ONE
                }),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "a kernel without drop reasons leaves the reverse-path filter as a suspect",
            steps: &[
                Given(|facts, _| sysctl(facts, "net.ipv4.conf.eth0.rp_filter", 1)),
                Ask(Queries {
                    fate: QueryDropped(KernelDrop {
                        cause: DropCause::Routing,
                        name: None,
                        ..NETFILTER
                    }),
                    ..ONE
                }),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "a send to a configured nameserver that finds no route is a drop",
            steps: &[
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: UNROUTABLE, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "a send that is refused while the Service has endpoints points to the CNI's agent",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: SEND_REFUSED, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/socket", 1)],
            findings: &["+dropped_on_node/socket"],
        },
        Scenario {
            name: "a drop under a known CNI gives that CNI's command",
            steps: &[Given(cilium), query_dropped(DropCause::Tc, &"TC_INGRESS")],
            verdicts: &[("dropped_on_node/tc", 1)],
            findings: &["+dropped_on_node/tc"],
        },
        Scenario {
            name: "a program that only tests for a route has no record",
            steps: &[
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: UNROUTABLE, ..direct("[2001:db8::1]:53") }),
            ],
            verdicts: &[],
            findings: &[],
        },
        Scenario {
            name: "a dead next hop points to neighbour discovery",
            steps: &[query_dropped(DropCause::Neighbour, &"NEIGH_FAILED")],
            verdicts: &[("dropped_on_node/neighbour", 1)],
            findings: &["+dropped_on_node/neighbour"],
        },
        Scenario {
            name: "an untracked packet that is dropped while the counter rises met a full table",
            steps: &[
                Given(|facts, _| sysctl(facts, "net.netfilter.nf_conntrack_max", 131_072)),
                Given(|facts, now| rising(facts, now, Counter::ConntrackFull)),
                Ask(Queries {
                    fate: QueryDropped(KernelDrop { tracked: false, ..NETFILTER }),
                    ..ONE
                }),
            ],
            verdicts: &[("dropped_on_node/conntrack_full", 1)],
            findings: &["+dropped_on_node/conntrack_full"],
        },
        Scenario {
            name: "one of a parallel pair that is dropped while the counter rises lost the race",
            steps: &[
                Given(|facts, now| rising(facts, now, Counter::ConntrackRace)),
                Ask(Queries { fate: QueryDropped(NETFILTER), with_twin: true, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/conntrack_race", 1), ("ok", 1)],
            findings: &["~dropped_on_node/conntrack_race"],
        },
        Scenario {
            name: "a bad checksum points to offload",
            steps: &[Ask(Queries {
                fate: ReplyDropped(kernel_drop(DropCause::Checksum, &"UDP_CSUM")),
                ..ONE
            })],
            verdicts: &[("dropped_on_node/checksum", 1)],
            findings: &["~dropped_on_node/checksum"],
        },
        Scenario {
            name: "a packet that is too big points to the MTU",
            steps: &[query_dropped(DropCause::Fragment, &"PKT_TOO_BIG")],
            verdicts: &[("dropped_on_node/fragment", 1)],
            findings: &["+dropped_on_node/fragment"],
        },
        Scenario {
            name: "any other drop gives the kernel's name for it",
            steps: &[query_dropped(DropCause::Other, &"QDISC_DROP")],
            verdicts: &[("dropped_on_node/other", 1)],
            findings: &["~dropped_on_node/other"],
        },
        Scenario {
            name: "stray drops are a fault once they hurt",
            steps: &[Repeat(
                5,
                &[query_dropped(DropCause::Other, &"QDISC_DROP"), Ask(ONE), Wait(300)],
            )],
            verdicts: &[("dropped_on_node/other", 5), ("ok", 5)],
            findings: &["~dropped_on_node/other", "+dropped_on_node/other"],
        },
        Scenario {
            name: "a link without a carrier is one cause, and no security group is blamed",
            steps: &[
                Given(|facts, now| carrier(facts, now, false)),
                Ask(Queries { fate: Lost, ..ONE }),
                Ask(Queries { fate: Vanishes, count: 3, ..ONE }),
                query_dropped(DropCause::Neighbour, &"NEIGH_FAILED"),
            ],
            verdicts: &[("dropped_on_node/link_down", 5)],
            findings: &["+dropped_on_node/link_down"],
        },
        Scenario {
            name: "an uplink that is not in use explains nothing by being down",
            steps: &[
                Given(|facts, now| carrier(facts, now, false)),
                Given(|facts, _| _ = facts.uplinks.insert(UplinkId(3), Uplink::default())),
                query_dropped(DropCause::Neighbour, &"NEIGH_FAILED"),
            ],
            verdicts: &[("dropped_on_node/neighbour", 1)],
            findings: &["+dropped_on_node/neighbour"],
        },
        Scenario {
            name: "a pod that loses its route and is then torn down is no fault",
            steps: &[
                NO_ROUTE_BACK,
                Wait(3000),
                Given(|facts, now| facts.pods.entry(POD).or_default().gone = Some(now)),
                Wait(10_000),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["~dropped_on_node/routing"],
        },
        Scenario {
            name: "a pod that loses its route and asks again is a fault",
            steps: &[NO_ROUTE_BACK, Wait(1500), NO_ROUTE_BACK],
            verdicts: &[("dropped_on_node/routing", 2)],
            findings: &["~dropped_on_node/routing", "+dropped_on_node/routing"],
        },
        Scenario {
            name: "one pod's recovery does not resolve the drops of another",
            steps: &[
                Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }),
                Ask(Queries { fate: QueryDropped(NETFILTER), pod: 2, ..ONE }),
                Wait(200),
                Ask(ONE),
                Wait(30_000),
            ],
            verdicts: &[("dropped_on_node/netfilter", 2), ("ok", 1)],
            findings: &["+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "a policy that keeps a pod from a public resolver does not absorb a later drop",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: QueryDropped(NETFILTER), count: 3, ..direct("8.8.8.8:53") }),
                Wait(1000),
                Ask(Queries { fate: QueryDropped(NETFILTER), pod: 2, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/netfilter", 4)],
            findings: &["~dropped_on_node/netfilter", "+dropped_on_node/netfilter"],
        },
        Scenario {
            name: "a reply that finds its client's socket closed counts as delivered",
            steps: &[Ask(Queries { fate: ReplyDroppedInClient(NO_SOCKET), ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
