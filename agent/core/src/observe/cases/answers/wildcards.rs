//! Finds a search domain that answers for everything, and so captures names that were meant for
//! elsewhere.

use std::{hash::BuildHasher, net::IpAddr};

use foldhash::{HashMap, fast::RandomState};

use crate::{
    observe::{
        IDLE,
        lookups::{Lookup, LookupEnd},
    },
    time::Time,
    wire::dns::Name,
};

/// The most pairs of a search domain and an address that are followed.
const MAX_SUSPECTS: usize = 256;
/// The last labels that show a name to be complete. The list is short on purpose, because words such
/// as `dev`, `app` and `eu` also end names that are meant to be completed by a search domain.
const TOP_LEVEL: [&[u8]; 8] = [b"com", b"net", b"org", b"io", b"edu", b"gov", b"info", b"local"];

/// What one search domain has answered with one address.
struct Captures {
    /// A digest of the first name's own domain.
    first: u64,
    /// Whether a name in another domain has got the same address.
    is_wildcard: bool,
    last: Time,
}

#[derive(Default)]
pub struct Wildcards {
    suspects: HashMap<(Name, IpAddr), Captures>,
    hasher: RandomState,
}

impl Wildcards {
    /// The search domain and its address, if this lookup got the answer that unrelated names get.
    pub fn captor_of(&mut self, lookup: &Lookup<'_>) -> Option<(Name, IpAddr)> {
        if lookup.end != LookupEnd::Resolved || lookup.has_asked_for_itself() {
            return None;
        }
        let name = lookup.name();
        if name.dots() == 0 || !TOP_LEVEL.contains(&name.labels().last()?) {
            return None;
        }
        let answer = lookup.deciding;
        let key = (lookup.suffix_of(answer), answer.status.address?);
        if self.suspects.len() >= MAX_SUSPECTS && !self.suspects.contains_key(&key) {
            return None;
        }
        let domain = self.hasher.hash_one(name.last_labels(2));
        let new = Captures { first: domain, is_wildcard: false, last: answer.sent };
        let captures = self.suspects.entry(key.clone()).or_insert(new);
        captures.last = answer.sent;
        captures.is_wildcard |= domain != captures.first;
        captures.is_wildcard.then_some(key)
    }

    pub fn expire(&mut self, now: Time) {
        self.suspects.retain(|_, captures| now < captures.last + IDLE);
    }
}
