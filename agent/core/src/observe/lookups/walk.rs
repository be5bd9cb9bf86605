//! A walk is a lookup that is still under way. This file decides whether a query belongs to one.
//!
//! Packets do not say which call of which thread sent them. So a query joins a walk if that walk's
//! client had a reason to send it just then: it is the other type of address, a repeat after a
//! failure, or the next name of the search list.
//!
//! Lookups of one name at one moment can swap queries, which leaves their counts right. glibc starts over for a
//! name with dozens of addresses, which shows as several lookups. A client that is starved of CPU can send one
//! lookup's queries so far apart that they show as two. A name that is typed in full, and that the first search domain would
//! complete, shows as the short one.

use std::time::Duration;

use super::attempt::{Learned, Try};
use crate::{
    facts::resolv_conf::SearchList,
    time::Time,
    wire::{
        dns::{Name, Qtype},
        packet::Transport,
    },
};

/// How long a client usually takes to act on a reply.
pub const AT_ONCE: Duration = Duration::from_millis(20);
/// How long it may take if it is starved of CPU. A walk that has a reason to go on waits this long.
pub const AT_THE_LATEST: Duration = Duration::from_secs(1);
/// How far a client's timer can be from its timeout.
const TIMER_SLACK: Duration = Duration::from_millis(250);
/// The most queries in one walk. That is A and AAAA, twice each, under 32 search domains.
const MAX_TRIES: usize = 132;

/// A client's search list, and whether that was read from its resolv.conf or only inferred.
#[derive(Clone, Copy)]
pub struct Habits<'a> {
    pub list: &'a SearchList,
    pub is_read: bool,
}

/// Why a query belongs to a walk, from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fit {
    /// It is another name that the same socket asks for without waiting, as BusyBox's nslookup does.
    AtOnce {
        stem: usize,
    },
    /// It is the next name, for a walk that has come so far and has this stem.
    Next {
        names_tried: usize,
        stem: usize,
    },
    Repeat,
    Twin,
    /// It is a repeat with the same ID, or the twin from the same socket.
    SameExchange,
}

#[derive(Debug)]
pub struct Walk {
    /// Its queries, in the order in which they were sent. There is at least one.
    pub tries: Vec<Try>,
    /// The stem that its names share, once it has asked for two.
    pub stem: Option<usize>,
    /// Whether it asked for several names without waiting for their replies.
    pub is_parallel: bool,
    /// When it is over, unless another query joins it.
    pub due: Time,
}

impl Walk {
    /// Why `new` belongs to this walk, if it does.
    pub fn fit(&self, new: &Try, habits: Habits<'_>) -> Option<Fit> {
        let first = &self.tries[0];
        let qtype = new.question.qtype;
        let is_other_process = first.process.zip(new.process).is_some_and(|(it, new)| it != new);
        let is_related =
            qtype == first.question.qtype || qtype.twin() == Some(first.question.qtype);
        if new.sent > self.due || is_other_process || !is_related || !self.has_room_for(1) {
            return None;
        }
        let mut same_name = self.tries_of(&new.question.name).peekable();
        let Some(&other_type) = same_name.peek() else { return self.fit_as_next(new, habits) };
        if same_name.any(|it| it.question.qtype == qtype) {
            self.fit_as_repeat(new, habits)
        } else if other_type.asked.from == new.asked.from {
            Some(Fit::SameExchange)
        } else {
            // A query that left its socket together with another has its twin there.
            (!other_type.is_paired && !new.is_paired).then_some(Fit::Twin)
        }
    }

    fn fit_as_repeat(&self, new: &Try, habits: Habits<'_>) -> Option<Fit> {
        let earlier = || self.tries.iter().filter(|it| it.question == new.question);
        let latest = earlier().next_back()?;
        // musl asks all its nameservers at once. glibc keeps the IDs when it tries again, and repeats
        // both queries if either has failed.
        let is_to_another = earlier().all(|it| it.asked.to != new.asked.to);
        let either_has_failed = self.tries_of(&new.question.name).any(Try::is_unanswered_or_failed);
        if new.id == latest.id && (either_has_failed || is_to_another) {
            return Some(Fit::SameExchange);
        }
        let is_over_tcp_now = new.transport == Transport::Tcp
            && (latest.learned == Learned::Truncation
                || self.tries_of(&new.question.name).any(|it| it.status.truncated))
            && earlier().all(|it| it.transport == Transport::Udp || it.id.is_none());
        // Go tries again with a new ID, so only the moment shows that this is no new lookup.
        let may_try_again =
            latest.is_unanswered_or_failed() && earlier().count() < habits.list.sends;
        // No library waits for a timeout once it has an error. An application that polls every few seconds does.
        let had_its_reply = latest.got_a_reply() && latest.ended + AT_ONCE <= new.sent;
        let is_repeat = is_over_tcp_now
            || (may_try_again && !had_its_reply && gave_up_on(latest, new.sent, habits));
        is_repeat.then_some(Fit::Repeat)
    }

