//! Reads what the diagnosis wants from the agents, Kubernetes, Prometheus and AWS, with the operator's
//! own credentials. It does I/O and nothing else: what any of it means is decided in the core.

#![forbid(unsafe_code)]

mod agents;
mod ask;
mod aws;
mod changes;
pub mod ephemeral;
pub mod files;
mod missing_agents;
mod objects;
mod progress;
pub mod prometheus;
pub mod remote;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use tokio::{sync::OnceCell, time::Instant};
use whydns_core::{history::RUN_UP, time::earlier};
use whydns_diagnose::{
    model::{
        Clients, Evidence, Question, Reading, ReportKey, Request, ServiceDirectory, ServiceName,
        Topic, Unread,
    },
    wants,
};

use self::{
    aws::AwsReader,
    prometheus::PrometheusServer,
    remote::{ApiServer, Forbidden},
};
use crate::api::{self, ExperimentsRequest};

pub use agents::{Fleet, LiveFleet};

/// Each round can only follow up what the one before has read. The longest chain is an investigation that
/// ends at a NetworkPolicy.
const MAX_ROUNDS: usize = 16;
/// How long after the first round another may still begin.
const FOLLOW_UP: Duration = Duration::from_secs(45);
/// How many requests, other than those that go to every node, are under way at once.
const AT_ONCE: usize = 32;

/// Serves the diagnosis's requests until it has no more. What cannot be read is noted in the evidence,
/// and only a lack of access to the agents or to Prometheus is an error.
pub async fn gather(
    cluster: &ApiServer,
    fleet: &impl Fleet,
    prometheus: Option<&PrometheusServer>,
    question: &Question,
) -> Result<Evidence> {
    let gatherer = Gatherer {
        cluster,
        fleet,
        prometheus,
        question,
        evidence: RefCell::new(Evidence {
            cluster: cluster.name.clone(),
            nodes: fleet.nodes().into(),
            ..Evidence::default()
        }),
        services: OnceCell::new(),
        aws: AwsReader::default(),
        user: OnceCell::new(),
        run: fastrand::u64(..),
    };
    let mut deadline = None;
    for _ in 0..MAX_ROUNDS {
        let requests = wants(&gatherer.evidence.borrow(), question);
        if requests.is_empty() || deadline.is_some_and(|deadline| Instant::now() > deadline) {
            break;
        }
        gatherer.serve_all(requests).await?;
        deadline.get_or_insert(Instant::now() + FOLLOW_UP);
    }
    Ok(gatherer.evidence.into_inner())
}

struct Gatherer<'a, F> {
    cluster: &'a ApiServer,
    fleet: &'a F,
    prometheus: Option<&'a PrometheusServer>,
    question: &'a Question,
    evidence: RefCell<Evidence>,
    /// Every Service's name. It is listed at most once, and never enters the evidence.
    services: OnceCell<Reading<ServiceDirectory>>,
    aws: AwsReader,
    user: OnceCell<String>,
    /// The number by which agents know the rounds of this command.
    run: u64,
}

/// A request that may go to thousands of nodes, which then share one deadline.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Broadcast {
    Report { clients: Clients, waits_anyway: bool },
    Names,
    Experiment(Box<Topic>),
}

