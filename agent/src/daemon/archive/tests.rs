//! Plays agents one after another on a virtual clock, with one real folder between them.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, Instant},
};

use super::store::{HistoryFile, StoredObservation};
use jiff::Timestamp;
use serde_json::{Value, json};
use whydns_core::observe::rules::Signal;
use whydns_core::{
    history::{
        Batch, ChangeKind, Cursor, EXCERPT, History, NodeReport, RecordedChange, ReportRequest,
    },
    testing::{
        rig::Rig,
        scenario::{play, prelude::*},
    },
};
use whydns_diagnose::describe;

use super::{store::FORMAT, writer::HistoryWriter};

const MIB: u64 = 1 << 20;
const HOUR: u64 = 3600;
/// When the first agent starts, which is 2026-03-02 at 03:00 UTC.
const NIGHT: u64 = 1_772_420_400;
const HEALTHY: Step = Ask(Queries { count: 10, ..ONE });
const LOST: Step = Ask(Queries { fate: Lost, count: 3, ..ONE });
const SECRET: Step = Ask(Queries { name: "secret.example", fate: NXDOMAIN, count: 5, ..ONE });

struct StoringAgent {
    rig: Rig,
    cursor: Cursor,
    writer: HistoryWriter,
}

impl StoringAgent {
    /// Starts an agent so many seconds after [`NIGHT`].
    fn start(folder: &Path, after: u64, stores_names: bool) -> Self {
        let mut rig = Rig::default();
        let facts = &mut rig.engine.facts;
        kubernetes(facts, rig.now);
        // The two clocks' seconds do not begin together.
        let wall = Duration::from_secs(NIGHT + after) + Duration::from_millis(400);
        facts.calendar.offset = wall.as_nanos().cast_signed() - i128::from(rig.now.0);
        rig.heard.history = Some(History::new(rig.now, facts));
        let mut writer = HistoryWriter::new(folder.into(), 64 * MIB, stores_names);
        if let Ok(inheritance) = writer.inheritance() {
            inheritance.restore(rig.heard.history.as_mut().unwrap(), &mut rig.engine);
        }
        Self { rig, cursor: Cursor::default(), writer }
    }

    fn batch(&mut self, is_last: bool) -> Batch {
        self.rig.heard.history.as_ref().unwrap().batch(&mut self.cursor, is_last, &self.rig.engine)
    }

    /// Plays each of `steps`, and then lets so many `seconds` pass.
    fn live(&mut self, steps: &[Step], seconds: u64) {
        for step in steps {
            play(&mut self.rig, &[*step]);
        }
        for _ in 0..seconds / EXCERPT.as_secs() {
            let batch = self.batch(false);
            self.writer.add(batch);
            self.rig.wait(EXCERPT);
        }
    }

    fn stop(mut self) {
        let batch = self.batch(true);
        self.writer.add(batch);
        self.writer.write();
    }

    fn report(&mut self, request: &ReportRequest) -> NodeReport {
        let Rig { heard, engine, now, .. } = &self.rig;
        let of_memory =
            |request: &ReportRequest| heard.history.as_ref().unwrap().report(request, *now, engine);
        let mut report = of_memory(request);
        let (stored, notes) = self.writer.recall(request, report.covers_from..report.now);
        if let Some(stored) = stored {
            let rest = of_memory(&stored.rest_of(request));
            report = stored.complete(report, rest);
        }
        report.history_notes.extend(notes);
        report
    }
}

/// The time so many seconds after [`NIGHT`].
fn at(second: u64) -> Timestamp {
    Timestamp::from_second((NIGHT + second).cast_signed()).unwrap()
}

fn since(time: Timestamp) -> ReportRequest {
    ReportRequest { since: time, ..ReportRequest::default() }
}

/// Asks about everything from two hours before [`NIGHT`] on.
fn all_night() -> ReportRequest {
    since(at(0) - Duration::from_hours(2))
}

fn of_the_pod(request: ReportRequest) -> ReportRequest {
    ReportRequest { pod: Some(("shop".into(), "api-1".into())), ..request }
}

