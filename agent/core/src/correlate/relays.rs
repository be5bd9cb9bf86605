//! Joins the queries that a resolver on this node answers with those that it sends upstream.
//!
//! The two legs share neither a port nor an ID. They share their question, and the upstream leg lies
//! within the client's. A table of fixed size keeps what each resolver last asked upstream about
//! each question, and is read when that resolver replies to a client.

use std::{hash::BuildHasher, time::Duration};

use foldhash::fast::RandomState;

use super::{Exit, Journey, Origin, Point, index::Recent};
use crate::{
    facts::Facts,
    time::Time,
    wire::{
        dns::{Rcode, ReplyStatus},
        packet::Endpoint,
    },
};

/// How long an error may be cached, which states no time of its own. This is CoreDNS's choice.
const ERROR_TTL: u32 = 5;

/// Where a resolver on this node got its answer.
#[derive(Clone, Debug, Eq, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Provenance {
    /// It asked an upstream while the client waited.
    Upstream(Box<UpstreamLeg>),
    /// An upstream had given that answer earlier, and its time to live had not run out.
    Cache,
    /// The name is the cluster's own, and no upstream was asked.
    ClusterZone,
}

/// The query to an upstream that a client's query caused.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct UpstreamLeg {
    pub server: Endpoint,
    /// The code of its reply. It is `None` if the resolver gave up before one came.
    pub rcode: Option<Rcode>,
    /// How much of the client's wait went to this upstream and to any that was tried before it.
    pub took: Duration,
}

impl Provenance {
    pub fn upstream(&self) -> Option<&UpstreamLeg> {
        if let Self::Upstream(leg) = self { Some(leg) } else { None }
    }
}

/// What one resolver has lately asked upstream about one question.
#[derive(Clone, Copy)]
struct UpstreamTrail {
    /// The latest query's server, and when it was sent.
    server: Endpoint,
    sent: Time,
    /// When the first query was sent that no reply has followed.
    waiting_since: Option<Time>,
    reply: Option<UpstreamReply>,
}

#[derive(Clone, Copy)]
struct UpstreamReply {
    server: Endpoint,
    /// When the resolver began to wait for it, and when it came.
    awaited: Time,
    came: Time,
    rcode: Option<Rcode>,
    ttl: u32,
}

#[derive(Default)]
pub struct Relays {
    /// The trails, by a digest of the resolver and the question.
    recent: Recent<u64, UpstreamTrail>,
    hasher: RandomState,
}

impl Relays {
    fn key(&self, resolver: Origin, journey: &Journey) -> Option<u64> {
        Some(self.hasher.hash_one((resolver, journey.question.as_ref()?)))
    }

    /// Notes a new query whose sender may be a resolver.
    pub fn asked(&mut self, journey: &mut Journey) {
        let Some(key) = self.key(journey.origin, journey) else { return };
        journey.may_be_relayed = true;
        let earlier = self.recent.get(key);
        let relay = UpstreamTrail {
            server: journey.asked.to,
            sent: journey.sent,
            waiting_since: earlier.and_then(|it| it.waiting_since).or(Some(journey.sent)),
            reply: earlier.and_then(|it| it.reply),
        };
        self.recent.insert(key, relay);
    }

    /// Takes in a journey whose reply has just been seen for the first time, at `point`.
    #[inline]
    pub fn replied(&mut self, journey: &mut Journey, point: Point, facts: &Facts) {
        if journey.may_be_relayed {
            self.note_upstream_reply(journey);
        }
        let resolver = match (point, journey.exit) {
            (Point::FromPod(pod), _) => Origin::Pod(pod),
            (_, Some(Exit::Pod(_) | Exit::Uplink(_))) | (Point::File, _) => return,
            _ if facts.is_local(journey.asked.to.ip) || journey.went_to_a_proxy(facts) => {
                Origin::Node
            }
            _ => return,
        };
        let provenance = self.provenance(resolver, journey, facts);
        if let Some(reply) = &mut journey.reply {
            reply.provenance = provenance;
        }
    }

    fn note_upstream_reply(&mut self, journey: &Journey) {
        if let Some(key) = self.key(journey.origin, journey)
            && let Some(mut relay) = self.recent.get(key)
            && let Some(reply) = &journey.reply
        {
            relay.reply = Some(UpstreamReply {
                server: journey.asked.to,
                awaited: relay.waiting_since.take().unwrap_or(journey.sent).min(journey.sent),
                came: reply.first_seen,
                rcode: reply.status.rcode,
                ttl: reply.status.ttl.unwrap_or(ERROR_TTL),
            });
            self.recent.insert(key, relay);
        }
    }

