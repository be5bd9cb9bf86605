//! A query and a lookup as JSON. Scripts and other versions of whydns rely on these names, so add fields and
//! change none.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    correlate::{Direction, Journey, ProcessName, Provenance, Reply, UpstreamLeg},
    facts::{BackendRef, ClientRef, Facts},
    observe::{
        ClientId, Judged, Leg, Verdict,
        lookups::{Lookup, LookupOutcome},
    },
    phrases::title,
    time::Time,
    versions::Word,
    wire::{
        dns::{Answer, Message, Name, Rcode, ReplyStatus},
        packet::{Endpoint, Transport},
        printable,
    },
};

/// The socket that a query came from, with those of its names that are known.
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
    pub fn new(
        from: Endpoint,
        client_id: ClientId,
        process: Option<ProcessName>,
        facts: &Facts,
    ) -> Self {
        let ClientRef { ip, interface, namespace, pod, workload } =
            ClientRef::new(from.ip, client_id.pod(), facts);
        let process = process.map(|name| {
            let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
            printable(&String::from_utf8_lossy(name)).into_owned()
        });
        Self { ip, port: from.port, interface, namespace, pod, workload, process }
    }

    /// The best name that the client has.
    pub fn label(&self) -> String {
        let Self { ip, interface, namespace, pod, workload, .. } = self.clone();
        ClientRef { ip, interface, namespace, pod, workload }.to_string()
    }
}

/// The fields that the record of a query and the record of a late reply have in common.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Asked {
    /// When the query was first sent.
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub node: Option<Arc<str>>,
    pub leg: Word<Leg>,
    pub transport: Word<Transport>,
    pub client: QueryClient,
    pub id: Option<u16>,
    pub name: Option<String>,
    pub qtype: Option<Cow<'static, str>>,
    pub attempts: u32,
    pub nameserver: IpAddr,
    pub backend: Option<BackendRef>,
    pub rcode: Option<Cow<'static, str>>,
    pub latency_us: Option<u64>,
    /// Whether whydns itself sent it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub probe: bool,
}

impl Asked {
    /// The best name for where the query went, followed by its transport unless that is UDP.
    pub fn server_label(&self) -> String {
        let server = match &self.backend {
            Some(backend) if let Some(pod) = &backend.pod => pod.to_string(),
            Some(backend) => backend.to_string(),
            None => self.nameserver.to_string(),
        };
        if self.transport == Transport::Udp {
            server
        } else {
            format!("{server} {}", self.transport)
        }
    }

    fn of(journey: &Journey, reply: Option<(Time, ReplyStatus)>, facts: &Facts) -> Self {
        let question = journey.question.as_ref();
        Self {
            time: facts.calendar.date(journey.sent),
            node: facts.node.name.clone(),
            leg: Leg::of(journey, facts).into(),
            transport: journey.transport.into(),
            client: QueryClient::new(
                journey.asked.from,
                ClientId::of(journey),
                journey.process,
                facts,
            ),
            id: journey.id,
            name: question.map(|question| question.name.text()),
            qtype: question.map(|question| question.qtype.mnemonic()),
            attempts: journey.attempts,
            nameserver: journey.asked.to.ip,
            backend: journey.backend(facts).map(|backend| BackendRef::new(backend, facts)),
            rcode: reply.and_then(|(_, status)| status.rcode).map(Rcode::mnemonic),
            latency_us: reply.map(|(time, _)| time.since(journey.sent).as_micros() as u64),
            probe: journey.purpose(facts).is_some(),
        }
    }
}

/// The one record that each query gets.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Query {
    #[serde(flatten)]
    pub asked: Asked,
    pub answers: Vec<Answer>,
    pub truncated: bool,
    pub verdict: Word<Verdict>,
    pub reason: Option<Cow<'static, str>>,
    pub direction: Option<Word<Direction>>,
    pub drop_reason: Option<Cow<'static, str>>,
    /// Where a resolver on this node got the answer: `upstream`, `cache` or `cluster_zone`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answered_from: Option<Cow<'static, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Box<UpstreamRecord>>,
    /// The query's packets, on their way from capture to the pcapng writer. They are never printed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packets: Vec<PacketRecord>,
}

