//! This node's kernel dropped the query or its reply.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{Cause, stale_backend::ipvs_step};
use crate::{
    correlate::{Direction, DropCause, Exit, Origin, Unsent},
    diagnose::{
        case::{Asker, Example, Hit},
        degree::Gravity,
        evidence::{Evidence, Impact, Particulars, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        traffic::ClientTraffic,
        verdict::{Ended, Judged, Outcome},
    },
    facts::{Contact, Counter, Facts, Uplink},
    phrases::{listed, quoted},
    time::Time,
    wire::packet::Transport,
};

/// How long the kernel can take to announce that a link has lost its carrier.
const CARRIER_LAG: Duration = Duration::from_millis(1100);
/// How long a pod's interface can outlast its route while the pod is torn down.
const TEARDOWN: Duration = Duration::from_secs(10);
/// A pod that sends another query this long after the first has lost its reply is still at work.
const STILL_ASKING: Duration = Duration::from_secs(1);
/// How long a CNI can take to write the rules for a new pod.
const POLICY_LAG: Duration = Duration::from_secs(120);

/// The part of the kernel that dropped a packet.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Dropper {
    Netfilter,
    Tc,
    /// The call on the socket was refused, so there was no packet.
    Socket,
    Routing,
    Neighbour,
    /// The interface that it had to leave by had no carrier.
    LinkDown,
    ConntrackFull,
    ConntrackRace,
    Checksum,
    Fragment,
    Other,
}

pub(crate) fn judge(ended: &Ended<'_>) -> Option<Outcome> {
    if ended.journey.unsent == Some(Unsent::Refused) {
        return Some(Outcome::DroppedOnNode(Dropper::Socket));
    }
    let dropped = ended.journey.dropped?;
    let rose = |counter| ended.facts.rose(counter, dropped.time, dropped.time);
    let is_one_of_a_pair = dropped.direction == Direction::Query && ended.journey.paired;
    let was_outbound = dropped.direction == Direction::Query && dropped.by.pod.is_none();
    Some(Outcome::DroppedOnNode(match dropped.by.cause {
        DropCause::Routing | DropCause::Neighbour | DropCause::Other | DropCause::Unexplained
            if was_outbound && met_a_dead_link(ended) =>
        {
            Dropper::LinkDown
        }
        // The kernel gives conntrack's drops the same name as a firewall's, so its counters must
        // tell them apart. A full table drops a packet before that has an entry.
        DropCause::Netfilter if !dropped.by.tracked && rose(Counter::ConntrackFull) => {
            Dropper::ConntrackFull
        }
        DropCause::Netfilter
            if dropped.by.tracked && is_one_of_a_pair && rose(Counter::ConntrackRace) =>
        {
            Dropper::ConntrackRace
        }
        DropCause::Netfilter => Dropper::Netfilter,
        DropCause::Tc => Dropper::Tc,
        DropCause::Routing => Dropper::Routing,
        DropCause::Neighbour => Dropper::Neighbour,
        DropCause::Checksum => Dropper::Checksum,
        DropCause::Fragment => Dropper::Fragment,
        _ => Dropper::Other,
    }))
}

/// Recognises a query without a reply that was handed to a link that had no carrier, or was still
/// waiting for its next hop's address on one. It also recognises one that the node freed unsent.
pub(crate) fn judge_silence(ended: &Ended<'_>) -> Option<Outcome> {
    let journey = ended.journey;
    let is_outbound = !ended.facts.is_local(journey.last_route().to.ip);
    if is_outbound && met_a_dead_link(ended) {
        return Some(Outcome::DroppedOnNode(Dropper::LinkDown));
    }
    journey.was_freed_on_the_node.then_some(Outcome::DroppedOnNode(Dropper::Other))
}

fn met_a_dead_link(ended: &Ended<'_>) -> bool {
    !dead_links(ended.journey.exit, ended.journey.sent, ended.facts).is_empty()
}

/// The uplinks that a query needed, if all of them were down when it was sent. Unless it was seen
/// going to one of them, it could have taken any that is not a tunnel.
fn dead_links(exit: Option<Exit>, sent: Time, facts: &Facts) -> Vec<Arc<str>> {
    let is_physical = |uplink: &&Uplink| uplink.outer.is_none();
    let taken = match exit {
        Some(Exit::Pod(_)) => return Vec::new(),
        Some(Exit::Uplink(uplink)) => facts.uplinks.get(&uplink).filter(is_physical),
        None => None,
    };
    let needed: Vec<_> = match taken {
        Some(uplink) => vec![uplink],
        None => facts.uplinks.values().filter(is_physical).collect(),
    };
    let all_were_down = needed.iter().all(|uplink| uplink.down.overlap(sent, sent + CARRIER_LAG));
    let mut names: Vec<_> =
        needed.iter().filter(|_| all_were_down).map(|it| it.name.clone()).collect();
    names.sort();
    names
}