    fn provenance(&self, resolver: Origin, journey: &Journey, facts: &Facts) -> Option<Provenance> {
        let reply = journey.reply.as_ref()?;
        let Some(relay) = self.recent.get(self.key(resolver, journey)?) else {
            return is_own_zone(resolver, journey, &reply.status, facts)
                .then_some(Provenance::ClusterZone);
        };
        let upstream = |server, rcode, from: Time, to: Time| {
            let took = to.since(from.max(journey.sent));
            Provenance::Upstream(Box::new(UpstreamLeg { server, rcode, took }))
        };
        let rcode = reply.status.rcode;
        match (relay.reply, relay.waiting_since) {
            (Some(theirs), _) if theirs.came >= journey.sent => {
                Some(upstream(theirs.server, theirs.rcode, theirs.awaited, theirs.came))
            }
            // A resolver that answers well while it is still waiting is only refreshing its cache.
            (_, Some(since)) if relay.sent >= journey.sent && rcode == Some(Rcode::SERVFAIL) => {
                Some(upstream(relay.server, None, since, reply.first_seen))
            }
            (Some(theirs), _) => {
                let expiry = theirs.came + Duration::from_secs(u64::from(theirs.ttl) + 1);
                (theirs.rcode == rcode && journey.sent < expiry).then_some(Provenance::Cache)
            }
            (None, _) => None,
        }
    }
}

/// Whether a resolver that was seen asking nobody has answered from the cluster's zone.
fn is_own_zone(resolver: Origin, journey: &Journey, status: &ReplyStatus, facts: &Facts) -> bool {
    // A resolver of the node itself is a cache, which may have been filled before capture began.
    let Origin::Pod(pod) = resolver else { return false };
    // A denial from the root or from a top-level domain was made by some upstream.
    facts.pods.get(&pod).is_some_and(|pod| pod.serves_dns())
        && journey.asks_a_cluster_name(facts)
        && status.zone_labels.is_none_or(|labels| labels > 1)
}

#[cfg(test)]
mod tests {
    use crate::testing::{
        rig::Rig,
        scenario::{play, prelude::*},
    };

    const CLIENT: Queries = Queries { name: "example.com", backend: LOCAL_BACKEND, ..ONE };
    const UPSTREAM: Queries =
        Queries { name: "example.com", pod: RESOLVER_POD, ..direct(VPC_RESOLVER) };
    const FORWARDED: Step =
        Repeat(1, &[Ask(Queries { delay: 25, ..CLIENT }), Ask(Queries { delay: 20, ..UPSTREAM })]);

    /// What the records of the clients' queries say about where their answers came from.
    fn told(steps: &[Step]) -> Vec<String> {
        let mut rig = Rig::default();
        play(&mut rig, &[Given(resolver_listens)]);
        play(&mut rig, steps);
        let of_clients = rig.heard.queries.iter().filter(|it| it.asked.leg.to_string() == "client");
        let tell = |query: &crate::record::Query| {
            let leg = query.upstream.as_ref().map(|leg| {
                let rcode = leg.rcode.as_deref().unwrap_or("nothing");
                format!(" {} {rcode} {} ms", leg.ip, (leg.latency_us + 500) / 1000)
            });
            format!("{}{}", query.answered_from.as_deref().unwrap_or("?"), leg.unwrap_or_default())
        };
        of_clients.map(tell).collect()
    }

    #[test]
    fn an_answer_is_fresh_then_cached_and_is_not_called_cached_past_its_time_to_live() {
        let steps = [FORWARDED, Wait(1000), Ask(CLIENT), Wait(3_600_000), Ask(CLIENT)];
        assert_eq!(told(&steps), ["upstream 10.0.0.2 NOERROR 20 ms", "cache", "?"]);
    }

    #[test]
    fn the_wait_for_a_silent_upstream_counts_towards_the_one_that_answers() {
        const SILENT: Queries =
            Queries { nameserver: "8.8.8.8:53", backend: "8.8.8.8:53", fate: Lost, ..UPSTREAM };
        let client = Queries { delay: 2005, ..CLIENT };
        let steps = [Ask(client), Ask(SILENT), Wait(2000), Ask(UPSTREAM)];
        assert_eq!(told(&steps), ["upstream 10.0.0.2 NOERROR 2000 ms"]);
        let steps = [Ask(Queries { fate: Answered(2), ..client }), Ask(SILENT)];
        assert_eq!(told(&steps), ["upstream 8.8.8.8 nothing 2005 ms"]);
    }

    #[test]
    fn another_question_or_another_pods_query_is_not_joined() {
        let client = Ask(Queries { delay: 25, ..CLIENT });
        assert_eq!(told(&[client, Ask(Queries { qtype: Qtype::AAAA, ..UPSTREAM })]), ["?"]);
        assert_eq!(told(&[client, Ask(Queries { pod: 2, ..UPSTREAM })])[1], "?");
    }

    #[test]
    fn only_a_resolver_on_this_node_is_seen_to_answer_from_the_clusters_zone() {
        let local = Ask(Queries { backend: LOCAL_BACKEND, ..ONE });
        assert_eq!(told(&[local, Ask(ONE)]), ["cluster_zone", "?"]);
        // The upstream query may be among the events that were lost.
        let slow = Ask(Queries { backend: LOCAL_BACKEND, delay: 50, ..ONE });
        assert_eq!(told(&[slow, Wait(10), Given(|facts, now| facts.losses.add(now, now))]), ["?"]);
    }
}
