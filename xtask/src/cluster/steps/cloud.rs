//! Tests `explain --aws` against moto.

use serde_json::json;

use super::steps;
use crate::{
    cluster::{Cluster, ec2::MockEc2},
    lab::{
        scenarios::containing,
        whydns::{answer_of, assert_fits},
    },
    process::Run,
};

steps! {
    explain_names_the_security_group: Iptables;
}

fn explain_names_the_security_group(cluster: &Cluster) {
    let api = cluster.client("api");
    let backends = cluster.scale_dns(0, 1);
    cluster.block();
    assert_eq!(api.ask(cluster.service, 6), 0);
    let ec2 = MockEc2::start(cluster);
    cluster.await_answer(
        "explain shop/api",
        json!({"findings": [{"confidence": "corroborated"}], "aws": null}),
    );
    let command = || ec2.aimed_at_mock(cluster.whydns("explain shop/api --aws -o json"));
    // This checks that whydns blames `id`, using only calls that read, and returns the command that
    // it suggests.
    let denied_by = |id: &str| {
        ec2.relay.lock().unwrap().actions.clear();
        let (status, answer) = answer_of(&mut command());
        assert_fits(
            &answer,
            json!({"aws": [{"allowed": false, "denials": [{"id": id}]}], "findings": [{"confidence": "confirmed", "message": containing(id)}]}),
        );
        assert_eq!(status, 1);
        let only_reads =
            |action: &String| action.starts_with("Describe") || action.starts_with("Get");
        assert!(ec2.relay.lock().unwrap().actions.iter().all(only_reads));
        answer["aws"][0]["denials"][0]["command"].as_str().unwrap().to_owned()
    };
    let allowed = || {
        assert_fits(
            &answer_of(&mut command()).1,
            json!({"aws": [{"allowed": true}], "findings": [{"confidence": "corroborated"}]}),
        )
    };

    ec2.relay.lock().unwrap().throttle = 2;
    ec2.aimed_at_mock(cluster.command(&denied_by(&ec2.server_group))).read().unwrap();
    assert!(ec2.relay.lock().unwrap().pages > 0);
    allowed();

    ec2.aws(&format!("create-network-acl-entry --network-acl-id {} --egress --rule-number 50 --protocol udp --port-range From=1024,To=65535 --cidr-block 10.0.1.0/24 --rule-action deny", ec2.acl));
    ec2.aimed_at_mock(cluster.command(&denied_by(&ec2.acl))).read().unwrap();

    // The DNS pod moves to an interface and a group of its own, which then admits a prefix list.
    let ip = backends[0]["status"]["podIP"].as_str().unwrap();
    let old_interface = &ec2.server_interface;
    let subnet = &ec2.server_subnet;
    ec2.aws(&format!(
        "unassign-private-ip-addresses --network-interface-id {old_interface} --private-ip-addresses {ip}"
    ));
    let own_group = ec2.aws(&format!(
        "create-security-group --vpc-id {} --group-name dns --description dns --query GroupId",
        ec2.vpc
    ));
    ec2.aws(&format!(
        "create-network-interface --subnet-id {subnet} --private-ip-address {ip} --groups {own_group}"
    ));
    denied_by(&own_group);
    let list = ec2.aws("create-managed-prefix-list --prefix-list-name pods --entries Cidr=10.0.1.0/24 --max-entries 1 --address-family IPv4 --query PrefixList.PrefixListId");
    ec2.aws(&format!("authorize-security-group-ingress --group-id {own_group} --ip-permissions IpProtocol=udp,FromPort=1,ToPort=1000,PrefixListIds=[{{PrefixListId={list}}}]"));
    allowed();

    let fails_with = |mut command: std::process::Command, message: &str| {
        let output = command.output().unwrap();
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    };
    ec2.relay.lock().unwrap().deny = Some("DescribeSecurityGroups");
    fails_with(command(), "may not call ec2:DescribeSecurityGroups");
    ec2.relay.lock().unwrap().throttle = 100;
    let mut impatient = command();
    impatient.env("AWS_MAX_ATTEMPTS", "2");
    fails_with(impatient, "kept throttling");
}
