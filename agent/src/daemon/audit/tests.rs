//! Tests each of the audit's checks on supplied facts, with the healthy look-alike beside each fault.

use whydns_core::{
    facts::resolv_conf::ResolvConf,
    testing::{rig, scenario::prelude::*},
    time::Time,
};

use super::*;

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
fn assert_item(item: &Item, grade: Grade, part: &str) {
    assert!(item.status == grade && item.message.contains(part), "{item:?}");
}

#[test]
fn an_api_server_that_is_out_of_reach_is_no_fault_of_dns() {
    let with = |contact| {
        super::kubernetes(&facts(|facts| {
            facts.cluster.contact = contact;
            facts.cluster.trouble = "401 Unauthorized".into();
        }))
    };
    assert_item(&with(Contact::Off), Grade::Skipped, "--node-name");
    assert_item(&with(Contact::Live), Grade::Ok, "answers");
    assert_item(&with(Contact::Lost(Time(0))), Grade::Note, "401");
}

#[test]
fn a_service_without_endpoints_is_a_fault_unless_the_node_answers_itself() {
    let with = |backends: &[&str], is_local: bool| {
        cluster_dns(&facts(|facts| {
            endpoints(facts, Time(0), backends);
            if is_local {
                facts.node.addresses.insert(endpoint(SERVICE).ip);
            }
        }))
    };
    assert_item(&with(&[BACKEND], false), Grade::Ok, "(kube-system/kube-dns) has 1 ready endpoint");
    assert_item(&with(&[], false), Grade::Fault, "has 0 ready endpoints");
    assert_eq!(with(&[], true).status, Grade::Ok);
    assert_item(&cluster_dns(&Facts::default()), Grade::Skipped, "not known");
}

#[test]
fn a_pods_nameserver_is_judged_only_if_its_file_was_read() {
    let given = |nameserver| pods(&facts(|facts| resolv_conf(facts, nameserver)));
    let (right, findings) = given(SERVICE);
    assert_item(&right, Grade::Ok, "1 of 16 pods; all are right");
    assert!(findings.is_empty());

    let (wrong, findings) = given("10.100.0.10:53");
    assert_item(&wrong, Grade::Fault, "some name 10.100.0.10");
    let titles: Vec<_> = findings.iter().map(FindingRecord::title).collect();
    assert_eq!(titles, ["wrong_nameserver/not_cluster_dns"]);

    assert_item(&pods(&rig::facts()).0, Grade::Skipped, "judged none");
}

#[test]
fn forwarding_is_needed_only_for_the_family_of_cluster_dns_and_once_there_are_pods() {
    let mut off = with_sysctls(&[("net.ipv4.ip_forward", 0)]);
    assert_item(&forwarding(&off), Grade::Fault, "`sysctl -w net.ipv4.ip_forward=1`");
    off.pods.clear();
    assert_item(&forwarding(&off), Grade::Note, "no pods yet");
    let unused = with_sysctls(&[("net.ipv4.ip_forward", 1), ("net.ipv6.conf.all.forwarding", 0)]);
    assert_item(&forwarding(&unused), Grade::Ok, "on");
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
        reverse_path(&facts)
    };
    assert_item(&with(0, 1, true), Grade::Note, "strict on eth0.7:");
    assert_item(&with(1, 0, true), Grade::Note, "strict on eth0.7:");
    assert_eq!([with(2, 1, true).status, with(0, 1, false).status], [Grade::Ok; 2]);
}

#[test]
fn br_netfilter_matters_only_with_pods_on_a_bridge() {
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
        let counters = |full| [(Counter::ConntrackFull, full), (Counter::ConntrackRace, 0)];
        conntrack(&facts, dropped.map(counters))
    };
    assert_item(&with(89, Some(0)), Grade::Ok, "89 of 100");
    assert_item(&with(90, Some(0)), Grade::Note, "90 of 100");
    assert_item(&with(100, Some(0)), Grade::Fault, "100 of 100");
    assert_item(&with(1, Some(7)), Grade::Note, "7 dropped for lack of room");
    assert_item(&with(1, None), Grade::Note, "no counters");
    assert_item(&conntrack(&rig::facts(), None), Grade::Skipped, "not in use");
}

#[test]
fn an_allowance_is_named_once_it_has_been_exceeded() {
    let with =
        |name: &str, value| allowances(&[("eth0".into(), [(name.into(), value)].into())].into());
    assert_item(
        &with("pps_allowance_exceeded", 3),
        Grade::Note,
        "pps_allowance_exceeded is 3 on eth0",
    );
    assert_item(&with("pps_allowance_exceeded", 0), Grade::Ok, "never");
    assert_item(&with("rx_drops", 3), Grade::Skipped, "no uplink");
}

#[test]
fn a_resolv_conf_gets_a_note_for_a_quirk_or_for_a_resolver_that_names_itself() {
    let audit = |pods: &str, is_resolver: bool, nodes: &str| {
        let facts = facts(|facts| {
            whole_resolv_conf(facts, pods);
            facts.pods.entry(POD).or_default().answers = is_resolver;
        });
        let [item] = resolv_confs::audit(&facts, &ResolvConf::read(nodes)).try_into().unwrap();
        item
    };
    let clean = "nameserver 127.0.0.53\n";
    let indented = " nameserver 172.20.0.10\n";
    assert_item(&audit(clean, false, clean), Grade::Ok, "alike");
    assert_item(&audit(clean, true, clean), Grade::Note, "is that resolver itself");
    assert_item(&audit(indented, false, indented), Grade::Note, "in the node and the pod on eni1");
}
