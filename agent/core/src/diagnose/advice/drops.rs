//! Advice on packets that this node's kernel dropped.

use super::{Advice, Brief};
use crate::{
    correlate::{Direction, Origin},
    diagnose::{Reason, case::Detail},
    facts::Contact,
    phrases::{listed, quoted},
};

impl Brief<'_> {
    pub(super) fn dropped(&self) -> Advice {
        let Detail::Drop(direction, name) = self.cause.detail else { return Advice::default() };
        let example = &self.case.example;
        let node = self.node();
        let to = example.backend.unwrap_or(example.nameserver);
        let target = if direction == Direction::Query { to.ip } else { example.client.ip };
        let what = match direction {
            Direction::Query => format!("{} to {}", self.queries(), example.nameserver.ip),
            Direction::Reply => format!("the replies to {}", self.queries()),
        };
        let pod = example.dropped_in.and_then(|pod| self.facts.pods.get(&pod));
        let place = match pod {
            Some(pod) => format!("inside the pod on {}", pod.interface),
            None => format!("on {node}"),
        };
        let (agent, step) = match self.cause.reason {
            Some(Reason::Netfilter) => ("A firewall rule or network policy", self.firewall(direction, &place)),
            Some(Reason::Tc) => (
                "A TC or XDP program",
                format!("This is usually the CNI enforcing a NetworkPolicy: allow port {} for these pods. `bpftool net` {place} lists the programs", to.port),
            ),
            Some(Reason::Routing) => ("Routing", self.routing(name, target, &place)),
            Some(Reason::Neighbour) => (
                "Neighbour discovery",
                format!("The next hop towards {target} does not answer ARP or NDP: see `ip route get {target}` and `ip neigh` {place}, and check that it still exists"),
            ),
            Some(Reason::ConntrackFull) => {
                let limit = self.facts.node.sysctls.get("net.netfilter.nf_conntrack_max");
                let limit = limit.map(|limit| format!(" from {limit}")).unwrap_or_default();
                ("A full conntrack table", format!("Raise net.netfilter.nf_conntrack_max{limit} on {node} (kube-proxy's --conntrack-max-per-core), or find what fills it with `conntrack -L`"))
            }
            Some(Reason::ConntrackRace) => (
                "The conntrack insert race",
                "Parallel A and AAAA queries collide: set the dnsConfig option single-request-reopen, run a node-local cache, or upgrade the kernel".into(),
            ),
            Some(Reason::Checksum) => (
                "The checksum test",
                format!("Suspect checksum offload on the sender's tunnel or NIC: try `ethtool -K DEVICE tx-checksum-ip-generic off` there and on {node}"),
            ),
            Some(Reason::Fragment) => (
                "Fragmentation",
                format!("Compare the MTUs in `ip link` {place}, or lower the resolver's EDNS size to 1232"),
            ),
            _ => ("The kernel", format!("Look the reason up in the kernel's dropreason-core.h, and watch `nstat` {place}")),
        };
        let name = name.map(|name| format!(" ({name})")).unwrap_or_default();
        let message = match self.cause.reason {
            Some(
                Reason::Netfilter
                | Reason::Tc
                | Reason::ConntrackFull
                | Reason::ConntrackRace
                | Reason::Other,
            ) => {
                format!("{agent} {place} dropped {what}{name}")
            }
            _ => format!("{agent} failed {place}, and the kernel dropped {what}{name}"),
        };
        (message, step)
    }

    fn firewall(&self, direction: Direction, place: &str) -> String {
        let example = &self.case.example;
        let port = example.backend.unwrap_or(example.nameserver).port;
        let transport = example.transport.name();
        let side = if direction == Direction::Query { "to" } else { "from" };
        let mut step = format!(
            "Allow {transport} {side} port {port} for {}: find the rule whose counter rises in `nft list ruleset` or `iptables-save -c` {place}, or the NetworkPolicy behind it",
            example.client.ip
        );
        // kube-proxy rejects a Service without endpoints, and only the API can rule that out.
        if direction == Direction::Query
            && example.backend.is_none()
            && example.dropped_in.is_none()
            && self.facts.cluster.contact != Contact::Live
        {
            step += ". kube-proxy also rejects a Service that has no ready endpoints: `kubectl -n kube-system get endpointslices -l k8s-app=kube-dns`";
        }
        step
    }

    fn routing(&self, name: Option<&str>, target: std::net::IpAddr, place: &str) -> String {
        let example = &self.case.example;
        let node = self.node();
        let sysctls = &self.facts.node.sysctls;
        let on_node = example.dropped_in.is_none();
        let forwarding =
            if target.is_ipv4() { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
        if on_node && example.origin != Origin::Node && sysctls.get(forwarding) == Some(&0) {
            return format!(
                "Forwarding is off on {node}: `sysctl -w {forwarding}=1`, and find what turned it off in /etc/sysctl.d"
            );
        }
        if on_node && name == Some("IP_RPFILTER") {
            let strict =
                sysctls.iter().filter(|(name, value)| name.ends_with(".rp_filter") && **value != 0);
            let strict = listed(strict.map(|(name, value)| quoted(&format!("{name}={value}"))));
            return format!(
                "The reverse-path filter ({strict}) found no route back to the sender by the interface that the packet came in on: fix that route, or set rp_filter to 2 (loose) or 0"
            );
        }
        format!(
            "There is no usable route to {target}: see `ip route get {target}` and `ip rule` {place}, and the CNI agent's log"
        )
    }
}
