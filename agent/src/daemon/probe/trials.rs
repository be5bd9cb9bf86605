//! Runs the trials of `diagnose`, and refuses any that would go to another server than the cluster uses.

use std::{io::ErrorKind, pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use whydns_core::{
    facts::{BackendRef, Facts},
    observe::Verdict,
    probe::ReplyKind,
    record::Query,
    versions::Word,
    wire::{
        dns::{Message, Name, Qtype, Question},
        packet::{Endpoint, Route, Transport},
    },
};
use whydns_diagnose::model::{Attempt, Ending, FailedFlow, Manner, Trial, TrialReport};

use super::{
    evidence::record_of,
    exchange::{Dispatcher, Exchange},
    vantage::Vantage,
};
use crate::daemon::node::conntrack;

/// How long a trial waits for a reply. That is far more than a healthy server needs, and leaves time
/// for several rounds.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// A question that is not answered within this time is asked [`FOLLOW_UPS`] more times.
const PROMPTLY: Duration = Duration::from_millis(300);
/// How many more times a question is asked when its answer is slow.
const FOLLOW_UPS: usize = 2;
/// A burst of this many queries shows a loss of 15% at least twice, 99 times in 100.
const BURST: usize = 40;
/// How many queries make a handful, which shows heavy loss and stays under any limit on the rate.
const FEW: usize = 6;

/// Fails unless `trial` goes to one of its sender's nameservers, to cluster DNS, or to one of `upstreams`.
pub fn ensure_allowed(
    trial: &Trial,
    vantage: &Vantage,
    upstreams: &[Endpoint],
    facts: &Facts,
) -> Result<()> {
    let Endpoint { ip, port } = trial.server;
    let service = facts.cluster.service.as_ref();
    let is_backend = facts.cluster.backend(ip).is_some();
    let is_nameserver = facts.is_cluster_dns(ip)
        || facts.node.nameservers.contains(&ip)
        || vantage.nameservers().contains(&ip);
    let is_allowed = if trial.manner == Manner::Connect {
        is_backend && trial.transport == Transport::Tcp && Manner::OTHER_PORTS.contains(&port)
    } else {
        (is_nameserver && port == 53)
            || (is_backend && service.is_some_and(|it| it.ports.contains(&port)))
            || upstreams.contains(&trial.server)
    };
    ensure!(
        is_allowed,
        "its agent does not know {ip} as a nameserver of this cluster, and sends nothing there"
    );
    Ok(())
}

/// It must run on a thread that is in the sender's network namespace.
pub async fn run(dispatcher: &Dispatcher, trial: &Trial) -> Result<Vec<Exchange>> {
    let question = Question {
        name: Name::parse(&trial.name).context("that is not a name")?,
        qtype: Qtype(trial.qtype),
    };
    let ask = || dispatcher.ask_in(trial.manner, trial.server, trial.transport, question.clone());
    match trial.manner {
        Manner::Burst => return Ok(join_all((0..BURST).map(|_| ask())).await),
        Manner::Few => return Ok(join_all((0..FEW).map(|_| ask())).await),
        _ => {}
    }
    // The wait for a turn to send must not count as a slow reply.
    let queued = dispatcher.limits.backlog();
    let mut first = pin!(ask());
    if let Ok(exchange) = tokio::time::timeout(queued + PROMPTLY, &mut first).await {
        return Ok(vec![exchange]);
    }
    let (first, more) = tokio::join!(first, join_all((0..FOLLOW_UPS).map(|_| ask())));
    Ok([first].into_iter().chain(more).collect())
}

/// Joins what the sockets got with what capture saw, and with the node's conntrack table.
pub fn report(exchanges: &[Exchange], records: &[Query]) -> TrialReport {
    let outside = |exchange: &Exchange| {
        let flow = Route { from: exchange.from, to: exchange.server };
        conntrack::translated(flow, exchange.transport).unwrap_or(flow)
    };
    let failed = exchanges.iter().find(|it| !ending(it, records).is_a_reply());
    let attempts = exchanges.iter().map(|exchange| Attempt {
        ending: ending(exchange, records),
        latency_us: exchange.ended.since(exchange.sent).as_micros() as u64,
        port: failed.map(|_| outside(exchange).from.port),
    });
    let failure = failed.map(|exchange| {
        let record = record_of(exchange, records).filter(|it| it.verdict == Verdict::DroppedOnNode);
        let Route { from: source, to } = outside(exchange);
        FailedFlow {
            client: exchange.from,
            source,
            // Conntrack keeps no entry for a packet that was dropped.
            server: record
                .and_then(|it| it.asked.backend.as_ref())
                .map_or(to, BackendRef::endpoint),
            drop: record.and_then(|it| {
                Some((Word::parse(it.reason.as_ref()?), it.direction.as_ref()?.known()?))
            }),
        }
    });
    TrialReport {
        attempts: attempts.collect(),
        answers: exchanges
            .iter()
            .find_map(Exchange::reply)
            .map(Message::answers)
            .unwrap_or_default(),
        ttl: exchanges.iter().find_map(Exchange::status).and_then(|status| status.ttl),
        size: exchanges.iter().map(Exchange::size).max().unwrap_or_default(),
        failure,
    }
}

fn ending(exchange: &Exchange, records: &[Query]) -> Ending {
    let was_dropped =
        record_of(exchange, records).is_some_and(|record| record.verdict == Verdict::DroppedOnNode);
    match (exchange.reply_kind(), exchange.error_kind) {
        _ if exchange.manner == Manner::Connect && exchange.has_connected => Ending::Connected,
        _ if exchange.was_truncated() => Ending::Truncated,
        (ReplyKind::Data, _) => Ending::Data,
        (ReplyKind::NoRecord, _) => Ending::NoRecord,
        (ReplyKind::NoName, _) => Ending::NoName,
        (ReplyKind::ServerFailure | ReplyKind::Refusal, _) => {
            let rcode = exchange
                .status()
                .filter(|status| !status.malformed)
                .and_then(|status| status.rcode);
            Ending::Error { rcode: rcode.map_or("FORMERR".into(), |rcode| rcode.mnemonic().into()) }
        }
        _ if was_dropped => Ending::Dropped,
        (_, Some(ErrorKind::PermissionDenied)) => Ending::Dropped,
        (_, Some(ErrorKind::ConnectionRefused)) => Ending::PortClosed,
        (_, Some(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable)) => Ending::NoRoute,
        _ => Ending::Silence,
    }
}
