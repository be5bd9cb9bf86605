//! Sends queries of whydns's own, for `diagnose`, `resolve`, `probe` and the schedule. Nothing else in the agent
//! sends any, apart from `check`'s one lookup.
//!
//! The queries go out from ordinary sockets in a pod's network namespace, so they take the way that
//! the pod's own do, and capture judges them like any others.

#![forbid(unsafe_code)]

mod evidence;
mod exchange;
mod inspect;
mod limits;
mod paths;
mod steady;
mod trials;
pub mod twin;
mod vantage;
mod walk;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use whydns_core::{
    counts::Row,
    facts::{
        Facts, PodId,
        probes::{ProbeId, ProbePurpose},
    },
    history::ReportRequest,
    probe::{ProbeReport, TypedName},
    wire::{packet::Endpoint, printable},
};
use whydns_diagnose::model::{Reading, Trial, TrialReport, Unread, corefile};

use self::{
    evidence::OpenProbe,
    exchange::Dispatcher,
    limits::Limits,
    paths::{Expectation, PathPlan, Tested},
    vantage::{Borrowing, Vantage},
};
use super::{
    capture::Control,
    node::{coredns::CorednsFiles, namespaces::Namespace},
};
use crate::api::{
    self, ExperimentsAnswer, ExperimentsRequest, ProbeRequest, ResolveRequest, SteadyQueries,
};

pub use limits::Throttled;

pub struct Prober {
    control: Control,
    /// The namespace of whydns's own pods. A pod elsewhere that has their label is not trusted.
    home: String,
    limits: Arc<Limits>,
    next_id: AtomicU32,
}

impl Prober {
    pub fn new(control: Control, home: String) -> Arc<Self> {
        Arc::new(Self { control, home, limits: Arc::default(), next_id: AtomicU32::new(0) })
    }

    /// Looks a name up as a pod would, and then asks each backend. `credential` is the ID of the token
    /// that the request came with, by which the API server's audit log shows who got it.
    pub async fn resolve(&self, request: ResolveRequest, credential: &str) -> Result<ProbeReport> {
        let _turn = self.limits.admit()?;
        let ResolveRequest { namespace, pod, host_network, .. } = request.clone();
        log(&format!("a lookup as {namespace}/{pod}"), &request.asked_by, credential);
        let (vantage, facts) = vantage::of_pod(&self.control, &request).await?;
        let plan = PathPlan::of_backends(&vantage, &facts);
        let notes = plan.notes.clone();
        let id = self.new_id();
        let open_probe = OpenProbe::open(&self.control, id).await?;
        let of_lookup = self.dispatcher(&vantage, ProbePurpose::Lookup(id), &facts);
        let of_paths = self.dispatcher(&vantage, ProbePurpose::Path(id), &facts);
        let (walk, tested) = vantage
            .enter(async move |vantage| {
                let looking_up = walk::look_up(&of_lookup, vantage, &request.name, request.libc);
                if vantage.hosts_entries(&request.name).is_empty() {
                    let (walk, tested) =
                        tokio::join!(looking_up, plan.test_cluster_name(&of_paths));
                    let tested = paths::repeat_lookup(&of_paths, tested, &walk).await;
                    (walk, tested)
                } else {
                    (looking_up.await, Vec::new())
                }
            })
            .await?;
        let pod = Some((namespace.into(), pod.into()));
        let wanted = ReportRequest { pod, host_network, ..ReportRequest::default() };
        open_probe.close(wanted, Some(walk), tested, notes).await
    }

    /// Tests the DNS Service and each of its backends. Steady queries end once `requester` has gone.
    pub async fn probe(
        &self,
        request: ProbeRequest,
        credential: &str,
        requester: Weak<()>,
    ) -> Result<ProbeReport> {
        let _turn = self.limits.admit()?;
        let names = request
            .names
            .split_terminator(',')
            .map(str::parse)
            .collect::<Result<Vec<_>, _>>()
            .map_err(anyhow::Error::msg)?;
        ensure!(
            names.len() <= api::MAX_NAMES,
            "one probe may have at most {} names",
            api::MAX_NAMES
        );
        log("a probe", &request.asked_by, credential);
        let id = self.new_id();
        let open_probe = OpenProbe::open(&self.control, id).await?;
        let (tested, notes) = self.test_paths(ProbePurpose::Path(id), names.clone()).await?;
        let mut report = open_probe.close(ReportRequest::default(), None, tested, notes).await?;
        if let Some(steady) = request.steady {
            report.steady = Some(self.keep_asking(&names, steady, requester).await?);
        }
        Ok(report)
    }

