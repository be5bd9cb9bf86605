//! Tests today's whydns against the released one in both directions, and the upgrade between them.

use std::process::Command;

use serde_json::{Value, json};

use super::steps;
use crate::{
    cluster::{Cluster, plane, released_folder},
    lab::{
        wait_until,
        whydns::{Trace, answer_of, assert_fits, binary_path},
        with_cleanup,
    },
    process::Run,
    setup::released,
};

steps! {
    the_released_command_gets_the_same_answers_from_todays_agents: WithReleased;
    todays_command_gets_the_same_answers_from_released_agents_and_helm_upgrades_them: WithReleased;
}

fn the_released_command_gets_the_same_answers_from_todays_agents(cluster: &Cluster) {
    both_commands_agree(cluster, "api");
    for arguments in ["status", "paths", "explain shop/api"] {
        let texts =
            binaries().map(|binary| whydns(cluster, &binary, arguments).output().unwrap().stdout);
        let [by_released, by_today] = texts.map(|text| String::from_utf8(text).unwrap());
        assert!(by_today.contains("node-b"), "{by_today}");
        // Today's command adds to some lines, and puts symptoms under their cause.
        let verdict = |text: &str| text.split(['.', ':']).next().map(String::from);
        assert_eq!(verdict(&by_released), verdict(&by_today));
    }

    // The released command fails on a kind that it does not know, so it must never be sent one.
    let client = cluster.client("careless");
    (0..3).for_each(|_| assert!(!cluster.resolves(&client, "gone")));
    cluster.await_answer("status", json!({"findings": [{"kind": "lookup_failed"}]}));
    let (_, answer) = answer_of(&mut whydns(cluster, &binaries()[0], "status -o json"));
    let finding = json!({"kind": "blind_spot", "reason": "no_such_name"});
    assert_fits(&answer, json!({"nodes_reporting": 2, "findings": [finding]}));
}

fn todays_command_gets_the_same_answers_from_released_agents_and_helm_upgrades_them(
    cluster: &Cluster,
) {
    let with_released_agents = || {
        cluster.command("helm uninstall --namespace whydns whydns").must_read();
        cluster.ready_pods("-n whydns", 0);
        let chart = released_folder().join("source/deploy/chart");
        cluster.apply_chart(&chart, &format!("--set image.tag={}", released::TAG));
        await_images(cluster, ["whydns:released", "whydns:released"]);
        both_commands_agree(cluster, "api");
        cluster.refuses("probe", "upgrade the chart");

        // In the middle of an upgrade, a released agent must check the claim of one of today's.
        cluster.restart_agents();
        cluster.kubectl(&format!(
            "-n whydns set image pods {} '*=whydns:dev'",
            agents(cluster)[0]["metadata"]["name"]
        ));
        await_images(cluster, ["whydns:dev", "whydns:released"]);
        both_commands_agree(cluster, "web");
    };
    with_cleanup(with_released_agents, || {
        cluster.apply_todays_chart("--reuse-values --set image.tag=dev")
    });

    cluster.kubectl("-n whydns rollout status daemonset whydns --timeout 90s");
    await_images(cluster, ["whydns:dev", "whydns:dev"]);
    assert_eq!(cluster.client("after").ask(cluster.service, 1), 1);
    cluster.await_status(0, "status", json!({"healthy": true, "nodes_reporting": 2}));
}

/// Waits for the agents to be ready, and returns their pods in the order of their nodes' names.
fn agents(cluster: &Cluster) -> Vec<Value> {
    let mut pods = cluster.ready_pods("-n whydns", 2);
    pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
    pods
}

/// Waits until the two agents are running these images. The runtime may report today's by the name that
/// it has in the registry, so each is only told from the released one.
fn await_images(cluster: &Cluster, images: [&str; 2]) {
    wait_until(&format!("the agents to run {images:?}"), || {
        agents(cluster).iter().zip(images).all(|(pod, image)| {
            let running = pod["status"]["containerStatuses"][0]["image"].as_str().unwrap();
            running.ends_with(released::TAG) == image.ends_with(released::TAG)
        })
    });
}

