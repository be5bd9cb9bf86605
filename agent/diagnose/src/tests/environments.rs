//! Tests of clusters whose DNS is not simply a Service with pods behind it.

use whydns_core::{
    facts::{Facts, cloud::Cloud},
    testing::scenario::prelude::*,
    time::Time,
};

use super::check;

/// Google's resolver. These tests run on the virtual clock, so nothing is sent to it.
const CLOUD_DNS: &str = "169.254.169.254:53";
const NO_ENDPOINTS: Step = Given(|facts, now| endpoints(facts, now, &[]));
const TO_THE_CACHE: Queries = Queries { fate: Vanishes, count: 6, ..direct(CACHE) };
const OF_THE_CACHE: Queries = Queries { is_the_nodes: true, nameserver: ALIAS, ..ONE };

fn google(facts: &mut Facts, now: Time) {
    kubernetes(facts, now);
    facts.node.environment.cloud = Some(Cloud::Google);
    facts.node.nameservers = vec![endpoint(CLOUD_DNS).ip];
}

fn auto_mode(facts: &mut Facts, now: Time) {
    kubernetes(facts, now);
    facts.cluster.set_service(now, None);
    facts.node.addresses.insert(endpoint(SERVICE).ip);
    kubelet_gives(facts, SERVICE);
}

const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "with Cloud DNS, Google's resolver is right and kube-dns may be scaled to zero",
        steps: &[
            Given(google),
            NO_ENDPOINTS,
            Wait(9000),
            Given(|facts, _| kubelet_gives(facts, CLOUD_DNS)),
            Ask(direct(CLOUD_DNS)),
            Wait(9000),
        ],
        verdicts: &[("ok", 1)],
        findings: &[],
    },
    Scenario {
        name: "a pod that has the node's whole file is wrong on Google Cloud too",
        steps: &[
            Given(google),
            Given(|facts, _| {
                whole_resolv_conf(facts, "nameserver 169.254.169.254\nsearch c.shop.internal");
                facts.learn_own_dns();
            }),
            Ask(direct(CLOUD_DNS)),
        ],
        verdicts: &[("wrong_nameserver/node_resolver_fallback", 1)],
        findings: &["+wrong_nameserver/node_resolver_fallback"],
    },
    Scenario {
        name: "loss to Cloud DNS is found, with no advice about another cloud",
        steps: &[
            Given(google),
            Given(|facts, _| kubelet_gives(facts, CLOUD_DNS)),
            Ask(Queries { fate: Lost, count: 6, ..direct(CLOUD_DNS) }),
        ],
        verdicts: &[("lost_in_network/no_reply", 6)],
        findings: &["+lost_in_network/no_reply"],
    },
    Scenario {
        name: "a GKE cluster whose pods are given kube-dns needs its endpoints",
        steps: &[Given(google), Given(|facts, _| kubelet_gives(facts, SERVICE)), NO_ENDPOINTS],
        verdicts: &[],
        findings: &["+resolver_unavailable/no_endpoints"],
    },
    Scenario {
        name: "a block on Google Cloud points to its firewall rules",
        steps: &[Given(google), Ask(Queries { fate: Lost, count: 3, ..ONE })],
        verdicts: &[("lost_in_network/no_reply", 3)],
        findings: &["+path_blocked"],
    },
    Scenario {
        name: "without a Service, the resolver on the node is what other pods' nameservers are judged by",
        steps: &[
            Given(auto_mode),
            Ask(Queries { fate: AnsweredByProxy(0), ..direct(SERVICE) }),
            Ask(Queries { pod: 2, ..direct(VPC_RESOLVER) }),
        ],
        verdicts: &[("ok", 1), ("wrong_nameserver/node_resolver_fallback", 1)],
        findings: &["+wrong_nameserver/node_resolver_fallback"],
    },
    Scenario {
        name: "a Service without endpoints is no fault where the node itself answers at its address",
        steps: &[Given(auto_mode), NO_ENDPOINTS, Wait(9000)],
        verdicts: &[],
        findings: &[],
    },
    Scenario {
        name: "a cache that is cut off from cluster DNS explains its own silence",
        steps: &[
            Given(kubernetes),
            Given(node_local_cache),
            Ask(Queries { fate: HandshakeLost, count: 3, ..OF_THE_CACHE }),
            Ask(TO_THE_CACHE),
        ],
        verdicts: &[("lost_in_network/no_reply", 3), ("resolver_unavailable/silent", 6)],
        findings: &["+path_blocked", "+resolver_unavailable/silent <"],
    },
    Scenario {
        name: "the node's trouble with its own resolver does not explain a cache that fails the cluster's names",
        steps: &[
            Given(kubernetes),
            Given(node_local_cache),
            Ask(Queries { is_the_nodes: true, fate: Lost, count: 6, ..direct(VPC_RESOLVER) }),
            Ask(TO_THE_CACHE),
        ],
        verdicts: &[("lost_in_network/no_reply", 6), ("resolver_unavailable/silent", 6)],
        findings: &["+path_blocked", "+resolver_unavailable/silent"],
    },
    Scenario {
        name: "a send that Cilium refuses for lack of a backend is the Service's fault",
        steps: &[
            Given(kubernetes),
            Given(cilium),
            Given(|facts, _| kubelet_gives(facts, SERVICE)),
            NO_ENDPOINTS,
            Ask(Queries { fate: SEND_REFUSED, ..ONE }),
        ],
        verdicts: &[("resolver_unavailable/no_endpoints", 1)],
        findings: &["+resolver_unavailable/no_endpoints"],
    },
];

#[test]
fn each_environment_is_left_alone_when_healthy_and_advised_in_its_own_terms() {
    let words = check(SCENARIOS);
    insta::assert_snapshot!("environments", words);
    assert!(!words.contains("EC2"), "{words}");
}
