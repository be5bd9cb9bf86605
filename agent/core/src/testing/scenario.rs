//! Scenarios written as data: what happens on a node, and what whydns must make of it.

use super::{
    rig::{Rig, ms},
    traffic::{PlayedQuery, Queries},
};
use crate::{
    facts::Facts,
    observe::rules::blind_spot::{BlindCode, BlindSpot},
    time::Time,
};

/// All that a table of scenarios needs to import.
pub mod prelude {
    pub use super::{Scenario, Step, Step::*};
    pub use crate::{
        correlate::{DropCause, KernelDrop},
        facts::{Counter, PodIdentity, Uplink, UplinkId},
        testing::{
            build::{self, endpoint},
            given::*,
            rig::{
                ALIAS, BACKEND, CACHE, LOCAL_BACKEND, OTHER_BACKEND, POD, RESOLVER_POD, SERVICE,
                VPC_RESOLVER, ms,
            },
            traffic::{
                BUFFER_FULL, Fate, Fate::*, NETFILTER, NO_SOCKET, NODATA, NXDOMAIN, ONE, Queries,
                SEND_REFUSED, UNROUTABLE, direct, kernel_drop,
            },
        },
        wire::dns::Qtype,
    };
}

/// How many milliseconds pass after the last step, so that every query has timed out and every
/// finding that rests on it has opened.
const SETTLING: u64 = 7000;

pub struct Scenario {
    /// A sentence that says what must hold.
    pub name: &'static str,
    pub steps: &'static [Step],
    /// Every verdict that must be given, with its reason, and how many queries must get it.
    pub verdicts: &'static [(&'static str, usize)],
    /// Every change to a finding that must be told, in order, as [`headline`](super::rig::headline)
    /// writes it.
    pub findings: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub enum Step {
    /// The facts change. The function is also told the time.
    Given(fn(&mut Facts, Time)),
    Ask(Queries),
    /// This many milliseconds pass.
    Wait(u64),
    /// Capture reports that it has exactly these blind spots.
    Blind(&'static [BlindCode]),
    /// Capture ends.
    Stop,
    Repeat(u32, &'static [Step]),
}

/// Plays `steps` on `rig`, and then lets everything settle.
pub fn play(rig: &mut Rig, steps: &[Step]) {
    take(rig, steps);
    rig.wait(ms(SETTLING));
}

/// Plays `steps` on `rig`.
pub fn take(rig: &mut Rig, steps: &[Step]) {
    for step in steps {
        match *step {
            Step::Given(change) => change(&mut rig.engine.facts, rig.now),
            Step::Ask(queries) => (0..queries.count).for_each(|_| PlayedQuery::play(&queries, rig)),
            Step::Wait(milliseconds) => rig.wait(ms(milliseconds)),
            Step::Blind(codes) => {
                let spots = codes.iter().map(|&code| BlindSpot::new(code, "what capture lacks"));
                rig.engine.set_blind_spots(spots.collect(), rig.now, &mut rig.heard);
            }
            Step::Stop => rig.engine.stop(rig.now, &mut rig.heard),
            Step::Repeat(times, steps) => (0..times).for_each(|_| take(rig, steps)),
        }
    }
}