fn totals(report: &NodeReport) -> (u64, u64) {
    report
        .paths
        .iter()
        .fold((0, 0), |(all, failed), path| (all + path.counts.asked, failed + path.counts.failed))
}

fn clock(time: Timestamp) -> String {
    time.strftime("%H:%M").to_string()
}

/// An agent sees ten healthy queries at 03:00, a blocked path from 03:02 to 03:04, and a denied name.
fn play_the_night(folder: &Path, stores_names: bool) {
    let mut agent = StoringAgent::start(folder, 0, stores_names);
    agent.live(&[HEALTHY], 120);
    agent.live(&[LOST], 120);
    agent.live(&[HEALTHY, SECRET], 60);
    agent.stop();
}

fn assert_tells_the_night(morning: &mut StoringAgent) {
    let report =
        morning.report(&ReportRequest { step: Some(Duration::from_secs(60)), ..all_night() });
    assert_eq!(totals(&report), (28, 3));
    let fault = report.observations.iter().find(|it| it.is_fault()).unwrap();
    assert_eq!(
        [fault.title(), clock(fault.impact.since), clock(fault.time)],
        ["path_blocked", "03:02", "03:04"]
    );
    assert!(!fault.is_open() && !fault.is_unfinished);
    let timeline: Vec<_> = report
        .timeline
        .iter()
        .map(|it| format!("{} {}/{}", clock(it.start.unwrap()), it.counts.failed, it.counts.asked))
        .collect();
    assert_eq!(timeline, ["03:00 0/10", "03:02 3/3", "03:04 0/15"]);
    let gaps: Vec<_> =
        report.gaps.iter().flat_map(|gap| [gap.from, gap.until]).map(clock).collect();
    assert_eq!(
        (clock(report.covers_from), gaps),
        ("03:00".into(), vec!["03:05".into(), "09:00".into()])
    );

    let pods = morning.report(&of_the_pod(all_night()));
    assert_eq!(pods.pod_paths.iter().map(|path| path.counts.asked).sum::<u64>(), 28);
    assert!(pods.observations.iter().any(|it| it.is_fault()));
}

#[test]
fn the_next_agent_tells_last_nights_story_with_its_times() {
    let folder = tempfile::tempdir().unwrap();
    play_the_night(folder.path(), false);
    let mut morning = StoringAgent::start(folder.path(), 6 * HOUR, false);
    assert_tells_the_night(&mut morning);

    let until = |seconds| ReportRequest { until: Some(at(seconds)), ..all_night() };
    let before_the_fault = morning.report(&until(120));
    assert_eq!((totals(&before_the_fault), before_the_fault.observations.len()), ((10, 0), 0));
    let in_namespace = |name: &str| ReportRequest { namespace: Some(name.into()), ..all_night() };
    assert_eq!(totals(&morning.report(&in_namespace("shop"))), (28, 3));
    let elsewhere = morning.report(&in_namespace("sho"));
    assert_eq!((totals(&elsewhere), elsewhere.observations.len()), ((0, 0), 0));
}

#[test]
fn a_gap_is_listed_from_two_seconds_on_whenever_the_agent_stopped() {
    for stop in 20..25 {
        let gaps_after = |absence: u64| {
            let folder = tempfile::tempdir().unwrap();
            let mut agent = StoringAgent::start(folder.path(), 0, false);
            agent.rig.wait(Duration::from_secs(stop));
            agent.stop();
            let report =
                StoringAgent::start(folder.path(), stop + absence, false).report(&all_night());
            let after_night = |time: Timestamp| time.as_second().cast_unsigned() - NIGHT;
            Vec::from_iter(report.gaps.iter().map(|it| after_night(it.from)..after_night(it.until)))
        };
        assert_eq!(gaps_after(1), []);
        assert_eq!(gaps_after(2), vec![stop..stop + 2]);
    }
}

