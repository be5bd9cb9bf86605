//! Prints how each test ended, and finds the failures again in what a run has printed.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

/// What stands before each line that belongs to a test's result.
const INDENT: &str = "        ";
/// How much of a failed test is told again at the end of the run.
const LINES_RETOLD: usize = 6;
const WIDTH_RETOLD: usize = 600;

/// How a scenario or a cluster step ended.
#[derive(Clone, Copy, PartialEq)]
pub enum TestResult {
    Passed,
    Failed,
    Skipped,
}

impl TestResult {
    fn word(self) -> &'static str {
        match self {
            Self::Passed => "ok",
            Self::Failed => "FAILED",
            Self::Skipped => "SKIPPED",
        }
    }

    /// Prints the test's line and its `details` in one write, which other threads cannot split.
    pub fn print<'a>(self, name: &str, started: Instant, details: impl Iterator<Item = &'a str>) {
        let details: String = details.map(|line| format!("{INDENT}{line}\n")).collect();
        print!("{:7} {name} ({:.1} s)\n{details}", self.word(), started.elapsed().as_secs_f64());
    }

    /// Counts how often this result occurs in `results`.
    pub fn count(self, results: &[Self]) -> usize {
        results.iter().filter(|&&result| result == self).count()
    }
}

/// Runs a `command` that prints test results, and passes its output on. If it fails, or if `last_line` is
/// given and never comes, the error has the start of each failure. A long log then tells at its end what
/// went wrong.
pub fn follow(command: &mut Command, last_line: Option<&str>) -> Result<()> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().context("it has no output")?);
    let mut is_complete = last_line.is_none();
    let mut failures = String::new();
    let mut lines_to_keep = 0;
    for line in output.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        // Lines with escape sequences are left out, because those of a VM's firmware would reset the
        // terminal.
        if line.contains('\x1b') || line.is_empty() {
            continue;
        }
        println!("{line}");
        is_complete |= Some(&*line) == last_line;
        if line.starts_with(TestResult::Failed.word()) {
            lines_to_keep = LINES_RETOLD;
        } else if !line.starts_with(INDENT) {
            lines_to_keep = 0;
        }
        if lines_to_keep > 0 {
            lines_to_keep -= 1;
            failures += &format!("\n{line:.WIDTH_RETOLD$}");
        }
    }
    let status = child.wait()?;
    ensure!(status.success() && is_complete, "it ended with {status}{failures}");
    Ok(())
}
