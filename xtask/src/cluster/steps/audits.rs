//! Tests that `audit` finds risks on a real cluster, and that the fixes which it prints clear them.

use serde_json::{Value, json};

use super::{
    lookups::{as_admin, service},
    steps,
};
use crate::{
    cluster::{
        Cluster,
        breakage::restart_dns,
        ec2::MockEc2,
        workloads::{COREFILE, NAME, coredns, corefile, object},
    },
    lab::{wait_for, wait_until, whydns::answer_of, with_cleanup},
    process::Run,
};

steps! {
    each_printed_command_clears_its_risk: Nothing;
    agents_add_the_peak: Nothing;
    the_vpcs_attributes_and_security_groups_are_read: Aws;
}

fn with_code<'a>(answer: &'a Value, code: &str) -> Option<&'a Value> {
    answer["risks"].as_array().unwrap().iter().find(|it| it["code"] == code)
}

/// The commands in a risk's fix.
fn commands(risk: &Value) -> Vec<String> {
    risk["fix"].as_str().unwrap().split('`').skip(1).step_by(2).map(String::from).collect()
}

fn audit(cluster: &Cluster) -> (i32, Value) {
    answer_of(&mut cluster.whydns(&as_admin("audit -o json")))
}

#[track_caller]
fn mend(cluster: &Cluster, code: &str) {
    let risk = wait_for(code, || with_code(&audit(cluster).1, code).cloned());
    for command in commands(&risk) {
        cluster.command("sh -c").arg(command).must_read();
    }
    cluster.kubectl("-n kube-system rollout status deployment coredns");
    wait_until(&format!("{risk} to be cleared"), || with_code(&audit(cluster).1, code).is_none());
}

