//! A fleet of agents on the virtual clock, which answer as real ones do, in JSON.

use crate::gather::gather;
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;
use whydns_core::{
    correlate::Point,
    facts::{PodId, resolv_conf::ResolvConf},
    history::{History, RecordedChange, ReportRequest},
    probe::{Libc, PathTest, ProbeReport, SentQuery, ServerRole, WalkReport},
    record::Asked,
    testing::{
        build,
        rig::{self, IN, OUT, Rig, back, client},
        scenario::{play, prelude::*, take},
    },
    time::{Calendar, Time},
    wire::packet::Route,
};
use whydns_diagnose::model::{
    ClusterNode, Diagnosis, HostnameLookup, NodeAudit, PodTarget, Question, Topic, Unread,
};

use super::objects::Objects;
use crate::{
    api::{self, HistoryAnswer},
    gather::Fleet,
    saved::Gathered,
};

pub const SINCE: Duration = Duration::from_secs(900);
/// A claim is made only this long after its queries have timed out.
const CLAIM_DELAY: Duration = Duration::from_secs(2);

/// Three queries from the usual pod that the backend on `node-b` never answers.
pub const THREE_LOST: &[Step] = &[Ask(Queries { fate: Lost, count: 3, ..ONE })];

pub struct VirtualFleet {
    nodes: Vec<ClusterNode>,
    agents: BTreeMap<String, RefCell<VirtualAgent>>,
    pub objects: Objects,
    /// What comes of the lookup that an audit makes.
    pub hostname_lookup: HostnameLookup,
}

impl Default for VirtualFleet {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            agents: BTreeMap::new(),
            objects: Objects::default(),
            hostname_lookup: HostnameLookup::Resolved(vec![rig::NODE.into()]),
        }
    }
}

struct VirtualAgent {
    rig: Rig,
    /// Changes each answer, to imitate another version of the agent.
    disguise: fn(&mut Value),
    requests: usize,
}

impl VirtualAgent {
    /// Lets time pass as a real agent does when `request` tells it to wait.
    fn wait_if_asked(&mut self, request: &ReportRequest) {
        let rig = &mut self.rig;
        let deadline = rig.now + api::MAX_WAIT;
        while request.wait
            && rig.now < deadline
            && rig.heard.history.as_ref().unwrap().complete_until(&rig.engine) < request.end()
        {
            rig.wait(ms(50));
        }
    }
}

/// What the node of a backend does with the queries that come to it.
#[derive(Clone, Copy)]
pub enum Reception {
    Answers,
    /// It answers SERVFAIL.
    Fails,
    Drops,
    Ignores,
}

impl VirtualFleet {
    /// Adds a node on which `steps` have happened.
    pub fn node(self, name: &str, steps: &[Step]) -> Self {
        self.agent(name, steps, |_| {})
    }

    /// The same, with an agent whose answers are changed by `disguise`.
    pub fn agent(self, name: &str, steps: &[Step], disguise: fn(&mut Value)) -> Self {
        let mut rig = rig_for(name);
        play(&mut rig, steps);
        rig.wait(CLAIM_DELAY);
        self.with(name, rig, disguise)
    }

    /// Adds `node-b`, which the queries of [`THREE_LOST`] have reached.
    pub fn backend(self, reception: Reception) -> Self {
        let mut rig = rig_for("node-b");
        let resolver = PodId(RESOLVER_POD);
        for flow in 1..=3 {
            let route = Route { from: client(POD.0, flow), to: endpoint(BACKEND) };
            let message = build::query(flow, ONE.name, 1);
            let query = build::udp(route, flow, &message);
            let rcode = if matches!(reception, Reception::Fails) { 2 } else { 0 };
            let reply = build::udp(back(route), 9, &build::reply(&message, rcode));
            rig.see(IN, &query);
            match reception {
                Reception::Drops => rig.see(Point::Dropped(NETFILTER), &query),
                Reception::Ignores => rig.see(Point::ToPod(resolver), &query),
                Reception::Answers | Reception::Fails => {
                    rig.see(Point::ToPod(resolver), &query);
                    rig.see(Point::FromPod(resolver), &reply);
                    rig.see(OUT, &reply);
                }
            }
        }
        play(&mut rig, &[]);
        rig.wait(CLAIM_DELAY);
        self.with("node-b", rig, |_| {})
    }

