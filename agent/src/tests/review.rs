//! Tests `names`, the page of `report`, and that text fits a narrow terminal.

use std::{collections::BTreeMap, time::Duration};

use whydns_core::{
    history::ReportRequest,
    testing::{rig::Rig, scenario::prelude::*},
};

use super::{
    fleet::{SINCE, THREE_LOST, VirtualFleet},
    text,
};
use crate::{
    client::fleet::{names, paths},
    protocol::{
        review::{ClusterChange, NamesSummary, PostMortem},
        stream::Record,
    },
    render::{self, output::redrawn, paint::Paint, trace::Printer},
};

const fn ask(name: &'static str, fate: Fate) -> Step {
    Ask(Queries { name, fate, ..ONE })
}

async fn names_of(fleet: &VirtualFleet, nodes: &[&str], request: ReportRequest) -> NamesSummary {
    names::gather(fleet, nodes.iter().map(|&node| node.into()).collect(), &request).await.unwrap()
}

#[tokio::test]
async fn names_counts_the_waste_and_what_would_save_it() {
    const OUTSIDE: &[Step] = &[
        ask("api.example.com.shop.svc.cluster.local", NXDOMAIN),
        ask("api.example.com.svc.cluster.local", NXDOMAIN),
        ask("api.example.com.cluster.local", NXDOMAIN),
        ask("api.example.com", ONE.fate),
        Wait(200),
    ];
    // With a lower ndots, this name would first be asked for by itself, in vain.
    const IN_FULL: &[Step] = &[
        ask("db.data.svc.shop.svc.cluster.local", NXDOMAIN),
        ask("db.data.svc.svc.cluster.local", NXDOMAIN),
        ask("db.data.svc.cluster.local", ONE.fate),
    ];
    let steps = [
        Given(|facts, _| search_list(facts, "")),
        Repeat(3, OUTSIDE),
        Repeat(1, IN_FULL),
        Wait(31_000),
        Repeat(1, OUTSIDE),
    ];
    let fleet =
        VirtualFleet::default().node("node-a", &steps).node("node-b", &steps).silent("node-c");
    let summary = names_of(&fleet, &["node-a", "node-b", "node-c"], fleet.request()).await;
    let total = summary.total;
    assert_eq!([total.queries, total.lookups, total.wasted], [2 * 19, 2 * 5, 2 * 14]);
    assert_eq!((total.saved_by_ndots, summary.error), (2 * (12 - 1), 0));
    // Only the answers can be cached, since these denials state no TTL, and the last has expired.
    assert_eq!(total.cacheable, 2 * 2);
    insta::assert_snapshot!(text(render::names::print, &summary));

    let elsewhere = ReportRequest { namespace: Some("other".into()), ..fleet.request() };
    assert_eq!(names_of(&fleet, &["node-a"], elsewhere).await.total.queries, 0);
}

#[tokio::test]
async fn among_endless_names_each_count_is_within_the_stated_error() {
    let mut random = fastrand::Rng::with_seed(15);
    let mut truth = BTreeMap::<&str, u64>::new();
    let mut steps = Vec::new();
    for _ in 0..6000 {
        let number =
            if random.bool() { random.u32(..) } else { random.u32(..40).min(random.u32(..40)) };
        let name: &str = format!("n{number}.example.com").leak();
        *truth.entry(name).or_default() += 1;
        steps.extend([ask(name, ONE.fate), Wait(70)]);
    }
    let fleet = VirtualFleet::default().node("node-a", &steps);
    let summary = names_of(&fleet, &["node-a"], fleet.request()).await;
    assert!(
        (1..6000 / 128).contains(&summary.error) && summary.total.queries == 6000,
        "{}",
        summary.error
    );
    for (name, queries) in truth {
        let counted =
            summary.names.iter().find(|it| it.name == name).map_or(0, |it| it.counts.queries);
        assert!(
            (counted..=counted + summary.error).contains(&queries),
            "{name}: {counted} of {queries}"
        );
    }
}

