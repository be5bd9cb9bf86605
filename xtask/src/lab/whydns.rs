//! Runs the real binary, and waits for what it should say.

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Output, Stdio},
    sync::{Arc, Condvar, Mutex},
    time::Instant,
};

use nix::{
    sys::{
        ptrace,
        signal::Signal,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use serde_json::{Value, json};

use super::{
    host::Host,
    patience,
    pattern::{assert_fits, fits},
    sandbox, usage, wait_for,
};
use crate::process::send_signal;

/// Returns the path of the binary under test.
pub fn binary_path() -> String {
    std::env::var("LAB_WHYDNS").expect("LAB_WHYDNS is not set")
}

/// Returns the path of the binary under test, quoted for a command line.
pub fn binary() -> String {
    shlex::try_quote(&binary_path()).unwrap().into_owned()
}

impl Host {
    /// Makes a command that runs the binary under test on this host.
    pub fn whydns(&self, arguments: &str) -> Command {
        self.command(&format!("{} {arguments}", binary()))
    }
}

/// Runs a command that prints one JSON answer, and returns its exit status and that answer.
#[track_caller]
pub fn answer_of(command: &mut Command) -> (i32, Value) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), printed_json(&output))
}

/// Parses what a command printed as one JSON value.
#[track_caller]
pub fn printed_json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// Runs a command that must exit with `status`, and returns its JSON answer.
#[track_caller]
pub fn answer_with_status(command: &mut Command, status: i32) -> Value {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    printed_json(&output)
}

/// Checks for exit status 2, with one message that contains `message`.
#[track_caller]
pub fn assert_refused(output: &Output, message: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && output.stdout.is_empty() && errors.contains(message),
        "{output:?}"
    );
    // An offer follows the message of a command that found no agents, or lacked a right.
    let message = errors.split("\nThis ").next().unwrap_or_default();
    assert!(
        errors.starts_with("error:") || message.lines().count() == 1,
        "not one message: {errors}"
    );
}

/// A process whose output is gathered line by line, and logged in the sandbox's folder.
pub struct Process {
    child: Child,
    output: Arc<SharedLines>,
}

/// A process's output, shared between the thread that reads it and the threads that wait for it.
#[derive(Default)]
struct SharedLines {
    lines: Mutex<Lines>,
    changed: Condvar,
}

/// The output of a process so far.
#[derive(Default)]
struct Lines {
    /// Each line, with the time at which it came. A line that is not JSON is kept as a string.
    all: Vec<(Instant, Value)>,
    ended: bool,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .expect("cannot start");
        // `command` still holds the writing ends of the pipe. They are closed here, or the reader
        // would never see the end of the output.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut log =
            File::create(sandbox::file(&format!("process-{}.log", child.id()), "")).unwrap();
        writeln!(log, "{:?}", Vec::from_iter(command.get_args())).unwrap();
        let output = Arc::new(SharedLines::default());
        let shared = output.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).lines().map_while(Result::ok) {
                log.write_all(format!("{line}\n").as_bytes()).unwrap();
                let value = serde_json::from_str(&line).unwrap_or(Value::String(line));
                shared.lines.lock().unwrap().all.push((Instant::now(), value));
                shared.changed.notify_all();
            }
            shared.lines.lock().unwrap().ended = true;
            shared.changed.notify_all();
        });
        Self { child, output }
    }

    pub fn lines(&self) -> Vec<Value> {
        self.output.lines.lock().unwrap().all.iter().map(|(_, line)| line.clone()).collect()
    }

    /// Returns the lines so far that fit `pattern`.
    pub fn seen(&self, pattern: &Value) -> Vec<Value> {
        let lines = self.output.lines.lock().unwrap();
        lines.all.iter().map(|(_, line)| line).filter(|line| fits(line, pattern)).cloned().collect()
    }

    /// Waits for the `count`th line that fits `pattern`, and returns when it came and what it is.
    #[track_caller]
    pub fn nth(&self, count: usize, pattern: &Value) -> (Instant, Value) {
        let deadline = Instant::now() + patience();
        let mut lines = self.output.lines.lock().unwrap();
        let mut checked = 0;
        let mut found = 0;
        loop {
            for line in &lines.all[checked..] {
                found += usize::from(fits(&line.1, pattern));
                if found == count {
                    return line.clone();
                }
            }
            checked = lines.all.len();
            let Some(left) =
                deadline.checked_duration_since(Instant::now()).filter(|_| !lines.ended)
            else {
                drop(lines);
                panic!("expected {count} of {pattern}, and got {found}");
            };
            lines = self.output.changed.wait_timeout(lines, left).unwrap().0;
        }
    }

    /// Waits for the first line that fits `pattern`, and returns it.
    #[track_caller]
    pub fn expect(&self, pattern: Value) -> Value {
        self.nth(1, &pattern).1
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.pid(), signal).expect("cannot signal");
    }

    /// Stops the process, and waits until all its threads have stopped. The signal alone would let
    /// them run on for a moment.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        let pid = Pid::from_raw(self.pid().cast_signed());
        let status = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
        assert_eq!(status, Ok(WaitStatus::Stopped(pid, Signal::SIGSTOP)));
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Holds up the capture thread, and no other, for as long as `work` takes.
    pub fn with_capture_held_up(&self, work: impl FnOnce()) {
        usage::await_rest(self.pid());
        let thread = usage::thread_id(self.pid(), "capture").expect("there is no capture thread");
        ptrace::seize(thread, ptrace::Options::empty()).unwrap();
        ptrace::interrupt(thread).unwrap();
        waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
        work();
        ptrace::detach(thread, None).unwrap();
    }

    /// Waits for the process and its output to end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to end", || {
            self.child.try_wait().unwrap().filter(|_| self.output.lines.lock().unwrap().ended)
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking()
            && let Ok(lines) = self.output.lines.lock()
        {
            // To explain the failure, this prints the last twelve lines that are either unusual or
            // among the six most recent.
            let routine = |line: &Value| line["verdict"] == "ok";
            let recent = lines.all.len().saturating_sub(6);
            let shown: Vec<_> = lines
                .all
                .iter()
                .enumerate()
                .filter(|(at, (_, line))| *at >= recent || !routine(line))
                .collect();
            for (_, (_, line)) in &shown[shown.len().saturating_sub(12)..] {
                eprintln!("  | {line}");
            }
        }
    }
}

