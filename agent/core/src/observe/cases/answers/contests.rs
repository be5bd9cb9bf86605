//! Finds a server that denies a name which its fellows keep confirming, or which it keeps confirming
//! itself.
//!
//! Nearly all denials are a search list's, and are never contradicted. So a denial only leaves a
//! digest in a table of fixed size, and a name is followed closely only once it is then confirmed.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use smallvec::SmallVec;

use crate::{
    correlate::{Exit, Provenance},
    facts::Facts,
    observe::{
        IDLE,
        verdict::{ClientId, Judged, Leg},
    },
    time::Time,
    wire::{dns::Rcode, packet::Endpoint},
};

/// The number of places for the digests of denied questions. A new one replaces what is in its place.
const DENIALS: usize = 4096;
/// The most questions that are followed closely, and the most servers for each.
const MAX_CONTESTS: usize = 128;
const MAX_SERVERS: usize = 16;
/// How often a server's denial must be contradicted. A backend of cluster DNS needs more, since it
/// may only be passing on what its upstreams say in turn.
const CONTRADICTIONS: u32 = 2;
const CONTRADICTIONS_OF_A_BACKEND: u32 = 6;
/// A server that has confirmed the name within this time is wavering, and is not the one that differs.
const CHANGE_OF_MIND: Duration = Duration::from_secs(60);
/// How often a server must deny a name that it has just confirmed, and what counts as just. A name
/// that is made and removed does that once.
const RELAPSES: u32 = 6;
const JUST_NOW: Duration = Duration::from_secs(30);

/// What a server's denial is at odds with.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Dissent {
    FromItsFellows,
    FromItself,
}

/// What one server has said to one question.
struct Stance {
    server: Endpoint,
    /// When it last denied the name, and when it last confirmed it. Each is zero for never.
    denied: Time,
    confirmed: Time,
    /// How often another server has confirmed the name between two of its denials.
    contradictions: u32,
    /// How often it has denied the name just after confirming it.
    relapses: u32,
}

/// A question that has been both denied and confirmed.
struct Contest {
    stances: SmallVec<[Stance; 2]>,
    last_denial: Time,
}

#[derive(Default)]
pub struct Contests {
    denials: Vec<u64>,
    contests: HashMap<u64, Contest>,
    hasher: RandomState,
}

impl Contests {
    /// Takes in an answered query, and says if it is a denial that keeps being contradicted.
    pub fn dissent(&mut self, judged: &Judged<'_>, facts: &Facts) -> Option<Dissent> {
        let journey = judged.journey;
        let status = &journey.reply.as_ref()?.status;
        let is_denial = status.rcode == Some(Rcode::NXDOMAIN);
        if !(is_denial || status.has_data && !self.denials.is_empty()) || judged.leg == Leg::Server
        {
            return None;
        }
        // Servers should agree if they are the backends of cluster DNS, or one resolver's upstreams.
        let is_cluster_dns = facts.is_cluster_dns(journey.asked.to.ip);
        let are_fellows = is_cluster_dns || judged.leg == Leg::Upstream;
        let group = (!is_cluster_dns).then(|| ClientId::of(journey));
        if !are_fellows {
            return None;
        }
        let digest = self.hasher.hash_one((group, journey.question.as_ref()?));
        self.denials.resize(DENIALS, 0);
        let place = &mut self.denials[digest as usize % DENIALS];
        if is_denial {
            *place = digest;
        } else if *place == digest && self.contests.len() < MAX_CONTESTS {
            *place = 0;
            let new = Contest { stances: SmallVec::new(), last_denial: journey.sent };
            self.contests.entry(digest).or_insert(new);
        }
        let Contest { stances, last_denial } = self.contests.get_mut(&digest)?;
        let server = judged.destination();
        let others = stances.iter().filter(|it| it.server != server);
        let confirmed_by_another = others.map(|it| it.confirmed).max().unwrap_or_default();
        if stances.len() < MAX_SERVERS && stances.iter().all(|it| it.server != server) {
            stances.push(Stance {
                server,
                denied: Time(0),
                confirmed: Time(0),
                contradictions: 0,
                relapses: 0,
            });
        }
        let own = stances.iter_mut().find(|it| it.server == server)?;
        let sent = journey.sent;
        if !is_denial {
            own.confirmed = sent;
            own.contradictions = 0;
            return None;
        }
        *last_denial = sent;
        let has_just_confirmed = own.confirmed != Time(0) && sent < own.confirmed + JUST_NOW;
        own.relapses += u32::from(has_just_confirmed && own.confirmed > own.denied);
        let is_contradicted = confirmed_by_another > std::mem::replace(&mut own.denied, sent);
        own.contradictions += u32::from(is_contradicted);
        let needed = if is_cluster_dns { CONTRADICTIONS_OF_A_BACKEND } else { CONTRADICTIONS };
        let never_confirms = own.confirmed == Time(0) || own.confirmed + CHANGE_OF_MIND < sent;
        // A DNS pod that passes on what its upstreams say is judged by those.
        let is_passed_on = matches!(journey.exit, Some(Exit::Pod(_)))
            && journey.provenance(facts).is_some_and(|it| *it != Provenance::ClusterZone);
        if is_contradicted && never_confirms && own.contradictions >= needed {
            Some(Dissent::FromItsFellows)
        } else {
            (has_just_confirmed && own.relapses >= RELAPSES && !is_passed_on)
                .then_some(Dissent::FromItself)
        }
    }

    /// Forgets the questions on which the servers have lately not differed.
    pub fn expire(&mut self, now: Time) {
        self.contests.retain(|_, contest| {
            let is_confirmed = contest.stances.iter().any(|it| now < it.confirmed + IDLE);
            is_confirmed && now < contest.last_denial + IDLE
        });
    }
}
