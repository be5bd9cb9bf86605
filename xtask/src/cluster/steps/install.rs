//! Tests that the chart installs from a registry, and that `status` says why agents are missing.

use serde_json::{Value, json};

use super::steps;
use crate::{
    cluster::{Cluster, REGISTRY, path},
    lab::{pattern::OTHERS, wait_until, whydns::binary},
    package::VERSION,
    process::Run,
};

steps! {
    status_says_why_agents_are_missing: Nothing;
    a_release_installs_from_a_registry: Registry;
}

/// A pattern for an answer in which some node lacks its agent for this `cause`.
fn missing_for(cause: &str) -> Value {
    json!({"missing_agents": [{"cause": cause}, OTHERS]})
}

fn status_says_why_agents_are_missing(cluster: &Cluster) {
    // A pod's state lags behind its Events, and for that moment its cause is unknown.
    let meanwhile = ["starting", "unknown"].map(missing_for);
    let await_cause = |missing: Value| {
        let status = super::lookups::as_admin("status");
        let named = json!({"missing_agents": [missing]});
        let (_, answer) = cluster.await_change(&status, &meanwhile, named);
        answer["missing_agents"][0]["next_step"].as_str().unwrap().to_owned()
    };
    let reinstall = |flags: &str| {
        cluster.command("helm uninstall --namespace whydns --ignore-not-found whydns").must_read();
        cluster.ready_pods("-n whydns", 0);
        cluster.apply_chart(flags);
    };
    cluster.without_whydns(|| {
        await_cause(json!({"cause": "not_installed", "nodes": ["node-a", "node-b"]}));

        cluster.kubectl("create namespace whydns");
        cluster.kubectl("label namespace whydns pod-security.kubernetes.io/enforce=baseline");
        reinstall("");
        let next_step =
            await_cause(json!({"cause": "pod_security", "message": "~violates PodSecurity"}));
        for suggested in next_step.split('`').skip(1).step_by(2) {
            cluster.command(suggested).must_read();
        }
        // The chart's own roles are enough to be told why, and here there is nothing left to tell.
        let (_, answer) = cluster.await_change(
            "status",
            &["pod_security", "starting", "unknown"].map(missing_for),
            json!({"nodes_reporting": 2}),
        );
        assert!(answer["missing_agents"].is_null(), "{answer}");

        reinstall(&format!("--set image.repository={REGISTRY}/absent"));
        let unpulled = json!({"cause": "image_pull", "message": "~/absent:dev"});
        let named = json!({"missing_agents": [unpulled]});
        assert_eq!(cluster.await_change("status", &meanwhile, named).0, 3);
        reinstall("--set resources.requests.cpu=500");
        await_cause(json!({"cause": "scheduling", "message": "~Insufficient cpu"}));
        reinstall("--set extraArgs={--no-such-flag}");
        await_cause(json!({"cause": "crashing", "next_step": "~logs --previous"}));
        reinstall(r"--set 'nodeSelector.kubernetes\.io/hostname=node-b'");
        await_cause(json!({"cause": "not_selected", "nodes": ["node-a"]}));
        cluster.kubectl("-n whydns create quota none --hard pods=0");
        reinstall("");
        await_cause(json!({"cause": "quota", "message": "~quota"}));
        cluster.kubectl("-n whydns delete quota none");
    });
}

fn a_release_installs_from_a_registry(cluster: &Cluster) {
    let cache = std::path::PathBuf::from(std::env::var("LAB_TOOLS").unwrap());
    let config = json!({"version": "0.1", "http": {"addr": REGISTRY}, "storage": {"filesystem": {"rootdirectory": path("registry")}}});
    std::fs::write(path("registry.yaml"), config.to_string()).unwrap();
    let registry = cache.join("docker-registry/usr/bin/docker-registry");
    cluster.router.daemon(
        "registry",
        &format!("{} serve {}", registry.display(), path("registry.yaml").display()),
    );
    wait_until("the registry", || {
        cluster.router.succeeds(&format!("curl --silent --fail {REGISTRY}/v2/"))
    });

    let mut release =
        cluster.command(&format!("'{}' release", std::env::current_exe().unwrap().display()));
    release.args(["--push", REGISTRY, "--plain-http", "--out"]).arg(path("dist"));
    let binaries = std::path::PathBuf::from(std::env::var("LAB_IMAGE").unwrap());
    release.arg("--prebuilt").arg(binaries.parent().unwrap());
    release.env("XDG_CACHE_HOME", cache.parent().unwrap()).must_read();
    let image = format!("{REGISTRY}/whydns:{VERSION}");
    let index =
        cluster.router.run(&format!("skopeo inspect --raw --tls-verify=false docker://{image}"));
    assert!(index.contains("amd64") && index.contains("arm64"), "{index}");

    let agents_answer = || {
        for agent in cluster.ready_pods("-n whydns", 2) {
            assert_eq!(agent["spec"]["containers"][0]["image"], image);
        }
        cluster.command(&format!("{} probe", binary())).must_read();
    };
    cluster.without_whydns(|| {
        let chart = format!("oci://{REGISTRY}/charts/whydns --version {VERSION} --plain-http");
        let names = "--set fullnameOverride=dns-doctor,podLabels.team=net,priorityClassName=system-node-critical";
        let mut install = cluster.command(&format!("helm install --namespace whydns --create-namespace {names} any {chart}"));
        assert!(install.must_read().contains("whydns status"));
        agents_answer();
        assert_eq!(cluster.list("pods -n whydns -l team=net")[0]["spec"]["serviceAccountName"], "dns-doctor");
        cluster.command("helm uninstall --namespace whydns any").must_read();
        cluster.ready_pods("-n whydns", 0);

        let manifest = path("dist/whydns.yaml");
        cluster.kubectl(&format!("apply -f {}", manifest.display()));
        agents_answer();
        cluster.kubectl(&format!("delete -f {}", manifest.display()));
    });
    cluster.router.stop_daemon("registry");
}