impl<F: Fleet> Gatherer<'_, F> {
    async fn serve_all(&self, requests: Vec<Request>) -> Result<()> {
        let mut broadcasts = BTreeMap::<_, Vec<_>>::new();
        let mut rounds = BTreeMap::<_, ExperimentsRequest>::new();
        let mut others = Vec::new();
        for request in requests {
            match request {
                Request::Report(ReportKey { node, clients, waits_anyway }) => broadcasts
                    .entry(Broadcast::Report { clients, waits_anyway })
                    .or_default()
                    .push(node),
                Request::Names(node) => broadcasts.entry(Broadcast::Names).or_default().push(node),
                Request::Experiment(node, topic) => {
                    broadcasts.entry(Broadcast::Experiment(topic.into())).or_default().push(node)
                }
                Request::Trial(trial) => {
                    rounds.entry(trial.from.node.clone()).or_default().trials.push(trial)
                }
                Request::Inspection(it) => {
                    rounds.entry(it.place.node.clone()).or_default().inspections.push(it)
                }
                other => others.push(other),
            }
        }
        let broadcasts = broadcasts.into_iter().map(|(what, nodes)| self.broadcast(what, nodes));
        let others = stream::iter(others)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, |request| self.serve(request));
        let rounds = join_all(rounds.into_iter().map(|(node, round)| self.experiment(node, round)));
        tokio::try_join!(try_join_all(broadcasts), others, rounds.map(anyhow::Ok)).map(drop)
    }

    /// Has one node do its part of a round. What is past the limit of one request waits for the next round.
    async fn experiment(&self, node: String, mut round: ExperimentsRequest) {
        round.inspections.truncate(api::MAX_STEPS);
        round.trials.truncate(api::MAX_STEPS - round.inspections.len());
        let round = ExperimentsRequest { asked_by: self.user().await, run: self.run, ..round };
        let answer = reading(ask::round(self.fleet, &node, &round).await);
        let mut evidence = self.evidence.borrow_mut();
        match answer {
            Ok(answer) => {
                evidence.inspections.0.extend(answer.inspections);
                evidence.trials.0.extend(answer.trials);
            }
            Err(why) => {
                let why = Unread::new(format!("nothing could be tried on {node}: {why}"));
                evidence
                    .inspections
                    .0
                    .extend(round.inspections.into_iter().map(|it| (it, Err(why.clone()))));
                evidence.trials.0.extend(round.trials.into_iter().map(|it| (it, Err(why.clone()))));
            }
        }
    }

    async fn user(&self) -> String {
        self.user.get_or_init(|| self.cluster.user_name()).await.clone()
    }

    async fn broadcast(&self, what: Broadcast, nodes: Vec<String>) -> Result<()> {
        let Self { fleet, question, evidence, .. } = self;
        match what {
            Broadcast::Report { clients, waits_anyway } => {
                let mut window = question.window.clone();
                window.wait |= waits_anyway;
                let mut reports = ask::reports(*fleet, nodes, &clients, &window).await?;
                if let Some(namespace) = &window.namespace {
                    let observations =
                        reports.values_mut().flatten().flat_map(|it| &mut it.report.observations);
                    observations.for_each(|it| it.narrow_to(namespace));
                }
                let keyed = reports.into_iter().map(|(node, report)| {
                    (ReportKey { node, clients: clients.clone(), waits_anyway }, report)
                });
                evidence.borrow_mut().reports.0.extend(keyed);
            }
            Broadcast::Names => {
                let names = ask::names(*fleet, nodes, &question.window).await?;
                evidence.borrow_mut().names.0.extend(names);
            }
            Broadcast::Experiment(topic) => {
                let sent = ask::experiments(*fleet, nodes.clone(), &topic, self.user().await).await;
                // An investigation goes on without the queries that it may not send.
                let experiments = if question.sends_queries() {
                    sent?
                } else {
                    reading(sent).unwrap_or_else(|why| {
                        nodes.into_iter().map(|node| (node, Err(why.clone()))).collect()
                    })
                };
                evidence.borrow_mut().experiments.0.extend(experiments);
            }
        }
        Ok(())
    }

    async fn serve(&self, request: Request) -> Result<()> {
        let Self { cluster, fleet, question, evidence, .. } = self;
        match request {
            Request::Report(_)
            | Request::Names(_)
            | Request::Experiment(..)
            | Request::Trial(_)
            | Request::Inspection(_) => {}
            Request::Audit(node) => {
                let audit = ask::audit(*fleet, &node).await?;
                evidence.borrow_mut().audits.0.insert(node, Ok(audit));
            }
            Request::Arrivals(key) => {
                let arrivals = reading(ask::arrivals(*fleet, &key).await);
                evidence.borrow_mut().arrivals.0.insert(key, arrivals);
            }
            Request::Objects(query, trim) => {
                let objects = reading(objects::read(cluster, &query, trim).await);
                evidence.borrow_mut().objects.0.insert(query, objects);
            }
            Request::DnsService => {
                let service = reading(objects::dns_service(cluster).await);
                evidence.borrow_mut().dns_service = Some(service);
            }
            Request::Corefile(map) => {
                let corefile = reading(objects::corefile(cluster, &map).await);
                evidence.borrow_mut().corefiles.0.insert(map, corefile);
            }
            Request::Review(map) => {
                let review = reading(objects::review(cluster, &map).await);
                evidence.borrow_mut().reviews.0.insert(map, review);
            }
            Request::Kubelet(node) => {
                let settings = reading(objects::kubelet(cluster, &node).await);
                evidence.borrow_mut().kubelets.0.insert(node, settings);
            }
            Request::Vpc(node) => {
                let vpc = reading(self.aws.vpc(cluster, &node).await);
                evidence.borrow_mut().vpcs.0.insert(node, vpc);
            }
            Request::Log(key) => {
                let lines = reading(objects::log(cluster, &key).await);
                evidence.borrow_mut().logs.0.insert(key, lines);
            }
            Request::ServiceName(key) => {
                let only = question.is_unprivileged.then_some(&*key.namespace);
                let services = self
                    .services
                    .get_or_init(async || reading(objects::service_directory(cluster, only).await))
                    .await;
                let find =
                    if only.is_some() { ServiceName::find_at_home } else { ServiceName::find };
                let meant = services.as_ref().map(|all| find(&key.name, &key.namespace, all));
                evidence.borrow_mut().service_names.0.insert(key, meant.map_err(Unread::clone));
            }
            Request::CloudPath(crossing) => {
                let path = reading(self.aws.read(cluster, &crossing).await);
                evidence.borrow_mut().cloud_paths.0.insert(crossing, path);
            }
            Request::MissingAgents => {
                let absent =
                    reading(missing_agents::read(cluster, fleet.nodes_without_agents()).await);
                evidence.borrow_mut().missing_agents = Some(absent);
            }
            Request::Metrics => {
                if let Some(server) = self.prometheus {
                    let metrics = server.read(&question.window, fleet.nodes()).await?;
                    evidence.borrow_mut().metrics = Some(Ok(metrics));
                }
            }
            Request::Changes => {
                let window = &question.window;
                let span = earlier(window.since, RUN_UP)..window.end();
                let changes = changes::during(cluster, span, window.namespace.as_deref()).await;
                evidence.borrow_mut().changes = Some(changes.into_iter().map(reading).collect());
            }
        }
        Ok(())
    }
}

pub fn reading<T>(result: Result<T>) -> Reading<T> {
    result.map_err(|error| match error.downcast_ref() {
        // That error's own advice is to get the chart's roles, which do not cover everything.
        Some(Forbidden(act)) => Unread::new(format!("you have no permission to {act}")),
        None => Unread::new(format!("{error:#}")),
    })
}
