//! Wires hosts together as a VPC, its nodes and their pods.

use std::{
    net::IpAddr,
    ops::Deref,
    sync::atomic::{AtomicU8, Ordering},
};

use aya::programs::{SchedClassifier, TcAttachType};

use super::{clients, host::Host, servers, wait_until};

/// The MAC address of every pod's gateway, which is the node's end of the pod's veth.
pub const GATEWAY_MAC: &str = "02:00:00:00:00:01";

/// An IP address family. Its methods give the lab's addresses in that family.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// Returns `v4` for IPv4 and `v6` for IPv6.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// Returns address number `host` of the VPC's subnet number `net`. Node n has its pods in
    /// subnet n and its uplink in subnet 100 + n.
    pub fn ip(self, net: u8, host: u8) -> IpAddr {
        self.pick(format!("10.0.{net}.{host}"), format!("fd00:0:0:{net}::{host}")).parse().unwrap()
    }

    pub fn subnet(self, net: u8) -> String {
        self.on_subnet(net, 0)
    }

    /// Returns the address that [`Self::ip`] gives, followed by its subnet's prefix length.
    pub fn on_subnet(self, net: u8, host: u8) -> String {
        format!("{}/{}", self.ip(net, host), self.pick(24, 64))
    }

    pub fn default_route(self) -> &'static str {
        self.pick("0.0.0.0/0", "::/0")
    }

    /// Returns the DNS Service's address.
    pub fn service(self) -> IpAddr {
        self.pick("172.20.0.10", "fd00:20::a").parse().unwrap()
    }

    pub fn vpc_resolver(self) -> IpAddr {
        self.ip(0, 2)
    }

    /// Returns the loopback address of a stub resolver such as systemd's.
    pub fn stub_resolver(self) -> IpAddr {
        self.pick("127.0.0.53", "::1").parse().unwrap()
    }

    /// Returns the address on which a node-local DNS cache listens.
    pub fn node_local_cache(self) -> IpAddr {
        self.pick("169.254.20.10", "fd00:21::a").parse().unwrap()
    }

    /// Returns the sysctl that turns forwarding on.
    pub fn forwarding(self) -> &'static str {
        self.pick("net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding")
    }

    /// Returns nftables' name for the family.
    pub fn nft(self) -> &'static str {
        self.pick("ip", "ip6")
    }
}

/// Turns forwarding on for a router or a node, and gives it empty chains for scenarios to add rules
/// to.
fn make_gateway(host: &Host) {
    host.sysctl(Family::V4.forwarding(), 1);
    host.sysctl(Family::V6.forwarding(), 1);
    host.ip("link set lo up");
    host.nft(
        "table inet filter {
            chain early { type filter hook prerouting priority -500; }
            chain input { type filter hook input priority 0; }
            chain forward { type filter hook forward priority 0; }
            chain output { type filter hook output priority 0; }
        }",
    );
}

/// Makes the router that plays the VPC. It has a resolver and no route out. Its chains `acls` and
/// `groups` hold network ACL rules and security group rules.
pub fn router(families: &[Family]) -> Host {
    let router = Host::new("vpc");
    make_gateway(&router);
    router.nft(
        "add chain inet filter acls { type filter hook forward priority 5; }
         add chain inet filter groups { type filter hook forward priority 10; }",
    );
    for family in families {
        router.ip(&format!(
            "addr add {} dev lo; route add blackhole {}",
            family.vpc_resolver(),
            family.default_route()
        ));
    }
    // This rule turns connection tracking on. If that waited until a scenario's rule needed it,
    // earlier flows would look new.
    router.nft("add rule inet filter input ct state invalid counter");
    servers::vpc_resolver(&router, families[0].vpc_resolver());
    router
}

/// A host that is joined to the router and can have pods.
pub struct Node {
    host: Host,
    pub ip: IpAddr,
    pub number: u8,
    families: &'static [Family],
    next_pod: AtomicU8,
}