    fn fit_as_next(&self, new: &Try, habits: Habits<'_>) -> Option<Fit> {
        let qtype = new.question.qtype;
        let Some(previous) = self.tries.iter().rfind(|it| it.question.qtype == qtype) else {
            return self.fit_as_earlier(new, habits);
        };
        let previous = &previous.question.name;
        // musl goes on if either type of address is denied, even when the other was answered.
        let is_a_reason = |it: &Try| match it.learned {
            Learned::NoName => it.ended <= new.sent,
            _ if it.question.qtype != qtype => false,
            Learned::NoRecord | Learned::Truncation => it.ended <= new.sent,
            Learned::NothingYet | Learned::Failure(_) => gave_up_on(it, new.sent, habits),
            Learned::Data => false,
        };
        let has_a_reason = self.tries_of(previous).any(is_a_reason);
        let first = &self.tries[0];
        let is_at_once = new.asked == first.asked && new.sent <= first.sent + AT_THE_LATEST;
        if !has_a_reason && !is_at_once {
            return None;
        }
        let name = &new.question.name;
        let stems = previous.shared_stems(name).filter(|&it| self.stem.is_none_or(|own| own == it));
        let stem = stems.filter(|&stem| self.follows(previous, new, stem, habits)).last()?;
        Some(if has_a_reason {
            Fit::Next { names_tried: self.names().count(), stem }
        } else {
            Fit::AtOnce { stem }
        })
    }

    /// A socket that asks for all names at once starts over for the other type of address. Its first name is
    /// new to a walk that began only after a stall.
    fn fit_as_earlier(&self, new: &Try, habits: Habits<'_>) -> Option<Fit> {
        let first = &self.tries[0];
        if !habits.is_read || new.asked != first.asked || new.sent > first.sent + AT_ONCE {
            return None;
        }
        let name = &new.question.name;
        let stems = name.shared_stems(&first.question.name);
        let stem = stems.filter(|&stem| self.follows(name, first, stem, habits)).last()?;
        self.stem.is_none_or(|own| own == stem).then_some(Fit::AtOnce { stem })
    }

    /// Whether one socket has searched from the middle of its list. The first name then went to a walk that
    /// had its answer, and was over before the client sent the rest.
    pub fn starts_midway(&self, habits: Habits<'_>) -> bool {
        let Some(stem) = self.stem.filter(|_| habits.is_read) else { return false };
        let first = &self.tries[0];
        let suffix = first.question.name.after(stem);
        !suffix.is_root()
            && habits.list.suffixes.iter().position(|it| *it == suffix) > Some(0)
            && self.tries.iter().all(|it| it.asked == first.asked)
    }

    /// Whether a search for `stem` would send `new` at some time after it has asked for `previous`.
    fn follows(&self, previous: &Name, new: &Try, stem: usize, habits: Habits<'_>) -> bool {
        let name = &new.question.name;
        let before = previous.after(stem);
        let after = name.after(stem);
        let position = |suffix| position_of(suffix, name.stem(stem).dots(), habits.list);
        let is_listed = position(&before).zip(position(&after)).is_some_and(|(from, to)| from < to);
        if is_listed || habits.is_read {
            return is_listed;
        }
        // Without the file, the signs are the name by itself, and the kubelet's list, in which each
        // domain is the parent of the one before. A longer name under the first domain is another's.
        let is_parent = before.dots() == after.dots() + 1 && before.stem_before(&after).is_some();
        let first_suffix = self.tries[0].question.name.after(stem);
        let goes_on = self.stem.is_some() && name.stem_before(&first_suffix).is_none();
        // People also try a short name and then the full one, but not as quickly as a library does.
        let is_prompt = || self.tries_of(previous).any(|it| new.sent <= it.ended + AT_ONCE);
        (before.is_root() && is_prompt()) || after.is_root() || is_parent || goes_on
    }

