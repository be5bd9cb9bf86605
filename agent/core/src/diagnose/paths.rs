//! Tells a blocked path from a lossy one.
//!
//! A path is one backend over one transport, as seen from this node. A flow is one source address
//! and port on a path. A stateful filter such as a security group refuses only new flows, so a path
//! counts as blocked when more new flows are lost in a row than chance can explain.
//!
//! Everything here is ordered by when queries were *sent*, and not by when their ends were learned:
//! an answer is known at once, but a loss only a timeout later.

use std::{cmp::Reverse, collections::VecDeque, hash::BuildHasher, net::IpAddr, time::Duration};

use foldhash::{HashMap, HashSet, fast::RandomState};

use super::case::{Asker, IDLE, MAX_CLIENTS};
use crate::{
    correlate::{Exit, Journey},
    facts::{Facts, UplinkId},
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// The most paths that are followed. Loss on further ones is still reported, but never as a block.
const MAX_PATHS: usize = 512;
/// The most answered flows in each of two generations. A flow that has been forgotten looks new
/// when it is answered again, which can only count against a block.
const MAX_FLOWS: usize = 14_000;
const FLOW_GENERATION: Duration = Duration::from_secs(90);
/// The fewest lost flows that can make a block, and the most that a streak remembers.
const MIN_FLOWS: usize = 3;
const MAX_STREAK: usize = 64;
/// The odds below which a run of losses is not put down to chance.
const CHANCE: f64 = 1e-5;
/// A path's queries are counted in steps of `TICK`, and its rates are taken over `WINDOW`.
const TICK: Duration = Duration::from_millis(250);
const WINDOW: Duration = Duration::from_secs(60);
/// How long one ICMP error or reset explains the silence after it. Linux sends only one a second.
const REFUSAL_COVERS: Duration = Duration::from_secs(5);

pub type PathKey = (Endpoint, Transport);

/// Who is cut off from a backend.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Block {
    Node,
    Uplink(UplinkId),
    Clients(Vec<Asker>),
}

/// A new flow whose query was lost.
#[derive(Clone, Copy)]
struct LostFlow {
    sent: Time,
    flow: u64,
    asker: Asker,
    uplink: UplinkId,
}

/// The new flows that a node, an uplink or a client has lost since one was last answered.
#[derive(Default)]
struct Streak {
    /// When the latest new flow that was answered was sent.
    answered: Time,
    lost: Vec<LostFlow>,
    /// How many new flows of others were answered between these losses. They show that the backend
    /// was working at the time.
    witnesses: usize,
}

impl Streak {
    /// Adds a loss. `answers` has the times of all the path's new flows that were answered.
    fn lose(&mut self, lost: LostFlow, answers: &VecDeque<Time>) {
        if lost.sent <= self.answered || self.lost.iter().any(|earlier| earlier.flow == lost.flow) {
            return;
        }
        if let Some(last) = self.lost.last() {
            let answered_by = |time| answers.partition_point(|&answered| answered <= time);
            self.witnesses += answered_by(lost.sent).saturating_sub(answered_by(last.sent));
        }
        if self.lost.len() == MAX_STREAK {
            self.lost.remove(0);
        }
        self.lost.push(lost);
    }

    /// Ends the streak as of `sent`, and returns how many flows it had lost until then.
    fn answer(&mut self, sent: Time) -> usize {
        self.answered = self.answered.max(sent);
        let before = self.lost.len();
        if before > 0 {
            self.lost.retain(|lost| lost.sent > sent);
            self.witnesses = 0;
        }
        before - self.lost.len()
    }

    /// Whether a path that loses this share of its flows at random is unlikely to have lost all these.
    fn is_beyond_chance(&self, rate: f64) -> bool {
        self.lost.len() >= MIN_FLOWS && rate.powi(self.lost.len() as i32) < CHANCE
    }
}

/// How a path's queries ended in some stretch of time.
#[derive(Clone, Copy, Default)]
struct PathTally {
    answered: u32,
    lost: u32,
    /// The losses of clients that were answered afterwards, which no block can explain.
    random: u32,
}

/// One client's use of a path.
#[derive(Default)]
struct Sender {
    streak: Streak,
    ip: Option<IpAddr>,
    queries: u64,
    last_sent: Time,
}

