//! What is known of one path out of the node, and who is cut off from it.

use std::{cmp::Reverse, collections::VecDeque, net::IpAddr, time::Duration};

use foldhash::HashMap;

use super::streak::{LostFlow, MIN_FLOWS, Streak};
use crate::{
    correlate::Journey,
    facts::{Facts, UplinkId},
    observe::{
        IDLE,
        cases::{case::MAX_CLIENTS, tally::Tally},
        verdict::ClientId,
    },
    time::Time,
};

/// The time over which a path's rate of random loss is taken.
const WINDOW: Duration = Duration::from_secs(60);
/// How long before and after it one ICMP error or reset explains silence. Linux sends only one a
/// second.
const REFUSAL_COVERS: Duration = Duration::from_secs(5);
/// The most separate times of refusal that are remembered.
const MAX_REFUSALS: usize = 16;
/// How long a client must have lost nothing before a block is said to spare it.
const SPARED: Duration = Duration::from_secs(10);

/// Who is cut off from a backend.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum CutOff {
    Node,
    Uplink(UplinkId),
    Clients(Vec<ClientId>),
}

/// A block stays on record from when it is found until its observation ends or it is disproved, so a
/// path that opens for a moment is still the same block when it closes again.
#[derive(Clone, Debug)]
pub struct Block {
    pub cut_off: CutOff,
    /// When the first query that it stopped was sent.
    pub since: Time,
    /// Whether it has let nothing through since its latest losses.
    pub is_closed: bool,
    /// When the latest new flow that it let through was sent, and whether it closed again afterwards.
    opened: Option<Time>,
    pub is_intermittent: bool,
}

/// One client's use of a path.
#[derive(Default)]
struct Sender {
    streak: Streak,
    ip: Option<IpAddr>,
    queries: u64,
    last_sent: Time,
    last_lost: Time,
}

#[derive(Default)]
pub struct Path {
    /// The streak of the whole node, and those of its uplinks and its clients.
    node: Streak,
    uplinks: HashMap<UplinkId, Streak>,
    senders: HashMap<ClientId, Sender>,
    /// When the new flows that were answered were sent. Under load, only some are kept.
    answers: VecDeque<Time>,
    answered: Tally,
    /// The losses of clients that were answered afterwards, which no block can explain.
    random: Tally,
    pub(super) last_used: Time,
    /// When the latest query that reached the backend was sent.
    last_answered: Time,
    /// The times in which refusals explain silence.
    refusals: VecDeque<(Time, Time)>,
    /// Whether some client's streak may have losses.
    pub(super) is_suspect: bool,
    pub(super) is_cluster_dns: bool,
    /// How many late replies have come since the latest one that was in time.
    late_replies: u32,
    block: Option<Block>,
}

impl Path {
    pub fn block(&self) -> Option<&Block> {
        self.block.as_ref()
    }

    /// Whether some client has lost a new flow and has not been answered since.
    pub fn is_suspect(&self) -> bool {
        self.is_suspect
    }

    /// Whether this client has lost a new flow and has not been answered since.
    pub fn is_suspect_for(&self, client_id: ClientId) -> bool {
        self.senders.get(&client_id).is_some_and(|sender| !sender.streak.lost.is_empty())
    }

    /// The three clients that have sent the most on this path, with their addresses and counts.
    pub fn top_talkers(&self) -> Vec<(ClientId, IpAddr, u64)> {
        let talker = |(client_id, sender): (&ClientId, &Sender)| {
            Some((*client_id, sender.ip?, sender.queries))
        };
        let mut all: Vec<_> = self.senders.iter().filter_map(talker).collect();
        all.sort_by_key(|&(client_id, _, queries)| (Reverse(queries), client_id));
        all.truncate(3);
        all
    }

    /// Ends the block, and forgets the losses that it rested on.
    pub fn forget_losses(&mut self) {
        let senders = self.senders.values_mut().map(|sender| &mut sender.streak);
        senders.chain(self.uplinks.values_mut()).for_each(Streak::forget_losses);
        self.node.forget_losses();
        self.random = Tally::default();
        self.late_replies = 0;
        self.block = None;
    }

