//! Every command weighs the same evidence in the same way.

use std::collections::BTreeSet;

use serde_json::json;
use whydns_core::{
    health::Health,
    testing::{rig::client, scenario::prelude::*},
};
use whydns_diagnose::{
    diagnose,
    model::{
        Diagnosis, Evidence, Finding, Grade, HostnameLookup, Question, Stage, Topic,
        aws::{CloudPath, Crossing},
    },
};

use super::{
    fleet::{Reception, THREE_LOST, VirtualFleet, the_lookup, the_pod},
    objects::{COREFILE, crashing},
    text,
};
use crate::render::{answer::Layout, paint::Paint};

const DROPPED: &[Step] = &[Ask(Queries { fate: QueryDropped(NETFILTER), count: 3, ..ONE })];
const SERVFAIL: &[Step] = &[Ask(Queries { fate: Answered(2), count: 9, ..ONE })];
const FAILING: Queries = Queries { fate: Answered(2), count: 3, ..ONE };
const NO_FORWARDING: Step = Given(|facts, _| sysctl(facts, "net.ipv4.ip_forward", 0));
const WRONG_NAMESERVER: Step = Given(|facts, _| resolv_conf(facts, "10.100.0.10:53"));
const FULL_CONNTRACK: Step = Given(|facts, _| {
    sysctl(facts, "net.netfilter.nf_conntrack_count", 100);
    sysctl(facts, "net.netfilter.nf_conntrack_max", 100);
});
const NO_ENDPOINTS: Step = Given(|facts, now| endpoints(facts, now, &[]));

pub fn topics() -> [(Layout, Topic); 6] {
    [
        (Layout::Status, Topic::Cluster),
        (Layout::Paths, Topic::Report),
        (Layout::Explain, Topic::Pod(the_pod())),
        (Layout::Resolve, the_lookup()),
        (
            Layout::Probe,
            Topic::Probe {
                gate: None,
                nodes: vec!["node-a".into()],
                names: Vec::new(),
                tests_upstreams: false,
            },
        ),
        (Layout::Check, Topic::Node("node-a".into())),
    ]
}

