//! Times `status` against a simulated API server with a thousand agents behind it.

use std::{
    io::{BufReader, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tungstenite::{Message, WebSocket, handshake::derive_accept_key, protocol::Role};

use super::scenarios;
use crate::lab::{
    Lab, sandbox,
    servers::request_head,
    whydns::{assert_fits, binary, printed_json},
};

scenarios! {
    bench_status_of_a_thousand_nodes: V4, Long;
}

const NODES: usize = 1000;
/// The simulated time for each of two steps of a real request: setting up the port-forward, and
/// reviewing the token.
const EACH_STEP: Duration = Duration::from_millis(100);

fn bench_status_of_a_thousand_nodes(lab: &Lab) {
    let listener = lab.router.within(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
    socket2::SockRef::from(&listener).listen(1024).unwrap();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| _ = thread::spawn(|| serve(stream)))
    });
    let config = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:8080"}}],
    });
    let kubeconfig = sandbox::file("kubeconfig", config.to_string());
    let command = format!("{} status -o json --kubeconfig {}", binary(), kubeconfig.display());
    let mut times = [(); 3].map(|()| {
        let started = Instant::now();
        let output = lab.router.attempt(&command);
        let took = started.elapsed();
        let status = printed_json(&output);
        assert_fits(
            &status,
            json!({"healthy": false, "nodes_total": NODES, "nodes_reporting": 980}),
        );
        assert_fits(
            &status["findings"],
            json!([{"kind": "dropped_on_node", "group": "group-3", "queries": 700}]),
        );
        assert_eq!(status["findings"].as_array().unwrap().len(), 1);
        took
    });
    times.sort();
    println!("measured: status of {NODES} nodes, 20 of them hung, in {times:.1?}");
    assert!(times[2] < Duration::from_secs(10));
}

/// Answers one request as the API server would.
fn serve(stream: TcpStream) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head = request_head(&mut reader);
    let path = head.first()?.split(' ').nth(1)?;
    let mut stream = reader.into_inner();
    if let Some(node) = path.split("/pods/agent-").nth(1) {
        let key = head.iter().find_map(|line| line.strip_prefix("sec-websocket-key: "))?;
        return forward(stream, node.split('/').next()?.parse().ok()?, key);
    }
    let list = |item: &dyn Fn(usize) -> Value| json!({"metadata": {}, "items": Vec::from_iter((0..NODES).map(item))});
    let body = match path.split('?').next()? {
        "/api/v1/nodes" => list(
            &|n| json!({"metadata": {"name": format!("node-{n}"), "labels": {"agentpool": format!("group-{}", n % 10)}}}),
        ),
        "/api/v1/pods" => list(&|n| {
            let annotations = json!({"whydns/reader": "reader", "whydns/api-port": "9654"});
            let container = json!({"name": "a", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
            json!({
                "metadata": {"name": format!("agent-{n}"), "namespace": "whydns", "annotations": annotations},
                "spec": {"nodeName": format!("node-{n}"), "containers": []}, "status": {"containerStatuses": [container]},
            })
        }),
        list if list.contains("/namespaces/kube-system/") => json!({"metadata": {}, "items": []}),
        _ => {
            json!({"spec": {"audiences": []}, "status": {"token": "t", "expirationTimestamp": "2100-01-01T00:00:00Z"}})
        }
    };
    stream.write_all(response(&body).as_bytes()).ok()?;
    // Closing with the request's body unread would reset the connection.
    std::io::copy(&mut stream, &mut std::io::sink()).ok().map(drop)
}

/// Makes an HTTP response that suits both the API server and an agent.
fn response(body: &Value) -> String {
    let body = body.to_string();
    format!(
        "HTTP/1.1 200 OK\r\nwhydns-protocol: 1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Speaks the port-forward protocol, and through it answers as the agent of `node`.
fn forward(mut stream: TcpStream, node: usize, key: &str) -> Option<()> {
    thread::sleep(EACH_STEP);
    let accept = derive_accept_key(key.as_bytes());
    let headers = format!(
        "upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-accept: {accept}\r\nsec-websocket-protocol: v4.channel.k8s.io"
    );
    write!(stream, "HTTP/1.1 101 Switching Protocols\r\n{headers}\r\n\r\n").ok()?;
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    for channel in [0, 1] {
        socket.send(Message::binary([&[channel], &9654_u16.to_le_bytes()[..]].concat())).ok()?;
    }
    socket.read().ok()?;
    // One agent in fifty hangs, and the very last agent is one of those.
    if node % 50 != 49 {
        thread::sleep(EACH_STEP);
        let now = jiff::Timestamp::now().to_string();
        let finding = json!({
            "time": now, "since": now, "id": node.to_string(), "state": "open", "kind": "dropped_on_node", "confidence": "observed",
            "node": format!("node-{node}"), "queries": 7, "clients": 1, "affected": [{"ip": "10.0.0.4"}], "message": "", "next_step": "",
        });
        let findings = Vec::from_iter((node % 10 == 3).then_some(finding));
        let report = json!({"now": now, "covers_from": now, "findings": findings, "blind_spots": [], "paths": [], "claims": [], "pod_paths": [], "samples": []});
        socket.send(Message::binary([&[0], response(&report).as_bytes()].concat())).ok()?;
    }
    while socket.read().is_ok() {}
    Some(())
}