    /// Counts a query for its client, and returns that client unless there is no room for it.
    fn count_sender(&mut self, journey: &Journey) -> Option<&mut Sender> {
        let client_id = ClientId::of(journey);
        if self.senders.len() >= MAX_CLIENTS && !self.senders.contains_key(&client_id) {
            return None;
        }
        let sender = self.senders.entry(client_id).or_default();
        sender.ip = Some(journey.asked.from.ip);
        sender.queries += 1;
        sender.last_sent = journey.sent;
        Some(sender)
    }

    /// Notes that something came back for a query that left by `uplink`.
    pub(super) fn answered(
        &mut self,
        journey: &Journey,
        uplink: UplinkId,
        is_new: bool,
        facts: &Facts,
    ) {
        let sent = journey.sent;
        let timeout = facts.settings.timeout;
        self.last_answered = self.last_answered.max(sent);
        self.late_replies = 0;
        // A backend that answers again has stopped refusing.
        if let Some((from, until)) = self.refusals.back_mut()
            && *from < sent
        {
            *until = sent.min(*until);
        }
        let sender = self.count_sender(journey);
        let sender = if is_new { sender } else { None };
        let ended_streak = sender.map_or(0, |sender| sender.streak.answer(sent));
        // The losses before this answer were random, unless a block accounts for them.
        if ended_streak > 0 && self.block.is_none() {
            self.random.add_many(sent, ended_streak as u64);
        }
        // A TCP handshake is no query.
        if journey.id.is_some() {
            self.answered.add(sent);
        }
        if is_new {
            self.node.answer_after_gap(sent);
            self.uplinks.entry(uplink).or_default().answer_after_gap(sent);
            let kept = timeout * 4 + SPARED;
            while self.answers.pop_front_if(|oldest| *oldest + kept < sent).is_some() {}
            let spacing = if self.answers.len() < 256 { Duration::ZERO } else { timeout / 128 };
            if self.answers.back().is_none_or(|&last| last + spacing < sent) {
                self.answers.push_back(sent);
            }
        }
    }

    /// Notes that the backend sent an ICMP error or a reset.
    pub(super) fn refused(&mut self, journey: &Journey, uplink: UplinkId) {
        let from = journey.sent.before(REFUSAL_COVERS).max(self.last_answered.min(journey.sent));
        let until = journey.sent + REFUSAL_COVERS;
        match self.refusals.back_mut() {
            Some((_, latest)) if *latest >= from => *latest = until.max(*latest),
            _ => self.refusals.push_back((from, until)),
        }
        if self.refusals.len() > MAX_REFUSALS {
            self.refusals.pop_front();
        }
        self.reached(journey, uplink, true);
    }

    /// Notes that a reply came after the timeout. One alone disproves no block, because its query
    /// may have been the last to slip through before the path closed.
    pub(super) fn late(&mut self, journey: &Journey, uplink: UplinkId) {
        let was_stopped = self.stops(ClientId::of(journey), uplink, journey.sent);
        self.late_replies = self.late_replies.saturating_add(was_stopped.into());
        self.reached(journey, uplink, self.late_replies > 1);
    }

    /// Notes that a query got to the backend, although it was not answered in time. That speaks for
    /// its own client and the way that it took, and for no other client.
    pub(super) fn reached(&mut self, journey: &Journey, uplink: UplinkId, is_proof: bool) {
        let sent = journey.sent;
        let client_id = ClientId::of(journey);
        let disproves_the_block = is_proof && self.stops(client_id, uplink, sent);
        self.last_answered = self.last_answered.max(sent);
        if let Some(sender) = self.senders.get_mut(&client_id) {
            sender.streak.answer(sent);
        }
        // Late replies come in any order, so the earlier queries must still count as stopped.
        for streak in self.uplinks.get_mut(&uplink).into_iter().chain([&mut self.node]) {
            streak.answer_after_gap(sent);
        }
        if disproves_the_block {
            self.forget_losses();
        }
    }

