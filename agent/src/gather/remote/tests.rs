//! Tests finding agents and pods on a stand-in for the API server, and talking to an agent over a pipe
//! in memory.

use hyper::Response;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{trace::RemoteTrace, *};
use crate::{
    api::{TraceRequest, stream::Record},
    tests::api_server::{self, list},
};

fn cluster(
    answer: impl Fn(&str, Value) -> Result<Value, u16> + Clone + Send + 'static,
) -> ApiServer {
    ApiServer::with_client(api_server::client(answer), &ClusterOptions::default())
}

/// A cluster of `node-a` and `node-b` with these pods.
fn cluster_with(pods: Vec<Value>) -> ApiServer {
    let node = |name| json!({"metadata": {"name": name}});
    cluster(move |url, _| match url.split('?').next().unwrap() {
        "/api/v1/nodes" => Ok(list(["node-a", "node-b"].map(node))),
        path if path.ends_with("/pods") => Ok(list(pods.clone())),
        _ => Err(404),
    })
}

fn agent_pod(namespace: &str, name: &str, state: Value) -> Value {
    let annotations =
        json!({"whydns/reader": "reader", "whydns/prober": "prober", "whydns/api-port": "9654"});
    let container = json!({"name": "agent", "ready": true, "restartCount": 0, "state": state});
    json!({
        "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
        "spec": {"nodeName": "node-a", "containers": []},
        "status": {"containerStatuses": [container]},
    })
}

fn running(namespace: &str, name: &str) -> Value {
    agent_pod(namespace, name, json!({"running": {}}))
}

fn agent() -> AgentPod {
    AgentPod::of(&serde_json::from_value(running("whydns", "agent")).unwrap()).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, part: &str) {
    let message = format!("{:#}", result.map(drop).unwrap_err());
    assert!(message.contains(part), "{message}");
}

#[tokio::test]
async fn during_an_upgrade_the_agent_that_runs_is_asked() {
    let mut leaving = running("whydns", "old");
    leaving["metadata"]["deletionTimestamp"] = json!("2026-03-02T03:00:00Z");
    let cluster = cluster_with(vec![running("whydns", "new"), leaving]);
    assert_eq!(cluster.agent_on("node-a").await.unwrap().name, "new");
}

#[tokio::test]
async fn each_reason_for_having_no_agent_has_its_own_message() {
    let pulling = agent_pod("whydns", "a", json!({"waiting": {"reason": "ImagePullBackOff"}}));
    let mut impostor = running("shop", "a");
    impostor["metadata"]["annotations"] = json!({});
    let two_releases = vec![running("whydns", "a"), running("shop", "b")];
    for (pods, node, message) in [
        (vec![pulling], "node-a", "is not running (ImagePullBackOff)"),
        (vec![impostor], "node-a", "node-a has no whydns agent"),
        (vec![], "node-z", "no node called node-z; it has node-a and node-b"),
        (two_releases, "node-a", "agents in shop and whydns: choose with --agent-namespace"),
    ] {
        assert_fails(cluster_with(pods).agent_on(node).await, message);
    }
}

#[tokio::test]
async fn a_long_list_is_read_page_by_page() {
    let cluster = cluster(|url, _| {
        assert!(url.contains("limit=500"), "{url}");
        let (name, next) = if url.contains("continue=more") { ("b", "") } else { ("a", "more") };
        Ok(json!({"metadata": {"continue": next}, "items": [{"metadata": {"name": name}}]}))
    });
    let nodes = cluster.node_labels().await.unwrap();
    assert_eq!(Vec::from_iter(nodes.iter().map(|(name, _)| name)), ["a", "b"]);
}

#[tokio::test]
async fn a_token_is_for_the_agents_alone_and_sending_needs_a_permission_of_its_own() {
    let cluster = cluster(|url, request| {
        assert_eq!(request["spec"], json!({"audiences": ["whydns"], "expirationSeconds": 600}));
        if !url.starts_with("/api/v1/namespaces/whydns/serviceaccounts/reader/token") {
            return Err(403);
        }
        let status = json!({"token": "granted", "expirationTimestamp": "2100-01-01T00:00:00Z"});
        Ok(json!({"spec": request["spec"], "status": status}))
    });
    assert_eq!(cluster.token(&agent()).await.unwrap(), "granted");
    assert_fails(cluster.token_to_send(&agent()).await, "`probeUsers`");
}

#[tokio::test]
async fn a_missing_permission_is_told_from_other_failures() {
    let is_forbidden = async |code| {
        cluster(move |_, _| Err(code)).agents(None).await.unwrap_err().is::<Forbidden>()
    };
    assert!(is_forbidden(403).await && !is_forbidden(500).await);
}

