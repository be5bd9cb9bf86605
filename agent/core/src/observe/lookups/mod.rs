//! Groups a client's queries into lookups, which are what its applications asked for.
//!
//! Verdicts do not come in the order in which their queries were sent: an answer is known at once,
//! and a loss only after the timeout. So each query waits here until it is [`OVERDUE`], and one that
//! has no verdict by then goes ahead without it. Queries thus join their [`Walk`]s in order.

mod attempt;
mod lookup;
mod miss;
mod resting;
#[cfg(test)]
mod tests;
mod walk;

use std::{collections::VecDeque, hash::BuildHasher, time::Duration};

use foldhash::{HashMap, HashSet, fast::RandomState};
use smallvec::SmallVec;

use self::{
    attempt::Try,
    resting::{OwnedWalk, Resting},
    walk::{AT_ONCE, AT_THE_LATEST, Fit, Habits, Walk},
};
use super::{
    IDLE,
    verdict::{ClientId, Judged, Leg},
};
use crate::{
    correlate::Journey,
    facts::{Facts, resolv_conf::SearchList},
    time::Time,
    wire::{
        dns::{Qtype, Question},
        packet::Transport,
    },
};

pub use attempt::Learned;
pub use lookup::{Lookup, LookupEnd, LookupOutcome};
pub use miss::{Abort, Miss, MissReason, WrongDomain};

/// How long after it was sent a query joins its lookup. Most have their verdict by then.
pub const OVERDUE: Duration = Duration::from_millis(60);
/// How often walks are looked at to see whether they are over.
const SWEEP: Duration = Duration::from_millis(20);
/// The most queries that open walks hold. From half of that on, clients that hold more than
/// [`FAIR_SHARE`] are left out, so that one flood cannot stop the others' lookups from being told.
const MAX_HELD: usize = 16_384;
/// The most queries that one client's walks may hold once half of the room is used.
const FAIR_SHARE: usize = 512;
/// The most lookups of one client, for names with the same first label, that can be under way.
const MAX_ALIKE: usize = 256;
/// The most clients whose search lists are inferred, and whose truncated replies are remembered.
const MAX_CLIENTS: usize = 4096;
/// The most emptied lists of queries that are kept for reuse.
const MAX_SPARE: usize = 1024;

/// Where a walk is kept: by a digest of its client and of the first label, which all its names
/// share. Most walks have their answer and could only gain a twin, so those are kept apart by the
/// type that they lack, where few queries need to look.
type Shelf = (u64, Option<Qtype>);
type Shelves = HashMap<Shelf, SmallVec<[(ClientId, Walk); 1]>>;

/// A query that has yet to join a walk.
struct Unplaced {
    sent: Time,
    client_id: ClientId,
    /// A digest of the client and of the name's first label.
    key: u64,
    /// Whether the query is in its walk already, and this is its end.
    is_update: bool,
    /// The query, alone in a list. Most begin a walk, which then takes over that list.
    tries: Vec<Try>,
}

#[derive(Default)]
pub struct Lookups {
    /// The queries that have yet to join a walk, in the order in which they were sent.
    waiting: VecDeque<Unplaced>,
    walks: Shelves,
    resting: Resting,
    held: usize,
    /// The clients that are being left out, and until when some queries were.
    crowding: HashSet<ClientId>,
    left_out: Time,
    /// The search lists of clients whose resolv.conf is not known, with when each was last seen.
    inferred: HashMap<ClientId, (Time, SearchList)>,
    unknown: SearchList,
    /// Each client's latest truncated reply. A TCP handshake that follows is for the same question.
    truncated: HashMap<ClientId, (Time, Question)>,
    spare: Vec<Vec<Try>>,
    next_sweep: Time,
    next_expiry: Time,
    hasher: RandomState,
}

impl Lookups {
    /// Takes in a query that is [`OVERDUE`] and still has no verdict.
    pub fn overdue(&mut self, journey: &Journey, facts: &Facts) {
        self.enqueue(journey, Leg::of(journey, facts), false);
    }