#[test]
fn no_query_is_counted_twice_or_lost_between_the_disk_and_memory() {
    let folder = tempfile::tempdir().unwrap();
    let mut agent = StoringAgent::start(folder.path(), 0, false);
    let mut random = fastrand::Rng::with_seed(15);
    for round in 1..=40 {
        agent.live(&[HEALTHY], 5);
        agent.rig.wait(Duration::from_millis(random.u64(..3000)));
        assert_eq!(totals(&agent.report(&all_night())), (10 * round, 0));
    }
    assert!(agent.report(&all_night()).gaps.is_empty());
}

#[test]
fn a_query_is_stored_under_its_own_minute_whenever_the_agent_started_or_the_clock_jumped() {
    for (start, jump) in [(0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (0, 2), (1, 13)] {
        let folder = tempfile::tempdir().unwrap();
        let mut agent = StoringAgent::start(folder.path(), start, false);
        agent.live(&[], 20);
        agent.rig.engine.facts.calendar.offset += i128::from(jump) * 1_000_000_000;
        agent.live(&[], 20);
        // The agent started 0.4 s into a second, so these are sent at 03:00:59.9 and at 03:01:00.1.
        agent.rig.wait(Duration::from_millis(19_500 - (start + jump) * 1000));
        let sent = agent.rig.ask(1);
        agent.rig.answer(&sent);
        agent.rig.wait(Duration::from_millis(200));
        agent.live(&[HEALTHY], 30);
        agent.stop();

        let mut later = StoringAgent::start(folder.path(), HOUR, false);
        let counts = [0, 60].map(|second| totals(&later.report(&since(at(second)))).0);
        assert_eq!(counts, [11, 10], "started at {start} s, and jumped by {jump} s");
    }
}

#[test]
fn a_fault_that_was_open_when_the_agent_was_killed_is_not_said_to_have_ended() {
    let folder = tempfile::tempdir().unwrap();
    let mut killed = StoringAgent::start(folder.path(), 0, false);
    killed.live(&[LOST], 5);
    assert!(killed.report(&all_night()).observations.iter().all(|it| it.is_open()));
    drop(killed);
    let report = StoringAgent::start(folder.path(), 600, false).report(&all_night());
    let [finding] = &report.observations[..] else { panic!("{:?}", report.observations) };
    assert!(finding.is_unfinished && clock(finding.time) == "03:00");
}

#[test]
fn names_are_on_the_disk_only_while_that_is_asked_for_and_only_for_root() {
    let folder = tempfile::tempdir().unwrap();
    let has_the_name = |folder: &Path| {
        fs::read(folder.join("history.db")).unwrap().windows(6).any(|it| it == b"secret")
    };
    let without = folder.path().join("without");
    play_the_night(&without, false);
    assert!(!has_the_name(&without));
    let report = StoringAgent::start(&without, 6 * HOUR, false).report(&of_the_pod(all_night()));
    assert!(report.history_notes.concat().contains("history.names"), "{:?}", report.history_notes);

    let with = folder.path().join("with");
    play_the_night(&with, true);
    let missed = StoringAgent::start(&with, 6 * HOUR, true)
        .report(&of_the_pod(all_night()))
        .lookups
        .unwrap();
    assert_eq!((&*missed[0].name, missed[0].count), ("secret.example", 5));
    let modes = [with.clone(), with.join("history.db")]
        .map(|it| fs::metadata(it).unwrap().permissions().mode() & 0o777);
    assert!(modes == [0o700, 0o600] && has_the_name(&with));
    StoringAgent::start(&with, 7 * HOUR, false).stop();
    assert!(!has_the_name(&with));
}

#[test]
fn what_resolved_and_what_changed_outlive_the_agent_with_no_name_on_the_disk() {
    const PRIVATE: Step = Ask(Queries {
        name: "pg.secret.example",
        fate: Replied(whydns_core::testing::build::private_reply),
        ..ONE
    });
    const FAILING: &[Step] = &[
        Ask(Queries { name: "pg.secret.example", fate: Answered(2), ..ONE }),
        Ask(Queries { name: "www.example.com", ..ONE }),
        Wait(3000),
    ];
    let folder = tempfile::tempdir().unwrap();
    let has_the_name =
        || fs::read(folder.path().join("history.db")).unwrap().windows(6).any(|it| it == b"secret");
    let change = RecordedChange {
        after: vec!["blackhole 10.9.0.0/16".into()],
        ..RecordedChange::new(ChangeKind::Routes, at(9))
    };
    let mut first = StoringAgent::start(folder.path(), 0, false);
    first.live(&[PRIVATE, PRIVATE], 10);
    first.rig.heard.history.as_mut().unwrap().changes.add(change.clone());
    first.stop();

    for stores_names in [false, true, false] {
        let mut next = StoringAgent::start(folder.path(), HOUR, stores_names);
        assert!(!has_the_name());
        next.live(&[Repeat(8, FAILING)], 10);
        let report = next.report(&all_night());
        let fault =
            describe(report.observations.iter().find(|it| it.is_open() && it.is_fault()).unwrap());
        assert_eq!(fault.title(), "stopped_resolving/private_zone");
        assert!(fault.message.contains("last resolved at 2026-03-02 03:00:0"), "{}", fault.message);
        assert_eq!(report.changes, std::slice::from_ref(&change));
        next.stop();
        assert_eq!(has_the_name(), stores_names);
    }
}

#[test]
fn history_older_than_a_week_is_forgotten() {
    let folder = tempfile::tempdir().unwrap();
    play_the_night(folder.path(), false);
    for (after, expected) in [(166, (28, 3)), (169, (0, 0))] {
        let mut later = StoringAgent::start(folder.path(), after * HOUR, false);
        later.live(&[], HOUR + 60);
        let report = later.report(&all_night());
        assert_eq!((totals(&report), report.observations.is_empty()), (expected, after > 168));
    }
}

#[test]
fn a_wrong_clock_loses_nothing() {
    const DAY: i128 = 24 * 3600;
    let set_clock = |agent: &mut StoringAgent, seconds: i128| {
        agent.rig.engine.facts.calendar.offset += seconds * 1_000_000_000;
    };
    let folder = tempfile::tempdir().unwrap();
    play_the_night(folder.path(), false);
    let mut agent = StoringAgent::start(folder.path(), HOUR, false);
    agent.live(&[], HOUR + 60);
    set_clock(&mut agent, 8 * DAY);
    agent.live(&[], 10);
    set_clock(&mut agent, -8 * DAY);
    agent.live(&[], 10);
    agent.live(&[HEALTHY], 0);
    assert_eq!(totals(&agent.report(&all_night())), (38, 3));

    agent.live(&[], 60);
    set_clock(&mut agent, -3600);
    agent.live(&[], 10);
    agent.live(&[HEALTHY], 0);
    let now = agent.rig.engine.facts.calendar.date(agent.rig.now);
    assert_eq!(totals(&agent.report(&since(now - Duration::from_mins(15)))), (20, 0));
    assert_eq!(totals(&agent.report(&all_night())), (48, 3));
}

#[test]
fn a_second_agent_in_the_folder_stores_nothing_and_a_readable_file_is_made_private() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("history.db");
    play_the_night(folder.path(), false);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| StoringAgent::start(folder.path(), HOUR, false));
    first.live(&[HEALTHY], 60);
    second.live(&[HEALTHY], 60);
    assert_eq!(totals(&first.report(&all_night())), (38, 3));
    let report = second.report(&all_night());
    assert!(
        totals(&report) == (10, 0) && report.history_notes.concat().contains("another agent"),
        "{report:?}"
    );
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_window_has_only_its_own_failures_also_for_one_pod() {
    let folder = tempfile::tempdir().unwrap();
    play_the_night(folder.path(), false);
    let mut morning = StoringAgent::start(folder.path(), 6 * HOUR, false);
    for (from, until, failed) in [(0, 120, 0), (120, 180, 3), (180, 480, 0)] {
        let report = morning
            .report(&of_the_pod(ReportRequest { until: Some(at(until)), ..since(at(from)) }));
        assert_eq!(
            report.pod_paths.iter().map(|path| path.counts.failed).sum::<u64>(),
            failed,
            "from {from}"
        );
        assert_eq!(report.observations.iter().any(|it| it.is_fault()), failed > 0, "from {from}");
    }
}

