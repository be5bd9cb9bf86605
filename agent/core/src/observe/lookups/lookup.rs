//! Judges how a lookup ended.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::{
    attempt::{Learned, Try},
    miss::{Abort, Miss},
    walk::{Habits, Walk},
};
use crate::{
    facts::{Facts, resolv_conf::SearchList},
    observe::verdict::{ClientId, Verdict},
    wire::dns::{Name, Qtype, Question},
};

/// What a lookup came to, as records and metrics spell it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LookupOutcome {
    Resolved,
    /// The servers said so.
    NotFound,
    Failed,
    /// Some of it may have gone unseen.
    Unknown,
}

/// How a lookup ended, and why.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum LookupEnd {
    Resolved,
    /// Every query was answered, but none with what the client wanted.
    Missed(Miss),
    /// A query failed, with this verdict.
    Failed(Verdict),
    Unknown,
}

impl LookupEnd {
    pub fn outcome(&self) -> LookupOutcome {
        match self {
            Self::Resolved => LookupOutcome::Resolved,
            // No server has said that this name is missing.
            Self::Missed(Miss::TruncatedNoRetry | Miss::SearchAborted(Abort::AtError { .. }))
            | Self::Failed(_) => LookupOutcome::Failed,
            Self::Missed(_) => LookupOutcome::NotFound,
            Self::Unknown => LookupOutcome::Unknown,
        }
    }

    pub fn cause(&self) -> Option<&'static str> {
        match self {
            Self::Resolved | Self::Unknown => None,
            Self::Missed(miss) => Some(miss.reason().into()),
            Self::Failed(verdict) => Some(verdict.into()),
        }
    }
}

/// What an application asked for once, with all the queries that were sent for it.
pub struct Lookup<'a> {
    pub client_id: ClientId,
    pub end: LookupEnd,
    /// The query that had the answer, or that failed, or else the last.
    pub deciding: &'a Try,
    /// The client's search list, as far as it is known.
    pub search: &'a SearchList,
    /// Whether that list was read from resolv.conf.
    is_list_read: bool,
    /// How much of the first name the application typed, as a stem.
    stem: usize,
    walk: &'a Walk,
}

impl<'a> Lookup<'a> {
    /// Judges a walk that is over. `saw_all` is false if some of its queries may be missing.
    pub(super) fn of(
        client_id: ClientId,
        walk: &'a Walk,
        habits: Habits<'a>,
        saw_all: bool,
        facts: &Facts,
    ) -> Self {
        let earlier = if walk.is_parallel { &walk.tries[..] } else { &[] };
        let latest = earlier.iter().chain(walk.latest_of_each_type()).map(|it| believed(walk, it));
        // Of two answers, the one for IPv4 stands for the lookup.
        let answers = latest.filter(|it| it.learned == Learned::Data);
        let answer = answers.min_by_key(|it| it.question.qtype.0);
        let each_question = || walk.tries.iter().map(|it| believed(walk, it));
        // A truncation is the reason only if no query failed, such as the one that followed it up.
        let unsettled = || each_question().filter(|it| !has_settled(it));
        let failure = || unsettled().min_by_key(|it| it.learned == Learned::Truncation);
        let deciding = answer.or_else(failure).unwrap_or(&walk.tries[walk.tries.len() - 1]);
        let stem = walk.stem.unwrap_or_else(|| stem_of_one(deciding, habits.list));
        let search = habits.list;
        let mut lookup = Self {
            client_id,
            end: LookupEnd::Resolved,
            deciding,
            search,
            is_list_read: habits.is_read,
            stem,
            walk,
        };
        lookup.end = match deciding.learned {
            Learned::Data => LookupEnd::Resolved,
            Learned::Failure(Verdict::ErrorAnswer)
                if let Some(miss) = Miss::at_error(&lookup)
                    && saw_all
                    && lookup.was_watched(facts) =>
            {
                LookupEnd::Missed(miss)
            }
            Learned::Failure(Verdict::Unanswered) if !lookup.was_watched(facts) => {
                LookupEnd::Unknown
            }
            Learned::Failure(verdict) => LookupEnd::Failed(verdict),
            Learned::NothingYet => LookupEnd::Unknown,
            _ => {
                let miss = Miss::of(&lookup, facts);
                let is_sure = lookup.has_asked_for_itself() && !miss.rests_on_a_missing_query();
                if is_sure || (saw_all && lookup.was_watched(facts)) {
                    LookupEnd::Missed(miss)
                } else {
                    LookupEnd::Unknown
                }
            }
        };
        lookup
    }

