//! Makes one of the lab's nodes a Kubernetes node, with containerd, a kubelet and kube-proxy.

use std::{fs, ops::Deref, path::PathBuf, sync::Mutex};

use serde_json::{Value, json};

use super::{REGISTRY, cgroups, families, family, in_each_family, path, plane};
use crate::{
    lab::{host::Host, network::Node, sandbox, wait_until},
    process::find,
};

/// The machine-wide settings that the kubelet would write. Files that already hold these values are
/// mounted over the real ones, so it writes nothing.
const KERNEL_DEFAULTS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// A lab node that has joined the cluster.
pub struct KubeNode {
    node: Node,
    labels: String,
    proxy_mode: Mutex<&'static str>,
}

impl Deref for KubeNode {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl KubeNode {
    /// Makes the node, imports `images` into its containerd, and starts its kubelet and kube-proxy.
    pub fn start(router: &Host, name: &str, number: u8, labels: &str, images: &[PathBuf]) -> Self {
        let this = Self {
            node: Node::new(router, name, number, families()),
            labels: labels.into(),
            proxy_mode: Mutex::new("iptables"),
        };
        for folder in ["/var/lib", "/var/log"] {
            this.run(&format!("mount -t tmpfs tmpfs {folder}"));
        }
        for (setting, value) in KERNEL_DEFAULTS {
            let file = sandbox::file(&setting.replace('/', "."), format!("{value}\n"));
            this.run(&format!("mount --bind {} /proc/sys/{setting}", file.display()));
        }
        this.run("mount --make-rshared /");
        cgroups::create(&this.cgroup());
        this.start_containerd(images);
        this.start_kubelet(&[family().service().to_string()]);
        this.start_proxy("iptables");
        this
    }

    /// Returns the name of the cgroup below which the kubelet puts its pods.
    fn cgroup(&self) -> String {
        format!("{}{}", std::env::var("LAB_CGROUP").unwrap(), self.name)
    }

    /// Returns the path of one of this node's files in the sandbox's folder.
    pub fn file(&self, name: &str) -> PathBuf {
        path(&format!("{}.{name}", self.name))
    }