/// A cluster with some trouble on `node-a`, and with settings that may or may not explain it.
pub fn random_cluster(seed: u64) -> VirtualFleet {
    const TRAFFIC: [&[Step]; 11] = [
        &[
            Ask(Queries { name: "a.example", ..FAILING }),
            Ask(Queries { name: "b.example", ..FAILING }),
            Ask(Queries { name: "c.example", ..FAILING }),
        ],
        &[Ask(ONE)],
        THREE_LOST,
        THREE_LOST,
        DROPPED,
        SERVFAIL,
        &[THREE_LOST[0], Ask(Queries { backend: OTHER_BACKEND, fate: Lost, count: 3, ..ONE })],
        &[Ask(Queries { backend: LOCAL_BACKEND, fate: Lost, count: 6, ..ONE })],
        &[Ask(Queries { fate: Lost, count: 3, ..direct("10.100.0.10:53") })],
        &[Ask(Queries { delay: 4000, count: 3, ..ONE })],
        &[
            Given(|facts, _| search_list(facts, "corp.example")),
            Ask(Queries { name: "ledger.shop.svc.cluster.local", fate: NXDOMAIN, count: 3, ..ONE }),
        ],
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut fleet = VirtualFleet::default();
    let mut steps = Vec::new();
    match random.u8(..12) {
        0 => steps.push(NO_FORWARDING),
        1 => steps.push(WRONG_NAMESERVER),
        2 => steps.push(FULL_CONNTRACK),
        3 | 4 => {
            steps.push(NO_ENDPOINTS);
            fleet.objects.set_dns_pods(&[crashing(), crashing()]);
        }
        _ => {}
    }
    steps.extend(random.choice(TRAFFIC).unwrap());
    match random.u8(..6) {
        0 => fleet.objects.set_corefile(&COREFILE.replace("}\n", "")),
        1 => fleet.objects.set_corefile(&COREFILE.replace("/etc/resolv.conf", "172.20.0.10")),
        _ => {}
    }
    match random.u8(..4) {
        0 => fleet.objects.deny_egress(),
        1 => fleet.objects.deny_ingress(),
        _ => {}
    }
    if random.u8(..4) == 0 {
        fleet.objects.log = "[ERROR] plugin/kubernetes: failed to list *v1.Service: dial tcp 172.20.0.1:443: i/o timeout".into();
    }
    if random.u8(..6) == 0 {
        fleet.objects.forbidden.extend(random.choice([
            "networkpolicies",
            "configmaps",
            "endpointslices",
        ]));
    }
    let fleet = fleet.node("node-a", &steps).node("node-c", &[Ask(ONE)]);
    let fleet = match random.u8(..5) {
        0 => fleet.silent("node-b"),
        1 => fleet.node("node-b", &[]),
        _ => fleet.backend(
            random.choice([Reception::Answers, Reception::Drops, Reception::Ignores]).unwrap(),
        ),
    };
    fleet.group("frontline", &["node-a"])
}

/// All that any command reads of `fleet`.
async fn all_evidence(fleet: &VirtualFleet) -> Evidence {
    let mut all = Evidence::default();
    for (_, topic) in topics() {
        let more = fleet.gather(Question::new(topic, fleet.request())).await.evidence;
        all.nodes = more.nodes;
        all.reports.0.extend(more.reports.0);
        all.audits.0.extend(more.audits.0);
        all.arrivals.0.extend(more.arrivals.0);
        all.objects.0.extend(more.objects.0);
        all.corefiles.0.extend(more.corefiles.0);
        all.logs.0.extend(more.logs.0);
        all.service_names.0.extend(more.service_names.0);
        all.dns_service = all.dns_service.or(more.dns_service);
        // The lookup comes first, and its report has all that the probe's has.
        for (node, experiment) in more.experiments.0 {
            all.experiments.0.entry(node).or_insert(experiment);
        }
    }
    all
}

fn open_causes(diagnosis: &Diagnosis) -> impl Iterator<Item = &Finding> {
    diagnosis.findings.iter().filter(|it| it.is_open_fault() && it.caused_by.is_none())
}

/// `answers` begins with that of `status`.
fn assert_agree(answers: &[(Layout, Diagnosis)], context: &str) {
    let status = &answers[0].1;
    let conclusion =
        |it: &Finding| (it.title(), it.root_cause.clone(), it.stage.clone(), it.next_step.clone());
    let of_status: BTreeSet<_> = open_causes(status).map(conclusion).collect();
    for (layout, diagnosis) in answers {
        let both = format!(
            "{context}\n{}\n{layout:?}: {}",
            text(Layout::Status, status),
            text(*layout, diagnosis)
        );
        for finding in open_causes(diagnosis) {
            assert!(
                of_status.contains(&conclusion(finding)),
                "another cause than status has: {both}"
            );
            let is_ruled_out =
                |cause: &String| finding.ruled_out.iter().any(|it| it.cause == *cause);
            assert!(
                !finding
                    .root_cause
                    .iter()
                    .chain(finding.candidates.iter().map(|it| &it.cause))
                    .any(is_ruled_out),
                "{both}"
            );
            assert_eq!(finding.root_cause.is_some(), finding.candidates.is_empty(), "{both}");
        }
        let has_a_fault = open_causes(diagnosis).next().is_some();
        assert!(
            has_a_fault || diagnosis.checks.iter().all(|it| it.status != Grade::Fault),
            "{both}"
        );
        if matches!(layout, Layout::Paths | Layout::Explain | Layout::Check) {
            assert_eq!(diagnosis.healthy == Health::Failing, has_a_fault, "{both}");
            let hit_the_pod = open_causes(status).any(|it| {
                it.affected.iter().any(|client| the_pod().is(client))
                    && it.nodes().contains(&"node-a".into())
            });
            assert!(has_a_fault || !hit_the_pod, "a fault is missing: {both}");
        }
    }
}

#[tokio::test]
async fn every_command_names_the_same_cause() {
    let mut causes = BTreeSet::new();
    for seed in 0..200 {
        let fleet = random_cluster(seed);
        let evidence = all_evidence(&fleet).await;
        let answers = topics().map(|(layout, topic)| {
            (layout, diagnose(&evidence, &Question::new(topic, fleet.request())))
        });
        assert_agree(&answers, &format!("seed {seed}, with the same evidence"));
        causes.extend(open_causes(&answers[0].1).filter_map(|it| it.root_cause.clone()));

        let mut answers = Vec::new();
        for (layout, topic) in topics() {
            answers.push((layout, fleet.ask(topic).await));
        }
        assert_agree(&answers, &format!("seed {seed}, with what each reads for itself"));
    }
    assert!(causes.len() >= 8, "only {causes:?} came up");
}

#[tokio::test]
async fn a_policy_that_the_queries_got_past_is_not_blamed() {
    let mut fleet = VirtualFleet::default().node("node-a", THREE_LOST).backend(Reception::Ignores);
    fleet.objects.deny_egress();
    let explanation = fleet.explain().await;
    let finding = &explanation.findings[0];
    assert_eq!(finding.title(), "resolver_unavailable/silent");
    assert!(finding.ruled_out.iter().any(|it| it.cause == "network_policy"));
    assert!(
        explanation.pod.as_ref().unwrap().policies.is_empty()
            && !finding.next_step.contains("lockdown")
    );
    insta::assert_snapshot!(text(Layout::Explain, &explanation));
}

#[tokio::test]
async fn status_names_the_policy_that_explain_names() {
    for (is_egress, policy) in [(true, "shop/lockdown"), (false, "kube-system/fortress")] {
        let mut fleet = VirtualFleet::default()
            .node("node-a", if is_egress { DROPPED } else { THREE_LOST })
            .backend(Reception::Drops);
        let without = fleet.status().await;
        assert!(without.findings[0].ruled_out.iter().any(|it| it.cause == "network_policy"));
        if is_egress {
            fleet.objects.deny_egress()
        } else {
            fleet.objects.deny_ingress()
        }
        for answer in [fleet.status().await, fleet.explain().await] {
            let Finding { root_cause, message, next_step, .. } = &answer.findings[0];
            assert_eq!(root_cause.as_deref(), Some("network_policy"));
            assert!(
                message.contains(policy)
                    && !message.contains("security group")
                    && !next_step.contains("nft"),
                "{message}. {next_step}"
            );
        }
    }
}

/// Explains the usual pod with AWS's rules at hand. The backend's security group lets `protocol` in.
async fn explain_with_aws(fleet: &VirtualFleet, protocol: &str) -> Diagnosis {
    let rule = |protocol| json!([{"IpProtocol": protocol, "FromPort": 0, "ToPort": 65535, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}]);
    let allow = |egress| json!({"RuleNumber": 100, "Egress": egress, "Protocol": "-1", "RuleAction": "allow", "CidrBlock": "0.0.0.0/0"});
    let end = |ip, number| {
        let group = json!({"GroupId": format!("sg-{number}"), "GroupName": "nodes", "IpPermissions": rule(protocol), "IpPermissionsEgress": rule("-1")});
        json!({"ip": ip, "interface": format!("eni-{number}"), "subnet": "subnet-1", "groups": [group], "acl": {"NetworkAclId": "acl-1", "Entries": [allow(true), allow(false)]}})
    };
    let crossing = Crossing {
        node: "node-a".into(),
        source: client(POD.0, 0).ip,
        backend_node: "node-b".into(),
        backend: endpoint(BACKEND).ip,
    };
    let rules = json!({"from": end(crossing.source, 1), "to": end(crossing.backend, 2), "prefix_lists": []});
    let mut gathered = fleet.gather(Question::new(Topic::Pod(the_pod()), fleet.request())).await;
    gathered.question.may_ask_aws = true;
    gathered
        .evidence
        .cloud_paths
        .0
        .insert(crossing, Ok(CloudPath::Rules(serde_json::from_value(rules).unwrap())));
    let diagnosis = gathered.diagnose();
    assert_eq!(
        diagnosis.findings[0].root_cause,
        gathered.redacted().unwrap().diagnose().findings[0].root_cause
    );
    diagnosis
}

#[tokio::test]
async fn the_clouds_rules_replace_the_guess_only_if_they_deny_the_path() {
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST);
    let mut texts = String::new();
    for (protocol, confidence) in [("tcp", "confirmed"), ("udp", "suspected")] {
        let explanation = explain_with_aws(&fleet, protocol).await;
        assert_eq!(explanation.findings[0].confidence.to_string(), confidence);
        texts += &(text(Layout::Explain, &explanation) + "\n");
    }
    insta::assert_snapshot!(texts);
}