    /// Adds a node that has no agent.
    pub fn silent(mut self, name: &str) -> Self {
        self.nodes.push(ClusterNode { node: name.into(), group: None, unsupported: None });
        self.nodes.sort_by(|a, b| a.node.cmp(&b.node));
        self
    }

    pub fn unsupported(mut self, name: &str, why: &str) -> Self {
        self.nodes.push(ClusterNode {
            node: name.into(),
            group: None,
            unsupported: Some(Unread::new(why)),
        });
        self
    }

    pub fn group(mut self, group: &str, nodes: &[&str]) -> Self {
        for it in self.nodes.iter_mut().filter(|it| nodes.contains(&&*it.node)) {
            it.group = Some(group.into());
        }
        self
    }

    /// Adds a node on which `steps` have only just happened, so that their queries may still be open.
    pub fn busy_node(self, name: &str, steps: &[Step]) -> Self {
        let mut rig = rig_for(name);
        take(&mut rig, steps);
        self.with(name, rig, |_| {})
    }

    /// Has the agent on `node` record a change.
    pub fn record(&self, node: &str, change: RecordedChange) {
        self.agents[node].borrow_mut().rig.heard.history.as_mut().unwrap().changes.add(change);
    }

    /// How many requests the agent on `node` has had.
    pub fn requests_to(&self, node: &str) -> usize {
        self.agents[node].borrow().requests
    }

    /// Asks about the last [`SINCE`], as of the time that the most advanced node has reached.
    pub fn request(&self) -> ReportRequest {
        let now = self.agents.values().map(|agent| agent.borrow().rig.now).max();
        ReportRequest::last(SINCE, Calendar::default().date(now.unwrap_or_default()))
    }

    fn with(mut self, name: &str, rig: Rig, disguise: fn(&mut Value)) -> Self {
        let agent = RefCell::new(VirtualAgent { rig, disguise, requests: 0 });
        self.agents.insert(name.into(), agent);
        self.silent(name)
    }

    pub async fn gather(&self, question: Question) -> Gathered {
        Gathered {
            evidence: gather(&self.objects.serve(), self, None, &question).await.unwrap(),
            question,
        }
    }

    pub async fn ask_about(&self, topic: Topic, window: ReportRequest) -> Diagnosis {
        self.gather(Question::new(topic, window)).await.diagnose()
    }

    pub async fn ask(&self, topic: Topic) -> Diagnosis {
        self.ask_about(topic, self.request()).await
    }

    pub async fn status(&self) -> Diagnosis {
        self.ask(Topic::Cluster).await
    }

    pub async fn explain(&self) -> Diagnosis {
        self.ask(Topic::Pod(the_pod())).await
    }

    pub async fn check(&self) -> Diagnosis {
        self.ask(Topic::Node("node-a".into())).await
    }
}

/// A node of this name that is in contact with Kubernetes, and has kept history from the start.
fn rig_for(name: &str) -> Rig {
    let mut rig = Rig::default();
    let facts = &mut rig.engine.facts;
    facts.node.name = Some(name.into());
    kubernetes(facts, rig.now);
    rig.heard.history = Some(History::new(Time(0), facts));
    rig
}

impl Fleet for VirtualFleet {
    fn nodes(&self) -> &[ClusterNode] {
        &self.nodes
    }

