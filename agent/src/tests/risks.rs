//! Tests each risk of `audit` beside its harmless look-alike, on a simulated API server.

use serde_json::{Value, json};
use whydns_core::{history::ReportRequest, testing::scenario::prelude::*};
use whydns_diagnose::model::{Diagnosis, Level, Question, RiskSearch, Topic};

use super::objects::{Objects, ready};
use crate::{
    gather::{LiveFleet, gather},
    render::answer::Layout,
    saved::Gathered,
};

pub const GOOD: &str = ".:53 {\n  errors\n  health {\n    lameduck 5s\n  }\n  ready\n  kubernetes cluster.local in-addr.arpa ip6.arpa {\n    \
    pods insecure\n    fallthrough in-addr.arpa ip6.arpa\n  }\n  forward . /etc/resolv.conf\n  cache 30\n  loop\n  reload\n}\n";

/// A cluster with no risk.
fn sound() -> Objects {
    let mut objects = Objects::default();
    objects.set_corefile(GOOD);
    for (letter, zone) in [('a', "east"), ('b', "west"), ('c', "west")] {
        let kubelet =
            json!({"clusterDNS": [endpoint(SERVICE).ip], "clusterDomain": "cluster.local"});
        objects.add("nodes", json!({"metadata": {"name": format!("node-{letter}"), "labels": {"topology.kubernetes.io/zone": zone}}, "kubelet": kubelet}));
    }
    each_dns_pod(&mut objects, |pod| {
        pod["metadata"]["labels"]["pod-template-hash"] = json!("7d9");
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "uid": "1", "kind": "ReplicaSet", "name": "coredns-7d9"}]);
        pod["metadata"]["creationTimestamp"] = json!("2026-01-01T00:00:00Z");
        pod["spec"]["priorityClassName"] = json!("system-cluster-critical");
        pod["spec"]["serviceAccountName"] = json!("coredns");
        pod["spec"]["dnsPolicy"] = json!("Default");
        pod["spec"]["containers"] = json!([{"name": "dns", "image": "mirror.test:5000/coredns:v1.11.3-build.1", "resources": {"limits": {"memory": "170Mi"}}}]);
    });
    objects.add("poddisruptionbudgets", json!({"metadata": {"namespace": "kube-system"}, "spec": {"selector": {"matchLabels": {"k8s-app": "kube-dns"}}}}));
    let rules = json!([
        {"apiGroups": [""], "resources": ["endpoints", "services", "pods", "namespaces"], "verbs": ["list", "watch"]},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
    ]);
    objects.add("clusterroles", json!({"metadata": {"name": "dns"}, "rules": rules}));
    objects.add("clusterrolebindings", json!({"roleRef": {"name": "dns"}, "subjects": [{"kind": "ServiceAccount", "name": "coredns", "namespace": "kube-system"}]}));
    objects
}

fn all<'a>(objects: &'a mut Objects, plural: &str) -> &'a mut Vec<Value> {
    objects.by_plural.get_mut(plural).unwrap()
}

fn each_dns_pod(objects: &mut Objects, change: impl Fn(&mut Value)) {
    all(objects, "pods")
        .iter_mut()
        .filter(|pod| pod["metadata"]["namespace"] == "kube-system")
        .for_each(change);
}

fn edit(objects: &mut Objects, old: &str, new: &str) {
    assert!(GOOD.contains(old));
    objects.set_corefile(&GOOD.replacen(old, new, 1));
}

fn add_map(objects: &mut Objects, name: &str, data: Value) {
    objects.add(
        "configmaps",
        json!({"metadata": {"name": name, "namespace": "kube-system"}, "data": data}),
    );
}

fn add_pod(objects: &mut Objects, spec: Value) {
    objects.add("pods", json!({"metadata": {"name": "web", "namespace": "shop"}, "spec": spec}));
}

fn add_in_shop(objects: &mut Objects, plural: &'static str, name: &str, spec: Value) {
    objects.add(plural, json!({"metadata": {"name": name, "namespace": "shop"}, "spec": spec}));
}

fn allow_egress(objects: &mut Objects, ports: Value) {
    add_in_shop(
        objects,
        "networkpolicies",
        "out",
        json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": ports}]}),
    );
}