#[test]
fn a_damaged_file_costs_only_history_and_says_so() {
    let intact = tempfile::tempdir().unwrap();
    play_the_night(intact.path(), false);
    let bytes = fs::read(intact.path().join("history.db")).unwrap();
    let mut random = fastrand::Rng::with_seed(15);
    let mut noticed = 0;
    for page in 0..bytes.len() / 4096 {
        let folder = tempfile::tempdir().unwrap();
        let mut damaged = bytes.clone();
        random.fill(&mut damaged[page * 4096..][..4096]);
        fs::write(folder.path().join("history.db"), damaged).unwrap();
        let mut agent = StoringAgent::start(folder.path(), 6 * HOUR, false);
        agent.live(&[HEALTHY], 90);
        agent.report(&all_night());
        agent.live(&[HEALTHY], 60);
        let report = agent.report(&all_night());
        let says_so = report.history_notes.concat().contains("set aside");
        assert!(
            totals(&report).0 >= 10 && (says_so || totals(&report) == (48, 3)),
            "page {page}: {report:?}"
        );
        noticed += usize::from(says_so);
    }
    assert!(noticed > 3);
}

#[test]
fn a_file_from_a_newer_whydns_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.db");
    rusqlite::Connection::open(&path)
        .unwrap()
        .pragma_update(None, "user_version", FORMAT + 1)
        .unwrap();
    let before = fs::read(&path).unwrap();
    let mut agent = StoringAgent::start(folder.path(), 0, false);
    agent.live(&[HEALTHY], 60);
    let report = agent.report(&all_night());
    assert!(totals(&report) == (10, 0) && report.history_notes.concat().contains("newer whydns"));
    assert_eq!(fs::read(&path).unwrap(), before);
}

