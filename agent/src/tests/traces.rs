//! What `trace`, `top` and the metrics show of one node's traffic.

use insta::assert_snapshot;
use ratatui::{Terminal, backend::TestBackend};
use whydns_core::{
    correlate::Detail,
    counts::Totals,
    observe::rules::blind_spot::{BlindCode, BlindSpot},
    record::LateReply,
    testing::{
        rig::{Rig, ms},
        scenario::{play, prelude::*},
        traffic::PlayedQuery,
    },
};
use whydns_diagnose::describe;

use super::PLAIN;
use crate::{
    api::stream::{Gap, GapReason, Ready, Record, SCHEMA, Summary},
    daemon::{hub::Hub, metrics::Scrape},
    render::{
        paint::Paint,
        top::{model::Model, view},
        trace::Printer,
    },
};

/// An answer, a denial, an error, a drop, a loss, and a resolver's query to its upstream.
const TRAFFIC: [Queries; 6] = [
    ONE,
    Queries { name: "gone.shop", fate: NXDOMAIN, ..ONE },
    Queries { name: "broken.example", fate: Answered(2), pod: 2, ..ONE },
    Queries { fate: ReplyDropped(NETFILTER), pod: 3, ..ONE },
    Queries { fate: HandshakeLost, backend: OTHER_BACKEND, ..ONE },
    Queries { name: "example.com", pod: RESOLVER_POD, ..direct(VPC_RESOLVER) },
];

/// A trace of [`TRAFFIC`] with at least one record of every type.
pub fn records() -> Vec<Record> {
    let mut rig = Rig::default();
    rig.engine.set_detail(Detail::Answers);
    kubernetes(&mut rig.engine.facts, rig.now);
    play(&mut rig, &TRAFFIC.map(Ask));
    play(&mut rig, &[Ask(Queries { pod: 2, ..ONE })]);

    let queries = rig.heard.queries;
    let mut summary =
        Summary { queries: queries.len() as u64, records_lost: 2, ..Summary::default() };
    for query in &queries {
        *summary.verdicts.entry(query.verdict.clone()).or_default() += 1;
    }
    let late = LateReply { asked: queries[0].asked.clone() };
    let mut records = vec![Record::Ready(Ready {
        schema: SCHEMA,
        node: Some("node-a".into()),
        interfaces: vec!["eth0".into(), "eni1".into()],
        blind_spots: vec![BlindSpot::new(BlindCode::HookDisplaced, "a hook was removed")],
    })];
    records.extend(queries.into_iter().map(Record::Query));
    records.push(Record::LateReply(late));
    records.extend(rig.heard.observations.iter().map(|finding| Record::Finding(describe(finding))));
    records.push(Record::Gap(Gap::new(
        GapReason::SlowReader,
        Some(2),
        "2 records left out".into(),
    )));
    records.push(Record::Summary(summary));
    records
}

pub fn as_text(records: &[Record]) -> String {
    let mut printer = Printer::new(PLAIN);
    let mut out = Vec::new();
    records.iter().for_each(|record| printer.write(&mut out, record).unwrap());
    String::from_utf8(out).unwrap()
}

pub fn as_json(records: &[Record]) -> String {
    let mut out = Vec::new();
    records.iter().for_each(|record| record.write_line(&mut out).unwrap());
    String::from_utf8(out).unwrap()
}

pub fn as_top(records: Vec<Record>) -> String {
    let mut model = Model::default();
    records.into_iter().for_each(|record| model.add(record, 0));
    let mut terminal = Terminal::new(TestBackend::new(80, 34)).unwrap();
    terminal.draw(|frame| view::draw(frame, &model, false)).unwrap();
    terminal.backend().to_string()
}

#[test]
fn trace_prints_a_row_for_each_query_and_a_paragraph_for_each_finding() {
    assert_snapshot!(as_text(&records()));
}

#[test]
fn the_json_of_a_trace_has_its_released_fields() {
    assert_snapshot!(as_json(&records()));
}

#[test]
fn top_shows_the_open_findings_above_the_counts() {
    assert_snapshot!(as_top(records()));
}

const LONG_NAME: &str = "payments-ledger-primary.settlements-eu-west.svc.cluster.local.";

fn records_with_long_names() -> Vec<Record> {
    let json = serde_json::to_string(&records()).unwrap().replace("broken.example.", LONG_NAME);
    let json = json.replace("coredns-", "a-release-with-a-long-name-coredns-57b77d749f-");
    serde_json::from_str(&json).unwrap()
}

#[test]
fn top_keeps_a_long_name_whole_and_two_backends_apart() {
    let screen = as_top(records_with_long_names());
    let tables = screen.split_once("Paths").unwrap().1;
    assert!([LONG_NAME, "749f-b ", "749f-c tcp"].iter().all(|it| tables.contains(it)), "{screen}");
}

#[test]
fn trace_keeps_a_long_name_whole_and_fits_every_width() {
    let mut records = records_with_long_names();
    records.retain(|record| matches!(record, Record::Query(_)));
    for columns in 80..=220 {
        let mut printer = Printer::new(Paint { columns: Some(columns), ..PLAIN });
        let mut out = Vec::new();
        records.iter().for_each(|record| printer.write(&mut out, record).unwrap());
        let text = String::from_utf8(out).unwrap();
        let fits = text.lines().all(|line| line.len() <= columns);
        assert!(fits && text.contains(LONG_NAME), "in {columns}:\n{text}");
    }
}

#[test]
fn top_drops_a_blind_spot_that_has_resolved() {
    let mut rig = Rig::default();
    play(&mut rig, &[Blind(&[BlindCode::HookDisplaced]), Blind(&[])]);
    let mut records = records();
    assert!(as_top(records.clone()).contains("a hook was removed"));
    records.extend(rig.heard.observations.iter().map(|finding| Record::Finding(describe(finding))));
    assert!(!as_top(records).contains("hook"));
}

#[test]
fn the_metrics_count_each_query_and_each_open_finding() {
    let mut rig = Rig::default();
    kubernetes(&mut rig.engine.facts, rig.now);
    let mut hub = Hub::default();
    hub.metrics = Some(Totals::default());
    for queries in &TRAFFIC {
        PlayedQuery::play(queries, &mut rig);
    }
    for seconds in [1, 6, 8] {
        rig.engine.advance(rig.now + ms(seconds * 1000), &mut hub);
    }
    let scrape = Scrape::new(hub.metrics.unwrap(), &rig.engine, vec![("pod", "attached", 16)]);
    assert_snapshot!(scrape.encode().replace(crate::VERSION, "VERSION"));
}