/// A running `whydns trace -o json`.
pub struct Trace {
    pub process: Process,
}

/// Narrows `pattern` to the records of one type.
fn with_type(kind: &str, mut pattern: Value) -> Value {
    pattern["type"] = kind.into();
    pattern
}

impl Trace {
    /// Starts whydns on `host` with these arguments and JSON output, and waits until capture is
    /// live.
    #[track_caller]
    pub fn start(host: &Host, arguments: &str) -> Self {
        Self::of(&mut host.whydns(&format!("{arguments} -o json")))
    }

    /// Starts `command`, which must run a trace with JSON output, and waits until capture is live.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let trace = Self { process: Process::spawn(command) };
        trace.ready();
        trace
    }

    /// Waits for the record that announces the capture, and returns it.
    #[track_caller]
    pub fn ready(&self) -> Value {
        self.process.expect(json!({"type": "ready", "schema": 1}))
    }

    /// Checks that the record which announced the capture fits `pattern`.
    #[track_caller]
    pub fn assert_ready(&self, pattern: Value) {
        assert_fits(&self.ready(), pattern);
    }

    /// Waits for the first query of all, and checks that it fits `pattern`.
    #[track_caller]
    pub fn first_query(&self, pattern: Value) {
        assert_fits(&self.query(json!({})), pattern);
    }

    /// Waits for a query that fits `pattern`, and returns it.
    #[track_caller]
    pub fn query(&self, pattern: Value) -> Value {
        self.queries(1, pattern)
    }

    /// Waits for `count` queries that fit, and returns the last.
    #[track_caller]
    pub fn queries(&self, count: usize, pattern: Value) -> Value {
        self.process.nth(count, &with_type("query", pattern)).1
    }

    /// Waits for a finding to open.
    #[track_caller]
    pub fn finding(&self, mut pattern: Value) -> Value {
        pattern["state"] = "open".into();
        self.process.expect(with_type("finding", pattern))
    }

    /// Keeps `traffic` going until `finding` resolves.
    #[track_caller]
    pub fn resolves(&self, finding: &Value, mut traffic: impl FnMut()) {
        let resolved = json!({"type": "finding", "state": "resolved", "id": finding["id"]});
        wait_for("the finding to resolve", || {
            traffic();
            self.process.seen(&resolved).pop()
        });
    }

    /// Stops the trace, and returns its summary.
    #[track_caller]
    pub fn stop(&mut self) -> Value {
        self.process.signal(Signal::SIGINT);
        assert_eq!(self.process.wait().code(), Some(0));
        self.process.expect(json!({"type": "summary"}))
    }

    /// Stops the trace, and checks that it lost nothing and never found other kinds of fault than
    /// `kinds`. Returns the query records.
    #[track_caller]
    pub fn found_only(mut self, kinds: &[&str]) -> Vec<Value> {
        let summary = self.stop();
        let queries = self.process.seen(&json!({"type": "query"}));
        // On a busy machine replies really are slow, and a notice that says so is no false alarm.
        let was_slow = queries.iter().any(|query| query["latency_us"].as_u64() >= Some(100_000));
        for finding in self.process.seen(&json!({"type": "finding"})) {
            let kind = finding["kind"].as_str().unwrap();
            let is_true_notice =
                was_slow && fits(&finding, &json!({"kind": "slow_resolver", "severity": "notice"}));
            assert!(
                kinds.contains(&kind)
                    || ["blind_spot", "search_path"].contains(&kind)
                    || is_true_notice,
                "false alarm: {finding}"
            );
        }
        assert_fits(&summary, json!({"events_lost": 0, "records_lost": 0}));
        queries
    }

    /// Waits for a finding that fits `pattern`, stops the trace, and checks that it never found
    /// another kind of fault than the pattern's `kind`.
    #[track_caller]
    pub fn sole_finding(self, pattern: Value) {
        self.finding(pattern.clone());
        self.found_only(&[pattern["kind"].as_str().expect("the pattern has no kind")]);
    }

    /// Checks that there were exactly `count` queries, all `ok`, and no fault.
    #[track_caller]
    pub fn healthy(self, count: usize) -> Vec<Value> {
        self.queries(count, json!({}));
        let queries = self.found_only(&[]);
        for query in &queries {
            assert_fits(query, json!({"verdict": "ok", "reason": null}));
        }
        assert_eq!(queries.len(), count, "{queries:#?}");
        queries
    }
}
