//! Tests each of the audit's checks on supplied facts, with the healthy look-alike beside each fault.

use whydns_core::{
    facts::{Contact, Counter, Facts, Uplink, UplinkId, resolv_conf::ResolvConf},
    history::{History, ReportRequest},
    testing::{
        rig::{self, Rig},
        scenario::prelude::*,
    },
    time::Time,
};

use crate::{
    diagnose,
    model::{Check, Evidence, Grade, NodeAudit, Question, Topic},
};

/// The check of this `name` for a node with these `facts`, once `change` has added to its audit.
fn check_with(name: &str, facts: &Facts, change: impl FnOnce(&mut NodeAudit)) -> Check {
    let mut rig = Rig::default();
    rig.engine.facts = facts.clone();
    let window = ReportRequest::default();
    let mut evidence = Evidence::of_node(
        "node-a",
        History::new(Time(0), facts).report(&window, rig.now, &rig.engine),
    );
    let mut audit = NodeAudit::of(facts, &ResolvConf::default(), false);
    change(&mut audit);
    evidence.dns_service = audit.dns_service.clone().map(Ok);
    evidence.audits.0.insert("node-a".into(), Ok(audit));
    let checks = diagnose(&evidence, &Question::new(Topic::Node("node-a".into()), window)).checks;
    checks.into_iter().find(|check| check.name == name).unwrap()
}

fn check(name: &str, facts: &Facts) -> Check {
    check_with(name, facts, |_| {})
}

/// The facts of the test node after `change`.
fn facts(change: impl FnOnce(&mut Facts)) -> Facts {
    let mut facts = rig::facts();
    change(&mut facts);
    facts
}

fn with_sysctls(settings: &[(&str, i64)]) -> Facts {
    facts(|facts| settings.iter().for_each(|&(name, value)| sysctl(facts, name, value)))
}

#[track_caller]
fn assert_item(item: &Check, grade: Grade, part: &str) {
    assert!(item.status == grade && item.message.contains(part), "{item:?}");
}

#[test]
fn an_api_server_that_is_out_of_reach_is_no_fault_of_dns() {
    let with = |contact| {
        check(
            "kubernetes",
            &facts(|facts| {
                facts.cluster.contact = contact;
                facts.cluster.trouble = "401 Unauthorized".into();
            }),
        )
    };
    assert_item(&with(Contact::Off), Grade::Skipped, "--node-name");
    assert_item(&with(Contact::Live), Grade::Ok, "answers");
    assert_item(&with(Contact::Lost(Time(0))), Grade::Note, "401");
}

#[test]
fn a_service_without_endpoints_is_a_fault_unless_the_node_answers_itself() {
    let with = |backends: &[&str], is_local: bool| {
        check(
            "cluster_dns",
            &facts(|facts| {
                endpoints(facts, Time(0), backends);
                if is_local {
                    facts.node.addresses.insert(endpoint(SERVICE).ip);
                }
            }),
        )
    };
    assert_item(&with(&[BACKEND], false), Grade::Ok, "(kube-system/kube-dns) has 1 ready endpoint");
    assert_item(&with(&[], false), Grade::Fault, "has 0 ready endpoints");
    assert_eq!(with(&[], true).status, Grade::Ok);
    assert_item(&check("cluster_dns", &Facts::default()), Grade::Skipped, "not known");
}

#[test]
fn a_pods_nameserver_is_judged_only_if_its_file_was_read() {
    let given =
        |nameserver| check("pod_nameservers", &facts(|facts| resolv_conf(facts, nameserver)));
    let right = given(SERVICE);
    assert_item(&right, Grade::Ok, "1 of 16 pods; all are right");

    let wrong = given("10.100.0.10:53");
    assert_item(&wrong, Grade::Fault, "some name 10.100.0.10");

    assert_item(&check("pod_nameservers", &rig::facts()), Grade::Skipped, "judged none");
}

#[test]
fn forwarding_is_needed_only_for_the_family_of_cluster_dns_and_once_there_are_pods() {
    let mut off = with_sysctls(&[("net.ipv4.ip_forward", 0)]);
    assert_item(&check("forwarding", &off), Grade::Fault, "`sysctl -w net.ipv4.ip_forward=1`");
    off.pods.clear();
    assert_item(&check("forwarding", &off), Grade::Note, "no pods yet");
    let unused = with_sysctls(&[("net.ipv4.ip_forward", 1), ("net.ipv6.conf.all.forwarding", 0)]);
    assert_item(&check("forwarding", &unused), Grade::Ok, "on");
}

