//! Breaks one thing on the cluster, with random particulars, and knows at which stage that lies.

use std::{net::IpAddr, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    Cluster,
    workloads::{Client, corefile, object, pod},
};
use crate::lab::{
    sandbox,
    servers::{answer_to, reply_to},
    wait_until,
};

/// The server for `corp.test`. What it does with a name depends on the labels in it.
const CORP: &str = "10.0.0.53";

/// A fault that is in place.
pub struct Breakage {
    pub stage: &'static str,
    /// The cause that whydns should confirm. `None` means that it should state none.
    pub cause: Option<&'static str>,
    /// The name that suffers, and any flags that go with it.
    pub name: String,
    /// Words that the answer's summary or next step must have.
    pub words: String,
}

/// What a kind of fault works with. Whatever it changes through this is undone by [`Self::mend`].
pub struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub random: Rng,
    /// The pod that is to be asked about.
    pub victim: String,
    client: Option<Client>,
    has_changed_dns: bool,
    has_node_hosts: bool,
}

pub type Kind = (&'static str, fn(&mut Scene<'_>) -> Breakage);

fn broken(
    stage: &'static str,
    cause: &'static str,
    name: impl Into<String>,
    words: impl Into<String>,
) -> Breakage {
    Breakage {
        stage,
        cause: Some(cause).filter(|it| !it.is_empty()),
        name: name.into(),
        words: words.into(),
    }
}

fn usual_corefile(more: &str) -> String {
    format!(
        ".:53 {{\n{more}\nready\nkubernetes cluster.local\nforward . /etc/resolv.conf\n}}\ncorp.test:53 {{\nforward . {CORP}\n}}\n"
    )
}

/// Starts the server for `corp.test`, and has cluster DNS use it.
pub fn prepare(cluster: &Cluster) {
    let ip: IpAddr = CORP.parse().unwrap();
    if cluster.router.succeeds(&format!("ip addr add {ip}/32 dev lo")) {
        cluster.router.serve(ip, |query| Some((Duration::ZERO, corp_reply(query)?)));
    }
    restart_dns(cluster, &usual_corefile(""));
}

fn corp_reply(query: &[u8]) -> Option<Vec<u8>> {
    let has = |label: &str| query.windows(label.len()).any(|it| it == label.as_bytes());
    let error = |rcode| {
        let mut reply = reply_to(query);
        reply[3] = rcode;
        reply
    };
    let is_a = query.ends_with(&[0, 1, 0, 1]);
    let is_unchecked = query[3] & 0x10 != 0;
    Some(match () {
        _ if has("silent") || (has("only-a") && !is_a) => return None,
        _ if has("failing") || (has("signed") && !is_unchecked) => error(2),
        _ if has("refused") => error(5),
        _ if has("missing") || (has("example") && !has("wild")) => error(3),
        _ if is_a => answer_to(query),
        _ => error(0),
    })
}

fn restart_dns(cluster: &Cluster, text: &str) {
    cluster.apply([corefile(text)]);
    cluster.kubectl("-n kube-system delete pods -l k8s-app=kube-dns");
    cluster.scale_dns(0, 2);
}

impl<'a> Scene<'a> {
    pub fn new(cluster: &'a Cluster, seed: u64) -> Self {
        Self {
            cluster,
            random: Rng::with_seed(seed),
            victim: format!("victim-{seed}"),
            client: None,
            has_changed_dns: false,
            has_node_hosts: false,
        }
    }

    fn label(&mut self) -> String {
        std::iter::repeat_with(|| self.random.lowercase()).take(7).collect()
    }

    fn start(&mut self, spec: Value) {
        self.client = Some(self.cluster.client_with(&self.victim, spec));
    }

    /// The victim, which is started now if the fault has not made one of its own.
    pub fn client(&mut self) -> &Client {
        self.client.get_or_insert_with(|| self.cluster.client(&self.victim))
    }

    fn service(&mut self, namespace: &str, mut spec: Value) -> String {
        let name = self.label();
        spec["ports"] = json!([{"port": 80}]);
        self.cluster.apply([object(
            "v1",
            "Service",
            namespace,
            &name,
            json!({"metadata": {"labels": {"made-by": "breakage"}}, "spec": spec}),
        )]);
        name
    }

