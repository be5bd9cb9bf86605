//! Each engine's reading of each kind of policy. Every policy is also judged after redaction.

use serde_json::{Value, from_value, json};
use whydns_core::facts::environment::Cni;

use super::{
    calico::CalicoPolicy,
    cilium::CiliumPolicy,
    cluster_wide::{ADMIN, BASELINE, CLUSTER, ClusterPolicy, OF_EKS},
    evaluate::{Judgement, Nameserver, Policies, judge_parties},
    flow::{NAME_LABEL, Party, Policy},
    kubernetes::NetworkPolicy,
};
use crate::{
    model::kubernetes::{ApiObject, Labels, Pod, Trim},
    redact::redact,
};

const SERVICE: &str = "172.20.0.10";
const BOTH: &str = "UDP TCP";
/// What is expected where the answer depends on something unknown.
const EITHER: &str = "?";

/// A policy as the evidence has it, and the function that reads it.
#[derive(Clone)]
struct Stored(Value, fn(Value) -> std::rc::Rc<dyn Policy>);

fn stored<T: ApiObject + Policy + 'static>(namespace: &str, name: &str, spec: Value) -> Stored {
    let object = json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec});
    Stored(Trim::to::<T>().0(&object.to_string()).unwrap(), |object| {
        std::rc::Rc::new(from_value::<T>(object).unwrap())
    })
}

fn egress(rules: Value) -> Stored {
    stored::<NetworkPolicy>(
        "shop",
        "out",
        json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules}),
    )
}

fn to_block(cidr: &str) -> Stored {
    egress(json!([{"to": [{"ipBlock": {"cidr": cidr}}]}]))
}

fn to_dns_pods() -> Stored {
    egress(
        json!([{"to": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}}}]}]),
    )
}