    /// Takes in a query's verdict, which was given at `now`.
    pub fn observe(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let journey = judged.journey;
        if judged.is_handshake() && !journey.was_overdue {
            return;
        }
        let Some(query) = self.enqueue(journey, judged.leg, journey.was_overdue) else { return };
        query.end(judged, now, facts);
        if query.status.truncated {
            let truncation = (query.ended, query.question.clone());
            if self.truncated.len() < MAX_CLIENTS {
                self.truncated.insert(ClientId::of(journey), truncation);
            }
        }
    }

    /// Has a query wait for its turn, if it is part of a lookup on this node.
    fn enqueue(&mut self, journey: &Journey, leg: Leg, is_update: bool) -> Option<&mut Try> {
        if !matches!(leg, Leg::Client | Leg::Node) || journey.client_port.is_some() {
            return None;
        }
        let client_id = ClientId::of(journey);
        let sent = journey.sent;
        let question = journey.question.as_ref().or_else(|| {
            let (time, question) = self.truncated.get(&client_id)?;
            // The client need not wait for the reply to its twin, which is likely truncated too.
            let follows = (time.before(AT_ONCE)..*time + AT_THE_LATEST).contains(&sent);
            (follows && journey.transport == Transport::Tcp).then_some(question)
        })?;
        let key = self.hasher.hash_one((client_id, question.name.labels().next()));
        let mut tries = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(2));
        tries.resize_with(1, || Try::begun(journey, question.clone()));
        let at = match self.waiting.back() {
            Some(last) if last.sent > sent => place_among(&self.waiting, sent),
            _ => self.waiting.len(),
        };
        let unplaced = Unplaced { sent, client_id, key, is_update, tries };
        self.waiting.insert_mut(at, unplaced).tries.first_mut()
    }

    /// Hands each lookup that is over by `now` to `ended`. Every query that is overdue by then must
    /// have been given.
    pub fn advance(&mut self, now: Time, facts: &Facts, ended: impl FnMut(&Lookup<'_>)) {
        let known_until = now.before(OVERDUE);
        self.place_waiting(known_until, facts);
        if known_until >= self.next_sweep && self.has_walks() {
            self.next_sweep = known_until + SWEEP;
            self.sweep(known_until, known_until, facts, ended);
        }
        if now >= self.next_expiry {
            self.next_expiry = now + IDLE / 10;
            self.inferred.retain(|_, (seen, _)| now < *seen + IDLE * 12);
            self.truncated.retain(|_, (time, _)| now < *time + facts.settings.timeout * 2);
            self.waiting.shrink_to(MAX_SPARE);
            self.walks.shrink_to(MAX_SPARE);
            self.resting.shrink_to(MAX_SPARE);
        }
    }

    /// Hands every lookup to `ended`, because nothing will be seen after `now`.
    pub fn stop(&mut self, now: Time, facts: &Facts, ended: impl FnMut(&Lookup<'_>)) {
        self.place_waiting(Time::NEVER, facts);
        self.sweep(Time::NEVER, now, facts, ended);
        self.next_sweep = Time(0);
    }

    /// Whether some lookup has yet to be handed out.
    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || self.has_walks()
    }

    /// The earliest time at which a lookup that is still under way last sent a query.
    pub fn oldest_pending(&self) -> Option<Time> {
        let shelved = self.walks.values().flatten().map(|(_, walk)| walk);
        let latest = shelved.chain(self.resting.walks()).filter_map(|walk| walk.tries.last());
        latest.map(|query| query.sent).chain(self.waiting.front().map(|it| it.sent)).min()
    }

    fn has_walks(&self) -> bool {
        !self.walks.is_empty() || !self.resting.is_empty()
    }

    fn place_waiting(&mut self, sent_by: Time, facts: &Facts) {
        while let Some(unplaced) = self.waiting.pop_front_if(|it| it.sent <= sent_by) {
            self.place(unplaced, facts);
        }
    }

    /// Adds a query to the walk that it fits best, or begins a new walk with it.
    fn place(&mut self, unplaced: Unplaced, facts: &Facts) {
        let Unplaced { sent, client_id, key, is_update, mut tries } = unplaced;
        let query = &tries[0];
        if let Some(disturbed) = self.resting.clear_place(key) {
            self.shelve(disturbed);
        }
        let rests_by = sent + OVERDUE + AT_ONCE;
        let habits = habits_of(client_id, &self.inferred, &self.unknown, facts);
        let mut walk = None;
        if is_update {
            walk = take_best(&mut self.walks, &[(key, None)], |owner, walk| {
                let has_it =
                    owner == client_id && walk.tries.iter().any(|it| it.is_same_query(query));
                has_it.then_some(())
            });
        }
        let mut walk = if let Some((mut walk, ())) = walk {
            let own = walk.tries.iter_mut().find(|it| it.is_same_query(query));
            own.into_iter().for_each(|own| std::mem::swap(own, &mut tries[0]));
            keep_spare(&mut self.spare, tries);
            walk
        } else if self.held >= MAX_HELD || self.crowding.contains(&client_id) {
            self.left_out = self.left_out.max(sent);
            return keep_spare(&mut self.spare, tries);
        } else {
            let qtype = query.question.qtype;
            let shelves = [(key, None), (key, Some(qtype)), (key, qtype.twin())];
            // A query that finds nothing may have been sent together with one that has its answer.
            let shelves = &shelves[..if query.learned == Learned::Data { 2 } else { 3 }];
            let fit = |owner, walk: &Walk| {
                if owner == client_id { walk.fit(query, habits) } else { None }
            };
            self.held += 1;
            match take_best(&mut self.walks, shelves, fit) {
                None => Walk { tries, stem: None, is_parallel: false, due: Time(0) },
                Some((mut walk, fit)) => {
                    if let Fit::Next { stem, .. } | Fit::AtOnce { stem } = fit {
                        walk.stem = Some(stem);
                    }
                    walk.is_parallel |= matches!(fit, Fit::AtOnce { .. });
                    if !habits.is_read && walk.stem == Some(query.question.name.wire_len() - 1) {
                        gather_steps(&mut self.walks, (key, None), client_id, &mut walk);
                    }
                    walk.tries.append(&mut tries);
                    keep_spare(&mut self.spare, tries);
                    walk
                }
            }
        };
        walk.set_due(habits, facts.settings.timeout);
        let owned = OwnedWalk { key, client_id, walk };
        if owned.walk.due <= rests_by {
            self.resting.push(owned);
        } else {
            self.shelve(owned);
        }
    }

    /// Puts a walk where the queries that may join it will look.
    fn shelve(&mut self, OwnedWalk { key, client_id, walk }: OwnedWalk) {
        let lacks = walk.lacks_only();
        let mut shelf = self.walks.entry((key, lacks)).or_default();
        // Where there are too many to search, the walk is put where no query finds it. It then seems
        // to stop short, so that is held against no client for a while.
        if lacks.is_none() && shelf.len() >= MAX_ALIKE {
            self.left_out = self.left_out.max(walk.due);
            shelf = self.walks.entry((key, Some(Qtype(0)))).or_default();
        }
        shelf.push((client_id, walk));
    }

    /// Ends the walks that are due by `due_by`. Nothing is known of the time after `seen_until`.
    fn sweep(
        &mut self,
        due_by: Time,
        seen_until: Time,
        facts: &Facts,
        mut ended: impl FnMut(&Lookup<'_>),
    ) {
        let mut over = Vec::new();
        self.resting.take_due(due_by, &mut over);
        self.walks.retain(|_, shelf| {
            over.extend(shelf.drain_filter(|(_, walk)| walk.due <= due_by));
            !shelf.is_empty()
        });
        // Most of them are in order already, which a stable sort is quick with.
        over.sort_by_key(|(_, walk)| walk.tries[0].sent);
        for (client_id, walk) in over {
            let habits = habits_of(client_id, &self.inferred, &self.unknown, facts);
            let saw_all = walk.due <= seen_until
                && self.left_out < walk.tries[0].sent
                && !walk.starts_midway(habits);
            ended(&Lookup::of(client_id, &walk, habits, saw_all, facts));
            if !habits.is_read {
                self.infer_search_list(client_id, &walk);
            }
            self.held -= walk.tries.len();
            keep_spare(&mut self.spare, walk.tries);
        }
        self.crowding.clear();
        if self.held >= MAX_HELD / 2 {
            let mut held = HashMap::<_, usize>::default();
            for (client_id, walk) in self.walks.values().flatten() {
                *held.entry(*client_id).or_default() += walk.tries.len();
            }
            self.crowding.extend(held.into_iter().filter(|it| it.1 > FAIR_SHARE).map(|it| it.0));
        }
    }

    /// Takes a walk's suffixes for its client's search list, unless a longer one is known.
    fn infer_search_list(&mut self, client_id: ClientId, walk: &Walk) {
        let Some(stem) = walk.stem else { return };
        if self.inferred.len() >= MAX_CLIENTS && !self.inferred.contains_key(&client_id) {
            return;
        }
        let (seen, list) = self.inferred.entry(client_id).or_default();
        *seen = walk.due;
        let suffixes = walk.names().map(|name| name.after(stem));
        let suffixes: Vec<_> = suffixes.filter(|suffix| !suffix.is_root()).collect();
        if !list.suffixes.starts_with(&suffixes) {
            list.suffixes = suffixes;
        }
        let first = &walk.tries[0].question.name;
        if !first.after(stem).is_root() {
            list.ndots = list.ndots.max(first.stem(stem).dots() + 1);
        }
    }
}

/// Where a query that was sent at `sent` belongs. Replies overtake each other all the time, but
/// seldom by much, so the last few places are tried first.
fn place_among(waiting: &VecDeque<Unplaced>, sent: Time) -> usize {
    let nearby = waiting.iter().rev().take(8).position(|it| it.sent <= sent);
    nearby
        .map_or_else(|| waiting.partition_point(|it| it.sent <= sent), |back| waiting.len() - back)
}

/// Keeps a list for reuse, unless it is large or there are enough.
fn keep_spare(spare: &mut Vec<Vec<Try>>, mut list: Vec<Try>) {
    if spare.len() < MAX_SPARE && list.capacity() <= 8 {
        list.clear();
        spare.push(list);
    }
}

#[inline]
fn habits_of<'a>(
    client_id: ClientId,
    inferred: &'a HashMap<ClientId, (Time, SearchList)>,
    unknown: &'a SearchList,
    facts: &'a Facts,
) -> Habits<'a> {
    match client_id.pod().and_then(|pod| facts.search_list_of(pod)) {
        Some(list) => Habits { list, is_read: true },
        None => {
            Habits { list: inferred.get(&client_id).map_or(unknown, |it| &it.1), is_read: false }
        }
    }
}

