//! Asks for trials and inspections, and keeps the list of what was tried.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::BTreeSet,
    fmt,
    net::IpAddr,
    time::Duration,
};

use whydns_core::{
    history::Second,
    phrases::{latency, listed},
    wire::{
        dns::{Answer, Qtype},
        packet::{Endpoint, Transport},
    },
};

use crate::{
    model::{
        Aspect, CpuUse, Ending, Experiment, Inspected, Inspection, LookupSettings, Manner, Place,
        ResolverMetrics, RouteReport, Trial, TrialReport,
        corefile::CorefileRoute,
        firewall::{FirewallTrace, FlowPacket},
    },
    reader::Reader,
};

/// A path is lossy once this many queries of a burst are lost. One lost packet is no fault.
const LOSSY: usize = 2;
/// A server is slow if a quarter of a burst takes this long, for a name that needs no upstream.
const SLOW: Duration = Duration::from_millis(100);
/// No upstream should take this long every time that it is asked the same question.
const TARDY: Duration = Duration::from_millis(500);

/// A name with its final dot, a type, and how it is sent.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Query {
    pub name: String,
    pub qtype: Qtype,
    pub transport: Transport,
}

impl Query {
    pub fn new(name: &str, qtype: Qtype) -> Self {
        Self { name: format!("{}.", name.trim_end_matches('.')), qtype, transport: Transport::Udp }
    }

    pub fn over(&self, transport: Transport) -> Self {
        Self { transport, ..self.clone() }
    }

    /// The same query as the plugin that takes it on `route` sends it to an upstream.
    pub fn as_forwarded(&self, route: Option<&CorefileRoute>) -> Self {
        self.over(route.and_then(|it| it.handler.as_ref()?.transport).unwrap_or(self.transport))
    }

    /// The query of CoreDNS's own health check, which every upstream gets all the time.
    pub fn root() -> Self {
        Self::new(".", Qtype::NS)
    }

    /// The name as people write it.
    pub fn bare(&self) -> &str {
        if self.name == "." { "." } else { self.name.trim_end_matches('.') }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.bare())?;
        if self.qtype != Qtype::A {
            write!(f, " ({})", self.qtype.mnemonic())?;
        }
        if self.transport == Transport::Tcp {
            f.write_str(" over TCP")?;
        }
        Ok(())
    }
}

/// What came of a trial.
#[derive(Clone, Copy)]
pub struct Outcome<'a>(pub &'a TrialReport);

