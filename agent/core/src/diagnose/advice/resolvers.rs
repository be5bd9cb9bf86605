//! Advice on what resolvers do with queries.

use std::time::Duration;

use super::{Advice, Brief};
use crate::{
    diagnose::{Leg, Reason, case::Detail},
    phrases::{count, quoted},
};

impl Brief<'_> {
    pub(super) fn unavailable(&self) -> Advice {
        let queries = self.queries();
        let server = self.server();
        let were = self.were();
        match self.cause.reason {
            Some(Reason::NoEndpoints) => {
                let (namespace, name) = self.facts.cluster.service.as_ref().map_or(("", ""), |it| (&it.namespace, &it.name));
                (
                    format!("The DNS Service {namespace}/{name} had no ready endpoint for {queries}"),
                    format!("See why its pods are not ready: `kubectl -n {} describe pods -l k8s-app=kube-dns`", quoted(namespace)),
                )
            }
            Some(Reason::NotListening) => (
                format!("Nothing listens at {server}: {queries} reached it and {were} turned away"),
                "The resolver there has stopped, or listens on another port or address: check its restarts and its log, and the Service's targetPort".into(),
            ),
            Some(Reason::Overloaded) => (
                format!("{server} is not keeping up: its receive buffer was full for {queries}"),
                "Give the resolver more CPU or more replicas (look for CPU throttling), or raise net.core.rmem_default".into(),
            ),
            _ => (
                format!("{queries} {were} delivered to {server} on {} and never answered", self.node()),
                "The network is not at fault. Read that resolver's log: it is stuck, or waiting for an upstream that does not answer".into(),
            ),
        }
    }

    pub(super) fn bad_reply(&self) -> Advice {
        let queries = self.queries();
        let server = self.server();
        let node = self.node();
        let example = &self.case.example;
        let Some(source) =
            example.reply_source.filter(|_| self.cause.reason == Some(Reason::WrongSource))
        else {
            return (
                format!("{server} sent replies that are not valid DNS to {queries}"),
                "Capture one with `whydns trace --failures --pcap bad.pcapng`, and look for a middlebox or proxy that rewrites DNS".into(),
            );
        };
        let sysctl = if source.ip.is_ipv4() {
            "net.bridge.bridge-nf-call-iptables"
        } else {
            "net.bridge.bridge-nf-call-ip6tables"
        };
        let step = if example.backend == Some(source) {
            format!(
                "The reply skipped the node's NAT, as it does within a bridge without br_netfilter. On {node}: `modprobe br_netfilter` and `sysctl -w {sysctl}=1`"
            )
        } else {
            "Make the resolver answer from the address that it is asked on, by binding it to that address".into()
        };
        (
            format!(
                "Replies to {queries} came from {} instead of {server}, so the client discards them",
                source.ip
            ),
            step,
        )
    }

    pub(super) fn error_answer(&self) -> Advice {
        let code = self.cause.reason.filter(|&reason| reason != Reason::Other);
        let code = code.map_or("an error".into(), |reason| reason.to_string().to_uppercase());
        let step = match (self.cause.reason, self.case.example.leg) {
            (Some(Reason::Servfail), Leg::Client | Leg::Server) => {
                format!("The path to the resolver works; it could not get the answer. Trace on {} and look at the upstream leg, or read the resolver's log", self.backend_host())
            }
            (Some(Reason::Refused), _) => "The resolver does not serve this client or this zone: check its ACLs and forwarding rules".into(),
            _ => "The path works, so read the resolver's log; `whydns trace --failures` shows the names".into(),
        };
        (format!("{} answered {code} to {}", self.server(), self.queries()), step)
    }

    pub(super) fn slow(&self) -> Advice {
        let mean = Duration::from_micros(self.case.amount / self.case.queries.max(1));
        (
            format!(
                "{} answered {} only after the timeout, in {:.1} s on average",
                self.server(),
                self.queries(),
                mean.as_secs_f64()
            ),
            format!(
                "The path works. Check that resolver's CPU throttling, and trace on {} to time its upstream",
                self.backend_host()
            ),
        )
    }

    pub(super) fn search_path(&self) -> Advice {
        let Detail::Workload(workload) = &self.cause.detail else { return Advice::default() };
        let needed = self.case.queries;
        let wasted = self.case.amount;
        let factor = (needed + wasted) as f64 / needed.max(1) as f64;
        (
            format!("The search list makes {workload} send {factor:.0} times the queries that it needs for full names: {} for {needed}", count(needed + wasted, "query")),
            "Set the dnsConfig option ndots to 2 in its pod template, or end external names with a dot".into(),
        )
    }
}