/// Takes out the walk to which `rank` gives the most. Among equals that is the one which has waited
/// longest.
fn take_best<T: Ord>(
    walks: &mut Shelves,
    shelves: &[Shelf],
    rank: impl Fn(ClientId, &Walk) -> Option<T>,
) -> Option<(Walk, T)> {
    let mut best: Option<(T, Shelf, usize)> = None;
    for shelf in shelves {
        let all = walks.get(shelf).map_or(&[][..], |it| it).iter().enumerate();
        for (at, (owner, walk)) in all.rev().take(MAX_ALIKE) {
            if let Some(rank) = rank(*owner, walk)
                && best.as_ref().is_none_or(|(best, ..)| rank >= *best)
            {
                best = Some((rank, *shelf, at));
            }
        }
    }
    let (rank, shelf, at) = best?;
    Some((walks.get_mut(&shelf)?.remove(at).1, rank))
}

/// Adds to `walk` the denials that turn out to have been its steps. Until the name itself is asked
/// for, nothing shows that unrelated domains are on one search list.
fn gather_steps(walks: &mut Shelves, shelf: Shelf, client_id: ClientId, walk: &mut Walk) {
    let Some(others) = walks.get_mut(&shelf) else { return };
    others.retain(|(owner, other)| {
        let first = &walk.tries[0].question;
        let name = &other.tries[0].question.name;
        let is_step = *owner == client_id
            && other.stem.is_none()
            && other.tries.iter().all(|it| it.learned == Learned::NoName)
            && other.tries[0].question.qtype == first.qtype
            && name.shared_stems(&first.name).any(|stem| Some(stem) == walk.stem)
            && walk.tries_of(name).next().is_none()
            && walk.has_room_for(other.tries.len() + 1);
        if is_step {
            walk.tries.append(&mut other.tries);
        }
        !is_step
    });
    walk.tries.sort_by_key(|it| it.sent);
}
