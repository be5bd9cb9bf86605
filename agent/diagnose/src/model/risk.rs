//! What `audit` is asked, and what it finds.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::readings::Reading;

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct RiskSearch {
    /// The codes of the risks that are not wanted.
    pub ignored: Vec<String>,
    /// Whether the objects come from files, where the absence of one proves nothing.
    pub is_of_files: bool,
    pub has_agents: Reading<bool>,
}

#[derive(Clone, Copy, Debug, Display, EnumString, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Level {
    Low,
    Medium,
    /// Lookups fail now, or will once a DNS pod restarts.
    High,
}

#[derive(Clone, Debug, Serialize)]
pub struct Risk {
    pub code: &'static str,
    pub level: Level,
    /// What is wrong, and what would happen.
    pub message: String,
    pub fix: String,
    #[serde(flatten)]
    pub source: Option<Source>,
}

/// Where something is written in the files that were given.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Source {
    pub file: String,
    pub line: usize,
}

/// Where a text of several lines begins.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TextSource {
    pub start: Source,
    /// Whether its lines are lines of the file too, which they are not in a quoted string.
    pub is_verbatim: bool,
}

impl TextSource {
    pub fn of_line(&self, line: usize) -> Source {
        let offset = if self.is_verbatim { line - 1 } else { 0 };
        Source { line: self.start.line + offset, ..self.start.clone() }
    }
}

impl Risk {
    pub fn new(
        code: &'static str,
        level: Level,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { code, level, message: message.into(), fix: fix.into(), source: None }
    }

    pub fn at(self, source: Option<&Source>) -> Self {
        Self { source: source.cloned(), ..self }
    }
}

/// What a kubelet gives its pods.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default)]
pub struct KubeletDns {
    #[serde(rename = "clusterDNS")]
    pub nameservers: Vec<IpAddr>,
    #[serde(rename = "clusterDomain")]
    pub domain: String,
}