impl Query {
    pub fn of(judged: &Judged<'_>, with_packets: bool, facts: &Facts) -> Self {
        let journey = judged.journey;
        let reply = journey.reply.as_ref();
        let provenance = journey.provenance(facts);
        let kept = if with_packets { &journey.packets[..] } else { &[] };
        let packets = kept.iter().map(|kept| PacketRecord {
            time: facts.calendar.date(kept.time),
            own: kept.part.is_some(),
            base64: data_encoding::BASE64.encode(&kept.bytes),
        });
        Self {
            asked: Asked::of(journey, reply.map(|reply| (reply.last_seen, reply.status)), facts),
            answers: reply.and_then(Reply::message).map(Message::answers).unwrap_or_default(),
            truncated: reply.is_some_and(|reply| reply.status.truncated),
            verdict: judged.outcome.verdict().into(),
            reason: judged.outcome.reason().map(Into::into),
            direction: judged.direction().map(Into::into),
            drop_reason: judged.drop_reason().map(Into::into),
            answered_from: provenance.map(|it| <&str>::from(it).into()),
            upstream: provenance.and_then(Provenance::upstream).map(|leg| Box::new(leg.into())),
            packets: packets.collect(),
        }
    }

    /// The verdict, and the reason if there is one.
    pub fn title(&self) -> String {
        title(&self.verdict, self.reason.as_deref())
    }
}

impl Word<Verdict> {
    /// Whether a fault was seen. A verdict that this version does not know is taken to be one.
    pub fn is_failure(&self) -> bool {
        self.known().is_none_or(Verdict::is_failure)
    }
}

/// The query to an upstream that a client's query caused.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct UpstreamRecord {
    pub ip: IpAddr,
    pub port: u16,
    pub rcode: Option<Cow<'static, str>>,
    pub latency_us: u64,
}

impl From<&UpstreamLeg> for UpstreamRecord {
    fn from(leg: &UpstreamLeg) -> Self {
        Self {
            ip: leg.server.ip,
            port: leg.server.port,
            rcode: leg.rcode.map(Rcode::mnemonic),
            latency_us: leg.took.as_micros() as u64,
        }
    }
}

/// One IP packet of a query.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PacketRecord {
    pub time: Timestamp,
    /// Whether it carries the query or its reply, and is not just part of their TCP connection.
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
        let asked = Asked::of(journey, Some((time, status)), facts);
        Self { asked }
    }
}

/// The record of a lookup: what an application asked for once.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LookupRecord {
    /// When its first query was sent.
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub node: Option<Arc<str>>,
    pub client: QueryClient,
    /// What the application most likely typed, without a final dot.
    pub name: String,
    /// The type that was wanted, which is `A` for a lookup of both types of address.
    pub qtype: Cow<'static, str>,
    pub outcome: Word<LookupOutcome>,
    pub cause: Option<Cow<'static, str>>,
    /// The full name that had the answer.
    pub resolved_as: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub queries: usize,
    pub duration_us: u64,
    /// The full names that were asked for, in order.
    pub tried: Vec<String>,
}

impl LookupRecord {
    pub fn of(lookup: &Lookup<'_>, facts: &Facts) -> Self {
        let first = &lookup.tries()[0];
        let question = lookup.question();
        let outcome = lookup.end.outcome();
        let is_resolved = outcome == LookupOutcome::Resolved;
        Self {
            time: facts.calendar.date(first.sent),
            node: facts.node.name.clone(),
            client: QueryClient::new(first.asked.from, lookup.client_id, first.process, facts),
            name: question.name.typed(),
            qtype: question.qtype.mnemonic(),
            outcome: outcome.into(),
            cause: lookup.end.cause().map(Into::into),
            resolved_as: is_resolved.then(|| lookup.deciding.question.name.text()),
            addresses: lookup.addresses(),
            queries: lookup.tries().len(),
            duration_us: lookup.duration().as_micros() as u64,
            tried: lookup.names().map(Name::text).collect(),
        }
    }

    /// The outcome, and the cause if there is one.
    pub fn title(&self) -> String {
        title(&self.outcome, self.cause.as_deref())
    }
}

/// Writes a time with six decimals, so that all times have one width and sort as text.
pub fn microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
