//! The records of `trace -o json`. Scripts rely on these names: add fields, and change none.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    correlate::{Direction, Journey, Reply},
    diagnose::{Asker, Judged, Leg, Reason, Verdict},
    facts::Facts,
    time::Time,
    wire::{
        dns::{Answer, Message, Rcode, ReplyStatus},
        packet::Transport,
        printable,
    },
};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct QueryClient {
    pub ip: IpAddr,
    pub port: u16,
    pub interface: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub pod: Option<Arc<str>>,
    pub workload: Option<Arc<str>>,
    pub process: Option<String>,
}

impl QueryClient {
    fn of(journey: &Journey, facts: &Facts) -> Self {
        let from = journey.asked.from;
        let ClientRef { ip, interface, namespace, pod, workload } =
            ClientRef::new(from.ip, Asker::of(journey).pod(), facts);
        let process = journey.process.map(|name| {
            let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
            printable(&String::from_utf8_lossy(name)).into_owned()
        });
        Self { ip, port: from.port, interface, namespace, pod, workload, process }
    }

    /// The best name that it has.
    pub fn label(&self) -> String {
        let Self { ip, interface, namespace, pod, .. } = self.clone();
        ClientRef { ip, interface, namespace, pod, workload: None }.to_string()
    }
}

/// What a query record and a late reply both say of the query.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Asked {
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub node: Option<Arc<str>>,
    pub leg: Leg,
    pub transport: Transport,
    pub client: QueryClient,
    pub id: Option<u16>,
    pub name: Option<String>,
    pub qtype: Option<Cow<'static, str>>,
    pub attempts: u32,
    pub nameserver: IpAddr,
    pub backend: Option<BackendRef>,
    pub rcode: Option<Cow<'static, str>>,
    pub latency_us: Option<u64>,
}

impl Asked {
    /// The best name for where it went, and how.
    pub fn server_label(&self) -> String {
        let server = match &self.backend {
            Some(backend) if let Some(pod) = &backend.pod => pod.to_string(),
            Some(backend) => backend.to_string(),
            None => self.nameserver.to_string(),
        };
        if self.transport == Transport::Tcp { server + " tcp" } else { server }
    }

    fn of(journey: &Journey, reply: Option<(Time, ReplyStatus)>, facts: &Facts) -> Self {
        let question = journey.question.as_ref();
        Self {
            time: facts.calendar.date(journey.sent),
            node: facts.node.name.clone(),
            leg: Leg::of(journey, facts),
            transport: journey.transport,
            client: QueryClient::of(journey, facts),
            id: journey.id,
            name: question.map(|question| question.name.text()),
            qtype: question.map(|question| question.qtype.mnemonic()),
            attempts: journey.attempts,
            nameserver: journey.asked.to.ip,
            backend: journey.backend(facts).map(|backend| BackendRef::new(backend, facts)),
            rcode: reply.and_then(|(_, status)| status.rcode).map(Rcode::mnemonic),
            latency_us: reply.map(|(time, _)| time.since(journey.sent).as_micros() as u64),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Query {
    #[serde(flatten)]
    pub asked: Asked,
    pub answers: Vec<Answer>,
    pub truncated: bool,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    pub direction: Option<Direction>,
    pub drop_reason: Option<Cow<'static, str>>,
    /// Carried from capture to the pcapng writer, and never printed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packets: Vec<PacketRecord>,
}

impl Query {
    pub fn of(judged: &Judged<'_>, with_packets: bool, facts: &Facts) -> Self {
        let journey = judged.journey;
        let outcome = judged.outcome;
        let reply = journey.reply.as_ref();
        let packets = journey.packets.iter().filter(|_| with_packets).map(|kept| PacketRecord {
            time: facts.calendar.date(kept.time),
            own: kept.part.is_some(),
            base64: data_encoding::BASE64.encode(&kept.bytes),
        });
        Self {
            asked: Asked::of(journey, reply.map(|reply| (reply.last_seen, reply.status)), facts),
            answers: reply.and_then(Reply::message).map(Message::answers).unwrap_or_default(),
            truncated: reply.is_some_and(|reply| reply.status.truncated),
            verdict: outcome.verdict,
            reason: outcome.reason,
            direction: outcome.direction,
            drop_reason: outcome.drop_reason.map(Into::into),
            packets: packets.collect(),
        }
    }

    /// The verdict, and the reason if there is one.
    pub fn title(&self) -> String {
        match self.reason {
            Some(reason) => format!("{}/{reason}", self.verdict),
            None => self.verdict.to_string(),
        }
    }
}

/// An IP packet.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PacketRecord {
    pub time: Timestamp,
    /// Whether it is the query's own, rather than another part of its TCP connection.
    pub own: bool,
    pub base64: String,
}

/// A reply that came after its query's record. Its `time` is the query's.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LateReply {
    #[serde(flatten)]
    pub asked: Asked,
}

impl LateReply {
    pub fn of(journey: &Journey, time: Time, status: ReplyStatus, facts: &Facts) -> Self {
        Self { asked: Asked::of(journey, Some((time, status)), facts) }
    }
}

pub use crate::diagnose::finding::{
    BackendRef, BlockScope, ClientRef, Confidence, FindingState, MAX_AFFECTED, microseconds,
};