/// When the format is raised, `INSTA_UPDATE=always` writes the file of the new one. It never rewrites one.
#[test]
fn a_file_of_each_format_opens_whole() {
    for format in 1..=FORMAT {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("history.db");
        let kept = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("src/daemon/archive/formats/{format}.db"));
        if format == FORMAT
            && !kept.exists()
            && std::env::var("INSTA_UPDATE").is_ok_and(|it| it == "always")
        {
            play_the_night(folder.path(), true);
            fs::copy(&file, &kept).unwrap();
        }
        fs::copy(kept, file).unwrap();
        let mut morning = StoringAgent::start(folder.path(), 6 * HOUR, true);
        assert_tells_the_night(&mut morning);
        assert_eq!(morning.report(&of_the_pod(all_night())).lookups.unwrap()[0].count, 5);
    }
}

/// `1-findings.jsonl` has what the released agent stored for each of its scenarios, with and without names.
#[test]
fn every_finding_of_format_1_keeps_all_that_it_said() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.db");
    fs::write(&path, include_bytes!("formats/1.db")).unwrap();
    let old: Vec<Value> = include_str!("formats/1-findings.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let connection = rusqlite::Connection::open(&path).unwrap();
    for (at, finding) in (0_i64..).zip(&old) {
        let body = json!({"finding": finding, "pods": [["shop", "api-1"]]}).to_string();
        connection
            .execute("INSERT INTO findings VALUES (?1, 0, ?1, 1, ?2)", rusqlite::params![at, body])
            .unwrap();
    }
    drop(connection);

    let (stored, _) =
        HistoryFile::open(&path, 64 * MIB).unwrap().findings(&(0..1000), |_| true).unwrap();
    assert_eq!(stored.len(), old.len());
    for (at, StoredObservation { observation, pods }) in stored {
        let before = &old[at as usize];
        assert_eq!(
            matches!(observation.signal, Signal::Opaque(_)),
            before["evidence"]["cause"].is_null() || before["reason"] == "netkit",
            "{before}"
        );
        assert_eq!(pods.len(), 1);
        let after = json!(describe(&observation));
        for (field, value) in before.as_object().unwrap() {
            match field.as_str() {
                "evidence" => {}
                // Today's words are made from the stored data, and begin with the same fact.
                "message" => assert_eq!(first_sentence(value), first_sentence(&after[field])),
                "next_step" => assert_ne!(after[field], ""),
                "confidence" if after[field] == "confirmed" => {}
                _ => assert_eq!(*value, after[field], "{field} of {before}"),
            }
        }
    }
}