#[tokio::test]
async fn a_time_that_has_ended_is_failing_if_it_had_a_fault_and_healthy_only_if_all_of_it_was_seen()
{
    let steps = [
        Ask(ONE),
        Wait(120_000),
        THREE_LOST[0],
        Wait(20_000),
        Ask(Queries { count: 3, ..ONE }),
        Wait(120_000),
    ];
    let fleet = VirtualFleet::default().node("node-a", &steps);
    let health = async |since, until| {
        let now = fleet.request().asked_at;
        let request = ReportRequest {
            since: now - Duration::from_secs(since),
            until: Some(now - Duration::from_secs(until)),
            ..fleet.request()
        };
        Option::<bool>::from(paths::gather(&fleet, request, None).await.unwrap().status.healthy)
    };
    assert_eq!(Option::<bool>::from(fleet.status().await.healthy), Some(true));
    assert_eq!(
        [health(400, 60).await, health(400, 220).await, health(9000, 220).await],
        [Some(false), Some(true), None]
    );
}

#[tokio::test]
async fn text_from_packets_and_the_cluster_stays_text_on_the_page() {
    const HOSTILE: &str = "<script>\"'&\u{1b}\u{202e}";
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST).group(HOSTILE, &["node-a"]);
    let step = Duration::from_secs(60);
    let matrix = paths::gather(&fleet, ReportRequest { step: Some(step), ..fleet.request() }, None)
        .await
        .unwrap();
    let mut findings = matrix.status.findings;
    let record = &mut findings[0].record;
    let since = record.since;
    record.names = vec![HOSTILE.into()];
    record.message += HOSTILE;
    record.next_step += HOSTILE;
    record.reason = Some(HOSTILE.into());
    let page = render::page::html(&PostMortem {
        source: HOSTILE.into(),
        span: since - SINCE..since + step,
        step,
        timeline: matrix.status.timeline,
        findings,
        paths: matrix.paths,
        changes: Some(vec![ClusterChange { time: since - step, what: HOSTILE.into() }]),
        caveats: vec![HOSTILE.into()],
        unchecked: Vec::new(),
    });
    assert!(page.is_ascii() && !page.contains("<script") && !page.contains('\u{1b}'), "{page}");
    assert_eq!(page.matches("&lt;script&gt;").count(), 11, "{page}");
    for expected in ["DNS had 1 fault", "3 of 3 queries failed", "1m before", "class=\"failed\""] {
        assert!(page.contains(expected), "{expected} in {page}");
    }
}

#[tokio::test]
async fn lines_fit_a_narrow_terminal_unless_they_are_commands_to_copy() {
    let nodes = ["node-a", "node-b", "node-c", "node-d"];
    let add = |fleet: VirtualFleet, node: &&str| {
        fleet.node(node, &[Ask(ONE), THREE_LOST[0]]).group(&format!("group-of-{node}"), &[node])
    };
    let fleet = nodes.iter().fold(VirtualFleet::default(), add);
    let paint = Paint { columns: Some(80), ..Paint::PLAIN };
    let mut out = Vec::new();
    let matrix = paths::gather(&fleet, fleet.request(), None).await.unwrap();
    render::paths::print(&mut out, paint, &matrix).unwrap();
    render::status::print(&mut out, paint, &matrix.status).unwrap();
    render::explain::print(&mut out, paint, &fleet.inquiry().await.into_answer()).unwrap();
    render::names::print(&mut out, paint, &names_of(&fleet, &nodes, fleet.request()).await)
        .unwrap();
    let mut rig = Rig::default();
    whydns_core::testing::scenario::play(&mut rig, &[Ask(ONE), THREE_LOST[0]]);
    let mut printer = Printer::new(paint);
    rig.heard
        .queries
        .into_iter()
        .for_each(|query| printer.write(&mut out, &Record::Query(query)).unwrap());
    let text = String::from_utf8(out).unwrap();
    assert!(text.lines().all(|line| line.len() <= 80 || line.contains('`')), "{text}");
    insta::assert_snapshot!(text);
}

#[test]
fn a_watch_redraws_in_place_and_never_scrolls() {
    assert_eq!(redrawn(b"a\nb\n", 9), "\x1b[Ha\x1b[K\nb\x1b[K\n\x1b[J");
    assert_eq!(redrawn(b"a\nb\nc\nd\n", 4).matches('\n').count(), 3);
}