fn audit(objects: &Objects, ignored: &[&str]) -> Gathered {
    let search = RiskSearch {
        ignored: ignored.iter().map(|it| it.to_string()).collect(),
        is_of_files: false,
        has_agents: Ok(false),
    };
    let question = Question::new(Topic::Risks(search), ReportRequest::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let evidence = runtime.block_on(async {
        gather(&objects.serve(), &None::<LiveFleet<'_>>, None, &question).await
    });
    Gathered { evidence: evidence.unwrap(), question }
}

pub fn codes(diagnosis: &Diagnosis) -> Vec<&'static str> {
    let mut codes = Vec::from_iter(diagnosis.risks.iter().map(|it| it.code));
    codes.dedup();
    codes
}

type Change = fn(&mut Objects);

/// Each has a code, what brings that risk about, and a look-alike.
const CASES: &[(&str, Change, Change)] = &[
    (
        "no_dns_pod",
        |it| each_dns_pod(it, |pod| pod["status"] = super::objects::crashing()),
        |it| all(it, "pods")[2]["status"] = super::objects::crashing(),
    ),
    ("one_replica", |it| drop(all(it, "pods").drain(1..3)), |it| drop(all(it, "pods").remove(2))),
    (
        "one_node",
        |it| each_dns_pod(it, |pod| pod["spec"]["nodeName"] = json!("node-a")),
        |it| {
            each_dns_pod(it, |pod| pod["spec"]["nodeName"] = json!("node-a"));
            all(it, "nodes").truncate(1);
        },
    ),
    (
        "one_zone",
        |it| drop(all(it, "pods").remove(0)),
        |it| {
            all(it, "pods").remove(0);
            all(it, "nodes").remove(0);
        },
    ),
    (
        "no_disruption_budget",
        |it| {
            all(it, "poddisruptionbudgets")[0]["spec"]["selector"]["matchLabels"]["k8s-app"] =
                json!("other")
        },
        |it| all(it, "poddisruptionbudgets")[0]["spec"]["selector"] = json!({}),
    ),
    (
        "no_priority_class",
        |it| each_dns_pod(it, |pod| pod["spec"]["priorityClassName"] = json!(null)),
        |it| each_dns_pod(it, |pod| pod["spec"]["priorityClassName"] = json!("own")),
    ),
    (
        "tight_limit",
        |it| {
            each_dns_pod(it, |pod| {
                pod["spec"]["containers"][0]["resources"]["limits"] =
                    json!({"memory": "32Mi", "cpu": "20m"})
            })
        },
        |it| {
            each_dns_pod(it, |pod| {
                pod["spec"]["containers"][0]["resources"]["limits"] =
                    json!({"memory": "0.1G", "cpu": "0.5"})
            })
        },
    ),
    (
        "invalid_corefile",
        |it| edit(it, "cache 30", "cache 30\n  multisocket"),
        |it| edit(it, "cache 30", "cache 30\n  timeouts"),
    ),
    ("invalid_corefile", |it| edit(it, "5s", "5"), |it| edit(it, "5s", "1m30s")),
    ("invalid_corefile", |it| edit(it, "5s\n  }", "5s"), |it| edit(it, "5s\n  }", "5s # }\n}")),
    (
        "invalid_corefile",
        |it| {
            edit(it, "loop", "loop\n  import custom/*.override");
            add_map(it, "coredns-custom", json!({"own.override": "cache 5"}));
        },
        |it| {
            edit(it, "loop", "loop\n  import custom/*.override");
            add_map(it, "coredns-custom", json!({"own.override": "log"}));
        },
    ),
    (
        "invalid_corefile",
        |it| {
            edit(it, "loop", "loop\n  rrl");
            it.log = "[ERROR] plugin/reload: Corefile changed but reload failed: starting with listener file descriptors: /etc/coredns/Corefile:14 - Error during parsing: Unknown directive 'rrl'".into();
        },
        |it| edit(it, "loop", "loop\n  # rrl"),
    ),
    (
        "unknown_directive",
        |it| edit(it, "loop", "loop\n  rrl"),
        |it| edit(it, "loop", "loop\n  {$MORE}"),
    ),
    (
        "shadowed_zone",
        |it| edit(it, "loop", "loop\n  hosts {\n 10.0.0.9 a.test\n }"),
        |it| edit(it, "loop", "loop\n  hosts {\n 10.0.0.9 a.test\n fallthrough\n }"),
    ),
    (
        "shadowed_zone",
        |it| edit(it, ".:53", "local {\n forward . 10.0.0.9\n}\n.:53"),
        |it| edit(it, ".:53", "corp.local {\n forward . 10.0.0.9\n}\n.:53"),
    ),
    (
        "no_upstream",
        |it| edit(it, "forward .", "forward corp.test"),
        |it| edit(it, "/etc/resolv.conf", "tls://192.0.2.1"),
    ),
    (
        "forwarding_loop",
        |it| edit(it, "/etc/resolv.conf", &endpoint(SERVICE).ip.to_string()),
        |it| edit(it, "/etc/resolv.conf", "127.0.0.1:5353"),
    ),
    (
        "forwarding_loop",
        |it| edit(it, "/etc/resolv.conf", SERVICE),
        |it| edit(it, "/etc/resolv.conf", &format!("{SERVICE}53")),
    ),
    (
        "ignored_import",
        |it| add_map(it, "coredns-custom", json!({"corp.server": "corp.test {\n whoami\n}"})),
        |it| {
            edit(it, ".:53", "import /etc/coredns/custom/*.server\n.:53");
            add_map(
                it,
                "coredns-custom",
                json!({"corp.server": "corp.test {\n file /etc/coredns/custom/corp.db\n}", "corp.db": ""}),
            );
        },
    ),
    ("no_lameduck", |it| edit(it, "lameduck 5s", ""), |it| edit(it, "health", "health :8080")),
    ("no_ready", |it| edit(it, "ready", ""), |it| edit(it, "ready", "ready :8181")),
    ("no_cache", |it| edit(it, "cache 30", "# cache 30"), |it| edit(it, "cache 30", "cache")),
    (
        "no_cache",
        |it| it.set_corefile(&(GOOD.replace("cache 30", "") + "corp.test {\n cache\n whoami\n}\n")),
        |it| it.set_corefile(&format!("{GOOD}corp.test {{\n whoami\n}}\n")),
    ),
    ("no_loop", |it| edit(it, "loop", ""), |it| edit(it, "loop", "loop # it ends a loop")),
    ("corefile_not_loaded", |it| written_later(it, "reload"), |it| written_later(it, "errors")),
    (
        "kube_dns_config",
        |it| add_map(it, "kube-dns", json!({"stubDomains": "{\"corp.test\": [\"10.0.0.9\"]}"})),
        |it| add_map(it, "kube-dns", json!({})),
    ),
    (
        "kube_dns_config",
        |it| {
            all(it, "configmaps").clear();
            add_map(it, "kube-dns", json!({"stubDomains": "{\"corp.test\": [\"10.0.0.9\"],}"}));
        },
        |it| {
            all(it, "configmaps").clear();
            add_map(it, "kube-dns", json!({"stubDomains": "{\"corp.test\": [\"10.0.0.9\"]}"}));
        },
    ),
    (
        "missing_rights",
        |it| all(it, "clusterroles")[0]["rules"][1]["verbs"] = json!(["list"]),
        |it| {
            all(it, "clusterroles")[0]["rules"] =
                json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])
        },
    ),
    (
        "kubelet_dns",
        |it| all(it, "nodes")[1]["kubelet"]["clusterDNS"] = json!(["10.100.0.10"]),
        |it| all(it, "nodes")[1]["kubelet"]["clusterDNS"] = json!(["169.254.20.10"]),
    ),
    (
        "kubelet_dns",
        |it| all(it, "nodes")[1]["kubelet"]["clusterDomain"] = json!("k8s.test"),
        |it| all(it, "nodes")[1]["kubelet"]["clusterDomain"] = json!("cluster.local."),
    ),
    (
        "kubelet_dns",
        |it| {
            all(it, "nodes")
                .iter_mut()
                .for_each(|it| it["kubelet"]["clusterDomain"] = json!("cluster.local."));
            all(it, "nodes")[1]["kubelet"]["clusterDomain"] = json!("k8s.test");
        },
        |it| all(it, "nodes")[1]["kubelet"]["clusterDomain"] = json!("Cluster.Local"),
    ),
    (
        "host_network",
        |it| add_pod(it, json!({"hostNetwork": true})),
        |it| add_pod(it, json!({"hostNetwork": true, "dnsPolicy": "Default"})),
    ),
    (
        "too_many_nameservers",
        |it| {
            add_pod(it, json!({"dnsConfig": {"nameservers": ["10.0.0.1", "10.0.0.2", "10.0.0.3"]}}))
        },
        |it| {
            add_pod(
                it,
                json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["10.0.0.1", "10.0.0.2", "10.0.0.3"]}}),
            )
        },
    ),
    (
        "too_many_suffixes",
        |it| add_pod(it, json!({"dnsConfig": {"searches": ["a", "b", "c", "d"]}})),
        |it| add_pod(it, json!({"dnsConfig": {"searches": ["a", "b", "c"]}})),
    ),
    ("policy_blocks_dns", Objects::deny_egress, |it| {
        it.deny_egress();
        allow_egress(it, json!([]));
    }),
    ("policy_blocks_dns", Objects::deny_ingress, |it| {
        add_in_shop(
            it,
            "networkpolicies",
            "in",
            json!({"podSelector": {}, "policyTypes": ["Ingress"]}),
        )
    }),
    (
        "policy_blocks_tcp",
        |it| allow_egress(it, json!([{"protocol": "UDP", "port": 53}])),
        |it| allow_egress(it, json!([{"protocol": "UDP", "port": 53}, {"port": 53}])),
    ),
    (
        "dead_external_name",
        |it| add_in_shop(it, "services", "alias", json!({"externalName": "10.0.0.9"})),
        |it| add_in_shop(it, "services", "alias", json!({"externalName": "db.example.com"})),
    ),
    (
        "dead_external_name",
        |it| {
            add_in_shop(
                it,
                "services",
                "alias",
                json!({"externalName": "gone.shop.svc.cluster.local"}),
            )
        },
        |it| {
            add_in_shop(
                it,
                "services",
                "alias",
                json!({"externalName": "kube-dns.kube-system.svc.cluster.local."}),
            )
        },
    ),
    (
        "dead_external_name",
        |it| add_in_shop(it, "services", "alias", json!({"externalName": "kube-dns.kube-system"})),
        |it| add_in_shop(it, "services", "alias", json!({"externalName": "db.corp"})),
    ),
    (
        "stateful_set_service",
        |it| add_in_shop(it, "statefulsets", "db", json!({"serviceName": "db"})),
        |it| {
            add_in_shop(it, "statefulsets", "db", json!({"serviceName": "db"}));
            add_in_shop(it, "services", "db", json!({"clusterIP": "None"}));
        },
    ),
];

