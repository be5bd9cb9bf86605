//! Describes a drop by the node's kernel.

use whydns_core::{
    correlate::Direction,
    observe::{
        DropSource, Impact,
        rules::dropped_on_node::{DroppedOnNode, RoutingSetting},
    },
    phrases::{listed, quoted},
};

use super::{Circumstances, Describe, Words, stale_backend::ipvs_step};
use crate::model::Stage;

impl Describe for DroppedOnNode {
    fn describe(&self, impact: &Impact) -> Words {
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
            DropSource::Netfilter => dropped_by("A firewall rule or network policy"),
            DropSource::Tc => dropped_by("A TC or XDP program"),
            DropSource::Socket => format!(
                "The kernel {place} refused to send {packets}, as it does for a socket load \
                 balancer that has no backend"
            ),
            DropSource::Routing => failed("Routing"),
            DropSource::Neighbour => failed("Neighbour discovery"),
            DropSource::LinkDown if self.dead_links.is_empty() => {
                dropped_by("A link without a carrier")
            }
            DropSource::LinkDown => {
                format!("{} had no carrier {place}, which lost {packets}", listed(&self.dead_links))
            }
            DropSource::ConntrackFull => dropped_by("A full conntrack table"),
            DropSource::ConntrackRace => dropped_by("The conntrack insert race"),
            DropSource::Checksum => failed("The checksum test"),
            DropSource::Fragment => failed("Fragmentation"),
            DropSource::Other => dropped_by("The kernel"),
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
        let mut next_step = next_step(self, impact.node(), &place);
        let may_be_the_cnis =
            matches!(self.reason, DropSource::Netfilter | DropSource::Tc | DropSource::Other);
        if may_be_the_cnis
            && self.pod_interface.is_none()
            && let Some(cni) = impact.environment.cni
            && let Some(command) = cni.drop_command()
        {
            next_step += &format!(". For {cni}, see `{command}`");
        }
        Words::new(seen, next_step)
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(if self.pod_interface.is_some() { Stage::Pod } else { Stage::Node })
    }

    fn is_cause(&self) -> bool {
        !self.reason.may_be_a_policy() && self.reason != DropSource::Other
    }
}

fn next_step(dropped: &DroppedOnNode, node: &str, place: &str) -> String {
    let DroppedOnNode { port, target, .. } = dropped;
    match dropped.reason {
        DropSource::Netfilter => firewall_step(dropped, place),
        DropSource::Tc => format!(
            "This is usually the CNI enforcing a policy: allow port {port} for these \
             pods. `bpftool net` {place} lists the programs"
        ),
        DropSource::Socket => format!(
            "See that the DNS Service has ready endpoints, and that the CNI's agent {place} \
             knows them, as in `cilium-dbg service list`. `bpftool cgroup tree` lists the \
             programs that can refuse a send"
        ),
        DropSource::Routing => routing_step(dropped, place),
        DropSource::Neighbour => format!(
            "The next hop towards {target} does not answer ARP or NDP: see \
             `ip route get {target}` and `ip neigh` {place}, and check that it still exists"
        ),
        DropSource::LinkDown => format!(
            "The link is down, so no DNS setting will help: see `ip link` and `dmesg` {place}, \
             and check the cable, the switch port or the cloud's network interface"
        ),
        DropSource::ConntrackFull => conntrack_step(dropped.conntrack_limit, node),
        DropSource::ConntrackRace => "Parallel A and AAAA queries collide: set the dnsConfig \
             option single-request-reopen, run a node-local cache, or upgrade the kernel"
            .into(),
        DropSource::Checksum => format!(
            "Suspect checksum offload on the sender's tunnel or NIC: try \
             `ethtool -K DEVICE tx-checksum-ip-generic off` there and on {node}"
        ),
        DropSource::Fragment => format!(
            "Compare the MTUs in `ip link` {place}, or lower the resolver's EDNS size to 1232"
        ),
        DropSource::Other if dropped.kernel_name.is_none() => format!(
            "The kernel gives no reason. See which counter rises in `tc -s qdisc`, `ip -s link` \
             and `nstat` {place}"
        ),
        DropSource::Other => format!(
            "Look the reason up in the kernel's dropreason-core.h, and watch `nstat` {place}"
        ),
    }
}

fn firewall_step(dropped: &DroppedOnNode, place: &str) -> String {
    let DroppedOnNode { port, client, .. } = dropped;
    let transport = dropped.transport.name();
    let side = if dropped.direction == Direction::Query { "to" } else { "from" };
    let mut step = format!(
        "Allow {transport} {side} port {port} for {client}: find the rule whose counter rises \
         in `nft list ruleset` or `iptables-save -c` {place}"
    );
    if dropped.service_may_be_empty {
        step += ". kube-proxy also rejects a Service that has no ready endpoints: \
                 `kubectl -n kube-system get endpointslices -l k8s-app=kube-dns`";
    }
    step
}

fn routing_step(dropped: &DroppedOnNode, place: &str) -> String {
    let target = dropped.target;
    let settings = |sysctls: &[(String, i64)]| {
        listed(sysctls.iter().map(|(name, value)| quoted(&format!("{name}={value}"))))
    };
    match &dropped.routing {
        Some(RoutingSetting::ReversePathFilter(sysctls)) => format!(
            "The reverse-path filter ({}) found no route back to the sender by the interface \
             that the packet came in on: fix that route, or set rp_filter to 2 (loose) or 0",
            settings(sysctls)
        ),
        _ if !dropped.possible_filters.is_empty() => format!(
            "This kernel does not say why. See `ip route get {target}` {place}. If there is a \
             route, suspect the reverse-path filter ({}), whose drops `nstat` counts as \
             IPReversePathFilter",
            settings(&dropped.possible_filters)
        ),
        _ => format!(
            "There is no usable route to {target}: see `ip route get {target}` and `ip rule` \
             {place}, and the CNI agent's log"
        ),
    }
}

pub fn conntrack_step(limit: Option<i64>, node: &str) -> String {
    let from = limit.map(|limit| format!(" from {limit}")).unwrap_or_default();
    format!(
        "Raise net.netfilter.nf_conntrack_max{from} on {node} (kube-proxy's --conntrack-max-per-core), or \
         find what fills it with `conntrack -L`"
    )
}