impl Dropper {
    /// Those by which a network policy drops a packet.
    const POLICIES: [Self; 2] = [Self::Netfilter, Self::Tc];
}

#[derive(Default)]
pub struct DroppedOnNodeRule;

impl Rule for DroppedOnNodeRule {
    type Reason = Dropper;
    /// What was dropped, and the kernel's name for the drop.
    type Detail = (Direction, Option<&'static str>);

    const EACH_CLIENT_MUST_RECOVER: bool = true;

    /// A rule or a route drops every packet that it meets. The rest happen to the odd one anywhere.
    fn gravity(reason: Dropper, _: &Self::Detail) -> Gravity {
        match reason {
            Dropper::ConntrackRace | Dropper::Checksum | Dropper::Other => Gravity::Degree,
            _ => Gravity::Certain,
        }
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::DroppedOnNode(reason) = judged.outcome else { return None };
        // A dead link is one cause, whichever part of the kernel gave up on the packet.
        let kernel_name = judged.drop_reason().filter(|_| reason != Dropper::LinkDown);
        // A policy that keeps clients from one nameserver says nothing about their way to another.
        let server = Dropper::POLICIES.contains(&reason).then_some(judged.journey.asked.to);
        Some(Clue { reason, server, detail: (judged.direction()?, kernel_name), amount: 0 })
    }

    fn is_ripening(brief: &Brief<'_, Self>) -> bool {
        let may_stay = |asker: &Asker| asker.pod().is_some() && asker.exists(brief.facts);
        Self::is_only_a_notice(brief) && brief.case.clients.keys().any(may_stay)
    }

    /// A pod that is torn down loses its route first, and the replies on their way to it are dropped.
    /// That is a fault only once some client has shown that it is staying.
    fn is_only_a_notice(brief: &Brief<'_, Self>) -> bool {
        let (direction, kernel_name) = *brief.detail;
        let example = &brief.case.example;
        let is_staying = |(asker, hit): (&Asker, &Hit)| {
            let is_still_there = asker.pod().is_some() && asker.exists(brief.facts);
            *asker == Asker::Node
                || hit.last > hit.first + STILL_ASKING
                || (is_still_there && brief.now > hit.first + TEARDOWN)
        };
        matches!(brief.reason, Dropper::Routing | Dropper::Neighbour)
            && direction == Direction::Reply
            && RoutingSetting::behind(example, kernel_name, example.client.ip, brief.facts)
                .is_none()
            && !brief.case.clients.iter().any(is_staying)
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        brief.is_same_client_and_nameserver(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let facts = brief.facts;
        let example = &brief.case.example;
        let (direction, kernel_name) = *brief.detail;
        let target = match direction {
            Direction::Query => example.destination().ip,
            Direction::Reply => example.client.ip,
        };
        let pod = example.dropped_in.and_then(|pod| facts.pods.get(&pod));
        let was_untranslated_query = direction == Direction::Query
            && example.backend.is_none()
            && example.dropped_in.is_none();
        // IPVS drops the packets of a flow whose backend it has removed, just as a firewall would.
        let answers_the_client = |asker| brief.traffic.client(asker).answered > brief.case.since;
        let is_old_ipvs_flow = brief.reason == Dropper::Netfilter
            && was_untranslated_query
            && facts.is_served_by_ipvs(example.nameserver.ip)
            && brief.contrast.has_translated_among(brief.case)
            && brief.case.latest_client().is_some_and(answers_the_client);
        let was_only_new = |(&asker, hit): (&Asker, &Hit)| {
            let appeared = asker.pod().and_then(|pod| facts.pods.get(&pod)?.appeared);
            let ClientTraffic { first_answered, .. } = brief.traffic.client(asker);
            appeared.is_some_and(|time| hit.last < time + POLICY_LAG) && first_answered > hit.last
        };
        let hit_only_new_pods = Dropper::POLICIES.contains(&brief.reason)
            && facts.is_cluster_dns(example.nameserver.ip)
            && brief.case.clients.iter().all(was_only_new);
        // The filter sees only IPv4 packets that come into the node.
        let may_be_filtered = brief.reason == Dropper::Routing
            && matches!(kernel_name, None | Some("NOT_SPECIFIED"))
            && target.is_ipv4()
            && example.dropped_in.is_none()
            && (direction == Direction::Reply || example.origin != Origin::Node);
        Cause::from(DroppedOnNode {
            possible_filters: if may_be_filtered {
                reverse_path_filters(facts)
            } else {
                Vec::new()
            },
            hit_only_new_pods,
            is_old_ipvs_flow,
            reason: brief.reason,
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
            dead_links: dead_links(example.exit, brief.case.last_bad, facts),
            routing: (brief.reason == Dropper::Routing)
                .then(|| RoutingSetting::behind(example, kernel_name, target, facts))
                .flatten(),
        })
    }
}

/// A setting of the node that makes routing drop packets.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum RoutingSetting {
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
    reason: Dropper,
    direction: Direction,
    /// The kernel's own name for the drop, such as `NETFILTER_DROP`.
    kernel_name: Option<String>,
    /// The interface of the pod that the packet was dropped in, if it was not dropped by the node.
    pod_interface: Option<Arc<str>>,
    client: IpAddr,
    nameserver: IpAddr,
    /// The server's port, after Service translation.
    port: u16,
    transport: Transport,
    /// The address that the dropped packet was on its way to.
    target: IpAddr,
    /// Whether the drop could be kube-proxy's rejection of a Service that has no endpoints. Only
    /// the Kubernetes API can rule that out.
    service_may_be_empty: bool,
    /// Whether IPVS serves the address, and answered the same client's other flows meanwhile.
    #[serde(default)]
    is_old_ipvs_flow: bool,
    /// Whether each client was a new pod, and was answered only after its drops had ended.
    #[serde(default)]
    hit_only_new_pods: bool,
    conntrack_limit: Option<i64>,
    /// The uplinks that had no carrier.
    dead_links: Vec<Arc<str>>,
    routing: Option<RoutingSetting>,
    /// The `rp_filter` sysctls that could be behind a drop for which the kernel gave no reason.
    #[serde(default)]
    possible_filters: Vec<(String, i64)>,
}

impl Evidence for DroppedOnNode {
    const REASONS: &[&str] = Dropper::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn particulars(&self) -> Particulars {
        Particulars {
            direction: Some(self.direction),
            drop_reason: self.kernel_name.clone(),
            ..Particulars::default()
        }
    }