/// The Corefile loses a line after the DNS pods have started.
fn written_later(objects: &mut Objects, line: &str) {
    edit(objects, line, "");
    all(objects, "configmaps")[0]["metadata"]["managedFields"] =
        json!([{"time": "2026-02-01T00:00:00Z", "fieldsV1": {"f:data": {}}}]);
}

#[test]
fn each_risk_is_found_also_once_redacted_and_its_look_alike_is_not() {
    let mut texts = String::new();
    for (number, &(code, risky, harmless)) in CASES.iter().enumerate() {
        for (change, expected) in [(risky, &[code][..]), (harmless, &[])] {
            let mut objects = sound();
            change(&mut objects);
            let gathered = audit(&objects, &[]);
            let diagnosis = gathered.diagnose();
            assert_eq!(
                (&codes(&diagnosis)[..], &diagnosis.not_checked[..]),
                (expected, &[][..]),
                "case {number}, {code}"
            );
            assert_eq!(
                codes(&gathered.redacted().unwrap().diagnose()),
                expected,
                "case {number}, {code}, redacted"
            );
            texts.extend(
                (!expected.is_empty()).then(|| super::text(Layout::Audit, &diagnosis) + "=====\n"),
            );
        }
    }
    insta::assert_snapshot!(texts);
}

