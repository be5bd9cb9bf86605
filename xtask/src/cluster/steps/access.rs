//! Tests who may read query names, and what everyone else is told.

use std::io::{Read, Write};

use serde_json::json;

use super::{scrape, steps};
use crate::{
    cluster::{
        Cluster, path, plane,
        workloads::{NAME, pod},
    },
    lab::{
        pattern::assert_fits,
        whydns::{Trace, answer_of, binary_path},
    },
};

steps! {
    query_names_reach_only_authorised_readers: Nothing, quick;
    mistakes_have_their_own_messages: Nothing, quick;
    check_explains_credentials: Nothing;
    a_remote_trace_filters_by_pod_and_writes_pcapng: Nothing;
}

fn query_names_reach_only_authorised_readers(cluster: &Cluster) {
    let api = cluster.client("api");
    let host = cluster.client_with("host", json!({"hostNetwork": true}));
    let trace = cluster.trace("--node node-a");
    cluster.near.drop_forwarded_queries();
    assert!(!cluster.resolves(&api, "secret.example.com."));
    trace.finding(json!({"kind": "dropped_on_node"}));
    let public = [
        scrape(&cluster.near),
        cluster.kubectl("-n whydns logs -l app.kubernetes.io/name=whydns --tail -1"),
        cluster.kubectl("get events -A"),
    ];
    assert!(
        public[1].contains("dropped_on_node")
            && public.iter().all(|text| !text.contains("secret.example"))
    );

    let refused = api.within(|| std::net::TcpStream::connect((cluster.near.ip, 9654))).unwrap_err();
    assert_eq!(refused.kind(), std::io::ErrorKind::ConnectionRefused);
    let status = |port: u16, request: String| {
        let mut stream = host.within(|| std::net::TcpStream::connect(("127.0.0.1", port))).unwrap();
        let mut head = [0; 12];
        let _ = stream.write_all(request.as_bytes());
        stream.read_exact(&mut head).unwrap();
        String::from_utf8_lossy(&head[9..]).into_owned()
    };
    let check_status = |method: &str, token: &str| {
        status(
            9654,
            format!(
                "{method} /v1/check HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n",
                token.trim()
            ),
        )
    };
    let token = |arguments: &str| cluster.kubectl(&format!("create token {arguments}"));
    let pods_own_token = cluster
        .kubectl("-n shop exec host -- cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    let reader = token("-n whydns whydns-reader --audience whydns");
    for (method, token, expected) in [
        ("GET", "", "401"),
        ("GET", "guess", "401"),
        ("GET", &pods_own_token, "401"),
        // Any pod can get a token of its own with whydns's audience, so the audience alone must not
        // be enough.
        ("GET", &token("-n shop default --audience whydns"), "403"),
        ("GET", &token("-n whydns whydns-reader"), "401"),
        ("POST", &reader, "405"),
        ("GET", &"x".repeat(200_000), "431"),
        ("GET", &reader, "200"),
    ] {
        assert_eq!(check_status(method, token), expected, "{method} with {token:.40}");
    }
    assert_eq!(status(9653, "GET /v1/trace HTTP/1.1\r\n\r\n".into()), "404");
}

fn mistakes_have_their_own_messages(cluster: &Cluster) {
    cluster.refuses("trace --node node-z", "no node called node-z; it has node-a and node-b");
    cluster.refuses("trace -n shop --pod nobody", "there is no pod shop/nobody");
    cluster.refuses("trace --node node-a --context elsewhere", "elsewhere");
    let stranger = format!("--kubeconfig {}", plane::kubeconfig("stranger").display());
    cluster.refuses(&format!("trace --node node-a {stranger}"), "no permission to list pods");
    for (rule, message) in [
        ("--verb list --resource pods", "create a token"),
        ("--verb create --resource serviceaccounts/token", "port-forward"),
    ] {
        let name = message.replace(' ', "-");
        cluster.kubectl(&format!("-n whydns create role {name} {rule}"));
        cluster
            .kubectl(&format!("-n whydns create rolebinding {name} --role {name} --user stranger"));
        cluster.refuses(
            &format!("trace --node node-a --agent-namespace whydns {stranger}"),
            &format!("no permission to {message}"),
        );
    }

    cluster.apply([json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "windows"}})]);
    cluster.refuses("trace --node windows", "windows has no whydns agent");
    cluster.kubectl("delete node windows");

    // This pod poses as an agent of a later version, which speaks another protocol.
    let answer = r"HTTP/1.1 200 OK\r\nwhydns-protocol: 99\r\nwhydns-version: 9.0.0\r\ncontent-length: 0\r\n\r\n";
    let mut future = pod(
        "future",
        &format!("nc -ll -p 9654 -e sh -c 'read line; printf \"{answer}\"; sleep 1'"),
        json!({}),
    );
    future["metadata"]["labels"]["app.kubernetes.io/name"] = "whydns".into();
    future["metadata"]["annotations"] =
        json!({"whydns/reader": "default", "whydns/prober": "default", "whydns/api-port": "9654"});
    cluster.apply([future]);
    cluster.ready_pods("-n shop", 1);
    cluster.refuses("trace --node node-a", "agents in shop and whydns");
    let admin = plane::kubeconfig("admin");
    cluster.refuses(
        &format!("trace --node node-a --agent-namespace shop --kubeconfig {}", admin.display()),
        "is version 9.0.0 (protocol 99)",
    );
}

fn check_explains_credentials(cluster: &Cluster) {
    for (user, message) in [
        ("unknown", "401 Unauthorized"),
        ("stranger", "403 Forbidden"),
        ("admin", "the API server answers"),
    ] {
        let mut check = cluster.near.whydns("check --node-name node-a -o json");
        let (_, audit) = answer_of(check.env("KUBECONFIG", plane::kubeconfig(user)));
        let mut checks = audit["checks"].as_array().unwrap().iter();
        let said =
            checks.find(|it| it["name"] == "kubernetes").unwrap()["message"].as_str().unwrap();
        assert!(said.contains(message) && (user == "admin" || said.contains("not DNS")), "{audit}");
    }
}

fn a_remote_trace_filters_by_pod_and_writes_pcapng(cluster: &Cluster) {
    let api = cluster.client("api");
    let web = cluster.client("web");
    std::fs::create_dir_all(path("plugins")).unwrap();
    std::os::unix::fs::symlink(binary_path(), path("plugins/kubectl-whydns")).unwrap();
    let pcap = path("remote.pcapng");
    let mut plugin = cluster.command(&format!(
        "kubectl whydns trace -n shop --pod api -o json --pcap {}",
        pcap.display()
    ));
    let search_path = format!("{}:{}", path("plugins").display(), std::env::var("PATH").unwrap());
    let by_pod = Trace::of(plugin.env("PATH", search_path));
    let by_label = cluster.trace("--node Node-A -l 'app in (web)'");
    assert!(
        cluster.resolves(&web, NAME)
            && cluster.resolves(&api, NAME)
            && cluster.resolves(&web, NAME)
    );
    for query in by_label.healthy(4) {
        assert_fits(&query, json!({"client": {"pod": "web"}}));
    }
    for query in by_pod.healthy(2) {
        assert_fits(&query, json!({"client": {"pod": "api"}}));
    }
    let comments =
        cluster.router.run(&format!("tshark -n -r {} -T fields -e frame.comment", pcap.display()));
    assert_eq!(comments, "pod=shop/api verdict=ok\n".repeat(4));
}
