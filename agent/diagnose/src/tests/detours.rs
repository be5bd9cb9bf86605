//! Tests that an unusual route or translation is named, and that a usual one is not.

use std::{net::IpAddr, sync::Arc};

use whydns_core::{
    facts::{
        Facts, PodId,
        routing::{RouteKind, RouteTaken, RoutedPod, RoutingTables, far_away},
    },
    testing::scenario::prelude::*,
};

use super::check;

/// Tables with a default route by eth0, and one other route for everything that is near.
#[derive(Debug)]
struct Tables(RouteTaken);

impl RoutingTables for Tables {
    fn look_up(&self, _: Option<RoutedPod<'_>>, to: IpAddr) -> Option<RouteTaken> {
        let default = || RouteTaken {
            kind: RouteKind::Onward,
            text: "default dev eth0".into(),
            device: Some("eth0".into()),
            ..RouteTaken::default()
        };
        Some(if to == far_away(to) { default() } else { self.0.clone() })
    }
}

fn route(facts: &mut Facts, kind: RouteKind, device: &str, rule: Option<&str>) {
    let text = format!("10.0.0.0/16 dev {device}");
    let taken = RouteTaken {
        kind,
        text,
        device: Some(device.into()),
        rule: rule.map(Into::into),
        ..RouteTaken::default()
    };
    facts.node.routing = Some(Arc::new(Tables(taken)));
    facts.uplinks.insert(UplinkId(3), Uplink { name: "eth1".into(), ..Uplink::default() });
}

const NO_NEIGHBOUR: Step =
    Ask(Queries { fate: QueryDropped(kernel_drop(DropCause::Neighbour, &"NEIGH_FAILED")), ..ONE });
const LOST: Queries = Queries { fate: Lost, count: 3, ..ONE };
const STRANGER: &str = "10.0.9.9:53";

const fn blocked(name: &'static str, steps: &'static [Step]) -> Scenario {
    Scenario {
        name,
        steps,
        verdicts: &[("lost_in_network/no_reply", 3)],
        findings: &["+path_blocked"],
    }
}

const fn dropped(name: &'static str, steps: &'static [Step]) -> Scenario {
    Scenario {
        name,
        steps,
        verdicts: &[("dropped_on_node/neighbour", 1)],
        findings: &["+dropped_on_node/neighbour"],
    }
}

const DETOURS: &[Scenario] = &[
    dropped(
        "a bridge whose range overlaps the backend's is named",
        &[Given(|facts, _| route(facts, RouteKind::Onward, "docker0", None)), NO_NEIGHBOUR],
    ),
    blocked(
        "a rule that chooses another uplink is named beside the guess",
        &[
            Given(|facts, _| route(facts, RouteKind::Onward, "eth1", Some("9: from all lookup 2"))),
            Ask(Queries { uplink: 3, ..LOST }),
        ],
    ),
    blocked(
        "a resolver that asks what the node no longer does has an old file",
        &[
            Given(resolver_listens),
            Given(|facts, _| {
                let resolver = facts.pods.entry(PodId(RESOLVER_POD)).or_default();
                resolver.inside.get_or_insert_default().add_resolv_conf("nameserver 10.0.9.9");
            }),
            Ask(Queries { pod: RESOLVER_POD, nameserver: STRANGER, backend: STRANGER, ..LOST }),
        ],
    ),
    blocked(
        "NAT to a server that is no endpoint replaces the guess",
        &[Given(kubernetes), Ask(Queries { backend: STRANGER, ..LOST })],
    ),
];

#[test]
fn ciliums_route_to_another_nodes_pods_is_its_tunnel() {
    const BLOCKED: Scenario = blocked(
        "a blocked tunnel under Cilium",
        &[
            Given(kubernetes),
            Given(|facts, _| {
                route(facts, RouteKind::Onward, "cilium_host", None);
                let outer = Some("UDP 8472 (vxlan)".into());
                facts.uplinks.insert(
                    UplinkId(3),
                    Uplink { name: "cilium_vxlan".into(), outer, ..Uplink::default() },
                );
            }),
            Ask(Queries { uplink: 3, ..LOST }),
        ],
    );
    let words = check(&[BLOCKED]);
    assert!(words.contains("UDP 8472") && !words.contains("cilium_host"), "{words}");
}

const USUAL_WAYS: &[Scenario] = &[
    dropped(
        "a route by the usual uplink",
        &[Given(|facts, _| route(facts, RouteKind::Onward, "eth0", None)), NO_NEIGHBOUR],
    ),
    dropped(
        "a route to the pods' own bridge",
        &[Given(|facts, _| route(facts, RouteKind::SameBridge, "cni0", None)), NO_NEIGHBOUR],
    ),
    blocked(
        "a route that the queries were seen not to take",
        &[Given(|facts, _| route(facts, RouteKind::Onward, "eth1", None)), Ask(LOST)],
    ),
    blocked("NAT while the endpoints are unknown", &[Ask(Queries { backend: STRANGER, ..LOST })]),
];

#[test]
fn a_detour_is_named_and_a_usual_way_is_not() {
    insta::assert_snapshot!("detours", check(DETOURS));
    let words = check(USUAL_WAYS);
    assert!(!words.contains("the route `") && !words.contains("NAT on"), "{words}");
}
