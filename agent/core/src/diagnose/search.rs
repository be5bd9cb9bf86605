//! Notices search-list expansion: a name asked with suffixes, in vain, and then by itself.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;

use crate::{
    facts::{Facts, PodId},
    time::Time,
    wire::dns::{Question, Rcode},
};

/// A search list of six, for A and AAAA, for two lookups at once.
const REMEMBERED: usize = 24;
const ONE_LOOKUP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Searches {
    /// Each pod's latest names that did not exist.
    misses: HashMap<PodId, VecDeque<(Time, Question)>>,
}

impl Searches {
    /// Takes in an answered query, and returns how many were wasted on the way to it.
    pub fn answered(&mut self, pod: PodId, sent: Time, question: &Question, rcode: Rcode) -> u64 {
        let mut wasted = 0;
        if let Some(misses) = self.misses.get_mut(&pod) {
            while misses.pop_front_if(|(time, _)| *time + ONE_LOOKUP < sent).is_some() {}
            misses.retain(|(_, miss)| {
                let expansion = miss.qtype == question.qtype && miss.name.extends(&question.name);
                wasted += u64::from(expansion);
                !expansion
            });
        }
        if rcode == Rcode::NXDOMAIN && wasted == 0 {
            let misses = self.misses.entry(pod).or_default();
            if misses.len() == REMEMBERED {
                misses.pop_front();
            }
            misses.push_back((sent, question.clone()));
        }
        wasted
    }

    pub fn expire(&mut self, now: Time, facts: &Facts) {
        self.misses.retain(|&pod, misses| {
            facts.exists(pod) && misses.back().is_some_and(|(time, _)| now < *time + ONE_LOOKUP)
        });
    }
}