    /// Counts a loss, and returns whether it may be part of a block. Only a new flow that
    /// `could_be_filtered` counts towards one.
    pub(super) fn lost(
        &mut self,
        journey: &Journey,
        lost: LostFlow,
        is_new: bool,
        could_be_filtered: bool,
    ) -> bool {
        let LostFlow { sent, client_id, uplink, .. } = lost;
        let suggests_a_block = is_new && could_be_filtered;
        let answers = std::mem::take(&mut self.answers);
        let mut is_random = !is_new && self.last_answered > sent;
        if let Some(sender) = self.count_sender(journey)
            && suggests_a_block
        {
            is_random = sender.streak.answered >= sent;
            sender.last_lost = sender.last_lost.max(sent);
            sender.streak.lose(lost, &answers);
        }
        if suggests_a_block {
            self.node.lose(lost, &answers);
            self.uplinks.entry(uplink).or_default().lose(lost, &answers);
            self.is_suspect |= !is_random;
        }
        self.answers = answers;
        let is_stopped = self.stops(client_id, uplink, sent);
        if is_random && !is_stopped {
            self.random.add(sent);
        }
        if is_stopped && let Some(block) = self.block.as_mut() {
            block.is_intermittent |= block.opened.is_some_and(|opened| opened < sent);
        }
        could_be_filtered && !is_random
    }

    /// Whether refusals account for the silence of a query that was sent at `sent`.
    pub(super) fn was_refusing(&self, sent: Time) -> bool {
        self.refusals.iter().any(|&(from, until)| from <= sent && sent < until)
    }

    /// Whether the block accounts for the silence of this client's query.
    pub(super) fn stops(&self, client_id: ClientId, uplink: UplinkId, sent: Time) -> bool {
        let Some(block) = self.block.as_ref().filter(|block| block.since <= sent) else {
            return false;
        };
        match &block.cut_off {
            CutOff::Node => self.node.was_dark(sent),
            CutOff::Uplink(blocked) => {
                *blocked == uplink && self.uplinks.get(blocked).is_some_and(|it| it.was_dark(sent))
            }
            CutOff::Clients(clients) => clients.contains(&client_id),
        }
    }

    /// Decides who is cut off now. `shared` is a block of all cluster DNS that this path is part of.
    pub(super) fn assess(&mut self, shared: Option<&CutOff>, now: Time, facts: &Facts) {
        let streaks = self.senders.values().map(|sender| &sender.streak);
        self.is_suspect = streaks.chain([&self.node]).any(|streak| !streak.lost.is_empty());
        let shares_it = |cut_off: &&CutOff| self.streaks(cut_off).any(|it| !it.lost.is_empty());
        let found = self.find_block(now, facts).or_else(|| shared.filter(shares_it).cloned());
        let since = found.iter().flat_map(|cut_off| self.streaks(cut_off)).map(Streak::began).min();
        let answered = self.block.iter().flat_map(|block| self.streaks(&block.cut_off));
        let answered = answered.map(|streak| streak.answered).min();
        match (&mut self.block, found.zip(since)) {
            (Some(block), Some((cut_off, since))) => {
                block.cut_off = cut_off;
                block.since = block.since.min(since);
                block.is_closed = true;
            }
            (Some(block), None) => {
                block.is_closed = false;
                block.opened = block.opened.or(answered.filter(|&answered| answered > block.since));
            }
            (None, found) => {
                self.block = found.map(|(cut_off, since)| Block {
                    cut_off,
                    since,
                    is_closed: true,
                    opened: None,
                    is_intermittent: false,
                });
            }
        }
    }