    fn start_containerd(&self, images: &[PathBuf]) {
        let socket = self.file("sock");
        let networks = self.file("cni");
        let ranges: Vec<_> =
            families().iter().map(|it| json!([{"subnet": it.subnet(self.number)}])).collect();
        let routes: Vec<_> =
            families().iter().map(|it| json!({"dst": it.default_route()})).collect();
        let network = json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [{
            "type": "ptp", "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
        }]});
        fs::create_dir(&networks).unwrap();
        fs::write(networks.join("lab.conflist"), network.to_string()).unwrap();
        let plugins = find("cnitool").expect("no CNI plugins").parent().unwrap().join("../lib/cni");
        let registries = self.file("registries");
        fs::create_dir_all(registries.join(REGISTRY)).unwrap();
        fs::write(
            registries.join(REGISTRY).join("hosts.toml"),
            format!("server = 'http://{REGISTRY}'"),
        )
        .unwrap();
        let config = format!(
            "version = 3\nstate = {:?}\ndisabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri']\n[grpc]\naddress = {socket:?}\n\
             [plugins.'io.containerd.cri.v1.runtime']\nrestrict_oom_score_adj = true\ndisable_apparmor = true\n\
             cni = {{ bin_dirs = [{plugins:?}], conf_dir = {networks:?} }}\n\
             [plugins.'io.containerd.cri.v1.images']\npinned_images.sandbox = 'docker.io/library/pause:dev'\n\
             registry.config_path = {registries:?}\n",
            self.file("state"),
        );
        fs::write(self.file("toml"), config).unwrap();
        self.daemon("containerd", &format!("containerd --config {}", self.file("toml").display()));
        wait_until("containerd", || socket.exists());
        for image in images {
            self.run(&format!(
                "ctr --address {} --namespace k8s.io images import '{}'",
                socket.display(),
                image.display()
            ));
        }
    }

    /// Starts or restarts the kubelet with this `clusterDNS`.
    pub fn start_kubelet(&self, cluster_dns: &[String]) {
        self.start_kubelet_with(cluster_dns, "");
    }

    pub fn start_kubelet_with(&self, cluster_dns: &[String], more_flags: &str) {
        self.stop_kubelet();
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "clusterDNS": cluster_dns, "clusterDomain": "cluster.local", "resolvConf": "/etc/resolv.conf",
            "containerRuntimeEndpoint": format!("unix://{}", self.file("sock").display()),
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs", "cgroupRoot": format!("/{}", self.cgroup()), "failCgroupV1": false, "failSwapOn": false,
            "enforceNodeAllocatable": [], "protectKernelDefaults": true, "oomScoreAdj": 0, "maxOpenFiles": 20000,
            "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%", "nodefs.inodesFree": "0%"},
            "imageGCHighThresholdPercent": 100, "volumePluginDir": self.file("volumes"),
        });
        fs::write(self.file("kubelet"), config.to_string()).unwrap();
        let config = self.file("kubelet");
        let admin = plane::kubeconfig("admin");
        let flags = format!(
            "--config {} --kubeconfig {} --node-ip {} --node-labels {}",
            config.display(),
            admin.display(),
            in_each_family(|family| family.ip(100 + self.number, 10).to_string()),
            self.labels
        );
        self.daemon("kubelet", &format!("kubelet {flags} {more_flags}"));
    }

    /// Stops the kubelet once it has removed the pods that were deleted.
    ///
    /// If it is killed during that, the CNI plugin can free an address and leave its veth and route. The next pod
    /// with that address then gets no replies.
    pub fn stop_kubelet(&self) {
        if self.runs_daemon("kubelet") {
            wait_until("the deleted pods' veths to go", || {
                let links = self.run("ip -brief link");
                links.lines().filter(|it| it.starts_with("veth")).count() <= self.pods_with_a_veth()
            });
            self.stop_daemon("kubelet");
        }
    }

    /// Counts this node's pods that have a network of their own and are not being deleted.
    fn pods_with_a_veth(&self) -> usize {
        let list = self.run(&format!(
            "env HOME={} kubectl --kubeconfig {} get pods -A -o json --field-selector spec.nodeName={}",
            sandbox::SCRATCH,
            plane::kubeconfig("admin").display(),
            self.name
        ));
        let list: Value = serde_json::from_str(&list).unwrap();
        let has_one = |pod: &&Value| {
            pod["spec"]["hostNetwork"] != true && pod["metadata"]["deletionTimestamp"].is_null()
        };
        list["items"].as_array().unwrap().iter().filter(has_one).count()
    }

    /// Starts or restarts kube-proxy in this mode, on a node without its rules.
    pub fn start_proxy(&self, mode: &'static str) {
        self.stop_proxy();
        *self.proxy_mode.lock().unwrap() = mode;
        // These zeros keep kube-proxy from writing machine-wide settings.
        let hands_off = "--conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0";
        self.daemon(
            "proxy",
            &format!(
                "kube-proxy --kubeconfig {} --proxy-mode {mode} {hands_off}",
                plane::kubeconfig("admin").display()
            ),
        );
    }

    /// Stops kube-proxy and removes its rules.
    pub fn stop_proxy(&self) {
        if self.stop_daemon("proxy") {
            self.attempt("kube-proxy --cleanup");
        }
    }

    pub fn proxy_mode(&self) -> &'static str {
        *self.proxy_mode.lock().unwrap()
    }

    /// Lists the rules that kube-proxy has written.
    pub fn proxy_rules(&self) -> String {
        let listing = if self.proxy_mode() == "iptables" {
            family().pick("iptables-save", "ip6tables-save")
        } else {
            family().pick("nft list table ip kube-proxy", "nft list table ip6 kube-proxy")
        };
        self.stdout_of(listing)
    }
}