#[test]
fn a_missing_permission_costs_one_check_and_an_ignored_check_reads_nothing() {
    let mut objects = sound();
    objects.set_dns_pods(&[ready()]);
    objects.forbidden = vec!["clusterroles", "networkpolicies"];
    let diagnosis = audit(&objects, &["no_priority_class"]).diagnose();
    assert_eq!(codes(&diagnosis), ["one_replica"]);
    assert_eq!(
        diagnosis.not_checked,
        ["clusterroles", "networkpolicies"]
            .map(|it| format!("you have no permission to list {it}"))
    );
    let ignored = ["missing_rights", "policy_blocks_dns", "policy_blocks_tcp"];
    assert_eq!(audit(&objects, &ignored).diagnose().not_checked, [""; 0]);
}

#[test]
fn replicas_are_kept_as_one_and_their_environment_not_at_all() {
    let mut objects = sound();
    for number in 0..50 {
        let owner = json!([{"kind": "ReplicaSet", "name": "web-5f"}]);
        let metadata = json!({"name": format!("web-5f-{number}"), "namespace": "shop", "labels": {"pod-template-hash": "5f"}, "ownerReferences": owner});
        objects.add("pods", json!({"metadata": metadata, "spec": {"hostNetwork": true}, "status": {"podIPs": [{"ip": format!("10.9.0.{number}")}]}}));
    }
    let gathered = audit(&objects, &[]);
    let kept = serde_json::to_string(&gathered).unwrap();
    assert!(kept.contains(r#""count":50"#) && !kept.contains("hunter2"));
    assert!(
        matches!(&gathered.diagnose().risks[..], [risk] if risk.fix.contains("patch deployment web -p"))
    );
}

/// Each differs from [`GOOD`] as that platform's published default does. GKE's kube-dns has no Corefile.
#[test]
fn no_platforms_default_has_a_high_risk() {
    let no_lameduck = GOOD.replace(" {\n    lameduck 5s\n  }", "");
    let imports = |text: &str, more: &str, folder: &str| {
        text.replace("reload\n}", &format!("reload\n loadbalance\n import {folder}/*.override\n {more}\n}}\nimport {folder}/*.server"))
    };
    let templates = "template ANY ANY internal.cloudapp.net {\n match \"^(?:[^.]+\\.){4,}internal\\.cloudapp\\.net\\.$\"\n rcode NXDOMAIN\n fallthrough\n}\n\
        template ANY ANY reddog.microsoft.com {\n rcode NXDOMAIN\n}";
    let kubeadm = GOOD.replace("resolv.conf", "resolv.conf {\n max_concurrent 1000\n}").replace(
        "cache 30",
        "cache 30 {\n disable success cluster.local\n disable denial cluster.local\n}",
    );
    let openshift = GOOD
        .replace(".:53", ".:5353")
        .replace("loop", "bufsize 1232\n log . {\n class error\n}")
        .replace("resolv.conf", "resolv.conf {\n policy sequential\n}")
        .replace("cache 30", "cache 900 {\n denial 9984 30\n}");
    for (platform, corefile, limits, expected) in [
        ("kubeadm", kubeadm, json!({"memory": "170Mi"}), &[][..]),
        (
            "EKS",
            GOOD.replace("loop", "loop\n prometheus :9153\n loadbalance"),
            json!({"memory": "170Mi"}),
            &[],
        ),
        ("AKS", imports(GOOD, templates, "custom"), json!({"memory": "500Mi", "cpu": "3"}), &[]),
        (
            "k3s",
            imports(
                &no_lameduck,
                "hosts /etc/coredns/NodeHosts {\n ttl 60\n reload 15s\n fallthrough\n}",
                "/etc/coredns/custom",
            ),
            json!({"memory": "170Mi"}),
            &["no_lameduck"],
        ),
        (
            "RKE2",
            GOOD.replace("cluster.local", "cluster.local cluster.local")
                .replace("errors", "errors\n prometheus 0.0.0.0:9153"),
            json!({"memory": "128Mi", "cpu": "100m"}),
            &[],
        ),
        ("OpenShift", openshift + "hostname.bind:5353 {\n chaos\n}\n", json!({}), &["no_loop"]),
        ("GKE", String::new(), json!({"memory": "210Mi"}), &[]),
    ] {
        let mut objects = sound();
        objects.set_corefile(&corefile);
        each_dns_pod(&mut objects, |pod| {
            pod["spec"]["containers"][0]["resources"]["limits"] = limits.clone()
        });
        if platform == "GKE" {
            all(&mut objects, "configmaps").clear();
            add_map(&mut objects, "kube-dns", json!({}));
            each_dns_pod(&mut objects, |pod| {
                pod["spec"]["volumes"][0]["configMap"]["name"] = json!("kube-dns")
            });
        }
        let diagnosis = audit(&objects, &[]).diagnose();
        assert_eq!(codes(&diagnosis), expected, "{platform}");
        assert!(diagnosis.risks.iter().all(|it| it.level < Level::High));
    }
}
