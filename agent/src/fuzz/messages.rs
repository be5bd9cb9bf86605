//! The fuzz target for the messages between a command and an agent, in both directions. The HTTP
//! around them is left out, since hyper parses that.

use std::sync::LazyLock;

use ratatui::{Terminal, backend::TestBackend};
use whydns_core::history::{Claim, NodeReport, ReportRequest};
use whydns_diagnose::model::{Evidence, Inquiry, PodTarget, Question, Topic};

use super::{assert_plain, node::FuzzedNode, packets};
use crate::{
    api::{self, TraceRequest, filter::Selection, stream::Record},
    render::{
        answer::Layout,
        paint::Paint,
        top::{model::Model, view},
        trace::Printer,
    },
    saved::Gathered,
};

/// Input for [`packets::feed`] with a lost query, a dropped one and an answered one.
static TRAFFIC: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut seeds = packets::sighting_seeds();
    seeds.truncate(3);
    // The longest delay before each exchange lets the one before it end.
    seeds.iter_mut().for_each(|seed| seed[1] = 255);
    seeds.concat()
});

/// A node that has seen [`TRAFFIC`], with a reader for `selection`. It is `None` if the selection
/// is invalid.
fn busy_node(selection: Selection) -> Option<FuzzedNode> {
    Some(packets::feed(FuzzedNode::new(selection)?, &TRAFFIC))
}

/// The report with which such a node answers `request`.
fn report(request: &ReportRequest) -> Option<NodeReport> {
    let FuzzedNode { engine, hub, .. } = busy_node(Selection::default())?;
    Some(hub.history?.report(request, engine.now(), &engine))
}

/// Runs one input. Its first byte says which kind of message the rest is.
pub fn run(input: &[u8]) {
    let Some((kind, rest)) = input.split_first() else { return };
    let query = data_encoding::BASE64URL_NOPAD.encode(rest);
    match kind % 7 {
        // A trace request's query string, as it is sent.
        0 => drop(api::parameters::<TraceRequest>(str::from_utf8(rest).ok())),
        // The JSON of a trace request, a report request and a claim, each encoded here as a command
        // would encode it.
        1 => drop(
            api::parameters(Some(&query))
                .map(|request: TraceRequest| busy_node(request.selection).map(FuzzedNode::finish)),
        ),
        2 => drop(api::parameters(Some(&query)).map(|request| report(&request))),
        3 => {
            if let Ok(claim) = api::parameters(Some(&query)) {
                let FuzzedNode { engine, hub, .. } = busy_node(Selection::default()).unwrap();
                hub.history.unwrap().arrivals(&claim, engine.now(), &engine.facts);
            }
        }
        // An agent's answers: a trace's records, and a report.
        4 => show_records(rest),
        5 => drop(serde_json::from_slice(rest).map(evidence_of).map(show_evidence)),
        // A file of saved evidence.
        _ => drop(serde_json::from_slice(rest).map(show_evidence)),
    }
}

/// Shows records as `trace` and `top` do, and checks that no control character reaches the
/// terminal.
fn show_records(lines: &[u8]) {
    let mut printer = Printer::new(Paint::PLAIN);
    let mut text = Vec::new();
    let mut model = Model::default();
    for record in lines.split(|&byte| byte == b'\n').flat_map(Record::parse) {
        printer.write(&mut text, &record).unwrap();
        model.add(record, 0);
    }
    assert_plain(&text);
    if !text.is_empty() {
        let mut terminal = Terminal::new(TestBackend::new(60, 20)).unwrap();
        let frame = terminal.draw(|frame| view::draw(frame, &model, false)).unwrap();
        assert!(frame.buffer.content.iter().all(|cell| !cell.symbol().contains(char::is_control)));
    }
}

/// The evidence that two nodes have sent `report`.
fn evidence_of(report: NodeReport) -> Gathered {
    let mut evidence = Evidence::of_node("node-a", report.clone());
    let second = Evidence::of_node("node-b", report);
    evidence.nodes.extend(second.nodes);
    evidence.reports.0.extend(second.reports.0);
    Gathered { question: Question::new(Topic::Cluster, ReportRequest::default()), evidence }
}

/// Diagnoses and prints evidence for its own question and for others, and checks that the text is plain.
fn show_evidence(mut gathered: Gathered) {
    let _ = gathered.redacted();
    let pod = PodTarget { node: Some("node-a".into()), ..PodTarget::default() };
    for topic in
        [gathered.question.topic.clone(), Topic::Pod(pod), Topic::Diagnosis(Inquiry::default())]
    {
        gathered.question.topic = topic;
        let diagnosis = gathered.diagnose();
        let mut text = Vec::new();
        for layout in [
            Layout::Diagnose,
            Layout::Audit,
            Layout::Status,
            Layout::Paths,
            Layout::Explain,
            Layout::Resolve,
            Layout::Probe,
            Layout::Check,
            Layout::Names,
        ] {
            layout.text(&mut text, Paint::PLAIN, &diagnosis).unwrap();
            layout.json(&diagnosis).unwrap();
        }
        assert_plain(&text);
    }
}

/// Valid messages of every kind, for the fuzzer to start from.
pub fn seeds() -> Vec<Vec<u8>> {
    fn json(value: &impl serde::Serialize) -> Vec<u8> {
        serde_json::to_vec(value).unwrap()
    }
    let selection = Selection {
        selector: Some("app in (a,b),!x,y!=z".into()),
        name: Some("*.sh?p".into()),
        ..Selection::default()
    };
    let trace = TraceRequest { selection, packets: true, resume: Some(("id".into(), 9)) };
    let request = ReportRequest::default();
    let claim = Claim {
        sources: vec![[10, 0, 1, 1].into()],
        seconds: (1000, 1020),
        ..Claim::for_test([10, 0, 2, 4].into(), 2, 1)
    };
    let mut bodies = vec![
        (0, api::url("", &trace)[1..].into()),
        (1, json(&trace)),
        (2, json(&ReportRequest { pod: Some(("shop".into(), "api".into())), ..request.clone() })),
        (3, json(&claim)),
        (5, json(&report(&request))),
        (6, json(&report(&request).map(evidence_of))),
    ];
    let records = busy_node(Selection::default()).unwrap().finish();
    bodies.extend(records.split_inclusive(|&byte| byte == b'\n').map(|line| (4, line.into())));
    bodies.into_iter().map(|(kind, body)| [vec![kind], body].concat()).collect()
}