    /// Asks the nameserver of the node's pods, as they would.
    async fn keep_asking(
        &self,
        names: &[TypedName],
        steady: SteadyQueries,
        requester: Weak<()>,
    ) -> Result<Row> {
        let (vantages, facts) =
            vantage::for_probe(&self.control, &self.home, Borrowing::AnyPod).await?;
        let vantage = vantages.into_iter().next().context("there is no place to probe from")?;
        let service = vantage.within_reach(facts.cluster_dns().iter().copied()).pop();
        let ip =
            vantage.first_nameserver().or(service).context("it does not know the DNS Service")?;
        let outside = names.iter().map(|name| (name.itself().clone(), Expectation::Existence));
        let names =
            Vec::from_iter(outside.chain(PathPlan::of_backends(&vantage, &facts).cluster_name()));
        let dispatcher = Dispatcher {
            timeout: trials::PATIENCE,
            ..self.dispatcher(&vantage, ProbePurpose::Path(self.new_id()), &facts)
        };
        tracing::info!(
            "keeping up {} queries a second for {:?}",
            steady.each_second,
            steady.duration
        );
        let server = Endpoint { ip, port: 53 };
        vantage
            .enter(async move |_| {
                steady::keep_asking(&dispatcher, server, &names, steady, requester).await
            })
            .await
    }

    /// Does one round of an investigation. A step that fails costs only its own result.
    pub async fn experiment(
        &self,
        request: ExperimentsRequest,
        credential: &str,
    ) -> Result<ExperimentsAnswer> {
        let ExperimentsRequest { asked_by, run, inspections, trials } = request;
        ensure!(
            inspections.len() + trials.len() <= api::MAX_STEPS,
            "one request may have at most {} steps",
            api::MAX_STEPS
        );
        let _turn = self.limits.admit_round(run)?;
        log("experiments", &asked_by, credential);
        let (facts, namespaces) = vantage::survey(&self.control).await?;
        let facts = Arc::new(facts);
        let places: BTreeSet<_> = inspections
            .iter()
            .map(|it| &it.place)
            .chain(trials.iter().map(|it| &it.from))
            .collect();
        let vantages: BTreeMap<_, _> = places
            .into_iter()
            .map(|place| (place, vantage::at(place, &facts, &namespaces).map_err(unread)))
            .collect();
        let upstreams =
            if trials.is_empty() { Vec::new() } else { upstreams(namespaces, &facts).await? };

        let inspecting = inspections.iter().map(async |it| {
            let reading = match vantages[&it.place].clone() {
                Ok(vantage) => {
                    inspect::inspect(it.aspect.clone(), vantage, facts.clone(), &self.control)
                        .await
                        .with_context(|| it.place.to_string())
                        .map_err(unread)
                }
                Err(why) => Err(why),
            };
            (it.clone(), reading)
        });
        let sending = vantages.iter().map(async |(place, vantage)| {
            let own: Vec<_> =
                trials.iter().filter(|trial| trial.from == **place).cloned().collect();
            let results = match vantage {
                Ok(vantage) => {
                    self.run_trials(vantage.clone(), &own, &upstreams, &facts).await.map_err(unread)
                }
                Err(why) => Err(why.clone()),
            };
            let results = results.unwrap_or_else(|why| vec![Err(why); own.len()]);
            own.into_iter().zip(results)
        });
        let (inspections, trials) = tokio::join!(join_all(inspecting), join_all(sending));
        Ok(ExperimentsAnswer { inspections, trials: trials.into_iter().flatten().collect() })
    }