#[tokio::test]
async fn the_clouds_rules_leave_a_policys_advice_alone() {
    let mut fleet = VirtualFleet::default().node("node-a", THREE_LOST).backend(Reception::Drops);
    fleet.objects.deny_ingress();
    let advice = fleet.explain().await.findings.remove(0).next_step;
    for protocol in ["tcp", "udp"] {
        let finding = explain_with_aws(&fleet, protocol).await.findings.remove(0);
        assert_eq!(
            (finding.root_cause.as_deref(), &finding.next_step),
            (Some("network_policy"), &advice)
        );
    }
}

#[tokio::test]
async fn a_corefile_that_cannot_be_parsed_is_a_cause_and_never_ok() {
    let unclosed = COREFILE.replace("}\n", "");
    let mut fleet = VirtualFleet::default().node("node-a", &[Ask(ONE)]);
    assert!(fleet.status().await.findings.is_empty());
    fleet.objects.set_corefile(&unclosed);
    let still_running = fleet.explain().await;
    assert_eq!(still_running.healthy, Health::Healthy);
    assert!(
        still_running.checks.iter().any(|it| it.name == "corefile" && it.status == Grade::Note)
    );

    fleet.objects.set_dns_pods(&[crashing(), crashing()]);
    let crashed = fleet.status().await;
    let finding = &crashed.findings[0];
    assert_eq!(
        (finding.root_cause.as_deref(), &finding.stage),
        (Some("invalid_corefile"), &Some(Stage::Resolver.into()))
    );

    // Only CoreDNS's log can tell a mistyped directive from a plugin of another build.
    fleet.objects.set_corefile(&COREFILE.replace("cache", "cahce"));
    assert_ne!(fleet.status().await.findings[0].root_cause.as_deref(), Some("invalid_corefile"));
    fleet.objects.log =
        "/etc/coredns/Corefile:5 - Error during parsing: Unknown directive 'cahce'".into();
    let mistyped = fleet.status().await;
    assert_eq!(mistyped.findings[0].root_cause.as_deref(), Some("invalid_corefile"));
    insta::assert_snapshot!(
        [
            text(Layout::Explain, &still_running),
            text(Layout::Status, &crashed),
            text(Layout::Status, &mistyped)
        ]
        .join("\n")
    );
}

