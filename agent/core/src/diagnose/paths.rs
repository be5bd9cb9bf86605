//! Tells a blocked path from a lossy one.
//!
//! Everything here is ordered by when queries were *sent*: an answer is known at once, but a loss
//! only a timeout later.

use std::{collections::VecDeque, hash::BuildHasher, net::IpAddr, time::Duration};

use foldhash::{HashMap, HashSet, fast::RandomState};

use super::case::{Asker, MAX_CLIENTS};
use crate::{
    correlate::{Exit, Journey},
    facts::{Facts, UplinkId},
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// Paths that are followed; on more, loss is still reported but never called a block.
const MAX_PATHS: usize = 512;
/// Answered flows in each of two generations. One that is forgotten looks new, which can only
/// count against a block.
const MAX_FLOWS: usize = 14_000;
const FLOW_GENERATION: Duration = Duration::from_secs(90);
const MIN_FLOWS: usize = 3;
const MAX_STREAK: usize = 64;
/// The odds below which a run of losses is not put down to chance.
const CHANCE: f64 = 1e-5;
const TICK: Duration = Duration::from_millis(250);
const WINDOW: Duration = Duration::from_secs(60);
/// How long one ICMP error or reset explains the silence after it. Linux sends one a second.
const REFUSAL_COVERS: Duration = Duration::from_secs(5);
pub const IDLE: Duration = Duration::from_secs(300);

pub type PathKey = (Endpoint, Transport);

/// Who is cut off.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Block {
    Node,
    Uplink(UplinkId),
    Clients(Vec<Asker>),
}

#[derive(Clone, Copy)]
struct Lost {
    sent: Time,
    flow: u64,
    asker: Asker,
    uplink: UplinkId,
}

/// The new flows lost since one was last answered.
#[derive(Default)]
struct Streak {
    answered: Time,
    lost: Vec<Lost>,
    /// Others' new flows that were answered between these losses.
    witnesses: usize,
}

impl Streak {
    fn lose(&mut self, lost: Lost, answers: &VecDeque<Time>) {
        if lost.sent <= self.answered || self.lost.iter().any(|earlier| earlier.flow == lost.flow) {
            return;
        }
        if let Some(last) = self.lost.last() {
            let before = |time| answers.partition_point(|&answered| answered <= time);
            self.witnesses += before(lost.sent).saturating_sub(before(last.sent));
        }
        if self.lost.len() == MAX_STREAK {
            self.lost.remove(0);
        }
        self.lost.push(lost);
    }

    /// Ends the streak as of `sent`, and returns how many flows it had lost.
    fn answer(&mut self, sent: Time) -> usize {
        self.answered = self.answered.max(sent);
        let before = self.lost.len();
        if before > 0 {
            self.lost.retain(|lost| lost.sent > sent);
            self.witnesses = 0;
        }
        before - self.lost.len()
    }

    /// Whether a path that loses this share of flows at random is unlikely to have lost all these.
    fn beats(&self, rate: f64) -> bool {
        self.lost.len() >= MIN_FLOWS && rate.powi(self.lost.len() as i32) < CHANCE
    }
}

#[derive(Clone, Copy, Default)]
struct PathTally {
    answered: u32,
    lost: u32,
    /// Losses of a client that was answered afterwards, so that no block explains them.
    random: u32,
}

#[derive(Default)]
struct Sender {
    streak: Streak,
    ip: Option<IpAddr>,
    queries: u64,
    last_sent: Time,
}

#[derive(Default)]
pub struct Path {
    node: Streak,
    uplinks: HashMap<UplinkId, Streak>,
    senders: HashMap<Asker, Sender>,
    /// When answered new flows were sent; thinned out under load.
    answers: VecDeque<Time>,
    tallies: VecDeque<(Time, PathTally)>,
    last_used: Time,
    /// When the latest answered query was sent.
    pub last_answered: Time,
    /// Losses sent before this are explained already: by a refusal, or a block that has ended.
    explained_until: Time,
    /// Until when the backend is known to answer late.
    slow_until: Time,
    blocked: bool,
}

