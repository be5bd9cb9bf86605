//! Breaks a random property that no rule knows, and checks that contrast names it and nothing else.

use whydns_core::{
    observe::{Property, Split, rules::Severity},
    testing::{
        rig::{Rig, ms},
        scenario::{play, prelude::*},
        traffic::PlayedQuery,
    },
};

use crate::signals::shared_words;

/// A kind of query, with the property that sets it apart and the words for it.
type Victims = (fn(&Queries) -> bool, Property, &'static str);

const VICTIMS: [Victims; 7] = [
    (|it| it.port < Some(1024), Property::SourcePort, "from ports under 1024"),
    (|it| it.port >= Some(61000), Property::SourcePort, "from port 61000 or above"),
    (|it| it.qtype == Qtype::AAAA, Property::Type, "of type AAAA"),
    (|it| it.qtype == Qtype(33), Property::Type, "of type SRV"),
    (|it| it.is_masqueraded, Property::SourceNat, "with the node's address"),
    (|it| it.name == ONE.name, Property::Zone, "for names in the cluster"),
    (|it| it.port == Some(50000), Property::Socket, "from the socket 10.0.1.1:50000"),
];

/// Loss, errors and slowness.
const TROUBLES: [fn(Queries) -> Queries; 3] = [
    |it| Queries { fate: Lost, ..it },
    |it| Queries { fate: Answered(5), ..it },
    |it| Queries { delay: 2000, ..it },
];

fn random_query(random: &mut fastrand::Rng) -> Queries {
    let port = [random.u16(1..1024), random.u16(1024..50000), random.u16(61000..), 50000];
    let port = port[random.usize(..4)];
    Queries {
        pod: if port == 50000 { 1 } else { random.u32(1..9) },
        port: Some(port),
        name: [ONE.name, "a.example.com", "b.example.org"][random.usize(..3)],
        qtype: [Qtype::A, Qtype::AAAA, Qtype(33)][random.usize(..3)],
        is_masqueraded: random.f64() < 0.3,
        ..ONE
    }
}

/// Sends random queries for twenty seconds, and returns each split that a fault was told with.
fn splits(seed: u64, per_second: u64, mut change: impl FnMut(Queries) -> Queries) -> Vec<Split> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rig = Rig::default();
    for _ in 0..20 * per_second {
        PlayedQuery::play(&change(random_query(&mut random)), &mut rig);
        rig.wait(ms(1000) / per_second as u32);
    }
    play(&mut rig, &[]);
    assert!(rig.heard.observations.iter().any(|it| it.severity == Severity::Fault), "seed {seed}");
    rig.heard.observations.into_iter().filter_map(|observation| observation.impact.split).collect()
}

#[test]
fn a_broken_property_is_named_with_both_counts() {
    for seed in 0..63 {
        let (is_victim, property, shared) = VICTIMS[seed as usize % VICTIMS.len()];
        let trouble = TROUBLES[seed as usize % TROUBLES.len()];
        let per_second = [10, 30, 500][seed as usize / 21];
        let splits = splits(seed, per_second, |it| if is_victim(&it) { trouble(it) } else { it });
        assert!(!splits.is_empty(), "seed {seed}: nothing was named for {shared}");
        for split in splits {
            assert_eq!(
                (split.property.known(), &*shared_words(&split.shared)),
                (Some(property), shared),
                "seed {seed}"
            );
            assert_eq!(
                (split.with.failed, split.without.failed),
                (split.with.queries, 0),
                "seed {seed}"
            );
            assert!(!split.is_estimate || per_second == 500, "seed {seed}");
        }
    }
}

#[test]
fn trouble_that_falls_at_random_names_no_property() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(!seed);
        let trouble = TROUBLES[seed as usize % TROUBLES.len()];
        let share = [0.15, 0.3, 0.6, 0.9][seed as usize % 4];
        let per_second = [10, 30, 300][seed as usize / 20];
        let splits =
            splits(seed, per_second, |it| if random.f64() < share { trouble(it) } else { it });
        assert_eq!(splits, [], "seed {seed}");
    }
}