#[tokio::test]
async fn a_workload_stands_for_its_newest_running_pod() {
    let pod = |name: &str, hour: u8, phase: &str| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true});
        let created = format!("2026-03-02T0{hour}:00:00Z");
        json!({"metadata": {"name": name, "creationTimestamp": created, "ownerReferences": [owner]}, "status": {"phase": phase}})
    };
    let pods =
        vec![pod("db-0", 1, "Running"), pod("db-1", 2, "Running"), pod("db-2", 3, "Pending")];
    let cluster = cluster_with(pods);
    let find =
        async |named: &str, namespace| cluster.find_pod(&named.parse().unwrap(), namespace).await;
    assert_eq!(find("sts/db", Some("shop")).await.unwrap().0.name_any(), "db-1");
    assert_fails(find("shop/sts/cache", None).await, "called cache in shop");
    assert_fails(find("shop/db-0", Some("other")).await, "another namespace than -n");
}

/// Has an agent give a response with this status and these headers. Returns what the command made of
/// it, and the request that it had sent.
async fn ask_agent(
    url: &str,
    status: u16,
    headers: &str,
) -> (Result<Response<impl Sized>>, String) {
    let (ours, mut theirs) = tokio::io::duplex(1 << 16);
    let serve = async {
        let mut request = vec![0; 1 << 16];
        let length = theirs.read(&mut request).await.unwrap();
        let response = format!("HTTP/1.1 {status} \r\n{headers}content-length: 4\r\n\r\nwhy\n");
        theirs.write_all(response.as_bytes()).await.unwrap();
        String::from_utf8_lossy(&request[..length]).into_owned()
    };
    let agent = agent();
    tokio::join!(agent.request(ours, "secret", url), serve)
}

#[tokio::test]
async fn a_request_has_its_routes_method_the_token_and_the_time() {
    let headers = format!("whydns-protocol: {}\r\n", api::PROTOCOL);
    for (url, method) in [(api::REPORT, "GET"), (api::PROBE, "POST")] {
        let before = Timestamp::now();
        let (response, request) = ask_agent(url, 200, &headers).await;
        assert!(response.is_ok() && request.starts_with(&format!("{method} {url} ")), "{request}");
        assert!(request.contains("authorization: Bearer secret\r\n"), "{request}");
        let time = request.lines().find_map(|line| line.strip_prefix("whydns-time: "));
        assert!((before..=Timestamp::now()).contains(&time.unwrap().parse().unwrap()));
    }
    assert_fails(ask_agent(api::REPORT, 403, &headers).await.0, "the agent on node-a refuses: why");
}

#[tokio::test]
async fn another_protocol_is_refused_with_both_versions_and_what_to_upgrade() {
    for (protocol, version, status, remedy) in
        [(1, "0.1.0", 400, "upgrade the agents"), (99, "9.0.0", 200, "upgrade this command")]
    {
        let headers = format!("whydns-protocol: {protocol}\r\nwhydns-version: {version}\r\n");
        let expected = format!(
            "is version {version} (protocol {protocol}), and this command is version {} (protocol {}): {remedy}",
            crate::VERSION,
            api::PROTOCOL
        );
        assert_fails(ask_agent(api::REPORT, status, &headers).await.0, &expected);
    }
    assert_fails(ask_agent(api::REPORT, 200, "").await.0, "is not whydns");
}

#[tokio::test]
async fn a_trace_adds_up_its_sessions_and_tells_of_the_gap_between_them() {
    let cluster = cluster_with(Vec::new());
    let ready = json!({"type": "ready", "schema": 1, "interfaces": [], "blind_spots": []});
    let summary = |queries| json!({"type": "summary", "queries": queries, "verdicts": {"ok": queries}, "events_lost": 0, "records_lost": 0});
    let mut trace = RemoteTrace::new(&cluster, "node-a".into(), TraceRequest::default());
    let mut printed = Vec::<Record>::new();
    // The first session is resumed once, and its later summary replaces the earlier one.
    for (session, lines) in [
        ("first", [ready.clone(), summary(2)]),
        ("first", [json!("no record"), summary(3)]),
        ("second", [ready, summary(4)]),
    ] {
        trace.join(session);
        printed.extend(lines.iter().filter_map(|line| trace.take(line.to_string().as_bytes())));
    }
    printed.extend(trace.finish());
    let printed = json!(printed);
    let types: Vec<_> = printed.as_array().unwrap().iter().map(|it| &it["type"]).collect();
    assert_eq!(types, ["ready", "gap", "summary"]);
    assert!(printed[1]["message"].as_str().unwrap().contains("node-a restarted"), "{printed}");
    assert_eq!([&printed[2]["queries"], &printed[2]["records_lost"]], [7, 1]);
}