#[derive(Default)]
pub struct Path {
    /// The streak of the whole node, and those of its uplinks and its clients.
    node: Streak,
    uplinks: HashMap<UplinkId, Streak>,
    senders: HashMap<Asker, Sender>,
    /// When the new flows that were answered were sent. Under load, only some are kept.
    answers: VecDeque<Time>,
    /// A tally for each tick that had queries, by the tick's start.
    tallies: VecDeque<(Time, PathTally)>,
    last_used: Time,
    /// When the latest query that reached the backend was sent.
    last_answered: Time,
    /// Losses that were sent before this are explained, by a refusal or by a block that has ended.
    explained_until: Time,
    /// Until when the backend is known to answer late.
    slow_until: Time,
    block: Option<Block>,
}

impl Path {
    /// The tally of the tick that `sent` falls in.
    fn tally(&mut self, sent: Time) -> &mut PathTally {
        let start = Time(sent.0 - sent.0 % TICK.as_nanos() as u64);
        while self.tallies.pop_front_if(|(oldest, _)| *oldest + WINDOW * 2 < start).is_some() {}
        let found = match self.tallies.back() {
            Some((newest, _)) if *newest == start => Ok(self.tallies.len() - 1),
            _ => self.tallies.binary_search_by_key(&start, |(start, _)| *start),
        };
        let at = found.unwrap_or_else(|at| {
            self.tallies.insert(at, (start, PathTally::default()));
            at
        });
        &mut self.tallies[at].1
    }

    fn sum(&self, from: Time, to: Time) -> PathTally {
        let within = self.tallies.iter().filter(|(start, _)| *start + TICK > from && *start <= to);
        within.fold(PathTally::default(), |sum, (_, tally)| PathTally {
            answered: sum.answered + tally.answered,
            lost: sum.lost + tally.lost,
            random: sum.random + tally.random,
        })
    }

    /// Counts a query for its client, and returns that client unless there is no room for it.
    fn count_sender(&mut self, journey: &Journey) -> Option<&mut Sender> {
        let asker = Asker::of(journey);
        if self.senders.len() >= MAX_CLIENTS && !self.senders.contains_key(&asker) {
            return None;
        }
        let sender = self.senders.entry(asker).or_default();
        sender.ip = Some(journey.asked.from.ip);
        sender.queries += 1;
        sender.last_sent = journey.sent;
        Some(sender)
    }

    /// The share of queries that were lost in the last minute of `from..=to`.
    pub fn loss_rate(&self, from: Time, to: Time) -> f64 {
        let PathTally { answered, lost, .. } = self.sum(from.max(to.before(WINDOW)), to);
        f64::from(lost) / f64::from((lost + answered).max(1))
    }

    /// The three clients that have sent the most on this path, with their addresses and counts.
    pub fn top_talkers(&self) -> Vec<(Asker, IpAddr, u64)> {
        let talker =
            |(asker, sender): (&Asker, &Sender)| Some((*asker, sender.ip?, sender.queries));
        let mut all: Vec<_> = self.senders.iter().filter_map(talker).collect();
        all.sort_by_key(|&(asker, _, queries)| (Reverse(queries), asker));
        all.truncate(3);
        all
    }

    /// Notes that a query sent at `sent` got to the backend, although it was not answered in time.
    fn reached(&mut self, sent: Time) {
        self.last_answered = self.last_answered.max(sent);
        self.node.answer(sent);
    }

    /// Whether refusals or late replies account for a loss that was sent at `sent`.
    pub fn explains(&self, sent: Time, now: Time) -> bool {
        sent < self.explained_until || now < self.slow_until
    }

    /// Who was cut off when the path was last assessed.
    pub fn block(&self) -> Option<&Block> {
        self.block.as_ref()
    }

    /// Decides who is cut off now.
    pub fn assess(&mut self, now: Time, facts: &Facts) {
        let was_blocked = self.block.is_some();
        self.block = self.find_block(now, facts).filter(|_| now >= self.slow_until);
        if was_blocked && self.block.is_none() {
            // Queries that were sent before the path opened are still timing out, and are no news.
            self.explained_until = self.explained_until.max(self.last_answered);
            self.forget_losses();
        }
    }

    pub fn forget_losses(&mut self) {
        let senders = self.senders.values_mut().map(|sender| &mut sender.streak);
        for streak in senders.chain(self.uplinks.values_mut()).chain([&mut self.node]) {
            streak.lost = Vec::new();
            streak.witnesses = 0;
        }
        self.tallies.clear();
        self.block = None;
    }

