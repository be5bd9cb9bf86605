//! Tests `names`, the page of `report`, and that text fits a narrow terminal.

use std::{collections::BTreeMap, time::Duration};

use whydns_core::{
    history::{ChangeKind, ReportRequest},
    testing::{rig::Rig, scenario::prelude::*},
};
use whydns_diagnose::model::{
    ClusterChange, Diagnosis, NamesSummary, Question, Topic, WeighedCause,
};

use super::{
    fleet::{THREE_LOST, VirtualFleet},
    text,
};
use crate::{
    api::stream::Record,
    render::{answer::Layout, output::redrawn, page::Page, paint::Paint, trace::Printer},
};

const fn ask(name: &'static str, fate: Fate) -> Step {
    Ask(Queries { name, fate, ..ONE })
}

async fn names_of(fleet: &VirtualFleet, request: ReportRequest) -> Diagnosis {
    fleet.ask_about(Topic::Names { nodes: Vec::new() }, request).await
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
    let summary = names_of(&fleet, fleet.request()).await;
    let NamesSummary { total, error, .. } = summary.names.as_ref().unwrap();
    assert_eq!([total.queries, total.lookups, total.wasted], [2 * 19, 2 * 5, 2 * 14]);
    assert_eq!((total.saved_by_ndots, *error), (2 * (12 - 1), 0));
    // Only the answers can be cached, since these denials state no TTL, and the last has expired.
    assert_eq!(total.cacheable, 2 * 2);
    insta::assert_snapshot!(text(Layout::Names, &summary));

    let elsewhere = ReportRequest { namespace: Some("other".into()), ..fleet.request() };
    assert_eq!(names_of(&fleet, elsewhere).await.names.unwrap().total.queries, 0);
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
    let summary = names_of(&fleet, fleet.request()).await.names.unwrap();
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
        Option::<bool>::from(fleet.ask_about(Topic::Cluster, request).await.healthy)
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
    let window =
        ReportRequest { step: Some(step), namespace: Some("shop".into()), ..fleet.request() };
    let mut gathered = fleet.gather(Question::new(Topic::Report, window)).await;
    let mut diagnosis = gathered.diagnose();
    gathered.question.window.namespace = Some(HOSTILE.into());
    let finding = &mut diagnosis.findings[0];
    finding.names = vec![HOSTILE.into()];
    finding.message += HOSTILE;
    finding.next_step += HOSTILE;
    finding.reason = Some(HOSTILE.into());
    finding.ruled_out =
        vec![WeighedCause { cause: String::new(), message: HOSTILE.into(), is_likeliest: false }];
    let time = finding.since - step;
    finding.changes = vec![ClusterChange {
        time,
        earliest: time,
        kind: ChangeKind::Routes.into(),
        what: HOSTILE.into(),
        nodes: Vec::new(),
        diff: vec![HOSTILE.into(), "```".into()],
        reverted: None,
        is_cause: false,
    }];
    diagnosis.changes = Some(finding.changes.clone());
    diagnosis.cluster = Some(HOSTILE.into());
    diagnosis.not_checked = vec![HOSTILE.into()];
    let page = Page::of_cluster(&gathered.question, diagnosis);
    let (page, markdown) = (page.html(), page.markdown());
    let (before, rest) = markdown.split_once("``````diff").unwrap();
    let prose = [before, rest.split_once("``````").unwrap().1].concat();
    assert!(
        markdown.is_ascii()
            && prose.matches("<script").count() == prose.matches("\\<script\\>").count(),
        "{markdown}"
    );
    assert!(page.is_ascii() && !page.contains("<script") && !page.contains('\u{1b}'), "{page}");
    assert!(page.matches("&lt;script&gt;").count() >= 12, "{page}");
    for expected in ["DNS had 1 incident", "3 of 3 queries failed", "1m before", "class=\"failed\""]
    {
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
    let matrix = fleet.status().await;
    Layout::Paths.text(&mut out, paint, &matrix).unwrap();
    Layout::Status.text(&mut out, paint, &matrix).unwrap();
    Layout::Explain.text(&mut out, paint, &fleet.explain().await).unwrap();
    Layout::Names.text(&mut out, paint, &names_of(&fleet, fleet.request()).await).unwrap();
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
