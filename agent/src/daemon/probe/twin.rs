//! Runs the experiments of `diagnose --unprivileged`, inside a pod that is set up like the one in question.

use std::{fs, sync::Arc};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use whydns_core::{
    facts::{BackendRef, Inside, resolv_conf::ResolvConf},
    probe::hosts_entries,
};
use whydns_diagnose::model::{
    Aspect, Inspected, Inspection, LookupSettings, Trial, TrialReport, Unread,
};

use super::{exchange::Dispatcher, inspect::own_settings, trials, unread, vantage::nameservers};
use crate::{
    api::{ExperimentsAnswer, ExperimentsRequest},
    daemon::node::network,
};

pub struct Twin {
    inside: Inside,
    hosts: String,
    /// What the kubelet gives a pod that has the usual settings.
    usual: ResolvConf,
    dispatcher: Dispatcher,
}

impl Twin {
    pub fn new(usual_resolv_conf: &str) -> Result<Self> {
        let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
        let mut inside = network::inspect(&[]);
        inside.add_resolv_conf(&read("/etc/resolv.conf")?);
        Ok(Self {
            inside,
            hosts: read("/etc/hosts")?,
            usual: ResolvConf::read(usual_resolv_conf),
            dispatcher: Dispatcher {
                capture: None,
                limits: Arc::default(),
                pod: None,
                timeout: trials::PATIENCE,
            },
        })
    }

    pub async fn experiment(&self, request: ExperimentsRequest) -> ExperimentsAnswer {
        let inspections = request.inspections.into_iter().map(|inspection| {
            let reading = match &inspection {
                Inspection { place, aspect: Aspect::Settings { name } } if place.pod.is_some() => {
                    Ok(Inspected::Settings(self.settings(name)))
                }
                _ => Err(Unread::new(
                    "the node's routes and settings, which only a privileged agent can read",
                )),
            };
            (inspection, reading)
        });
        let trials = request.trials.into_iter().map(async |trial| {
            let report = self.run(&trial).await.map_err(unread);
            (trial, report)
        });
        ExperimentsAnswer { inspections: inspections.collect(), trials: join_all(trials).await }
    }

    async fn run(&self, trial: &Trial) -> Result<TrialReport> {
        let mut known = nameservers(&self.inside).into_iter().chain(self.usual.nameservers.clone());
        ensure!(
            trial.from.pod.is_some()
                && trial.server.port == 53
                && known.any(|ip| ip == trial.server.ip),
            "queries from anywhere but the pod, or to anything but its nameservers and cluster DNS"
        );
        Ok(trials::report(&trials::run(&self.dispatcher, trial).await?, &[]))
    }

    /// The pods of cluster DNS are unknown here, so its address stands for them all.
    fn settings(&self, name: &str) -> LookupSettings {
        let first = self.usual.nameservers.first();
        LookupSettings {
            is_edited: Some(false),
            hosts: hosts_entries(&self.hosts, name),
            cluster_dns: self.usual.nameservers.clone(),
            backends: Vec::from_iter(first.map(|&ip| BackendRef {
                ip,
                port: 53,
                pod: None,
                node: None,
            })),
            cluster_domains: Vec::from_iter(
                self.usual.search.cluster_domain().map(|it| it.typed()),
            ),
            ..own_settings(name, &self.inside)
        }
    }
}