impl<'a> Outcome<'a> {
    /// The first reply, or if there was none how the first attempt ended.
    pub fn ending(self) -> &'a Ending {
        let mut endings = self.0.attempts.iter().map(|it| &it.ending);
        endings.clone().find(|it| it.is_a_reply()).or(endings.next()).unwrap_or(&Ending::Silence)
    }

    pub fn has_data(self) -> bool {
        matches!(self.ending(), Ending::Data | Ending::Truncated)
    }

    pub fn is_denial(self) -> bool {
        matches!(self.ending(), Ending::NoName | Ending::NoRecord)
    }

    /// Whether it settles the question, so that a client asks no other server.
    pub fn is_an_answer(self) -> bool {
        self.has_data() || self.is_denial()
    }

    pub fn has_a_reply(self) -> bool {
        self.ending().is_a_reply()
    }

    pub fn lost(self) -> usize {
        self.0.attempts.iter().filter(|it| !it.ending.is_a_reply()).count()
    }

    pub fn loses(self) -> bool {
        !self.has_a_reply() || self.lost() >= LOSSY
    }

    /// How long the slowest quarter of its replies took at least, if that is too long.
    pub fn slowness(self) -> Option<Duration> {
        let replies = self.0.attempts.iter().filter(|it| it.ending.is_a_reply());
        let mut times: Vec<_> = replies.map(|it| Duration::from_micros(it.latency_us)).collect();
        times.sort();
        times.get(times.len() * 3 / 4).copied().filter(|time| times.len() >= 8 && *time >= SLOW)
    }

    /// How long even its quickest reply took, if that is too long for any server.
    pub fn tardiness(self) -> Option<Duration> {
        self.quickest().filter(|time| *time >= TARDY)
    }

    pub fn quickest(self) -> Option<Duration> {
        let replies = self.0.attempts.iter().filter(|it| it.ending.is_a_reply());
        replies.map(|it| Duration::from_micros(it.latency_us)).min()
    }

    pub fn is_impaired(self) -> bool {
        self.loses() || self.slowness().is_some()
    }

    pub fn addresses(self) -> BTreeSet<IpAddr> {
        self.0.answers.iter().filter_map(|it| it.data.parse().ok()).collect()
    }

    pub fn rcode(self) -> Option<&'a str> {
        match self.ending() {
            Ending::Data | Ending::NoRecord => Some("NOERROR"),
            Ending::NoName => Some("NXDOMAIN"),
            Ending::Error { rcode } => Some(rcode),
            _ => None,
        }
    }

    /// The answer section in words: the chain of aliases, what it ends in, and the shortest TTL.
    fn records(self) -> String {
        let (aliases, others): (Vec<&Answer>, Vec<_>) =
            self.0.answers.iter().partition(|it| it.rtype == "CNAME");
        let chain: String =
            aliases.iter().map(|it| format!("{} -> ", it.data.trim_end_matches('.'))).collect();
        let ttl = self.0.answers.iter().map(|it| it.ttl).min().unwrap_or_default();
        format!("{chain}{} (TTL {ttl} s)", listed(others.iter().map(|it| &it.data)))
    }
}

/// It reads as the object of "gets" or "gives".
impl fmt::Display for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_a_reply() && self.lost() >= LOSSY {
            return write!(f, "no reply to {} of {} queries", self.lost(), self.0.attempts.len());
        }
        if let Some(time) = self.slowness() {
            return write!(f, "replies of which a quarter take {} or more", latency(time));
        }
        f.write_str(&match self.ending() {
            Ending::Data => self.records(),
            Ending::NoRecord => "no record of that type".into(),
            Ending::NoName => "NXDOMAIN".into(),
            Ending::Error { rcode } => rcode.clone(),
            Ending::Truncated => "an answer that needs TCP".into(),
            Ending::Connected => "a connection".into(),
            Ending::PortClosed => "\"port unreachable\"".into(),
            Ending::NoRoute => "\"no route to host\"".into(),
            Ending::Dropped => "no reply (its node drops the packet)".into(),
            Ending::Silence => "no reply".into(),
        })?;
        self.tardiness().map_or(Ok(()), |time| write!(f, " after {}", latency(time)))
    }
}

pub struct Trials<'a> {
    pub reader: &'a Reader<'a>,
    /// The trials that have a result, in the order in which they were first asked for.
    done: RefCell<Vec<(Trial, Experiment)>>,
    has_gaps: Cell<bool>,
}

impl<'a> Trials<'a> {
    pub fn new(reader: &'a Reader<'a>) -> Self {
        Self { reader, done: RefCell::default(), has_gaps: Cell::new(false) }
    }