fn judge_at(
    policies: &[Stored],
    cni: Option<Cni>,
    server: fn(std::net::IpAddr) -> Nameserver,
    is_redacted: bool,
) -> Judgement {
    // kube-dns has a port of another name before the one that it serves on.
    let ports = json!([
        {"name": "dns-local", "containerPort": 10053, "protocol": "UDP"},
        {"name": "dns", "containerPort": 53, "protocol": "UDP"},
        {"name": "dns-tcp", "containerPort": 53},
    ]);
    let mut evidence = json!({"objects": {
        "service": SERVICE,
        "policies": Vec::from_iter(policies.iter().map(|it| &it.0)),
        "pods": [
            {"metadata": {"namespace": "shop", "name": "api-1", "labels": {"app": "api"}}, "status": {"podIPs": [{"ip": "10.0.1.4"}]}},
            {
                "metadata": {"name": "coredns", "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}},
                "spec": {"containers": [{"ports": ports}]},
                "status": {"podIPs": [{"ip": "10.0.2.4"}]},
            },
            {"metadata": {"name": "coredns", "namespace": "kube-system", "name": "pending"}},
        ],
    }});
    if is_redacted {
        evidence = redact(&evidence, 27).unwrap();
    }
    let objects = &evidence["objects"];
    let pods: Vec<Pod> = from_value(objects["pods"].clone()).unwrap();
    let labels = Vec::from_iter(
        pods.iter().map(|pod| Labels::from([(NAME_LABEL.into(), pod.metadata.namespace.clone())])),
    );
    let mut parties =
        Vec::from_iter(pods.iter().zip(&labels).map(|(pod, labels)| Party::of(pod, labels)));
    let all =
        policies.iter().enumerate().map(|(at, it)| it.1(objects["policies"][at].clone())).collect();
    let nameserver = server(from_value(objects["service"].clone()).unwrap());
    judge_parties(&Policies { all, unread: None }, &parties.remove(0), parties, nameserver, cni)
}

/// The transports that are denied.
#[track_caller]
fn denied_at(
    policies: &[Stored],
    cni: Option<Cni>,
    server: fn(std::net::IpAddr) -> Nameserver,
) -> String {
    let [plain, redacted] = [false, true].map(|is_redacted| {
        let Judgement { denials, doubt, .. } = judge_at(policies, cni, server, is_redacted);
        let transports = denials.iter().flat_map(|it| &it.transports).map(|it| it.name());
        Vec::from_iter(transports.chain(doubt.map(|_| EITHER))).join(" ")
    });
    assert_eq!(plain, redacted, "once redacted");
    plain
}

fn cluster_dns(ip: std::net::IpAddr) -> Nameserver {
    Nameserver::ClusterDns(Some(ip))
}

#[track_caller]
fn denied(policies: &[Stored], cni: Cni) -> String {
    denied_at(policies, Some(cni), cluster_dns)
}

#[test]
fn each_kind_of_peer_and_port_means_what_it_does_to_kubernetes() {
    let system = json!({"matchLabels": {NAME_LABEL: "kube-system"}});
    let dns =
        json!({"matchExpressions": [{"key": "k8s-app", "operator": "In", "values": ["kube-dns"]}]});
    let block = |cidr, except| json!([{"to": [{"ipBlock": {"cidr": cidr, "except": except}}]}]);
    for (rules, expected) in [
        (json!([]), BOTH),
        (json!([{}]), ""),
        (json!([{"to": [], "ports": []}]), ""),
        (json!([{"to": [{"namespaceSelector": {}}]}]), ""),
        (json!([{"to": [{"namespaceSelector": system, "podSelector": dns}]}]), ""),
        // A pod selector by itself looks only in the policy's own namespace.
        (json!([{"to": [{"podSelector": dns}]}]), BOTH),
        (json!([{"to": [{"namespaceSelector": {"matchLabels": {"name": "kube-system"}}}]}]), BOTH),
        // A port is TCP unless it says otherwise.
        (json!([{"ports": [{"port": 53}]}]), "UDP"),
        (json!([{"ports": [{"port": 53, "protocol": "UDP"}]}]), "TCP"),
        (json!([{"ports": [{"port": "dns", "protocol": "UDP"}]}]), "TCP"),
        (json!([{"ports": [{"port": 1, "endPort": 99}, {"protocol": "UDP"}]}]), ""),
        (json!([{"ports": [{"port": 443}]}, {"to": [{"podSelector": {}}]}]), BOTH),
        (block("0.0.0.0/0", json!([])), ""),
        (block("0.0.0.0/0", json!(["10.0.0.0/8"])), BOTH),
    ] {
        assert_eq!(denied(&[egress(rules.clone())], Cni::KubeRouter), expected, "{rules}");
    }
}

#[test]
fn a_range_means_something_else_to_each_engine() {
    for (policy, expected) in [
        (to_block("172.20.0.10/32"), ["", BOTH, BOTH, EITHER]),
        (to_block("10.0.0.0/16"), [BOTH, "", BOTH, EITHER]),
        (to_block("0.0.0.0/0"), ["", "", BOTH, ""]),
        (to_dns_pods(), ["", "", "", ""]),
    ] {
        let engines = [Some(Cni::AwsVpc), Some(Cni::Calico), Some(Cni::Cilium), None];
        assert_eq!(
            engines.map(|cni| denied_at(std::slice::from_ref(&policy), cni, cluster_dns)),
            expected
        );
    }
}

#[test]
fn a_resolver_on_the_node_is_reached_by_its_address_and_by_no_selector() {
    for (policy, expected) in
        [(egress(json!([])), BOTH), (to_dns_pods(), BOTH), (to_block("172.20.0.10/32"), "")]
    {
        for cni in [Some(Cni::AwsVpc), Some(Cni::Calico), None] {
            assert_eq!(
                denied_at(std::slice::from_ref(&policy), cni, Nameserver::OnTheNode),
                expected
            );
        }
    }
}

#[test]
fn ciliums_own_kinds_allow_and_deny() {
    let own = |mut spec: Value| {
        spec["endpointSelector"] = json!({"matchLabels": {"app": "api"}});
        stored::<CiliumPolicy<false>>("shop", "own", spec)
    };
    let dns = json!({"matchLabels": {"k8s:io.kubernetes.pod.namespace": "kube-system", "k8s:k8s-app": "kube-dns"}});
    let port = |protocol| json!([{"ports": [{"port": "53", "protocol": protocol}], "rules": {"dns": [{"matchPattern": "*"}]}}]);
    for (spec, expected) in [
        (json!({"egress": [{}]}), BOTH),
        (json!({"ingress": [{}]}), ""),
        (json!({"egress": [{}], "enableDefaultDeny": {"egress": false}}), ""),
        (json!({"egress": [{"toEndpoints": [dns], "toPorts": port("ANY")}]}), ""),
        (json!({"egress": [{"toPorts": port("UDP")}]}), "TCP"),
        (json!({"egress": [{"toEndpoints": [{"matchLabels": {"k8s-app": "kube-dns"}}]}]}), BOTH),
        (
            json!({"egress": [{"toFQDNs": [{"matchName": "example.com"}]}, {"toEntities": ["world"]}, {"toCIDR": ["0.0.0.0/0"]}]}),
            BOTH,
        ),
        (json!({"egress": [{"toEntities": ["cluster"]}]}), ""),
        (
            json!({"egress": [{"toServices": [{"k8sService": {"serviceName": "kube-dns"}}]}]}),
            EITHER,
        ),
        (
            json!({"egress": [{"toEntities": ["all"]}], "egressDeny": [{"toPorts": port("UDP")}]}),
            "UDP",
        ),
    ] {
        assert_eq!(denied(&[own(spec.clone())], Cni::Cilium), expected, "{spec}");
    }
    let everywhere = |rules| {
        stored::<CiliumPolicy<true>>("", "all", json!({"endpointSelector": {}, "egress": rules}))
    };
    assert_eq!(denied(&[everywhere(json!([{}]))], Cni::Cilium), BOTH);
    assert_eq!(
        denied(&[everywhere(json!([{"toEndpoints": [dns]}])), egress(json!([]))], Cni::Cilium),
        ""
    );
}

#[test]
fn calicos_own_kinds_go_by_their_order() {
    let global = |order: u32, selector: &str, rules: Value| {
        stored::<CalicoPolicy<true>>(
            "",
            "all",
            json!({"order": order, "selector": selector, "types": ["Egress"], "egress": rules}),
        )
    };
    let deny = || json!([{"action": "Log"}, {"action": "Deny"}]);
    assert_eq!(denied(&[global(10, "all()", deny()), to_dns_pods()], Cni::Calico), BOTH);
    assert_eq!(denied(&[global(2000, "all()", deny()), to_dns_pods()], Cni::Calico), "");
    for (selector, expected) in [
        ("app == 'api' && projectcalico.org/namespace not in {'kube-system', \"bank\"}", BOTH),
        ("!(has(app) || tier != 'web')", ""),
        ("app in {'db'} || !has(legacy)", BOTH),
        ("app starts with 'a'", EITHER),
        (&"(".repeat(100_000), EITHER),
    ] {
        assert_eq!(
            denied(&[global(10, selector, deny())], Cni::Calico),
            expected,
            "{selector:.60}"
        );
    }
    let to_dns = json!([{"action": "Allow", "protocol": "UDP", "destination": {"selector": "k8s-app == 'kube-dns'", "ports": ["50:60"]}}]);
    assert_eq!(denied(&[global(10, "", to_dns.clone())], Cni::Calico), "TCP");
    let at_home = stored::<CalicoPolicy<false>>("shop", "own", json!({"egress": to_dns}));
    assert_eq!(denied(&[at_home], Cni::Calico), BOTH);
    let tiered =
        stored::<CalicoPolicy<true>>("", "all", json!({"tier": "security", "egress": deny()}));
    assert_eq!(denied(&[tiered], Cni::Calico), EITHER);
}

#[test]
fn cluster_wide_kinds_come_before_and_after_the_namespaces_own() {
    let spec = |action: &str, tier: &str, ports: (&str, Value)| json!({"tier": tier, "priority": 1, "subject": {"namespaces": {}}, "egress": [{"action": action, "to": [{"namespaces": {}}], ports.0: [ports.1]}]});
    let udp = || ("ports", json!({"portNumber": {"protocol": "UDP", "port": 53}}));
    let admin = |action| stored::<ClusterPolicy<ADMIN>>("", "first", spec(action, "Admin", udp()));
    let baseline = stored::<ClusterPolicy<BASELINE>>("", "default", spec("Deny", "Admin", udp()));
    let range =
        ("protocols", json!({"tcp": {"destinationPort": {"range": {"start": 1, "end": 99}}}}));
    for (policies, expected) in [
        (vec![admin("Deny"), to_dns_pods()], "UDP"),
        (vec![admin("Allow"), egress(json!([]))], "TCP"),
        (vec![admin("Pass"), egress(json!([]))], BOTH),
        (vec![baseline.clone()], "UDP"),
        (vec![baseline, to_dns_pods()], ""),
        (
            vec![stored::<ClusterPolicy<CLUSTER>>("", "last", spec("Deny", "Baseline", range))],
            "TCP",
        ),
        (
            vec![
                stored::<ClusterPolicy<OF_EKS>>("", "first", spec("Accept", "Admin", udp())),
                egress(json!([])),
            ],
            "TCP",
        ),
    ] {
        assert_eq!(denied(&policies, Cni::Ovn), expected);
    }
}

#[test]
fn only_the_policies_that_select_the_pod_for_that_side_are_named() {
    let policy = |namespace, name, selector: Value, side: &str| {
        stored::<NetworkPolicy>(
            namespace,
            name,
            json!({"podSelector": selector, "policyTypes": [side]}),
        )
    };
    let mut policies = vec![
        policy("shop", "others", json!({"matchLabels": {"app": "db"}}), "Egress"),
        policy("shop", "in", json!({}), "Ingress"),
        policy("kube-system", "theirs", json!({}), "Egress"),
    ];
    assert_eq!(denied(&policies, Cni::Calico), "");
    policies.extend([egress(json!([])), policy("kube-system", "closed", json!({}), "Ingress")]);
    let of_cilium = |section: &str| {
        stored::<CiliumPolicy<true>>(
            "",
            "all",
            json!({"endpointSelector": {}, section: [{"toEntities": ["world", "host"]}, {"toPorts": [{"ports": [{"port": "53", "protocol": "TCP"}]}]}]}),
        )
    };
    let denials = [policies, vec![of_cilium("egress")], vec![of_cilium("egressDeny")]]
        .map(|it| judge_at(&it, Some(Cni::Cilium), cluster_dns, false).denials);
    insta::assert_snapshot!("denials", serde_json::to_string_pretty(&denials).unwrap());
}