    /// Finds the narrowest block that accounts for the losses: an uplink, some clients, or the node.
    fn find_block(&self, now: Time, facts: &Facts) -> Option<Block> {
        let random_rate = self.random_loss_rate(now, facts);
        let has_all_losses = |uplink| self.node.lost.iter().all(|lost| lost.uplink == uplink);
        for (&uplink, streak) in &self.uplinks {
            if streak.witnesses > 0
                && streak.is_beyond_chance(random_rate)
                && has_all_losses(uplink)
            {
                return Some(Block::Uplink(uplink));
            }
        }
        let clients = self.cut_off_clients(random_rate, now, facts);
        let is_whole_node = self.node.is_beyond_chance(random_rate);
        let have_all_losses = self.node.lost.iter().all(|lost| clients.contains(&lost.asker));
        if !clients.is_empty() && (!is_whole_node || have_all_losses) {
            Some(Block::Clients(clients))
        } else {
            is_whole_node.then_some(Block::Node)
        }
    }

    /// The share of its queries that the path has lately lost at random.
    fn random_loss_rate(&self, now: Time, facts: &Facts) -> f64 {
        // A block that is established stays until it is disproved, whatever else the path loses.
        if self.block.is_some() {
            return 0.0;
        }
        let settled = now.before(facts.settings.timeout);
        let recent = self.sum(settled.before(WINDOW), settled);
        f64::from(recent.random) / f64::from((recent.random + recent.answered).max(1))
    }

    /// The clients that lost too many flows in a row for chance while others were answered.
    fn cut_off_clients(&self, random_rate: f64, now: Time, facts: &Facts) -> Vec<Asker> {
        let streaks = || self.senders.iter().map(|(asker, sender)| (*asker, &sender.streak));
        // Streaks that are too short to be a block count as random losses until they grow.
        let lengths = streaks().map(|(_, streak)| streak.lost.len());
        let strays: usize = lengths.filter(|&lost| lost < MIN_FLOWS).sum();
        let is_cut_off = |(asker, streak): &(Asker, &Streak)| {
            let Some(first) = streak.lost.first() else { return false };
            let random_losses = match self.block {
                Some(_) => 0,
                None => self.sum(first.sent, now).random as usize + strays,
            };
            // Laplace's rule of succession keeps a few witnesses from proving a rate of zero.
            let rate = (random_losses + 1) as f64 / (random_losses + streak.witnesses + 2) as f64;
            streak.witnesses > 0
                && streak.is_beyond_chance(rate.max(random_rate))
                && asker.exists(facts)
        };
        let mut clients: Vec<_> = streaks().filter(is_cut_off).map(|(asker, _)| asker).collect();
        clients.sort();
        clients
    }
}

/// One query's use of a path.
struct Crossing<'a> {
    path: &'a mut Path,
    uplink: UplinkId,
    flow: u64,
    /// Whether the flow has never been answered.
    is_new: bool,
}

/// What is known of each path out of the node.
#[derive(Default)]
pub struct PathTable {
    paths: HashMap<PathKey, Path>,
    /// Two generations of the flows that have been answered. A stateful filter lets these pass,
    /// whatever its rules say now.
    established: [HashSet<u64>; 2],
    rotated: Time,
    hasher: RandomState,
}

impl PathTable {
    pub fn get(&self, key: PathKey) -> Option<&Path> {
        self.paths.get(&key)
    }

    pub fn get_mut(&mut self, key: PathKey) -> Option<&mut Path> {
        self.paths.get_mut(&key)
    }