    fn subject(record: &FindingRecord) -> Subject {
        let is_policy = Dropper::POLICIES.into_iter().any(|reason| record.has_reason(reason));
        Subject::of((
            &record.direction,
            &record.drop_reason,
            record.nameserver.filter(|_| is_policy),
        ))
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

    fn words(&self, impact: &Impact) -> Words {
        let place = match &self.pod_interface {
            Some(interface) => format!("inside the pod on {interface}"),
            None => format!("on {}", impact.node()),
        };
        let mut packets = match self.direction {
            Direction::Query => format!("{} to {}", impact.queries(), self.nameserver),
            Direction::Reply => format!("the replies to {}", impact.queries()),
        };
        if let Some(name) = &self.kernel_name {
            packets += &format!(" ({name})");
        }
        let dropped_by = |dropper| format!("{dropper} {place} dropped {packets}");
        let failed = |step| format!("{step} failed {place}, and the kernel dropped {packets}");
        if self.is_old_ipvs_flow {
            return Words {
                seen: format!("{}, while their other flows were answered", dropped_by("Netfilter")),
                guess: Some("IPVS likely still ties these flows to a backend that it has removed"),
                next_step: ipvs_step(impact.node()),
            };
        }
        let seen = match self.reason {
            Dropper::Netfilter => dropped_by("A firewall rule or network policy"),
            Dropper::Tc => dropped_by("A TC or XDP program"),
            Dropper::Socket => format!(
                "The kernel {place} refused to send {packets}, as it does for a socket load \
                 balancer that has no backend"
            ),
            Dropper::Routing => failed("Routing"),
            Dropper::Neighbour => failed("Neighbour discovery"),
            Dropper::LinkDown if self.dead_links.is_empty() => {
                dropped_by("A link without a carrier")
            }
            Dropper::LinkDown => {
                format!("{} had no carrier {place}, which lost {packets}", listed(&self.dead_links))
            }
            Dropper::ConntrackFull => dropped_by("A full conntrack table"),
            Dropper::ConntrackRace => dropped_by("The conntrack insert race"),
            Dropper::Checksum => failed("The checksum test"),
            Dropper::Fragment => failed("Fragmentation"),
            Dropper::Other => dropped_by("The kernel"),
        };
        if self.hit_only_new_pods {
            return Words {
                seen: format!("{seen}. Those were a new pod's first queries, and later ones pass"),
                guess: Some(
                    "Unless someone has changed a rule, the CNI was likely late in writing that pod's",
                ),
                next_step: format!(
                    "Look for CPU throttling of the CNI's agent {place}. Calico has the setting \
                     policy_setup_timeout_seconds, which makes a pod wait for its rules"
                ),
            };
        }
        let mut next_step = self.next_step(impact.node(), &place);
        let may_be_the_cnis =
            matches!(self.reason, Dropper::Netfilter | Dropper::Tc | Dropper::Other);
        if let Some(cni) =
            impact.environment.cni.filter(|_| may_be_the_cnis && self.pod_interface.is_none())
            && let Some(command) = cni.drop_command()
        {
            next_step += &format!(". For {cni}, see `{command}`");
        }
        Words::new(seen, next_step)
    }
}

impl DroppedOnNode {
    fn next_step(&self, node: &str, place: &str) -> String {
        let Self { port, target, .. } = self;
        match self.reason {
            Dropper::Netfilter => self.firewall_step(place),
            Dropper::Tc => format!(
                "This is usually the CNI enforcing a NetworkPolicy: allow port {port} for these \
                 pods. `bpftool net` {place} lists the programs"
            ),
            Dropper::Socket => format!(
                "See that the DNS Service has ready endpoints, and that the CNI's agent {place} \
                 knows them, as in `cilium-dbg service list`. `bpftool cgroup tree` lists the \
                 programs that can refuse a send"
            ),
            Dropper::Routing => self.routing_step(node, place),
            Dropper::Neighbour => format!(
                "The next hop towards {target} does not answer ARP or NDP: see \
                 `ip route get {target}` and `ip neigh` {place}, and check that it still exists"
            ),
            Dropper::LinkDown => format!(
                "The link is down, so no DNS setting will help: see `ip link` and `dmesg` {place}, \
                 and check the cable, the switch port or the cloud's network interface"
            ),
            Dropper::ConntrackFull => {
                let from = self.conntrack_limit.map(|limit| format!(" from {limit}"));
                format!(
                    "Raise net.netfilter.nf_conntrack_max{} on {node} (kube-proxy's \
                     --conntrack-max-per-core), or find what fills it with `conntrack -L`",
                    from.unwrap_or_default()
                )
            }
            Dropper::ConntrackRace => "Parallel A and AAAA queries collide: set the dnsConfig \
                 option single-request-reopen, run a node-local cache, or upgrade the kernel"
                .into(),
            Dropper::Checksum => format!(
                "Suspect checksum offload on the sender's tunnel or NIC: try \
                 `ethtool -K DEVICE tx-checksum-ip-generic off` there and on {node}"
            ),
            Dropper::Fragment => format!(
                "Compare the MTUs in `ip link` {place}, or lower the resolver's EDNS size to 1232"
            ),
            Dropper::Other if self.kernel_name.is_none() => format!(
                "The kernel gives no reason. See which counter rises in `tc -s qdisc`, `ip -s link` \
                 and `nstat` {place}"
            ),
            Dropper::Other => format!(
                "Look the reason up in the kernel's dropreason-core.h, and watch `nstat` {place}"
            ),
        }
    }