fn each_printed_command_clears_its_risk(cluster: &Cluster) {
    let workload = |kind: &str, name: &str, mut pod: Value| {
        pod["containers"] =
            json!([{"name": "main", "image": "tools:dev", "command": ["sleep", "1d"]}]);
        pod["terminationGracePeriodSeconds"] = json!(0);
        let spec = json!({"serviceName": name, "selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}});
        object("apps/v1", kind, "risky", name, json!({"spec": spec}))
    };
    let policy = |name: &str, egress: Value| {
        let spec = json!({"podSelector": {"matchLabels": {"app": name}}, "policyTypes": ["Egress"], "egress": egress});
        object("networking.k8s.io/v1", "NetworkPolicy", "risky", name, json!({"spec": spec}))
    };
    let patch = |patch: Value| {
        cluster.kubectl(&format!("-n kube-system patch deployment coredns -p '{patch}'"))
    };
    let role = cluster.list("clusterroles --field-selector metadata.name=coredns").remove(0);
    let mend_all = || {
        cluster.kubectl("cordon node-a");
        let container = json!({"name": "coredns", "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "90m"}}});
        patch(
            json!({"spec": {"replicas": 1, "template": {"spec": {"nodeSelector": null, "containers": [container]}}}}),
        );
        cluster.apply([
            object("v1", "Namespace", "", "risky", json!({})),
            workload("Deployment", "host", json!({"hostNetwork": true})),
            workload(
                "Deployment",
                "many",
                json!({"dnsConfig": {"nameservers": ["10.0.0.7", "10.0.0.8", "10.0.0.9"]}}),
            ),
            workload("StatefulSet", "db", json!({})),
            policy("db", json!([])),
            policy("many", json!([{"ports": [{"port": 53, "protocol": "UDP"}]}])),
            service("risky", "alias", json!({"type": "ExternalName", "externalName": "db.shop"})),
        ]);
        cluster.ready_pods("-n risky", 3);
        cluster.expect_status(1, &as_admin("audit"), json!({"not_checked": []}));
        for code in ["tight_limit", "one_replica", "no_priority_class"] {
            mend(cluster, code);
        }
        cluster.kubectl("uncordon node-a");
        cluster.kubectl("delete clusterrole coredns");
        for code in [
            "missing_rights",
            "one_node",
            "no_disruption_budget",
            "host_network",
            "too_many_nameservers",
            "policy_blocks_dns",
            "policy_blocks_tcp",
            "dead_external_name",
            "stateful_set_service",
        ] {
            mend(cluster, code);
        }
        assert!(cluster.resolves(&cluster.client("api"), "alias.risky"));
        cluster.expect_status(0, &as_admin("audit"), json!({"risks": [{"code": "no_cache"}]}));
        cluster.apply([corefile(&COREFILE.replace("ready", "ready\ncache 30"))]);
        mend(cluster, "corefile_not_loaded");
        cluster.expect_status(0, &as_admin("audit --fail-on low"), json!({"risks": []}));

        cluster.near.start_kubelet(&["172.20.9.9".into()]);
        wait_until("the kubelet's setting", || {
            with_code(&audit(cluster).1, "kubelet_dns").is_some_and(|it| it["level"] == "high")
        });
        cluster.near.start_kubelet(&[cluster.service.to_string()]);
        wait_until("the kubelet to be right", || audit(cluster).0 == 0);
    };
    with_cleanup(
        || cluster.without_whydns(mend_all),
        || {
            cluster.kubectl("uncordon node-a");
            cluster.kubectl("-n kube-system delete deployment/coredns poddisruptionbudget/coredns --ignore-not-found");
            cluster.kubectl("delete namespace/risky clusterrole/coredns-records clusterrolebinding/coredns-records --ignore-not-found");
            let rules = object(
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                "",
                "coredns",
                json!({"rules": role["rules"]}),
            );
            cluster.apply([rules, coredns("coredns", "node-b", 2)]);
            restart_dns(cluster, COREFILE);
        },
    );
}

fn agents_add_the_peak(cluster: &Cluster) {
    cluster.scale_dns(1, 1);
    let api = cluster.client("api");
    wait_until("DNS to work", || cluster.resolves(&api, NAME));
    // All 3,000 at once could overflow CoreDNS's receive buffer.
    for _ in 0..30 {
        assert_eq!(api.ask(cluster.service, 100), 100);
    }
    let (_, answer) = cluster.answer(&as_admin("audit"));
    assert!(
        answer["checks"][0]["message"]
            .as_str()
            .is_some_and(|it| it.contains("it has 1 pod") && !it.contains("got 0 queries")),
        "{answer}"
    );
    assert!(with_code(&answer, "no_headroom").is_none());
    // What the chart's users may not read costs only those checks.
    let (status, answer) = cluster.answer("audit");
    assert!(
        status == 3
            && answer["not_checked"].to_string().contains("poddisruptionbudgets")
            && with_code(&answer, "no_priority_class").is_some(),
        "{answer}"
    );
}

fn the_vpcs_attributes_and_security_groups_are_read(cluster: &Cluster) {
    cluster.client("api");
    let ec2 = MockEc2::start(cluster);
    let audit =
        || answer_of(&mut ec2.aimed_at_mock(cluster.whydns(&as_admin("audit --aws -o json")))).1;
    ec2.aws(&format!("modify-vpc-attribute --vpc-id {} --no-enable-dns-support", ec2.vpc));
    let answer = audit();
    let of_the_cloud = |answer: &Value| {
        Vec::from_iter(
            answer["risks"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["fix"].as_str().unwrap().starts_with("`aws"))
                .cloned(),
        )
    };
    assert_eq!(
        Vec::from_iter(of_the_cloud(&answer).iter().map(|it| it["code"].clone())),
        ["vpc_dns", "blocked_node_group", "vpc_dns"],
        "{answer}"
    );
    for command in of_the_cloud(&answer).iter().flat_map(commands) {
        ec2.aimed_at_mock(cluster.command(&command)).must_read();
    }
    assert_eq!(of_the_cloud(&audit()), [Value::Null; 0]);
}