#[tokio::test]
async fn resolve_never_says_that_nobody_has_an_address_which_its_table_shows() {
    const DENIED: Step = Ask(Queries { fate: NXDOMAIN, ..ONE });
    const AT_A_BACKEND: Step = Ask(Queries { pod: 2, ..direct(BACKEND) });
    let cause_after = async |steps: &[Step]| {
        VirtualFleet::default().node("node-a", steps).ask(the_lookup()).await.lookup.unwrap()
    };
    let lookup = cause_after(&[DENIED, AT_A_BACKEND]).await;
    assert!(lookup.backends[0].resolved && !lookup.resolved);
    assert_eq!(lookup.cause.as_deref(), Some("inconsistent"), "{}", lookup.message);
    assert_ne!(cause_after(&[DENIED]).await.cause.as_deref(), Some("inconsistent"));
}

#[tokio::test]
async fn resolve_says_which_server_failed_and_how() {
    let fleet = VirtualFleet::default().node(
        "node-a",
        &[Ask(Queries { count: 100, pod: 3, ..ONE }), Ask(Queries { fate: Answered(2), ..ONE })],
    );
    let answer = fleet.ask(the_lookup()).await;
    let lookup = answer.lookup.as_ref().unwrap();
    assert!(
        lookup.message.contains("SERVFAIL") && lookup.message.contains("coredns-b"),
        "{}",
        lookup.message
    );
    insta::assert_snapshot!(text(Layout::Resolve, &answer));

    let mut narrow = Vec::new();
    let paint = Paint { columns: Some(70), ..Paint::PLAIN };
    Layout::Resolve.text(&mut narrow, paint, &answer).unwrap();
    let narrow = String::from_utf8(narrow).unwrap();
    let whole = "  A db.shop.svc.cluster.local.  error SERVFAIL\n    coredns-b, 0.01ms\n";
    assert!(narrow.contains(whole), "{narrow}");
}

#[tokio::test]
async fn what_fails_check_fails_status_too() {
    for setting in [NO_FORWARDING, WRONG_NAMESERVER, FULL_CONNTRACK, Wait(0)] {
        let fleet =
            VirtualFleet::default().node("node-a", &[setting, Ask(Queries { pod: 2, ..ONE })]);
        let expected = if matches!(setting, Wait(_)) { Health::Healthy } else { Health::Failing };
        assert_eq!([fleet.check().await.healthy, fleet.status().await.healthy], [expected; 2]);
    }
    let mut fleet = VirtualFleet::default().node("node-a", &[Ask(ONE)]);
    fleet.hostname_lookup = HostnameLookup::NoAnswer;
    assert_eq!([fleet.check().await.healthy, fleet.status().await.healthy], [Health::Failing; 2]);
}

#[tokio::test]
async fn one_cause_is_one_finding_over_all_backends_transports_and_nodes() {
    const STEPS: &[Step] = &[
        THREE_LOST[0],
        Ask(Queries { fate: HandshakeLost, count: 3, ..ONE }),
        Ask(Queries { backend: OTHER_BACKEND, fate: Lost, count: 3, ..ONE }),
    ];
    let status = VirtualFleet::default().node("node-a", STEPS).node("node-d", STEPS).status().await;
    let [Finding { spread: Some(spread), .. }] = &status.findings[..] else {
        panic!("{}", text(Layout::Status, &status))
    };
    assert_eq!([spread.nodes.len(), spread.backends.len(), spread.transports.len()], [2, 2, 2]);
}

#[tokio::test]
async fn what_could_not_be_read_is_a_candidate_and_is_never_ok() {
    let mut fleet = VirtualFleet::default().node("node-a", DROPPED);
    fleet.objects.forbidden = vec!["networkpolicies", "configmaps"];
    let explanation = fleet.explain().await;
    assert!(explanation.findings[0].candidates.iter().any(|it| it.cause == "network_policy"));
    let skipped: Vec<_> = explanation
        .checks
        .iter()
        .filter(|it| it.status == Grade::Skipped)
        .map(|it| it.name)
        .collect();
    assert_eq!(skipped, ["network_policy", "corefile"]);
    insta::assert_snapshot!(text(Layout::Status, &fleet.status().await));
}