    /// How a journey left the node, unless it did not leave or there is no room for its path.
    fn crossing(&mut self, journey: &Journey, facts: &Facts) -> Option<Crossing<'_>> {
        let Some(Exit::Uplink(uplink)) = journey.exit else { return None };
        let route = journey.forwarded?;
        let key = (route.to, journey.transport);
        // A pod that scans addresses must not use up the room that cluster DNS needs.
        let room =
            if facts.is_cluster_dns(journey.asked.to.ip) { MAX_PATHS } else { MAX_PATHS / 2 };
        if self.paths.len() >= room && !self.paths.contains_key(&key) {
            return None;
        }
        let flow = self.hasher.hash_one((route.from, key));
        let is_new = !self.established.iter().any(|flows| flows.contains(&flow));
        let path = self.paths.entry(key).or_default();
        path.last_used = path.last_used.max(journey.sent);
        Some(Crossing { path, uplink, flow, is_new })
    }

    /// Notes that something came back for this journey, so that its path is open.
    pub fn answered(&mut self, journey: &Journey, facts: &Facts) {
        let Some(Crossing { path, uplink, flow, is_new }) = self.crossing(journey, facts) else {
            return;
        };
        let sent = journey.sent;
        let timeout = facts.settings.timeout;
        path.last_answered = path.last_answered.max(sent);
        let sender = path.count_sender(journey).filter(|_| is_new);
        let ended_streak = sender.map_or(0, |sender| sender.streak.answer(sent));
        // The losses before this answer were random, unless a block accounted for them.
        let random = if path.block.is_some() { 0 } else { ended_streak as u32 };
        let tally = path.tally(sent);
        // A TCP handshake is no query.
        tally.answered += u32::from(journey.id.is_some());
        tally.random += random;
        if is_new {
            path.node.answer(sent);
            path.uplinks.entry(uplink).or_default().answer(sent);
            while path.answers.pop_front_if(|oldest| *oldest + timeout * 4 < sent).is_some() {}
            let spacing = if path.answers.len() < 256 { Duration::ZERO } else { timeout / 128 };
            if path.answers.back().is_none_or(|&last| last + spacing < sent) {
                path.answers.push_back(sent);
            }
        }
        if self.established[0].len() >= MAX_FLOWS {
            self.rotate(sent);
        }
        self.established[0].insert(flow);
    }

    /// Notes that the backend sent an ICMP error or a reset.
    pub fn refused(&mut self, journey: &Journey, facts: &Facts) {
        if let Some(Crossing { path, .. }) = self.crossing(journey, facts) {
            path.explained_until = path.explained_until.max(journey.sent + REFUSAL_COVERS);
            path.reached(journey.sent);
        }
    }

    /// Notes that a reply came at `now`, after the timeout.
    pub fn late(&mut self, journey: &Journey, now: Time, facts: &Facts) {
        if let Some(Crossing { path, .. }) = self.crossing(journey, facts) {
            // The queries that were sent meanwhile will also time out before their replies come.
            path.slow_until = now + now.since(journey.sent) + Duration::from_secs(1);
            path.reached(journey.sent);
        }
    }

    /// Counts a loss, and returns false if something that is known already explains it. Only a loss
    /// that `could_be_filtered` counts towards a block.
    pub fn lost(
        &mut self,
        journey: &Journey,
        could_be_filtered: bool,
        now: Time,
        facts: &Facts,
    ) -> bool {
        let Some(Crossing { path, uplink, flow, is_new }) = self.crossing(journey, facts) else {
            return true;
        };
        let sent = journey.sent;
        if path.explains(sent, now) {
            return false;
        }
        let lost = LostFlow { sent, flow, asker: Asker::of(journey), uplink };
        let suggests_a_block = is_new && could_be_filtered;
        let answers = std::mem::take(&mut path.answers);
        let mut is_random = !is_new && path.last_answered > sent;
        if let Some(sender) = path.count_sender(journey).filter(|_| suggests_a_block) {
            is_random = sender.streak.answered >= sent;
            sender.streak.lose(lost, &answers);
        }
        if suggests_a_block {
            path.node.lose(lost, &answers);
            path.uplinks.entry(uplink).or_default().lose(lost, &answers);
        }
        path.answers = answers;
        let tally = path.tally(sent);
        tally.lost += 1;
        tally.random += u32::from(is_random);
        true
    }

    /// Forgets the flows, clients, uplinks and paths that have gone or fallen idle.
    pub fn expire(&mut self, now: Time, facts: &Facts) {
        if self.rotated + FLOW_GENERATION < now {
            self.rotate(now);
        }
        self.paths.retain(|_, path| {
            path.senders
                .retain(|asker, sender| asker.exists(facts) && now < sender.last_sent + IDLE);
            path.uplinks.retain(|uplink, _| facts.uplinks.contains_key(uplink));
            now < path.last_used + IDLE + facts.settings.timeout
        });
    }

    /// Begins a new generation of established flows, and forgets the older of the two.
    fn rotate(&mut self, now: Time) {
        self.established.swap(0, 1);
        self.established[0].clear();
        self.rotated = now;
    }
}