    async fn run_trials(
        &self,
        vantage: Vantage,
        all: &[Trial],
        upstreams: &[Endpoint],
        facts: &Facts,
    ) -> Result<Vec<Reading<TrialReport>>> {
        let id = self.new_id();
        let open_probe = OpenProbe::open(&self.control, id).await?;
        let dispatcher = Dispatcher {
            timeout: trials::PATIENCE,
            ..self.dispatcher(&vantage, ProbePurpose::Path(id), facts)
        };
        let allowed: Vec<_> = all
            .iter()
            .map(|trial| {
                trials::ensure_allowed(trial, &vantage, upstreams, facts).map(|()| trial.clone())
            })
            .collect();

        let send = async move |_: &Vantage| {
            join_all(allowed.into_iter().map(async |trial| trials::run(&dispatcher, &trial?).await))
                .await
        };
        let results = vantage.enter(send).await?;
        let records = open_probe.seen().await?;
        Ok(results
            .into_iter()
            .map(|result| Ok(trials::report(&result.map_err(unread)?, &records)))
            .collect())
    }

    /// Probes every so often, for ever. The node's own findings tell what comes of it.
    pub async fn follow_schedule(&self, every: Duration, name: Option<TypedName>) {
        // Each agent starts at its own point in the period, so that a cluster's do not all ask at once.
        let phase = f64::from(jiff::Timestamp::now().subsec_microsecond() % 1000) / 1000.0;
        let mut pause = every.mul_f64(phase);
        loop {
            tokio::time::sleep(std::mem::replace(&mut pause, every)).await;
            tracing::info!(asked_by = "the schedule", "sending a probe");
            if let Err(error) =
                self.test_paths(ProbePurpose::Scheduled, Vec::from_iter(name.clone())).await
            {
                tracing::warn!("the scheduled probe was not sent: {error:#}");
            }
        }
    }

    async fn test_paths(
        &self,
        purpose: ProbePurpose,
        names: Vec<TypedName>,
    ) -> Result<(Vec<Tested>, Vec<String>)> {
        // What the schedule finds is told in Events and alerts, which must not name an application
        // for queries that it never sent.
        let borrowing = if purpose == ProbePurpose::Scheduled {
            Borrowing::OwnPodOnly
        } else {
            Borrowing::AnyPod
        };
        let (vantages, facts) = vantage::for_probe(&self.control, &self.home, borrowing).await?;
        let plans = PathPlan::for_each(&vantages, &facts)?;
        let notes = plans.iter().flat_map(|plan| plan.notes.clone()).collect();
        let runs = vantages.into_iter().zip(plans).map(|(vantage, plan)| {
            let dispatcher = self.dispatcher(&vantage, purpose, &facts);
            let names = names.clone();
            let watched = if purpose == ProbePurpose::Scheduled {
                facts.settings.watched_names.clone()
            } else {
                Vec::new()
            };
            vantage.enter(async move |_| plan.test_names(&dispatcher, &names, &watched).await)
        });
        Ok((try_join_all(runs).await?.into_iter().flatten().collect(), notes))
    }

    fn new_id(&self) -> ProbeId {
        ProbeId(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    fn dispatcher(&self, vantage: &Vantage, purpose: ProbePurpose, facts: &Facts) -> Dispatcher {
        Dispatcher {
            capture: Some((self.control.clone(), purpose)),
            limits: self.limits.clone(),
            pod: vantage.pod,
            timeout: facts.settings.timeout,
        }
    }
}

/// Logs a request. The name that is asked for stays out of the log, like every query's name.
fn log(what: &str, asked_by: &str, credential: &str) {
    let asked_by = printable(asked_by);
    tracing::info!(%asked_by, %credential, "sending {}", printable(what));
}

fn unread(error: anyhow::Error) -> Unread {
    Unread::new(format!("{error:#}"))
}

/// The servers that this node's DNS pods forward to. Any other pod could have a Corefile too, and is not trusted.
async fn upstreams(
    mut namespaces: BTreeMap<PodId, Namespace>,
    facts: &Facts,
) -> Result<Vec<Endpoint>> {
    namespaces.retain(|id, _| facts.pods.get(id).is_some_and(|pod| facts.is_dns_pod(pod)));
    let read = move || {
        let files = namespaces.values().filter_map(CorednsFiles::find);
        files.flat_map(|files| corefile::upstreams(&files.corefile, &files)).collect()
    };
    Ok(tokio::task::spawn_blocking(read).await?)
}