/// The paths of the released binary and of today's.
fn binaries() -> [String; 2] {
    [released_folder().join("whydns").display().to_string(), binary_path()]
}

/// Makes a command that runs one of those binaries as an operator.
fn whydns(cluster: &Cluster, binary: &str, arguments: &str) -> Command {
    let binary = shlex::try_quote(binary).unwrap();
    let mut command = cluster.command(&format!("{binary} {arguments}"));
    command.env("KUBECONFIG", plane::kubeconfig("on-call"));
    command
}

/// Starts a pod of this name, blocks its path to the DNS pods, and checks that the released command
/// and today's both name the fault. Today's JSON must have all that the released one's has.
fn both_commands_agree(cluster: &Cluster, pod: &str) {
    let binaries = binaries();
    let command =
        |binary: &str, arguments: &str| whydns(cluster, binary, &format!("{arguments} -o json"));
    let client = cluster.client(pod);
    let trace = format!("trace -n shop --pod {pod}");
    let traces = binaries.each_ref().map(|binary| Trace::of(&mut command(binary, &trace)));
    assert_eq!(client.ask(cluster.service, 4), 4);
    cluster.await_history();
    cluster.block();
    assert_eq!(client.ask(cluster.service, 20), 0);
    for trace in &traces {
        trace.queries(4, json!({"verdict": "ok", "client": {"pod": pod}}));
        trace.queries(20, json!({"verdict": "lost_in_network", "reason": "no_reply"}));
        trace.finding(json!({"kind": "path_blocked", "message": "~is the likely cause"}));
    }
    let [by_released, by_today] = traces.map(|trace| trace.process.seen(&json!({"type": "query"})));
    assert_eq!(by_released, by_today);

    // The agents' counts are final once all the lost queries have been corroborated.
    let settled = |answer: &Value| {
        let findings = answer["findings"].as_array().unwrap();
        findings.iter().filter(|finding| finding["kind"] == "path_blocked").all(|finding| {
            let last = format!("Of the last {} queries", finding["queries"]);
            finding["message"].as_str().unwrap().contains(&last)
        })
    };
    let blocked =
        json!({"kind": "path_blocked", "confidence": "corroborated", "nodes": ["node-a"]});
    wait_until("the block to be corroborated", || {
        settled(&cluster.await_answer("status", json!({"findings": [blocked]})).1)
    });
    for arguments in ["status", "paths", &format!("explain shop/{pod}"), "check --node node-a"] {
        let answers = binaries.each_ref().map(|binary| {
            let (status, mut answer) = answer_of(&mut command(binary, arguments));
            assert_eq!(status, 1, "{binary} {arguments}: {answer}");
            assert_fits(&answer, json!({"healthy": false, "findings": [{"kind": "path_blocked"}]}));
            forget_what_may_differ(&mut answer);
            answer
        });
        let [by_released, by_today] = answers;
        assert_eq!(
            by_released["findings"].as_array().map(Vec::len),
            by_today["findings"].as_array().map(Vec::len)
        );
        assert_fits(&by_today, by_released);
    }
    cluster.unblock();
}

/// Removes the parts of an answer that change from one moment to the next, and the guess that
/// today's command leaves in a released agent's sentence.
fn forget_what_may_differ(answer: &mut Value) {
    for finding in answer["findings"].as_array_mut().unwrap() {
        let guess = ". A security group or network ACL is the likely cause";
        finding["message"] = finding["message"].as_str().unwrap().replace(guess, "").into();
        // The wall clock is read anew for each answer, so dates differ by microseconds.
        finding["time"].take();
        finding["since"].take();
    }
    answer["history_from"].take();
    answer["uplink_counters"].take();
    for check in answer["checks"].as_array_mut().into_iter().flatten() {
        check["message"].take();
    }
}
