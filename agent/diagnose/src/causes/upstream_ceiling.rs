//! An upstream answers up to a fixed rate, and drops the rest.
//!
//! The counts by the second confirm it: however many queries were sent, the same number was answered.
//! A lossy link answers a share of them instead.

use whydns_core::history::Second;

use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::Stage,
    weight::Weight,
};

/// The fewest seconds with loss that can show a ceiling.
const SECONDS: usize = 4;

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Upstream { asker, server, outcome, .. } = &trouble.site else { return None };
    let seconds = case.trials.load(&asker.node, *server)?;
    let is_hit_now = outcome.has_a_reply()
        && outcome.loses()
        && seconds.iter().take(SECONDS).any(|it| it.silent > 0);
    let (rate, most) = ceiling(seconds).filter(|_| is_hit_now)?;
    let load =
        cluster_dns::whose_load(case.reader, "the queries for outside names", |it| it.outside);
    Some(Weight::confirmed(
        Stage::Upstream,
        server.ip.to_string(),
        format!(
            "The upstream {} answers about {rate} queries a second from {}, and drops the rest. It was sent up to {most}{load}",
            server.ip, asker.node
        ),
        "Cut that load with a final dot, a lower `ndots` or a longer `cache`, or have the limit raised. If it is a limit for each node, spread the DNS pods over more nodes",
    ))
}

/// The number of replies a second at which the server stops, and the most queries that it got in one.
fn ceiling(seconds: &[Second]) -> Option<(u64, u64)> {
    let answered = |second: &Second| second.asked.saturating_sub(second.silent);
    let mut lossy: Vec<_> = seconds.iter().filter(|it| it.silent > 0).collect();
    lossy.sort_by_key(|it| answered(it));
    let rate = answered(lossy.get(lossy.len() / 2)?);
    let margin = rate / 10 + 1;
    let level: Vec<_> = lossy.iter().filter(|it| answered(it).abs_diff(rate) <= margin).collect();
    // A second in which the load began or ended is off the level, and so is one with a saved-up allowance.
    if rate < 5 || level.len() < SECONDS || level.len() * 4 < lossy.len() * 3 {
        return None;
    }
    let asked = level.iter().map(|it| it.asked);
    let (least, most) = (asked.clone().min()?, asked.max()?);
    // With a fixed share of loss, half as many queries again would have got half as many replies again.
    (most * 2 >= least * 3).then_some((rate, most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ceiling_is_found_and_random_loss_is_never_taken_for_one() {
        let mut random = fastrand::Rng::with_seed(26);
        let mut found = 0;
        for _ in 0..1000 {
            let (rate, length, share) = (random.u64(20..500), random.usize(8..60), random.f64());
            let loads = Vec::from_iter((0..length).map(|_| random.u64(rate / 2..rate * 4)));
            let limited = Vec::from_iter(
                loads.iter().map(|&asked| Second { asked, silent: asked.saturating_sub(rate) }),
            );
            found += usize::from(ceiling(&limited).is_some_and(|(it, _)| it == rate));
            let mut lose = |&asked: &u64| Second {
                asked,
                silent: (0..asked).filter(|_| random.f64() < share).count() as u64,
            };
            let lossy = Vec::from_iter(loads.iter().map(&mut lose));
            let steady = Vec::from_iter(vec![rate; length].iter().map(&mut lose));
            assert_eq!((ceiling(&lossy), ceiling(&steady)), (None, None), "{lossy:?} {steady:?}");
        }
        assert!(found > 980, "{found}");
    }
}