impl Path {
    fn tally(&mut self, sent: Time) -> &mut PathTally {
        let start = Time(sent.0 - sent.0 % TICK.as_nanos() as u64);
        while self.tallies.pop_front_if(|(oldest, _)| *oldest + WINDOW * 2 < start).is_some() {}
        let at = match self.tallies.back() {
            Some((newest, _)) if *newest == start => self.tallies.len() - 1,
            _ => self.tallies.binary_search_by_key(&start, |(start, _)| *start).unwrap_or_else(
                |at| {
                    self.tallies.insert(at, (start, PathTally::default()));
                    at
                },
            ),
        };
        &mut self.tallies[at].1
    }

    fn sum(&self, from: Time, to: Time) -> PathTally {
        let within = self.tallies.iter().filter(|(start, _)| *start + TICK > from && *start <= to);
        within.fold(PathTally::default(), |sum, (_, it)| PathTally {
            answered: sum.answered + it.answered,
            lost: sum.lost + it.lost,
            random: sum.random + it.random,
        })
    }

    fn sender(&mut self, journey: &Journey) -> Option<&mut Sender> {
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

    /// The share of queries lost in the last minute of `from..=to`.
    pub fn loss_rate(&self, from: Time, to: Time) -> f64 {
        let PathTally { answered, lost, .. } = self.sum(from.max(to.before(WINDOW)), to);
        f64::from(lost) / f64::from((lost + answered).max(1))
    }

    /// The clients that have sent the most on this path.
    pub fn top_talkers(&self) -> Vec<(Asker, IpAddr, u64)> {
        let mut all: Vec<_> = self
            .senders
            .iter()
            .filter_map(|(asker, it)| Some((*asker, it.ip?, it.queries)))
            .collect();
        all.sort_by_key(|&(asker, _, queries)| (std::cmp::Reverse(queries), asker));
        all.truncate(3);
        all
    }

    /// A query sent at `sent` is known to have got there, although it was not answered in time.
    fn reached(&mut self, sent: Time) {
        self.last_answered = self.last_answered.max(sent);
        self.node.answer(sent);
    }

    /// Whether refusals or late replies account for a loss that was sent at `sent`.
    pub fn explains(&self, sent: Time, now: Time) -> bool {
        sent < self.explained_until || now < self.slow_until
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// Who is cut off now, if anyone.
    pub fn assess(&mut self, now: Time, facts: &Facts) -> Option<Block> {
        let block = self.find_block(now, facts).filter(|_| now >= self.slow_until);
        if std::mem::replace(&mut self.blocked, block.is_some()) && block.is_none() {
            // Queries sent before it opened are still timing out, and are no news.
            self.explained_until = self.explained_until.max(self.last_answered);
            self.forget_losses();
        }
        block
    }

    pub fn forget_losses(&mut self) {
        let senders = self.senders.values_mut().map(|sender| &mut sender.streak);
        for streak in senders.chain(self.uplinks.values_mut()).chain([&mut self.node]) {
            streak.lost = Vec::new();
            streak.witnesses = 0;
        }
        self.tallies.clear();
        self.blocked = false;
    }

    fn find_block(&self, now: Time, facts: &Facts) -> Option<Block> {
        let settled = now.before(facts.settings.timeout);
        let recent = self.sum(settled.before(WINDOW), settled);
        let random = f64::from(recent.random) / f64::from((recent.random + recent.answered).max(1));
        // A block that is established stays until it is disproved, whatever else the path loses.
        let random = if self.blocked { 0.0 } else { random };

        let mut uplinks =
            self.uplinks.iter().filter(|(_, streak)| streak.witnesses > 0 && streak.beats(random));
        if let Some((&uplink, _)) =
            uplinks.find(|(uplink, _)| self.node.lost.iter().all(|lost| lost.uplink == **uplink))
        {
            return Some(Block::Uplink(uplink));
        }

        // Until they grow, the others' short streaks count as chance too.
        let streaks = || self.senders.iter().map(|(asker, sender)| (*asker, &sender.streak));
        let strays: usize =
            streaks().map(|(_, streak)| streak.lost.len()).filter(|&lost| lost < MIN_FLOWS).sum();
        let cut_off = |(asker, streak): &(Asker, &Streak)| {
            streak.lost.first().is_some_and(|first| {
                let chance = if self.blocked {
                    0
                } else {
                    self.sum(first.sent, now).random as usize + strays
                };
                let rate = (chance + 1) as f64 / (chance + streak.witnesses + 2) as f64;
                streak.witnesses > 0 && streak.beats(rate.max(random)) && asker.exists(facts)
            })
        };
        let mut clients: Vec<_> = streaks().filter(cut_off).map(|(asker, _)| asker).collect();
        clients.sort();
        let whole_node = self.node.beats(random);
        if !clients.is_empty()
            && (!whole_node || self.node.lost.iter().all(|lost| clients.contains(&lost.asker)))
        {
            return Some(Block::Clients(clients));
        }
        whole_node.then_some(Block::Node)
    }
}

/// What is known of each path out of the node.
#[derive(Default)]
pub struct PathTable {
    paths: HashMap<PathKey, Path>,
    /// Flows that have been answered, and so pass a stateful filter whatever its rules now say.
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

    /// The path that a journey left the node by, with its flow and whether that is new.
    fn of(&mut self, journey: &Journey, facts: &Facts) -> Option<(&mut Path, UplinkId, u64, bool)> {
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
        let new = !self.established.iter().any(|flows| flows.contains(&flow));
        let path = self.paths.entry(key).or_default();
        path.last_used = path.last_used.max(journey.sent);
        Some((path, uplink, flow, new))
    }

    /// Something came back for this journey, so its path is open.
    pub fn answered(&mut self, journey: &Journey, facts: &Facts) {
        let Some((path, uplink, flow, new)) = self.of(journey, facts) else { return };
        let sent = journey.sent;
        let timeout = facts.settings.timeout;
        path.last_answered = path.last_answered.max(sent);
        let ended =
            path.sender(journey).filter(|_| new).map_or(0, |sender| sender.streak.answer(sent));
        let random = if path.blocked { 0 } else { ended as u32 };
        let tally = path.tally(sent);
        tally.answered += u32::from(journey.id.is_some());
        tally.random += random;
        if new {
            path.node.answer(sent);
            path.uplinks.entry(uplink).or_default().answer(sent);
            while path.answers.pop_front_if(|oldest| *oldest + timeout * 4 < sent).is_some() {}
            let gap = if path.answers.len() < 256 { Duration::ZERO } else { timeout / 128 };
            if path.answers.back().is_none_or(|&last| last + gap < sent) {
                path.answers.push_back(sent);
            }
        }
        if self.established[0].len() >= MAX_FLOWS {
            self.rotate(sent);
        }
        self.established[0].insert(flow);
    }

    /// The backend sent an ICMP error or a reset.
    pub fn refused(&mut self, journey: &Journey, facts: &Facts) {
        if let Some((path, ..)) = self.of(journey, facts) {
            path.explained_until = path.explained_until.max(journey.sent + REFUSAL_COVERS);
            path.reached(journey.sent);
        }
    }

    /// A reply came after the timeout, at `now`.
    pub fn late(&mut self, journey: &Journey, now: Time, facts: &Facts) {
        if let Some((path, ..)) = self.of(journey, facts) {
            // Queries sent meanwhile will time out too, before their own replies come.
            path.slow_until = now + now.since(journey.sent) + Duration::from_secs(1);
            path.reached(journey.sent);
        }
    }

    /// Counts a loss, and returns whether it is news. `filterable` is false if no block can be its cause.
    pub fn lost(&mut self, journey: &Journey, filterable: bool, now: Time, facts: &Facts) -> bool {
        let Some((path, uplink, flow, new)) = self.of(journey, facts) else { return true };
        let sent = journey.sent;
        if path.explains(sent, now) {
            return false;
        }
        let lost = Lost { sent, flow, asker: Asker::of(journey), uplink };
        let answers = std::mem::take(&mut path.answers);
        let mut random = !new && path.last_answered > sent;
        if let Some(sender) = path.sender(journey).filter(|_| new && filterable) {
            random = sender.streak.answered >= sent;
            sender.streak.lose(lost, &answers);
        }
        if new && filterable {
            path.node.lose(lost, &answers);
            path.uplinks.entry(uplink).or_default().lose(lost, &answers);
        }
        path.answers = answers;
        let tally = path.tally(sent);
        tally.lost += 1;
        tally.random += u32::from(random);
        true
    }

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

    fn rotate(&mut self, now: Time) {
        self.established.swap(0, 1);
        self.established[0].clear();
        self.rotated = now;
    }
}
