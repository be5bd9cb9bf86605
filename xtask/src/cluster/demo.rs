//! `cargo xtask demo --cluster`: the same faults on real Kubernetes, seen from a laptop.

use anyhow::{Result, ensure};

use super::{Cluster, workloads::NAME};
use crate::{
    demo::{Screen, say},
    lab::{sandbox, whydns::binary},
};

pub fn tour(cluster: &Cluster) -> Result<()> {
    let (api, _) = (cluster.client("api"), cluster.scale_dns(1, 1));
    say("CoreDNS runs on node-a and node-b. From a laptop: whydns trace --node node-a -n shop");
    let screen = Screen::start(&mut cluster.whydns("trace --node node-a -n shop"))?;
    ensure!(cluster.resolves(&api, NAME), "the healthy cluster does not resolve");
    screen.until("NOERROR")?;

    say("1. A security group closes port 53 between the node groups.");
    cluster.block();
    let mut lost = 0;
    while lost < 3 {
        lost += 2 - api.ask(cluster.service, 2);
    }
    screen.until("FAULT path_blocked")?;

    say("2. The kubelet's clusterDNS is set to two addresses joined by a comma, and a pod starts.");
    cluster.near.start_kubelet(&["169.254.20.10,172.20.0.10".into()]);
    ensure!(!cluster.resolves(&cluster.client("worker"), NAME), "the pod has cluster DNS");
    screen.until("FAULT wrong_nameserver")?;
    screen.stop()
}

pub fn shell(cluster: &Cluster) -> Result<()> {
    cluster.client("api");
    println!(
        "You are on the operator's laptop, which is also the VPC's router.\n\n  \
         kubectl get pods -A\n  whydns trace -n shop --pod api &\n  kubectl -n shop exec api -- getent hosts kubernetes.default\n  \
         nft add rule inet filter groups udp dport 53 drop  # a security group\n  whydns check --node node-a\n\n\
         Everything goes away when you exit."
    );
    let start_up = format!("PS1='laptop# '; unset HISTFILE\nwhydns() {{ {} \"$@\"; }}\n", binary());
    cluster.command("bash --rcfile").arg(sandbox::file("bashrc", start_up)).arg("-i").status()?;
    Ok(())
}