    fn corefile(&mut self, text: &str) {
        self.has_changed_dns = true;
        restart_dns(self.cluster, text);
    }

    /// Adds a directive on line 2 of the Corefile.
    fn directive(&mut self, lines: &str) {
        self.corefile(&usual_corefile(lines));
    }

    fn edit(&mut self, old: &str, new: &str) {
        self.corefile(&usual_corefile("").replacen(old, new, 1));
    }

    fn on_the_router(&mut self, hook: &str, rule: &str) {
        self.client();
        self.cluster.router.nft(&format!("add table inet broken; add chain inet broken {hook}_rules {{ type filter hook {hook} priority 0 ; }}; add rule inet broken {hook}_rules {rule}"));
    }

    pub fn mend(&self) {
        let cluster = self.cluster;
        cluster.kubectl(&format!(
            "-n shop delete pods -l 'app in ({},bystander)' --wait=false",
            self.victim
        ));
        cluster.kubectl("delete services -A -l made-by=breakage");
        for host in [&cluster.router, &cluster.near, &cluster.far] {
            host.attempt("nft delete table inet broken");
            host.attempt("ip route flush metric 1 type blackhole");
        }
        cluster.near.open_firewall();
        cluster.far.open_firewall();
        cluster.near.sysctl("net/ipv4/ip_forward", 1);
        if self.has_node_hosts {
            cluster.near.run("umount /etc/hosts");
        }
        if self.has_changed_dns {
            cluster.kubectl(r#"-n kube-system patch deployment coredns --type json -p '[{"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": {}}]'"#);
            restart_dns(cluster, &usual_corefile(""));
        }
    }
}

fn own_nameserver(scene: &mut Scene<'_>, ip: &str) {
    scene.start(json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": [ip]}}));
}

fn searching(scene: &mut Scene<'_>, kind: &str) -> String {
    let suffix = format!("{kind}.{}.corp.test", scene.label());
    scene.start(json!({"dnsConfig": {"searches": [suffix]}}));
    suffix
}

fn corp_name(scene: &mut Scene<'_>, kind: &str) -> String {
    format!("{}.{kind}.corp.test", scene.label())
}

fn rewrite_resolv_conf(scene: &mut Scene<'_>, nameserver: &str) {
    scene.client();
    // A file's times are only as fine as the kernel's tick, and the runtime writes it just after making it.
    let write = format!(
        "sleep 2; printf 'search shop.svc.cluster.local\\nnameserver {nameserver}\\n' > /etc/resolv.conf"
    );
    assert!(
        scene
            .cluster
            .command(&format!("kubectl -n shop exec {} -- sh -c", scene.victim))
            .arg(write)
            .status()
            .unwrap()
            .success()
    );
}

fn dns_addresses(scene: &Scene<'_>) -> Vec<String> {
    scene
        .cluster
        .dns_pods()
        .iter()
        .map(|pod| pod["status"]["podIP"].as_str().unwrap().into())
        .collect()
}

pub const KINDS: &[Kind] = &[
    ("public_nameserver", |it| {
        own_nameserver(it, "10.0.0.2");
        broken("pod", "pod_settings", "db", "dnsConfig")
    }),
    ("dead_nameserver", |it| {
        let ip = format!("10.0.77.{}", it.random.u8(1..255));
        own_nameserver(it, &ip);
        broken("pod", "pod_settings", "www.example.com", ip)
    }),
    ("no_search_list", |it| {
        own_nameserver(it, &it.cluster.service.to_string());
        broken("pod", "pod_settings", "db", "db.shop.svc.cluster.local.")
    }),
    ("default_policy", |it| {
        it.start(json!({"dnsPolicy": "Default"}));
        broken("pod", "pod_settings", "db.shop", "dnsPolicy: ClusterFirst")
    }),
    ("host_network", |it| {
        it.start(json!({"hostNetwork": true}));
        broken("pod", "pod_settings", "db.shop", "ClusterFirstWithHostNet")
    }),
    ("rewritten_resolv_conf", |it| {
        rewrite_resolv_conf(it, "10.0.0.2");
        broken("pod", "edited_resolv_conf", "db", "10.0.0.2")
    }),
    ("dead_loopback_proxy", |it| {
        rewrite_resolv_conf(it, "127.0.0.1");
        broken("pod", "edited_resolv_conf", "db", "127.0.0.1")
    }),
    ("host_alias", |it| {
        let ip = format!("192.0.2.{}", it.random.u8(1..255));
        it.start(json!({"hostAliases": [{"ip": ip, "hostnames": ["db"]}]}));
        broken("pod", "", "db", "hosts file")
    }),
    ("wildcard_suffix", |it| {
        let suffix = searching(it, "wild");
        broken(
            "search_list",
            "search_suffix",
            "www.example.com",
            format!("{suffix} answers for any name"),
        )
    }),
    ("refusing_suffix", |it| {
        let suffix = searching(it, "refused");
        broken(
            "search_list",
            "search_suffix",
            "www.example.com",
            format!("stops at the suffix {suffix}"),
        )
    }),
    ("crashed_cache", |it| {
        let mut cache = pod("node-local-dns", "exit 1", json!({}));
        cache["metadata"]["labels"] = json!({"k8s-app": "node-local-dns", "app": "bystander"});
        it.cluster.apply([cache]);
        own_nameserver(it, &super::family().node_local_cache().to_string());
        wait_until("the cache to crash", || {
            it.cluster.kubectl("-n shop get pod node-local-dns").contains("CrashLoopBackOff")
        });
        broken("proxy", "node_daemon", "db", "node-local-dns on node-a")
    }),
    ("service_to_nowhere", |it| {
        it.client();
        it.cluster.near.nft(&format!("add table inet broken; add chain inet broken early {{ type nat hook prerouting priority -150 ; }}; add rule inet broken early ip daddr {} dnat ip to 10.0.77.{}", it.cluster.service, it.random.u8(1..255)));
        broken("service", "", "db", "")
    }),
    ("node_drops", |it| {
        it.client();
        it.cluster.near.drop_forwarded_queries();
        broken("node", "", "db", "nft list ruleset")
    }),
    ("node_rejects", |it| {
        it.client();
        it.cluster.near.firewall("forward", "udp dport 53 reject with icmpx admin-prohibited");
        broken("node", "", "db", "nft list ruleset")
    }),
    ("backend_node_drops", |it| {
        it.client();
        it.cluster.far.drop_forwarded_queries();
        broken("node", "", "db", "nft list ruleset")
    }),
    ("backend_node_drops_some", |it| {
        it.client();
        it.cluster.far.firewall(
            "forward",
            &format!("udp dport 53 numgen inc mod {} 0 drop", it.random.u8(4..8)),
        );
        broken("node", "", "db", "")
    }),
    ("forwarding_off", |it| {
        it.client();
        it.cluster.near.sysctl("net/ipv4/ip_forward", 0);
        broken("node", "forwarding_off", "db", "")
    }),
    ("queries_blocked", |it| {
        it.on_the_router("forward", "udp dport 53 drop");
        broken("network", "", "db", "")
    }),
    ("replies_blocked", |it| {
        it.on_the_router("forward", "udp sport 53 drop");
        broken("network", "", "db", "")
    }),
    ("one_backend_blocked", |it| {
        let ip = dns_addresses(it).swap_remove(it.random.usize(..2));
        it.on_the_router("forward", &format!("ip daddr {ip} udp dport 53 drop"));
        broken("network", "", "db", ip)
    }),
    ("lossy_link", |it| {
        let every = it.random.u8(4..8);
        it.on_the_router("forward", &format!("udp dport 53 numgen inc mod {every} 0 drop"));
        broken("network", "", "db", "")
    }),
    ("lost_route", |it| {
        it.client();
        it.cluster.router.ip("route add blackhole 10.0.2.0/25 metric 1");
        broken("network", "", "db", "")
    }),
    ("template_denies", |it| {
        let name = it.service("shop", json!({}));
        it.directive(&format!(
            "template ANY ANY {name}.shop.svc.cluster.local {{\nrcode NXDOMAIN\n}}"
        ));
        broken("resolver", "corefile_rule", name, "`template` on line 2")
    }),
    ("template_misleads", |it| {
        it.directive("template IN A db.shop.svc.cluster.local {\nanswer \"{{ .Name }} 60 IN A 192.0.2.9\"\n}");
        broken("resolver", "corefile_rule", "db", "192.0.2.9")
    }),
    ("acl_blocks", |it| {
        it.directive("acl example.com {\nblock net 10.0.1.0/24\n}");
        broken("resolver", "corefile_rule", "www.example.com", "`acl` on line 2")
    }),
    ("rewrite_to_nothing", |it| {
        let new = corp_name(it, "missing");
        it.directive(&format!("rewrite name www.example.com {new}"));
        broken("resolver", "corefile_rule", "www.example.com", new)
    }),
    ("hosts_takes_all", |it| {
        it.directive("hosts /dev/null example.com {\n192.0.2.9 mail.example.com\n}");
        broken("resolver", "corefile_rule", "www.example.com", "`hosts` on line 2")
    }),
    ("namespace_hidden", |it| {
        it.edit("kubernetes cluster.local", "kubernetes cluster.local {\nnamespaces default\n}");
        broken("resolver", "corefile_rule", "db", "`namespaces`")
    }),
    ("no_forward", |it| {
        it.edit("forward . /etc/resolv.conf", "");
        broken("resolver", "corefile_rule", "www.example.com", "no plugin")
    }),
    ("mistyped_zone", |it| {
        let domain = *it.random.choice(&["cluster.locl", "cluser.local", "k8s.local"]).unwrap();
        it.edit("cluster.local", domain);
        broken("resolver", "cluster_domain", "db", format!("serves the cluster as {domain}"))
    }),
    ("erratic_zone", |it| {
        it.edit(&format!("forward . {CORP}"), "erratic {\ndrop 1\n}");
        broken("resolver", "", corp_name(it, "fine"), "")
    }),
    ("refused_edit", |it| {
        it.directive("reload 2s");
        it.cluster.apply([corefile(
            &(usual_corefile("reload 2s") + &format!("new.test {{\nfoward . {CORP}\n}}\n")),
        )]);
        // Any change to a pod has the kubelet refresh its volumes.
        it.cluster.kubectl("-n kube-system annotate pods -l k8s-app=kube-dns edited=yes");
        for pod in it.cluster.dns_pods() {
            let read = format!(
                "-n kube-system exec {} -- cat /etc/coredns/Corefile",
                pod["metadata"]["name"]
            );
            wait_until("the new Corefile", || it.cluster.kubectl(&read).contains("foward"));
        }
        broken("resolver", "invalid_corefile", "wiki.new.test", "line 11 of the Corefile")
    }),
    ("no_api_server", |it| {
        it.corefile(".:53 {\nkubernetes cluster.local {\nendpoint http://127.0.0.1:1\n}\nforward . /etc/resolv.conf\n}\n.:5353 {\nready\nwhoami\n}\n");
        for pod in it.cluster.dns_pods() {
            wait_until("CoreDNS to serve", || {
                it.cluster
                    .kubectl(&format!("-n kube-system logs {}", pod["metadata"]["name"]))
                    .contains("CoreDNS-")
            });
        }
        broken("resolver", "resolver_api_access", "db", "Do not restart")
    }),
    ("cpu_limit", |it| {
        let limit = |cpu: &str| json!({"spec": {"containers": [{"name": "coredns", "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": cpu}}}]}});
        it.has_changed_dns = true;
        it.cluster.kubectl(&format!(
            "-n kube-system patch deployment coredns -p '{}'",
            json!({"spec": {"template": limit("1")}})
        ));
        it.cluster.kubectl("-n kube-system rollout status deployment coredns");
        for pod in it.cluster.scale_dns(0, 2) {
            it.cluster.kubectl(&format!(
                "-n kube-system patch pod {} --subresource resize -p '{}'",
                pod["metadata"]["name"],
                limit("10m")
            ));
        }
        let is_limited = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["resources"]["limits"]["cpu"] == "10m"
        };
        wait_until("the limit", || it.cluster.dns_pods().iter().all(is_limited));
        let mut flood = pod(
            "flood",
            "ask() { i=0; while [ $((i+=1)) -lt 2000 ]; do getent ahosts no-such-host; done; }; \
             i=0; while [ $((i+=1)) -le 24 ]; do ask & done; sleep 1d",
            json!({}),
        );
        flood["metadata"]["labels"]["app"] = "bystander".into();
        it.cluster.apply([flood]);
        it.cluster.ready_pods("-n shop -l app=bystander", 1);
        broken("resolver", "cpu_limit", "db", "CPU limit of 10m")
    }),
    ("no_dns_pods", |it| {
        it.client();
        it.has_changed_dns = true;
        it.cluster.scale_dns(0, 0);
        broken("resolver", "dns_pods_down", "db", "")
    }),
    ("dead_upstream", |it| {
        let ip = format!("10.0.77.{}", it.random.u8(1..255));
        it.edit(CORP, &ip);
        broken(
            "upstream",
            "upstream_fault",
            corp_name(it, "fine") + ".",
            format!("{ip}, the upstream in line 8"),
        )
    }),
    ("upstream_shuns_pods", |it| {
        it.on_the_router("input", "ip saddr 10.0.2.0/24 udp dport 53 drop");
        broken("upstream", "upstream_fault", "www.example.com.", "answers node-b but not")
    }),
    ("upstream_drops_aaaa", |it| {
        broken("upstream", "upstream_fault", corp_name(it, "only-a"), "type AAAA")
    }),
    ("upstream_drops_srv", |it| {
        broken("upstream", "upstream_fault", corp_name(it, "only-a") + " --type srv", "type SRV")
    }),
    ("bad_signature", |it| broken("upstream", "upstream_fault", corp_name(it, "signed"), "DNSSEC")),
    ("failing_zone", |it| broken("upstream", "", corp_name(it, "failing"), "SERVFAIL")),
    ("silent_zone", |it| broken("upstream", "", corp_name(it, "silent"), CORP)),
    ("wrong_upstream", |it| {
        it.edit("/etc/resolv.conf", CORP);
        broken("upstream", "known_to_the_node", "www.example.com", "10.0.0.2")
    }),
    ("no_such_service", |it| {
        let name = it.label();
        broken("record", "service_record", &name, format!("no Service {name}"))
    }),
    ("other_namespace", |it| {
        let name = it.service("default", json!({}));
        broken("record", "service_record", &name, format!("Ask for {name}.default, which gave"))
    }),
    ("headless_without_pods", |it| {
        broken(
            "record",
            "service_record",
            it.service("shop", json!({"clusterIP": "None", "selector": {"app": "none"}})),
            "headless",
        )
    }),
    ("member_elsewhere", |it| {
        let name = it.service("default", json!({"clusterIP": "None"}));
        broken("record", "service_record", format!("db-0.{name}"), format!("db-0.{name}.default"))
    }),
    ("other_namespace_past_servfail", |it| {
        let name = it.service("default", json!({}));
        it.corefile(
            &(usual_corefile("")
                + &format!("{name} {{\ntemplate ANY ANY {{\nrcode SERVFAIL\n}}\n}}\n")),
        );
        broken("record", "service_record", &name, format!("Ask for {name}.default"))
    }),
    ("only_in_the_nodes_hosts", |it| {
        let name = corp_name(it, "missing");
        let file = sandbox::file("hosts", format!("127.0.0.1 localhost\n192.0.2.44 {name}\n"));
        it.cluster.near.run(&format!("mount --bind {} /etc/hosts", file.display()));
        it.has_node_hosts = true;
        broken("record", "known_to_the_node", name, "hostAliases")
    }),
    ("no_such_name", |it| broken("record", "", corp_name(it, "missing"), "no record")),
];

/// A Deployment's pod that is stuck on a lookup in its init container.
pub fn stuck_pod(name: &str, lookup: &str) -> Value {
    let script = format!(
        "for try in 1 2 3 4 5 6 7 8 9; do getent hosts {lookup} && exit; sleep 1; done; sleep 1d"
    );
    pod(
        name,
        "sleep 1d",
        json!({"initContainers": [{"name": "wait", "image": "tools:dev", "command": ["sh", "-c", script]}]}),
    )
}