    /// Whether some trial or inspection so far has no result.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps.get()
    }

    pub fn experiments(&self) -> Vec<Experiment> {
        self.done.borrow().iter().map(|(_, experiment)| experiment.clone()).collect()
    }

    /// `varied` says in a few words how this trial differs from the application's own query.
    pub fn ask(
        &self,
        varied: &'static str,
        from: &Place,
        server: Endpoint,
        query: &Query,
    ) -> Option<Outcome<'a>> {
        self.ask_in(Manner::Usual, varied, from, server, query)
    }

    pub fn ask_in(
        &self,
        manner: Manner,
        varied: &'static str,
        from: &Place,
        server: Endpoint,
        query: &Query,
    ) -> Option<Outcome<'a>> {
        let trial = Trial {
            from: from.clone(),
            server,
            transport: query.transport,
            name: query.name.clone(),
            qtype: query.qtype.0,
            manner,
        };
        let outcome = Outcome(
            self.reader.trial(trial.clone()).inspect_err(|_| self.has_gaps.set(true)).ok()?,
        );
        let mut done = self.done.borrow_mut();
        if done.iter().all(|(earlier, _)| *earlier != trial) {
            let experiment = Experiment {
                from: from.to_string(),
                server: if server.port == 53 {
                    server.ip.to_string()
                } else {
                    std::net::SocketAddr::new(server.ip, server.port).to_string()
                },
                name: query.name.clone(),
                qtype: query.qtype.mnemonic().into(),
                transport: query.transport,
                varied,
                result: outcome.to_string(),
                queries: outcome.0.attempts.len(),
                lost: outcome.lost(),
            };
            done.push((trial, experiment));
        }
        Some(outcome)
    }

    /// The largest trial so far from `from` to `server` that lost queries.
    pub fn lossy(&self, from: &Place, server: Endpoint) -> Option<(Transport, Outcome<'a>)> {
        let done = self.done.borrow();
        let fitting = done
            .iter()
            .map(|(trial, _)| trial)
            .filter(|it| it.from == *from && it.server == server);
        let outcomes = fitting.filter_map(|trial| {
            Some((trial.transport, Outcome(self.reader.trial(trial.clone()).ok()?)))
        });
        outcomes.filter(|(_, it)| it.loses()).min_by_key(|(_, it)| Reverse(it.0.attempts.len()))
    }

    fn inspect(&self, place: &Place, aspect: Aspect) -> Option<&'a Inspected> {
        let inspected = self.reader.inspection(Inspection { place: place.clone(), aspect });
        inspected.inspect_err(|_| self.has_gaps.set(true)).ok()
    }

    pub fn settings(&self, place: &Place, name: &str) -> Option<&'a LookupSettings> {
        let Inspected::Settings(settings) =
            self.inspect(place, Aspect::Settings { name: name.into() })?
        else {
            return None;
        };
        Some(settings)
    }

    /// What the Corefile of the DNS pod at `place` does with a query that `client` sends to `port`.
    pub fn route(
        &self,
        place: &Place,
        port: u16,
        client: Option<IpAddr>,
        query: &Query,
    ) -> Option<&'a CorefileRoute> {
        let aspect =
            Aspect::Corefile { name: query.name.clone(), qtype: query.qtype.0, port, client };
        let Inspected::Corefile(route) = self.inspect(place, aspect)? else { return None };
        Some(route)
    }

    pub fn cpu_use(&self, place: &Place) -> Option<CpuUse> {
        let Inspected::CpuUse(cpu) = self.inspect(place, Aspect::CpuUse)? else { return None };
        Some(*cpu)
    }

    pub fn metrics(&self, place: &Place) -> Option<ResolverMetrics> {
        let Inspected::Metrics(metrics) = self.inspect(place, Aspect::Metrics)? else {
            return None;
        };
        Some(*metrics)
    }

    pub fn firewall(&self, place: &Place, packet: FlowPacket) -> Option<&'a FirewallTrace> {
        let Inspected::Firewall(trace) = self.inspect(place, Aspect::Firewall(packet))? else {
            return None;
        };
        Some(trace)
    }

    /// The inner `None` means that `place` has no route to `to`.
    pub fn ip_route(&self, place: &Place, to: IpAddr) -> Option<Option<&'a RouteReport>> {
        let Inspected::Route(route) = self.inspect(place, Aspect::Route { to })? else {
            return None;
        };
        Some(route.as_ref())
    }

    /// How `server` has lately answered the DNS pods on `node`.
    pub fn load(&self, node: &str, server: Endpoint) -> Option<&'a [Second]> {
        let Inspected::Load(seconds) = self.inspect(&Place::node(node), Aspect::Load { server })?
        else {
            return None;
        };
        Some(seconds)
    }
}