    fn firewall_step(&self, place: &str) -> String {
        let Self { port, client, .. } = self;
        let transport = self.transport.name();
        let side = if self.direction == Direction::Query { "to" } else { "from" };
        let mut step = format!(
            "Allow {transport} {side} port {port} for {client}: find the rule whose counter rises \
             in `nft list ruleset` or `iptables-save -c` {place}, or the NetworkPolicy behind it"
        );
        if self.service_may_be_empty {
            step += ". kube-proxy also rejects a Service that has no ready endpoints: \
                     `kubectl -n kube-system get endpointslices -l k8s-app=kube-dns`";
        }
        step
    }

    fn routing_step(&self, node: &str, place: &str) -> String {
        let target = self.target;
        let settings = |sysctls: &[(String, i64)]| {
            listed(sysctls.iter().map(|(name, value)| quoted(&format!("{name}={value}"))))
        };
        match &self.routing {
            Some(RoutingSetting::ForwardingOff(sysctl)) => format!(
                "Forwarding is off on {node}: `sysctl -w {sysctl}=1`, and find what turned it off \
                 in /etc/sysctl.d"
            ),
            Some(RoutingSetting::ReversePathFilter(sysctls)) => format!(
                "The reverse-path filter ({}) found no route back to the sender by the interface \
                 that the packet came in on: fix that route, or set rp_filter to 2 (loose) or 0",
                settings(sysctls)
            ),
            None if !self.possible_filters.is_empty() => format!(
                "This kernel does not say why. See `ip route get {target}` {place}. If there is a \
                 route, suspect the reverse-path filter ({}), whose drops `nstat` counts as \
                 IPReversePathFilter",
                settings(&self.possible_filters)
            ),
            None => format!(
                "There is no usable route to {target}: see `ip route get {target}` and `ip rule` \
                 {place}, and the CNI agent's log"
            ),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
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
                Ask(Queries { fate: Unroutable, ..ONE }),
            ],
            verdicts: &[("dropped_on_node/routing", 1)],
            findings: &["+dropped_on_node/routing"],
        },
        Scenario {
            name: "a send that is refused while the Service has endpoints points to the CNI's agent",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: SendRefused, ..ONE }),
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
                Ask(Queries { fate: Unroutable, ..direct("[2001:db8::1]:53") }),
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
