//! Puts hundreds of pods on the node under test, each known to a real API server.
//!
//! There is no kubelet, since a kubelet takes seconds for each pod. The pods have only IPv4. Their
//! neighbour entries are static, because the whole machine shares the kernel's table of learnt
//! ones.

use std::{
    net::Ipv4Addr,
    ops::Deref,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};

use super::{
    Lab,
    agent::Agent,
    host::Host,
    network::{GATEWAY_MAC, Pod},
    sandbox, wait_until,
    whydns::{Trace, binary},
};
use crate::{cluster::plane, process::Run};

/// The start of the range that the pods' addresses come from.
const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 64, 0, 0);
const POD_MAC: &str = "02:00:00:00:00:03";
/// The number of Kubernetes namespaces over which the pods are spread.
const NAMESPACES: u32 = 20;

/// An API server in a lab, with the means to add pods to the node under test and to remove them.
pub struct Crowd<'a> {
    lab: &'a Lab,
    next_number: AtomicU32,
}

/// One of the crowd's pods.
pub struct Member {
    host: Host,
    /// The name of the node's end of its veth.
    pub interface: String,
    /// The number from which its name, namespace and address are made.
    number: u32,
}

impl Deref for Member {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl<'a> Crowd<'a> {
    /// Starts the API server, and tells it of the node, the DNS Service and the lab's own client.
    pub fn new(lab: &'a Lab) -> Self {
        plane::start_api(&lab.router);
        lab.router.ip(&format!("route add {NETWORK}/10 via {}", lab.node.ip));
        let crowd = Self { lab, next_number: AtomicU32::new(1) };
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": lab.node.name},
                "status": {"addresses": [{"type": "InternalIP", "address": lab.node.ip}]}}),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": dns_metadata(),
                "spec": {"clusterIP": lab.service, "ports": dns_ports()}}),
            slice(&[&lab.dns]),
        ];
        for namespace in (0..NAMESPACES).map(namespace_of) {
            let account = json!({"name": "default", "namespace": namespace});
            objects.extend([
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
                json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}),
            ]);
        }
        crowd.kubectl("create --validate=false", objects);
        crowd.register(&[(0, &lab.pod)], usual_cgroup);
        crowd
    }

    /// Makes a command that runs whydns on the node, with Kubernetes turned on.
    pub fn whydns(&self, arguments: &str) -> Command {
        let node = &self.lab.node;
        let mut command =
            node.command(&format!("{} {arguments} --node-name {}", binary(), node.name));
        command.env("KUBECONFIG", plane::kubeconfig("admin"));
        command
    }

    /// Starts a trace on the node, and waits until it knows the cluster.
    pub fn trace(&self) -> Trace {
        let timeout = self.lab.timeout().as_millis();
        let mut command = self.whydns(&format!("trace --query-timeout {timeout}ms -o json"));
        let trace = Trace::of(command.env("WHYDNS_LOG", "debug"));
        trace.process.expect(json!("~contact with the API server: Live"));
        trace
    }

    /// Makes these pods the endpoints of the DNS Service.
    pub fn set_backends(&self, pods: &[&Pod]) {
        self.kubectl("replace --validate=false", vec![slice(pods)]);
    }

    /// Makes a pod of a host that was made otherwise, and returns its name. `cgroup` gives the path
    /// of its cgroup from its UID.
    pub fn adopt(&self, host: &Host, cgroup: fn(&str) -> String) -> Value {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        self.register(&[(number, host)], cgroup);
        self.object(number)["metadata"]["name"].take()
    }

    /// Starts the agent as the chart does, and waits until it knows the cluster.
    pub fn agent(&self, flags: &str) -> Agent<'a> {
        self.agent_without_disk(&format!("--history-dir {}/history {flags}", sandbox::SCRATCH))
    }

    /// The same, but it keeps its history only in memory unless `flags` say otherwise.
    pub fn agent_without_disk(&self, flags: &str) -> Agent<'a> {
        let mut command = self.whydns(&format!("agent --reader whydns/reader {flags}"));
        let agent = Agent::start(&self.lab.node, &mut command);
        let mut asked = 0;
        wait_until("the agent to name a pod", || {
            asked += self.lab.pod.ask(self.lab.service, 1) as u64;
            agent.await_metric("whydns_queries_total", asked);
            agent.metric(&format!("whydns_queries_total {}", namespace_of(0))) > 0
        });
        assert_eq!(agent.metric("whydns_findings api_unreachable"), 0);
        agent
    }

    /// Adds `count` pods. It does not wait for whydns to notice them.
    pub fn add(&self, count: u32) -> Vec<Member> {
        let members = self.prepare(count);
        members.iter().for_each(|member| self.connect(member));
        members
    }

    /// The same, without telling the API server of them.
    pub fn add_unknown(&self, count: u32) -> Vec<Member> {
        let members = self.make(count);
        members.iter().for_each(|member| self.connect(member));
        members
    }

    /// Makes `count` pods that have no interface yet. This is the first half of [`Self::add`].
    pub fn prepare(&self, count: u32) -> Vec<Member> {
        let members = self.make(count);
        self.register(
            &members.iter().map(|it| (it.number, &it.host)).collect::<Vec<_>>(),
            usual_cgroup,
        );
        members
    }

    fn make(&self, count: u32) -> Vec<Member> {
        let first = self.next_number.fetch_add(count, Ordering::Relaxed);
        let member = |number| {
            let host = Host::new(&format!("crowd-{number}"));
            host.use_nameservers(&[self.lab.service]);
            host.sysctl("net/ipv6/conf/default/disable_ipv6", 1);
            Member { host, interface: format!("eni-{number}"), number }
        };
        (first..first + count).map(member).collect()
    }

    /// Gives a pod its veth, address and routes, as a CNI would. This is the second half of
    /// [`Self::add`].
    pub fn connect(&self, Member { host, interface, number }: &Member) {
        let ip = Ipv4Addr::from_bits(NETWORK.to_bits() + number);
        let gateway = self.lab.family.ip(1, 1);
        self.lab.node.ip(&format!(
            "link add {interface} address {GATEWAY_MAC} type veth peer name eth0 address {POD_MAC} netns {}; \
             link set {interface} addrgenmode none; link set {interface} up; \
             route add {ip} dev {interface}; neigh add {ip} lladdr {POD_MAC} dev {interface}",
            host.pid
        ));
        host.ip(&format!(
            "link set eth0 up; addr add {ip} dev eth0; neigh add {gateway} lladdr {GATEWAY_MAC} dev eth0; \
             route add {gateway} dev eth0; route add default via {gateway} dev eth0"
        ));
    }

    /// Ends the pods' processes and deletes their objects. The kernel then frees their namespaces
    /// and veths, unless something holds them.
    pub fn remove(&self, members: Vec<Member>) {
        let objects = members.iter().map(|member| self.object(member.number)).collect();
        drop(members);
        self.kubectl("delete --force --grace-period=0 --wait=false", objects);
    }

    /// Returns the Kubernetes object of the pod with this number.
    fn object(&self, number: u32) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("api-7d9c5b6f4-{number:05}"), "namespace": namespace_of(number),
                "labels": {"app": "api", "pod-template-hash": "7d9c5b6f4"}},
            "spec": {"nodeName": self.lab.node.name, "containers": [{"name": "api", "image": "api"}]},
        })
    }

    /// Creates the pods' objects. In the VM it puts each pod into a cgroup as a kubelet would. Elsewhere
    /// it mounts a file that says so over the pod's `/proc/PID/cgroup` on the node.
    fn register(&self, pods: &[(u32, &Host)], cgroup: fn(&str) -> String) {
        let objects = pods.iter().map(|&(number, _)| self.object(number)).collect();
        let uids = self.kubectl("create --validate=false -o 'jsonpath={.metadata.uid} '", objects);
        for (uid, (_, host)) in uids.split_whitespace().zip(pods) {
            if let Some(top) = sandbox::cgroups() {
                let folder = top.join(cgroup(uid));
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(folder.join("cgroup.procs"), host.pid.to_string()).unwrap();
                continue;
            }
            let cgroup =
                sandbox::file(&format!("{}.cgroup", host.name), format!("0::/{}\n", cgroup(uid)));
            self.lab.node.run(&format!(
                "mount --bind {} /proc/{}/cgroup",
                cgroup.display(),
                host.pid
            ));
        }
    }

    /// Runs `kubectl VERB` on `objects`, and returns its output.
    fn kubectl(&self, verb: &str, objects: Vec<Value>) -> String {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let list = sandbox::file("objects.json", list.to_string());
        self.run_kubectl(&format!("{verb} -f {}", list.display()))
    }

    /// Returns what the API server has at `path`.
    pub fn get(&self, path: &str) -> String {
        self.run_kubectl(&format!("get --raw {path}"))
    }

    fn run_kubectl(&self, arguments: &str) -> String {
        let mut kubectl = self.lab.router.command(&format!("kubectl {arguments}"));
        kubectl.env("KUBECONFIG", plane::kubeconfig("admin")).env("HOME", sandbox::SCRATCH);
        kubectl.must_read()
    }
}

fn usual_cgroup(uid: &str) -> String {
    format!("kubepods/pod{uid}")
}

fn dns_metadata() -> Value {
    let labels = json!({"k8s-app": "kube-dns", "kubernetes.io/service-name": "kube-dns"});
    json!({"name": "kube-dns", "namespace": "kube-system", "labels": labels})
}

fn dns_ports() -> Value {
    json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53, "protocol": "TCP"}])
}

fn slice(backends: &[&Pod]) -> Value {
    let endpoints: Vec<_> = backends.iter().map(|pod| json!({"addresses": [pod.ip]})).collect();
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": dns_metadata(),
        "addressType": "IPv4", "endpoints": endpoints, "ports": dns_ports()})
}

fn namespace_of(number: u32) -> String {
    format!("team-{}", number % NAMESPACES)
}
