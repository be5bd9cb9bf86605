//! A node on a virtual clock, for tests of the core.

use std::time::Duration;

use super::build::{self, endpoint};
use crate::{
    correlate::{DropCause, Journey, KernelDrop, Point, Sighting},
    diagnose::{Change, Finding, Judged, Update},
    engine::{Engine, Sink},
    facts::{Facts, NodeFacts, PodFacts, PodId, Settings, Uplink, UplinkId},
    record::Query,
    time::Time,
    wire::{
        dns::ReplyStatus,
        packet::{Endpoint, Route},
    },
};

pub const SERVICE: &str = "172.20.0.10:53";
pub const BACKEND: &str = "10.0.2.4:53";
pub const VPC_RESOLVER: &str = "10.0.0.2:53";
pub const NODE: [u8; 4] = [10, 0, 101, 10];
pub const PODS: u32 = 16;
pub const OUT: Point = Point::Out(UplinkId(2));
pub const IN: Point = Point::In(UplinkId(2));

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn dropped(cause: DropCause, tracked: bool) -> Point {
    Point::Dropped(KernelDrop { pod: None, cause, name: None, tracked })
}

pub fn client(pod: u32, port: u16) -> Endpoint {
    Endpoint { ip: [10, 0, 1, pod as u8].into(), port }
}

pub fn back(route: Route) -> Route {
    Route { from: route.to, to: route.from }
}

pub fn facts() -> Facts {
    let pod = |id| {
        (
            PodId(id),
            PodFacts { interface: format!("eni{id}").into(), entered: true, ..PodFacts::default() },
        )
    };
    Facts {
        settings: Settings { cluster_dns: vec![endpoint(SERVICE).ip], ..Settings::default() },
        node: NodeFacts {
            name: Some("node-a".into()),
            addresses: [NODE.into()].into_iter().collect(),
            nameservers: vec![endpoint(VPC_RESOLVER).ip],
            sees_drops: true,
            ..NodeFacts::default()
        },
        pods: (0..PODS).map(pod).collect(),
        uplinks: [(UplinkId(2), Uplink { name: "eth0".into(), outer: None })].into_iter().collect(),
        ..Facts::default()
    }
}

#[derive(Default)]
pub struct Heard {
    pub queries: Vec<Query>,
    pub late: usize,
    pub findings: Vec<Finding>,
}

impl Sink for Heard {
    fn query(&mut self, judged: &Judged<'_>, facts: &Facts) {
        self.queries.push(Query::of(judged, false, facts));
    }

    fn late_reply(&mut self, _: &Journey, _: Time, _: ReplyStatus, _: &Facts) {
        self.late += 1;
    }

    fn finding(&mut self, update: &Update, change: Change, _: &Facts) {
        self.findings.extend((change == Change::State).then(|| update.finding.clone()));
    }
}

/// A query that has been sent.
#[derive(Clone)]
pub struct Sent {
    pub pod: PodId,
    pub asked: Route,
    pub forwarded: Route,
    pub message: Vec<u8>,
}

impl Sent {
    pub fn packet(&self, route: Route) -> Vec<u8> {
        build::udp(route, self.asked.from.port, &self.message)
    }

    pub fn reply(&self, route: Route) -> Vec<u8> {
        build::udp(back(route), 9, &build::reply(&self.message, 0))
    }
}

pub struct Rig {
    pub engine: Engine,
    pub heard: Heard,
    pub now: Time,
    flows: u16,
}

impl Default for Rig {
    fn default() -> Self {
        Self {
            engine: Engine::new(facts()),
            heard: Heard::default(),
            now: Time(0) + Duration::from_secs(1000),
            flows: 0,
        }
    }
}

impl Rig {
    pub fn see(&mut self, point: Point, packet: &[u8]) {
        self.now += Duration::from_micros(5);
        self.engine.observe(&Sighting { time: self.now, point, skb: 0xff00, packet });
    }

    /// Lets time pass in the steps that capture takes.
    pub fn wait(&mut self, span: Duration) {
        let until = self.now + span;
        while self.now < until {
            self.now = until.min(self.now + ms(20));
            self.engine.advance(self.now, &mut self.heard);
        }
    }

    /// A new flow's query, as far as leaving the pod.
    pub fn enter(&mut self, pod: u32, nameserver: &str, backend: &str) -> Sent {
        self.flows = self.flows.wrapping_add(1);
        let from = client(pod, self.flows);
        let asked = Route { from, to: endpoint(nameserver) };
        let forwarded = Route { from, to: endpoint(backend) };
        let sent = Sent {
            pod: PodId(pod),
            asked,
            forwarded,
            message: build::query(self.flows, "db.shop", 1),
        };
        self.see(Point::FromPod(sent.pod), &sent.packet(asked));
        sent
    }

    /// The same, as far as leaving the node.
    pub fn ask_of(&mut self, pod: u32, nameserver: &str, backend: &str) -> Sent {
        let sent = self.enter(pod, nameserver, backend);
        self.see(OUT, &sent.packet(sent.forwarded));
        sent
    }

    pub fn ask(&mut self, pod: u32) -> Sent {
        self.ask_of(pod, SERVICE, BACKEND)
    }

    pub fn answer(&mut self, sent: &Sent) {
        self.see(IN, &sent.reply(sent.forwarded));
        self.see(Point::ToPod(sent.pod), &sent.reply(sent.asked));
    }

    /// The verdicts since this was last asked.
    pub fn verdicts(&mut self) -> Vec<String> {
        self.heard.queries.drain(..).map(|query| query.title()).collect()
    }

    /// The changes to findings since this was last asked, such as `+path_blocked`.
    pub fn news(&mut self) -> Vec<String> {
        let sign = |finding: &Finding| {
            if finding.state == crate::record::FindingState::Open { '+' } else { '-' }
        };
        self.heard
            .findings
            .drain(..)
            .map(|finding| format!("{}{}", sign(&finding), finding.title()))
            .collect()
    }
}
