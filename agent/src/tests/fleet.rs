//! A fleet of agents on the virtual clock, which answer as real ones do, in JSON.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;
use whydns_core::{
    correlate::Point,
    facts::PodId,
    history::{History, ReportRequest},
    testing::{
        build,
        rig::{IN, OUT, Rig, back, client},
        scenario::{play, prelude::*, take},
    },
    time::{Calendar, Time},
    wire::packet::Route,
};

use crate::{
    client::fleet::{Fleet, NodeGroups, explain::PodInquiry, status},
    protocol::{
        answers::{DnsPod, MissingAgents, ServiceCheck, SilentNode, Status},
        api::{self, HistoryAnswer},
    },
};

pub const SINCE: Duration = Duration::from_secs(900);
/// A claim is made only this long after its queries have timed out.
const CLAIM_DELAY: Duration = Duration::from_secs(2);

/// Three queries from the usual pod that the backend on `node-b` never answers.
pub const THREE_LOST: &[Step] = &[Ask(Queries { fate: Lost, count: 3, ..ONE })];

#[derive(Default)]
pub struct VirtualFleet {
    groups: NodeGroups,
    agents: BTreeMap<String, RefCell<VirtualAgent>>,
    pub unsupported: Vec<SilentNode>,
    pub dns_pods: Vec<DnsPod>,
    /// What the API says of the DNS Service. By default it has three ready endpoints.
    pub dns_service: Option<ServiceCheck>,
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
        self.groups.insert(name.into(), None);
        self
    }

    pub fn group(mut self, group: &str, nodes: &[&str]) -> Self {
        self.groups.extend(nodes.iter().map(|&node| (node.into(), Some(group.into()))));
        self
    }

    /// Adds a node on which `steps` have only just happened, so that their queries may still be open.
    pub fn busy_node(self, name: &str, steps: &[Step]) -> Self {
        let mut rig = rig_for(name);
        take(&mut rig, steps);
        self.with(name, rig, |_| {})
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
        self.groups.insert(name.into(), None);
        self.agents.insert(name.into(), agent);
        self
    }

    pub async fn status(&self) -> Status {
        status::gather(self, self.request(), None).await.unwrap()
    }

    /// Asks about the usual pod on `node-a`.
    pub async fn inquiry(&self) -> PodInquiry {
        PodInquiry::gather(self, "node-a".into(), ("shop", "api-1"), false, self.request())
            .await
            .unwrap()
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
    fn nodes(&self) -> &NodeGroups {
        &self.groups
    }

    async fn get<T: DeserializeOwned>(&self, node: &str, url: &str, _: Instant) -> Result<T> {
        let mut agent = self.agents.get(node).context("it has no agent")?.borrow_mut();
        let (route, query) = url.split_once('?').unwrap();
        agent.requests += 1;
        if route != api::ARRIVALS {
            agent.wait_if_asked(&api::parameters(Some(query))?);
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
            _ => panic!("no agent serves {route}"),
        };
        disguise(&mut answer);
        if route != api::ARRIVALS {
            answer = json!(HistoryAnswer {
                complete_until: history.complete_until(&rig.engine),
                clock_ahead: SignedDuration::ZERO,
                report: answer,
            });
        }
        Ok(serde_json::from_str(&answer.to_string())?)
    }

    async fn dns_pods(&self) -> Result<Vec<DnsPod>> {
        Ok(self.dns_pods.clone())
    }

    fn unsupported(&self) -> &[SilentNode] {
        &self.unsupported
    }

    async fn dns_service(&self) -> ServiceCheck {
        self.dns_service.clone().unwrap_or(service_with(3))
    }

    async fn missing_agents(&self) -> Vec<MissingAgents> {
        Vec::new()
    }
}

pub fn service_with(ready_endpoints: usize) -> ServiceCheck {
    ServiceCheck::Checked {
        namespace: "kube-system".into(),
        name: "kube-dns".into(),
        ready_endpoints,
    }
}

/// The elements of the array at `field`, or nothing if `object` has no such field.
pub fn each<'a>(
    object: &'a mut Value,
    field: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}