/// A host that is joined to a node by a veth.
pub struct Pod {
    host: Host,
    pub ip: IpAddr,
    /// The number of its node. This and `number` make up its address in both families.
    pub node: u8,
    pub number: u8,
    /// The node's end of its veth.
    pub interface: String,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Pod {
    /// Waits for whydns's hook inside the pod. With clsact, the hook is attached only after the
    /// pod's first query, and whatever the pod sends while the qdisc is being added is lost.
    pub fn await_hook(&self) {
        wait_until("the hook in the pod", || self.programs("eth0", TcAttachType::Ingress) > 0);
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub fn new(router: &Host, name: &str, number: u8, families: &'static [Family]) -> Self {
        let host = Host::new(name);
        let family = families[0];
        make_gateway(&host);
        host.set_resolv_conf(&clients::resolv_conf(&[family.vpc_resolver()], ""));
        let node = Self {
            host,
            ip: family.ip(100 + number, 10),
            number,
            families,
            next_pod: AtomicU8::new(4),
        };
        node.add_uplink(router, "eth0", 100 + number, "main");
        for family in families {
            router.ip(&format!(
                "route add {} via {}",
                family.subnet(number),
                family.ip(100 + number, 10)
            ));
        }
        node
    }

    /// Joins the node to the router on subnet `net`, with a default route in `table`.
    pub fn add_uplink(&self, router: &Host, name: &str, net: u8, table: &str) {
        router.ip(&format!("link add net{net} up type veth peer name {name} netns {}", self.pid));
        self.ip(&format!("link set {name} up"));
        for family in self.families {
            router.ip(&format!("addr add {} dev net{net}", family.on_subnet(net, 1)));
            let address = family.on_subnet(net, 10);
            let gateway = family.ip(net, 1);
            self.ip(&format!(
                "addr add {address} dev {name}; route add default via {gateway} table {table}"
            ));
        }
        self.await_coverage(name);
    }

    /// Carries the traffic between this node's pods and those of `peer` in VXLAN, as flannel does.
    pub fn join_by_vxlan(&self, peer: &Self) {
        for (node, other) in [(self, peer), (peer, self)] {
            let family = self.families[0];
            let mac = |number| format!("02:00:00:00:01:{number:02}");
            let gateway = family.ip(200, other.number);
            node.ip(&format!(
            "link add flannel.1 address {} up type vxlan id 1 dstport 8472 local {} remote {}; addr add {} dev flannel.1; \
             neigh add {gateway} lladdr {} dev flannel.1; route add {} via {gateway}",
            mac(node.number),
            node.ip,
            other.ip,
            family.on_subnet(200, node.number),
            mac(other.number),
            family.subnet(other.number),
        ));
        }
    }

    pub fn has_tcx(&self) -> bool {
        self.within(|| SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok())
    }

    /// Waits until every whydns on the node watches a new interface. A real pod takes far longer to
    /// start than whydns takes to attach, but the lab's pods are ready at once.
    fn await_coverage(&self, interface: &str) {
        if let running @ 1.. = self.programs("lo", TcAttachType::Ingress) {
            wait_until("whydns to attach", || {
                self.programs(interface, TcAttachType::Egress) >= running
            });
        }
    }

    /// Makes a pod with a veth and no address yet.
    fn bare_pod(&self, interface: Option<&str>) -> Pod {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        let host = Host::new(&format!("pod-{}-{number}", self.number));
        let interface = interface.map_or(format!("eni{}{number:02x}", self.number), Into::into);
        host.set_resolv_conf(&clients::resolv_conf(&[self.families[0].service()], ""));
        self.ip(&format!(
            "link add {interface} address {GATEWAY_MAC} up type veth peer name eth0 netns {}",
            host.pid
        ));
        host.ip("link set lo up; link set eth0 up");
        self.await_coverage(&interface);
        Pod {
            host,
            ip: self.families[0].ip(self.number, number),
            node: self.number,
            number,
            interface,
        }
    }

    /// Makes a pod with a route of its own, as the AWS VPC CNI does.
    pub fn pod(&self) -> Pod {
        self.routed(self.bare_pod(None))
    }

    /// The same, with this name for the node's end of its veth.
    pub fn pod_on(&self, interface: &str) -> Pod {
        self.routed(self.bare_pod(Some(interface)))
    }

    fn routed(&self, pod: Pod) -> Pod {
        for family in self.families {
            let ip = family.ip(self.number, pod.number);
            let gateway = family.ip(self.number, 1);
            pod.ip(&format!(
                "addr add {ip} dev eth0; neigh add {gateway} lladdr {GATEWAY_MAC} dev eth0; \
                 route add {gateway} dev eth0; route add default via {gateway} dev eth0"
            ));
            self.ip(&format!("route add {ip} dev {}", pod.interface));
        }
        pod
    }

    /// Makes a pod on the node's bridge, as flannel does.
    pub fn bridged_pod(&self) -> Pod {
        let pod = self.bare_pod(None);
        let family = self.families[0];
        if !self.succeeds("ip link show cni0") {
            // With no ageing the bridge floods every frame, which is the hardest case for whydns.
            let address = family.on_subnet(self.number, 1);
            self.ip(&format!("link add cni0 address 02:00:00:00:00:02 up type bridge ageing_time 0; addr add {address} dev cni0"));
        }
        self.ip(&format!("link set {} master cni0", pod.interface));
        let address = family.on_subnet(self.number, pod.number);
        let gateway = family.ip(self.number, 1);
        pod.ip(&format!("addr add {address} dev eth0; route add default via {gateway}"));
        pod
    }

    /// Makes a routed pod that runs CoreDNS.
    pub fn coredns(&self) -> Pod {
        let pod = self.pod();
        servers::coredns(&pod, pod.ip, 53, self.families[0].vpc_resolver());
        pod
    }

    /// Translates the DNS Service to `backends` in turn, as kube-proxy would.
    pub fn route_service(&self, backends: &[&Pod]) {
        self.route_service_to(backends, 53);
    }

    /// Translates the DNS Service to `port` on each of `backends` in turn.
    pub fn route_service_to(&self, backends: &[&Pod], port: u16) {
        let mut rules = String::new();
        for &family in self.families.iter().filter(|_| !backends.is_empty()) {
            let address = |pod: &Pod| family.ip(pod.node, pod.number);
            let turns: Vec<_> = backends
                .iter()
                .enumerate()
                .map(|(turn, pod)| format!("{turn} : {} . {port}", address(pod)))
                .collect();
            rules += &format!(
                "{nft} daddr {} meta l4proto {{ tcp, udp }} th dport 53 dnat {nft} addr . port to numgen inc mod {} map {{ {} }}\n",
                family.service(),
                backends.len(),
                turns.join(", "),
                nft = family.nft(),
            );
        }
        self.nft(&format!(
            "table inet proxy {{}}; delete table inet proxy; table inet proxy {{
                chain services {{\n{rules} }}
                chain prerouting {{ type nat hook prerouting priority -100; jump services; }}
                chain output {{ type nat hook output priority -100; jump services; }}
                chain postrouting {{ type nat hook postrouting priority 100; }}
            }}"
        ));
    }

    /// Adds a rule to one of the chains `early`, `input`, `forward` and `output`.
    pub fn firewall(&self, chain: &str, rule: &str) {
        self.nft(&format!("add rule inet filter {chain} {rule}"));
    }

    /// Adds a firewall rule that drops the UDP queries that the node forwards.
    pub fn drop_forwarded_queries(&self) {
        self.firewall("forward", "udp dport 53 drop");
    }

    /// Removes every rule that [`Self::firewall`] added.
    pub fn open_firewall(&self) {
        self.nft("flush table inet filter");
    }
}