    /// The streaks of those who are cut off.
    pub(super) fn streaks<'a>(
        &'a self,
        cut_off: &'a CutOff,
    ) -> Box<dyn Iterator<Item = &'a Streak> + 'a> {
        match cut_off {
            CutOff::Node => Box::new([&self.node].into_iter()),
            CutOff::Uplink(uplink) => Box::new(self.uplinks.get(uplink).into_iter()),
            CutOff::Clients(clients) => Box::new(
                clients.iter().filter_map(|client_id| Some(&self.senders.get(client_id)?.streak)),
            ),
        }
    }

    /// Finds the narrowest block that accounts for the losses: an uplink, some clients, or the node.
    pub(super) fn find_block(&self, now: Time, facts: &Facts) -> Option<CutOff> {
        let known = self.block.as_ref().map(|block| &block.cut_off);
        let random_rate = self.random_loss_rate(now, facts);
        // A block that is established stays until it is disproved, whatever else the path loses.
        let rate_for = |cut_off: &CutOff| if known == Some(cut_off) { 0.0 } else { random_rate };
        let has_all_losses = |uplink| self.node.lost.iter().all(|lost| lost.uplink == uplink);
        for (&uplink, streak) in &self.uplinks {
            if streak.witnesses > 0
                && streak.is_beyond_chance(rate_for(&CutOff::Uplink(uplink)))
                && has_all_losses(uplink)
            {
                return Some(CutOff::Uplink(uplink));
            }
        }
        let clients = self.cut_off_clients(random_rate, now, facts);
        let is_whole_node = self.node.is_beyond_chance(rate_for(&CutOff::Node));
        let have_all_losses = self.node.lost.iter().all(|lost| clients.contains(&lost.client_id));
        // While a block of the node comes and goes, a quiet client can miss each moment at which it
        // is open. That does not make it a block of that client.
        let lately = now.before(facts.settings.timeout + SPARED);
        let others_still_lose = || {
            self.senders
                .iter()
                .any(|(client_id, it)| it.last_lost > lately && !clients.contains(client_id))
        };
        let is_narrower = (!is_whole_node || have_all_losses)
            && !(known == Some(&CutOff::Node) && others_still_lose());
        if !clients.is_empty() && is_narrower {
            Some(CutOff::Clients(clients))
        } else {
            is_whole_node.then_some(CutOff::Node)
        }
    }

    /// The share of its queries that the path has lately lost at random.
    fn random_loss_rate(&self, now: Time, facts: &Facts) -> f64 {
        let settled = now.before(facts.settings.timeout);
        let from = settled.before(WINDOW);
        let random = self.random.between(from, now);
        random / (random + self.answered.between(from, settled)).max(1.0)
    }

    /// The clients that lost too many flows in a row for chance while others were answered.
    fn cut_off_clients(&self, random_rate: f64, now: Time, facts: &Facts) -> Vec<ClientId> {
        let streaks =
            || self.senders.iter().map(|(client_id, sender)| (*client_id, &sender.streak));
        // Streaks that are too short to be a block count as random losses until they grow.
        let lengths = streaks().map(|(_, streak)| streak.lost.len());
        let strays: usize = lengths.filter(|&lost| lost < MIN_FLOWS).sum();
        let is_cut_off = |(client_id, streak): &(ClientId, &Streak)| {
            if streak.witnesses == 0 || !client_id.exists(facts) {
                return false;
            }
            if let Some(Block { cut_off: CutOff::Clients(known), .. }) = &self.block
                && known.contains(client_id)
            {
                return streak.is_beyond_chance(0.0);
            }
            let random_losses = self.random.between(streak.began(), now) + strays as f64;
            // Laplace's rule of succession keeps a few witnesses from proving a rate of zero.
            let rate = (random_losses + 1.0) / (random_losses + streak.witnesses as f64 + 2.0);
            streak.is_beyond_chance(rate.max(random_rate))
        };
        let mut clients: Vec<_> =
            streaks().filter(is_cut_off).map(|(client_id, _)| client_id).collect();
        clients.sort();
        clients
    }

    /// Forgets the clients and uplinks that have gone or fallen idle.
    pub(super) fn expire(&mut self, now: Time, facts: &Facts) {
        self.senders
            .retain(|client_id, sender| client_id.exists(facts) && now < sender.last_sent + IDLE);
        self.uplinks.retain(|uplink, _| facts.uplinks.contains_key(uplink));
    }
}
