//! Chooses what of a diagnosis each command prints.

use std::io::{self, Write};

use whydns_diagnose::model::Diagnosis;

use super::{
    audit, check, diagnose, explain, json, names, output::Format, paint::Paint, paths, probe,
    resolve, status,
};

/// The command whose answer is printed.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Diagnose,
    Audit,
    Status,
    Paths,
    Explain,
    Resolve,
    Probe,
    Check,
    Names,
}

impl Layout {
    pub fn text(self, out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
        match self {
            Self::Diagnose => diagnose::print(out, paint, diagnosis),
            Self::Audit => audit::print(out, paint, diagnosis),
            Self::Status => status::print(out, paint, diagnosis),
            Self::Paths => paths::print(out, paint, diagnosis),
            Self::Explain => explain::print(out, paint, diagnosis),
            Self::Resolve => resolve::print(out, paint, diagnosis),
            Self::Probe => probe::print(out, paint, diagnosis),
            Self::Check => check::print(out, paint, diagnosis),
            Self::Names => names::print(out, paint, diagnosis),
        }
    }

    pub fn json(self, diagnosis: &Diagnosis) -> serde_json::Result<String> {
        use serde_json::to_string;
        match self {
            Self::Diagnose => to_string(&json::diagnose(diagnosis)),
            Self::Audit => to_string(&json::audit(diagnosis)),
            Self::Status => to_string(&json::status(diagnosis)),
            Self::Paths => to_string(&json::paths(diagnosis)),
            Self::Explain => to_string(&json::explain(diagnosis)),
            Self::Resolve => to_string(&json::resolve(diagnosis)),
            Self::Probe => to_string(&json::probe(diagnosis)),
            Self::Check => to_string(&json::check(diagnosis)),
            Self::Names => to_string(&diagnosis.names),
        }
    }

    /// What goes to standard output: text, or one line of JSON.
    pub fn render(self, format: Format, diagnosis: &Diagnosis) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        match format {
            Format::Text | Format::Wide => {
                self.text(&mut out, Paint::for_stdout(format == Format::Wide), diagnosis)?
            }
            Format::Json => writeln!(out, "{}", self.json(diagnosis)?)?,
        }
        Ok(out)
    }
}