    /// Whether no event was lost, and the client lived, until the lookup was over.
    fn was_watched(&self, facts: &Facts) -> bool {
        let from = self.tries()[0].sent;
        let to = self.walk.due;
        let pod = self.client_id.pod().and_then(|pod| facts.pods.get(&pod));
        !facts.may_have_missed_events(from, to)
            && pod.is_none_or(|pod| !pod.losses.overlap(from, to) && pod.gone.is_none())
    }

    /// Its queries, in the order in which they were sent.
    pub fn tries(&self) -> &'a [Try] {
        &self.walk.tries
    }

    /// The names that were asked for, each once and in order.
    pub fn names(&self) -> impl Iterator<Item = &'a Name> + use<'a> {
        self.walk.names()
    }

    /// The name that the application most likely typed.
    pub fn name(&self) -> Name {
        self.tries()[0].question.name.stem(self.stem)
    }

    /// The bytes of that name as the wire has them, without the root's.
    pub fn typed(&self) -> &'a [u8] {
        &self.tries()[0].question.name.wire()[..self.stem]
    }

    /// Whether that is `name`.
    pub fn is_for(&self, name: &Name) -> bool {
        name.wire_len() == self.stem + 1 && name.wire().starts_with(self.typed())
    }

    /// That name with the type that was wanted, which is A for a lookup of both types of address.
    pub fn question(&self) -> Question {
        let has_a = self.tries().iter().any(|it| it.question.qtype == Qtype::A);
        let qtype = if has_a { Qtype::A } else { self.deciding.question.qtype };
        Question { name: self.name(), qtype }
    }

    /// The search domain that `query` was sent under, which is the root for the name itself.
    pub fn suffix_of(&self, query: &Try) -> Name {
        query.question.name.after(self.stem)
    }

    /// Whether it asked for more than one name.
    pub fn has_searched(&self) -> bool {
        self.walk.stem.is_some()
    }

    /// Whether its suffixes are known to be search domains. Two names of an application's own can look
    /// like a search, and a part of them must then not be shown as a domain.
    pub fn has_sure_suffixes(&self) -> bool {
        self.is_list_read || self.suffix_of(&self.tries()[0]).is_cluster_name()
    }

    pub fn has_asked_for_itself(&self) -> bool {
        self.tries().iter().any(|it| it.question.name.wire_len() == self.stem + 1)
    }

    /// The queries for the name that decided it.
    pub fn deciding_tries(&self) -> impl Iterator<Item = &'a Try> + use<'a> {
        self.walk.tries_of(&self.deciding.question.name)
    }

    /// The addresses that it found. They are known only while someone reads answers.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut all: Vec<_> = self.deciding_tries().flat_map(|it| &it.addresses).copied().collect();
        all.sort();
        all.dedup();
        all.retain(|_| self.end == LookupEnd::Resolved);
        all
    }

    /// The time from its first query to the end of its last.
    pub fn duration(&self) -> Duration {
        let end = self.tries().iter().map(|it| it.ended).max().unwrap_or_default();
        end.since(self.tries()[0].sent)
    }
}

/// Whether a query got a reply that settles its question.
fn has_settled(query: &Try) -> bool {
    matches!(query.learned, Learned::Data | Learned::NoRecord | Learned::NoName)
}

/// Among all the queries with the same question as `query`, the one that the client went by. That
/// is the first whose reply settled it, and otherwise the last.
fn believed<'a>(walk: &'a Walk, query: &'a Try) -> &'a Try {
    if walk.tries.len() == 1 {
        return query;
    }
    let alike = || walk.tries.iter().filter(|it| it.question == query.question);
    let settled = alike().filter(|it| has_settled(it));
    let first_settled = settled.min_by_key(|it| (it.status.truncated, it.ended));
    first_settled.or(alike().next_back()).unwrap_or(query)
}

/// The stem of a lookup that asked for only one name.
fn stem_of_one(query: &Try, list: &SearchList) -> usize {
    let name = &query.question.name;
    // After a denial a search would have gone on, so that name was typed in full.
    let first_suffix = if query.learned == Learned::NoName { None } else { list.suffixes.first() };
    let stem = first_suffix.and_then(|suffix| name.stem_before(suffix));
    stem.filter(|&stem| name.stem(stem).dots() < list.ndots).unwrap_or(name.wire_len() - 1)
}