    async fn get<T: DeserializeOwned>(&self, node: &str, url: &str, _: Instant) -> Result<T> {
        let mut agent = self.agents.get(node).context("it has no agent")?.borrow_mut();
        let (route, query) = url.split_once('?').unwrap_or((url, ""));
        agent.requests += 1;
        let is_of_history = [api::REPORT, api::NAMES].contains(&route);
        if is_of_history {
            agent.wait_if_asked(&api::parameters(Some(query))?);
        }
        if route == api::CHECK {
            let Rig { heard, now, .. } = &mut agent.rig;
            heard.history.as_mut().unwrap().add_hostname_lookup(
                !matches!(self.hostname_lookup, HostnameLookup::NoAnswer),
                *now,
            );
        }
        let VirtualAgent { rig, disguise, .. } = &*agent;
        let history = rig.heard.history.as_ref().unwrap();
        let facts = &rig.engine.facts;
        let mut answer = match route {
            api::REPORT => {
                json!(history.report(&api::parameters(Some(query))?, rig.now, &rig.engine))
            }
            api::NAMES => json!(history.names(&api::parameters(Some(query))?, rig.now, facts)),
            api::ARRIVALS => {
                json!(history.arrivals(&api::parameters(Some(query))?, rig.now, facts))
            }
            api::CHECK => json!(NodeAudit {
                hostname: node.into(),
                hostname_lookup: self.hostname_lookup.clone(),
                ..NodeAudit::of(facts, &ResolvConf::default(), false)
            }),
            api::RESOLVE | api::PROBE => json!(as_an_experiment(rig, route == api::RESOLVE)),
            _ => panic!("no agent serves {route}"),
        };
        disguise(&mut answer);
        if is_of_history {
            answer = json!(HistoryAnswer {
                complete_until: history.complete_until(&rig.engine),
                clock_ahead: SignedDuration::ZERO,
                report: answer,
            });
        }
        Ok(serde_json::from_str(&answer.to_string())?)
    }

    fn nodes_without_agents(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The usual pod on `node-a`.
pub fn the_pod() -> PodTarget {
    PodTarget {
        namespace: "shop".into(),
        pod: "api-1".into(),
        node: Some("node-a".into()),
        ..PodTarget::default()
    }
}

pub fn the_lookup() -> Topic {
    Topic::Lookup { target: the_pod(), name: ONE.name.parse().unwrap(), libc: None }
}

/// What the node has seen, as if an experiment had sent it. The usual pod's queries are the lookup, and
/// each query that went straight to a backend is a test of that.
fn as_an_experiment(rig: &Rig, is_a_lookup: bool) -> ProbeReport {
    let request = ReportRequest {
        pod: is_a_lookup.then(|| ("shop".into(), "api-1".into())),
        ..ReportRequest::default()
    };
    let mut report = rig.heard.history.as_ref().unwrap().report_of(
        &request,
        rig.now,
        &rig.engine.tracker,
        &rig.engine.facts,
    );
    report.covers_from = report.now;
    let mut tried = Vec::new();
    let mut tests = Vec::new();
    for record in rig.heard.queries.iter().cloned() {
        let Asked { client, backend, nameserver, transport, name, rcode, .. } =
            record.asked.clone();
        if client.pod.as_deref() == Some("api-1") {
            tried.push(SentQuery { succeeded: !record.verdict.is_failure(), record, error: None });
        } else if let Some(server) = backend.filter(|backend| backend.ip == nameserver) {
            let tries = vec![SentQuery {
                succeeded: rcode.as_deref() == Some("NOERROR"),
                record,
                error: None,
            }];
            tests.push(PathTest {
                from: None,
                role: ServerRole::Backend.into(),
                server,
                transport,
                name: name.unwrap(),
                tries,
            });
        }
    }
    let resolved_as = tried
        .iter()
        .map(|sent| &sent.record.asked)
        .find(|it| it.rcode.as_deref() == Some("NOERROR"))
        .and_then(|it| it.name.clone());
    let addresses = Vec::from_iter(resolved_as.is_some().then_some([192, 0, 2, 1].into()));
    let walk = WalkReport {
        libc: Libc::Glibc.into(),
        resolv_conf: report.resolv_conf.clone(),
        is_in_hosts_file: false,
        resolved_as,
        addresses,
        tried,
        duration_us: 900,
    };
    ProbeReport {
        report,
        walk: is_a_lookup.then_some(walk),
        tests,
        notes: Vec::new(),
        steady: None,
    }
}

/// The elements of the array at `field`, or nothing if `object` has no such field.
pub fn each<'a>(
    object: &'a mut Value,
    field: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}