    /// Works out when the walk is over, from what it has learned so far.
    pub fn set_due(&mut self, habits: Habits<'_>, longest_query: Duration) {
        if let Some(only) = self.sole_answer() {
            self.due = only.ended + AT_ONCE;
            return;
        }
        let mut due = Time(0);
        for latest in self.latest_of_each_type() {
            due = due.max(match latest.learned {
                Learned::NothingYet => Time(0),
                Learned::Failure(_) => {
                    (latest.sent + habits.list.timeout).max(latest.ended) + TIMER_SLACK
                }
                _ if latest.status.truncated => latest.ended + AT_THE_LATEST,
                Learned::Data => latest.ended + AT_ONCE,
                _ if self.has_data() || self.is_exhausted(habits) => latest.ended + AT_ONCE,
                _ => latest.ended + AT_THE_LATEST,
            });
        }
        // A query always ends, but one that turns out to have been no real query is not reported.
        let open = self.tries.iter().rfind(|it| it.learned == Learned::NothingYet);
        self.due = due.max(open.map_or(Time(0), |it| it.sent + longest_query + AT_THE_LATEST));
    }

    pub fn has_room_for(&self, queries: usize) -> bool {
        self.tries.len() + queries <= MAX_TRIES
    }

    /// The type of address that the walk lacks, if nothing else could still join it.
    pub fn lacks_only(&self) -> Option<Qtype> {
        self.sole_answer()?.question.qtype.twin()
    }

    /// Its query, if it has only one and that got all that it asked for.
    fn sole_answer(&self) -> Option<&Try> {
        let [only] = &self.tries[..] else { return None };
        (only.learned == Learned::Data && !only.status.truncated).then_some(only)
    }

    /// Whether the latest name of either type has been answered with data.
    fn has_data(&self) -> bool {
        self.latest_of_each_type().any(|it| it.learned == Learned::Data)
    }

    /// Whether it has asked for every name that its search list offers.
    fn is_exhausted(&self, habits: Habits<'_>) -> bool {
        habits.is_read && self.names().count() > habits.list.suffixes.len()
    }

    /// The latest query, and the latest of the other type of address if there is one.
    pub fn latest_of_each_type(&self) -> impl Iterator<Item = &Try> {
        let latest = self.tries.last();
        let twin_type = latest.and_then(|it| it.question.qtype.twin());
        let twin = self.tries.iter().rfind(|it| Some(it.question.qtype) == twin_type);
        latest.into_iter().chain(twin)
    }

    pub fn tries_of<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Try> {
        self.tries.iter().filter(move |it| it.question.name == *name)
    }

    /// The names that it has asked for, each once and in order.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let is_first = |&(at, name): &(usize, &Name)| {
            !self.tries[..at].iter().rev().any(|earlier| earlier.question.name == *name)
        };
        let all = self.tries.iter().map(|it| &it.question.name).enumerate();
        all.filter(is_first).map(|(_, name)| name)
    }
}

/// Where `suffix` comes in the search for a name with so many `dots`, if it is part of it.
fn position_of(suffix: &Name, dots: usize, list: &SearchList) -> Option<usize> {
    let listed = list.suffixes.iter().position(|it| it == suffix).map(|at| at + 1);
    match suffix.is_root() {
        true if dots >= list.ndots => Some(0),
        true => listed.or(Some(usize::MAX)),
        false => listed,
    }
}

/// Whether the client can have given up on `failed` at `time`: because it was told of the failure
/// just then, or because its timer ran out.
fn gave_up_on(failed: &Try, time: Time, habits: Habits<'_>) -> bool {
    let waited = time.since(failed.sent);
    let is_told_at_once = failed.learned != Learned::NothingYet
        && (failed.got_a_reply() || failed.ended == failed.sent);
    if is_told_at_once && (failed.ended..failed.ended + AT_ONCE).contains(&time) {
        return true;
    }
    // Timeouts are whole seconds. One can seem a little short, since it began before the send.
    let waited = waited + AT_ONCE;
    let seconds = if habits.is_read { habits.list.timeout.as_secs() } else { waited.as_secs() };
    let timeout = Duration::from_secs(seconds.max(1));
    (timeout..timeout + TIMER_SLACK).contains(&waited)
}