fn first_sentence(text: &Value) -> Option<&str> {
    text.as_str()?.split(". ").next()
}

/// Stores so many `days` of 250 pods that each ask two backends, and returns the agent and its file's size.
fn fill(folder: &Path, days: u64, max_bytes: u64) -> (StoringAgent, u64) {
    let mut agent = StoringAgent::start(folder, days * 24 * HOUR, false);
    play(&mut agent.rig, &[HEALTHY, Ask(Queries { backend: OTHER_BACKEND, ..ONE })]);
    let paths: Vec<_> = agent
        .batch(true)
        .periods
        .into_iter()
        .flat_map(|it| it.rows)
        .map(|(_, path)| path)
        .collect();
    // A new writer takes the folder only once it is used.
    agent.writer = HistoryWriter::new(folder.into(), 64 * MIB, false);
    let mut writer = HistoryWriter::new(folder.into(), max_bytes, false);
    let mut random = fastrand::Rng::with_seed(15);
    let at = |minute: u64| at(minute * 60);
    for period in 0..days * 144 {
        let mut rows_of = |minute: u64| {
            let pods = (minute % 10 * 25..)
                .take(25)
                .flat_map(|pod| paths.iter().map(move |path| (pod, path.clone())));
            let rows = pods.map(|(pod, mut path)| {
                path.counts.asked = random.u64(1000..30_000);
                (0..40)
                    .for_each(|_| path.latencies.add(Duration::from_micros(random.u64(100..3000))));
                (Some(("shop".into(), format!("api-{pod}").into())), path)
            });
            whydns_core::history::RowsOfPeriod {
                from: at(minute),
                until: at(minute + 1),
                rows: rows.collect(),
            }
        };
        let periods = (period * 10..).take(10).map(&mut rows_of).collect();
        writer.add(Batch {
            now: at(period * 10 + 10),
            periods,
            observations: Vec::new(),
            misses: Vec::new(),
            answers: Vec::new(),
            changes: Vec::new(),
        });
    }
    (agent, fs::metadata(folder.join("history.db")).unwrap().len())
}

#[test]
fn at_its_size_the_file_gives_up_its_oldest_hours_and_says_from_when_it_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (mut agent, size) = fill(folder.path(), 1, MIB);
    let report = agent.report(&all_night());
    let covered = report.now.duration_since(report.covers_from).as_hours();
    assert!((MIB / 2..=MIB).contains(&size) && (2..20).contains(&covered), "{size} {covered}");
    assert!(report.gaps.is_empty() && report.history_notes.is_empty(), "{report:?}");
}

#[test]
#[ignore = "it takes a minute; `cargo xtask test --full` runs it"]
fn a_week_of_a_full_node_fits_the_usual_size() {
    let folder = tempfile::tempdir().unwrap();
    let (mut agent, size) = fill(folder.path(), 7, 64 * MIB);
    for (subject, request) in [("the node", all_night()), ("one pod", of_the_pod(all_night()))] {
        let began = Instant::now();
        let report = agent.report(&request);
        assert!(
            report.now.duration_since(report.covers_from).as_hours() >= 167
                && totals(&report).0 > 0
        );
        println!(
            "measured: a week of 250 pods takes {} MiB, and reading it for {subject} {:.1?}",
            size / MIB,
            began.elapsed()
        );
    }
}
