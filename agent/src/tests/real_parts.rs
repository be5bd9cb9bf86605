//! Diagnoses evidence that was saved on the test cluster beside the real Cilium, kube-router, node-local-dns and
//! CoreDNS 1.13. `docs/limits.md` has their versions.

use whydns_core::health::Health;
use whydns_diagnose::{model::Diagnosis, redact::redact};

use super::{faults::unpacked, saving::outline};

fn diagnosis(name: &str) -> Diagnosis {
    let path = format!("{}/src/tests/real_parts/{name}.json.gz", env!("CARGO_MANIFEST_DIR"));
    let saved = unpacked(path.as_ref());
    let diagnosis = saved.diagnose();
    assert_eq!(outline(&redact(&saved, 27).unwrap().diagnose()), outline(&diagnosis), "{name}");
    diagnosis
}

#[test]
fn healthy_traffic_and_rollouts_raise_nothing() {
    for name in [
        "cilium-rollouts",
        "cilium-proxy",
        "cilium-stopped-harmless",
        "kube-router-rollouts",
        "cache-healthy",
        "cache-rollouts",
    ] {
        let Diagnosis { healthy, findings, .. } = diagnosis(name);
        assert!(healthy == Health::Healthy && !findings.iter().any(|it| it.is_fault()), "{name}");
    }
}

#[test]
fn each_fault_has_its_cause() {
    for (name, cause, words) in [
        ("cilium-policy", "network_policy", "CiliumNetworkPolicy shop/only-db"),
        ("cilium-ipblock", "network_policy", "NetworkPolicy shop/anywhere"),
        ("cilium-ingress", "network_policy", "CiliumClusterwideNetworkPolicy closed"),
        ("cilium-proxy-denial", "dns_proxy_policy", "CiliumNetworkPolicy shop/names"),
        ("cilium-tunnel", "broken_tunnel", "UDP 8472"),
        ("cilium-stopped", "node_daemon", "kube-system/cilium-"),
        ("cilium-stopped-proxy", "node_daemon", "DNS proxy of Cilium's agent"),
        ("coredns-rights", "resolver_api_access", "is refused by the API server"),
        ("coredns-no-api", "resolver_api_access", "cannot reach the API server:"),
        ("kube-router-policy", "network_policy", "shop/no-egress"),
        ("kube-router-ingress", "network_policy", "kube-system/closed"),
        ("cache-blocked", "cache_upstream", "TCP"),
        ("cache-stopped", "node_daemon", "kube-system/node-local-dns-"),
    ] {
        let finding = diagnosis(name).findings.remove(0);
        let text = format!("{}. {}", finding.message, finding.next_step);
        assert_eq!(finding.root_cause.as_deref(), Some(cause), "{name}: {text}");
        assert!(text.contains(words), "{name}: {text}");
    }
}
