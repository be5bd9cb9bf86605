//! Tests `diagnose` on a healthy cluster, and on each kind of fault that `breakage` can make.

use std::{fs, time::Instant};

use serde_json::{Value, json};

use super::{lookups::as_admin, steps};
use crate::{
    cluster::{
        Cluster,
        breakage::{self, KINDS, Scene},
        path,
        workloads::{COREFILE, corefile},
    },
    lab::{
        failures::SAVED_EVIDENCE, pattern::OTHERS, scenarios::containing, wait_until, with_cleanup,
    },
};

steps! {
    a_healthy_lookup_is_called_so: Nothing, quick;
    the_pod_that_is_stuck_is_found_with_its_name: Nothing;
    every_kind_of_fault_gets_its_stage_and_no_wrong_cause: Time;
}

fn a_healthy_lookup_is_called_so(cluster: &Cluster) {
    cluster.client("api");
    let works = |arguments: &str, words: &str| {
        let expected = json!({"healthy": true, "summary": containing(words), "findings": []});
        cluster.expect_status(0, &as_admin(&format!("diagnose {arguments}")), expected);
    };
    works("shop/api www.example.com", "resolves for shop/api, to 192.0.2.80");
    works("shop/api db", "It is not DNS");
    works("shop/api _https._tcp.kubernetes.default --type SRV -c main", "resolves");
    works("shop/api", "DNS works for shop/api");
    cluster.client_with("outsider", json!({"dnsPolicy": "Default"}));
    works("shop/outsider", "DNS works for shop/outsider");
    cluster.expect_status(
        0,
        &as_admin("diagnose"),
        json!({"healthy": true, "summary": "Cluster DNS works"}),
    );
    // Without the permission to send, nothing is called healthy.
    cluster.expect_status(3, "diagnose shop/api db", json!({"healthy": null, "experiments": [], "not_checked": ["~nothing could be tried", OTHERS]}));
    cluster.refuses("diagnose shop/api db -c side", "has no container side, only main");
    let wrong = json!({"stage": "record", "root_cause": "service_record", "next_step": "~Ask for kubernetes.default, which gave"});
    cluster.expect_status(
        1,
        &as_admin("diagnose shop/api kubernetes"),
        json!({"findings": [wrong]}),
    );
}

fn the_pod_that_is_stuck_is_found_with_its_name(cluster: &Cluster) {
    let deployment = |pod: Value| {
        let labels = json!({"app": "web"});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod["spec"]}});
        cluster.apply([crate::cluster::workloads::object(
            "apps/v1",
            "Deployment",
            "shop",
            "web",
            json!({"spec": spec}),
        )]);
    };
    let work = || {
        deployment(breakage::stuck_pod("web", "db"));
        let old = cluster.ready_pods("-n shop -l app=web", 1).remove(0);
        deployment(breakage::stuck_pod("web", "kubernetes"));
        wait_until("the new pod to fail", || cluster.answer("status").1["findings"][0].is_object());
        let finding = json!({"root_cause": "service_record", "names": ["kubernetes"]});
        for target in ["deploy/web -n shop", "-n shop"] {
            let (_, answer) = cluster.expect_answer(
                &as_admin(&format!("diagnose {target}")),
                json!({"findings": [finding]}),
            );
            assert_ne!(answer["findings"][0]["affected"][0]["pod"], old["metadata"]["name"]);
        }
    };
    with_cleanup(work, || _ = cluster.kubectl("-n shop delete deployment web"));
}

/// `FAULTS` names the kinds to make, and `FAULT_SEED` the first seed. Each fault's evidence and text are
/// left in `target/faults`, under the name that `agent/src/tests/faults.rs` expects.
fn every_kind_of_fault_gets_its_stage_and_no_wrong_cause(cluster: &Cluster) {
    let only = std::env::var("FAULTS").unwrap_or_default();
    let first_seed = std::env::var("FAULT_SEED").map_or(0, |seed| seed.parse().unwrap());
    let kinds =
        KINDS.iter().filter(|(kind, _)| only.is_empty() || only.split(',').any(|it| it == *kind));
    let mut wrong = Vec::new();
    let work = || {
        // A recording of this many experiments would fill the agents' memory, in which the sandbox keeps its files.
        cluster.install_whydns("--set extraArgs=null");
        breakage::prepare(cluster);
        cluster.client("unharmed");
        for (seed, (kind, make)) in (first_seed..).zip(kinds) {
            let mut scene = Scene::new(cluster, seed);
            let fault = make(&mut scene);
            scene.client();
            let started = Instant::now();
            let (status, answer) = cluster
                .answer(&as_admin(&format!("diagnose shop/{} {}", scene.victim, fault.name)));
            let seconds = started.elapsed().as_secs_f32();
            keep(cluster, &format!("{kind}.{}.{}", fault.stage, fault.cause.unwrap_or("none")));
            scene.mend();
            let name = if seed % 2 == 0 { "db" } else { "www.example.com" };
            let (status_after, after) =
                cluster.answer(&as_admin(&format!("diagnose shop/unharmed {name}")));
            if status_after != 0 {
                eprintln!("WRONG once {kind} is mended: {}", after["summary"]);
                wrong.push(kind);
            }

            let finding = &answer["findings"][0];
            let said = format!("{} {}", answer["summary"], finding["next_step"]);
            let is_right = status == 1
                && finding["stage"] == fault.stage
                && finding["root_cause"].as_str() == fault.cause
                && said.contains(&fault.words);
            eprintln!(
                "{} {kind} ({seconds:.1} s): {} {} {said}",
                if is_right { "right" } else { "WRONG" },
                finding["stage"],
                finding["root_cause"]
            );
            if !is_right {
                wrong.push(kind);
            }
        }
    };
    with_cleanup(work, || {
        cluster.apply([corefile(COREFILE)]);
        cluster.scale_dns(0, 0);
        cluster.install_whydns("");
    });
    assert!(wrong.is_empty(), "{wrong:?}");
}

fn keep(cluster: &Cluster, name: &str) {
    let folder = crate::target().join("faults");
    let file = folder.join(format!("{name}.json"));
    fs::create_dir_all(&folder).unwrap();
    fs::copy(path(SAVED_EVIDENCE), &file).unwrap();
    let text = cluster.whydns("diagnose -o wide --from").arg(&file).output().unwrap().stdout;
    fs::write(file.with_extension("txt"), text).unwrap();
}