#[test]
fn a_strict_reverse_path_filter_matters_only_with_a_second_uplink() {
    let with = |all, own, has_second: bool| {
        let mut facts = with_sysctls(&[
            ("net.ipv4.conf.all.rp_filter", all),
            ("net.ipv4.conf.eth0.rp_filter", 2),
            ("net.ipv4.conf.eth0/7.rp_filter", own),
        ]);
        facts.uplinks.insert(UplinkId(3), Uplink { name: "eth0.7".into(), ..Uplink::default() });
        facts.uplinks.retain(|&id, _| has_second || id == UplinkId(3));
        check("rp_filter", &facts)
    };
    assert_item(&with(0, 1, true), Grade::Note, "strict on eth0.7:");
    assert_item(&with(1, 0, true), Grade::Note, "strict on eth0.7:");
    assert_eq!([with(2, 1, true).status, with(0, 1, false).status], [Grade::Ok; 2]);
}

#[test]
fn br_netfilter_matters_only_with_pods_on_a_bridge() {
    let bridge = |facts: &Facts, is_bridged| {
        check_with("br_netfilter", facts, |audit| {
            *audit = NodeAudit::of(facts, &ResolvConf::default(), is_bridged)
        })
    };
    let on = with_sysctls(&[("net.bridge.bridge-nf-call-iptables", 1)]);
    assert_item(&bridge(&on, true), Grade::Ok, "passes netfilter");
    assert_item(&bridge(&rig::facts(), true), Grade::Note, "bridge-nf-call-iptables is not 1");
    assert_item(&bridge(&rig::facts(), false), Grade::Skipped, "no pod is on a bridge");
}

#[test]
fn a_full_conntrack_table_is_a_fault_and_past_drops_are_a_note() {
    let with = |used, dropped: Option<u64>| {
        let facts = with_sysctls(&[
            ("net.netfilter.nf_conntrack_count", used),
            ("net.netfilter.nf_conntrack_max", 100),
        ]);
        check_with("conntrack", &facts, |audit| {
            audit.conntrack_drops = dropped.map(|full| (full, 0))
        })
    };
    assert_item(&with(89, Some(0)), Grade::Ok, "89 of 100");
    assert_item(&with(90, Some(0)), Grade::Note, "90 of 100");
    assert_item(&with(100, Some(0)), Grade::Fault, "100 of 100");
    assert_item(&with(1, Some(7)), Grade::Note, "7 dropped for lack of room");
    assert_item(&with(1, None), Grade::Note, "no counters");
    assert_item(&check("conntrack", &rig::facts()), Grade::Skipped, "not in use");
}

#[test]
fn an_allowance_is_named_once_it_has_been_exceeded() {
    let with = |value: Option<u64>| {
        let counters =
            Vec::from_iter(value.map(|value| ("eth0".into(), Counter::PacketAllowance, value)));
        check_with("ec2_allowances", &rig::facts(), |audit| audit.allowances = Some(counters))
    };
    assert_item(&with(Some(3)), Grade::Note, "pps_allowance_exceeded is 3 on eth0");
    assert_item(&with(Some(0)), Grade::Ok, "never");
    assert_item(&with(None), Grade::Skipped, "no uplink");
}

#[test]
fn a_resolv_conf_gets_a_note_for_a_quirk_or_for_a_resolver_that_names_itself() {
    let audit = |pods: &str, is_resolver: bool, nodes: &str| {
        let facts = facts(|facts| {
            whole_resolv_conf(facts, pods);
            facts.pods.entry(POD).or_default().answers = is_resolver;
        });
        check_with("resolv_conf", &facts, |audit| {
            *audit = NodeAudit::of(&facts, &ResolvConf::read(nodes), false)
        })
    };
    let clean = "nameserver 127.0.0.53\n";
    let indented = " nameserver 172.20.0.10\n";
    assert_item(&audit(clean, false, clean), Grade::Ok, "alike");
    assert_item(&audit(clean, true, clean), Grade::Note, "is that resolver itself");
    assert_item(&audit(indented, false, indented), Grade::Note, "in the node and the pod on eni1");
}
