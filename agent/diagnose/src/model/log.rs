//! Picks the lines of CoreDNS's log that tell of a known trouble, and masks what could be a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most characters of a line that are kept.
const MAX_QUOTE: usize = 240;

/// A word of this length with no dot is a key or a token more often than it is anything else.
const TOKEN_LENGTH: usize = 20;

/// The words that go before a secret.
const SECRET_LABELS: [&str; 7] =
    ["password", "passwd", "secret", "token", "bearer", "key", "credentials"];

const MASK: &str = "***";

/// What a line says. The gravest come first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LogEvent {
    Loop,
    /// CoreDNS has refused a new Corefile, and goes on with the old one.
    ReloadFailed,
    /// CoreDNS has refused its Corefile at its start.
    InvalidCorefile,
    ApiForbidden,
    ApiUnreachable,
    /// It cannot read from the API server, and does not say why.
    ApiUnsynced,
    MaxConcurrent,
    QueryFailed,
    /// CoreDNS has accepted a new Corefile.
    Reloaded,
    /// The log ends with a line that is none of these and no routine, as when CoreDNS gives up.
    LastWords,
}

/// Words of CoreDNS's messages, in lower case. The first that a line has decides.
const PATTERNS: [(&str, LogEvent); 17] = [
    ("plugin/loop: loop", LogEvent::Loop),
    ("restart failed", LogEvent::ReloadFailed),
    ("reload failed", LogEvent::ReloadFailed),
    ("corefile parse failed", LogEvent::ReloadFailed),
    ("error during parsing", LogEvent::InvalidCorefile),
    ("- syntax error", LogEvent::InvalidCorefile),
    ("not an ip address or file", LogEvent::InvalidCorefile),
    ("no nameservers found", LogEvent::InvalidCorefile),
    ("it is already defined", LogEvent::InvalidCorefile),
    ("is forbidden: user", LogEvent::ApiForbidden),
    ("failed to list", LogEvent::ApiUnreachable),
    ("failed to watch", LogEvent::ApiUnsynced),
    ("watch ended with error", LogEvent::ApiUnsynced),
    ("unsynced kubernetes api", LogEvent::ApiUnsynced),
    ("exceeded maximum", LogEvent::MaxConcurrent),
    ("plugin/errors", LogEvent::QueryFailed),
    ("reloading complete", LogEvent::Reloaded),
];

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LogLine {
    pub event: LogEvent,
    pub quote: String,
}

impl LogLine {
    /// The last line of each event. A failed reload is left out once a later one has succeeded.
    pub fn pick(log: &str) -> Vec<Self> {
        let mut latest = BTreeMap::new();
        for line in log.lines() {
            let lower = line.to_lowercase();
            match PATTERNS.iter().find(|(words, _)| lower.contains(words)) {
                Some((_, LogEvent::Reloaded)) => _ = latest.remove(&LogEvent::ReloadFailed),
                Some(&(_, event)) => _ = latest.insert(event, line),
                None => {}
            }
        }
        let last = log.lines().rfind(|line| !line.trim().is_empty());
        // Any start can have this line, so it counts only while nothing has followed it.
        let is_waiting = |line: &&str| line.contains("plugin/ready") && line.contains("kubernetes");
        if let Some(line) = last.filter(is_waiting) {
            latest.insert(LogEvent::ApiUnsynced, line);
        }
        let is_routine = |line: &str| {
            ["[INFO]", "[WARNING]", "CoreDNS-", "linux/"]
                .iter()
                .any(|start| line.starts_with(start))
        };
        if let Some(line) =
            last.filter(|line| !is_routine(line) && latest.values().all(|known| known != line))
        {
            latest.insert(LogEvent::LastWords, line);
        }
        latest.into_iter().map(|(event, line)| Self { event, quote: masked(line, event) }).collect()
    }
}

fn masked(line: &str, event: LogEvent) -> String {
    let is_about_the_corefile =
        matches!(event, LogEvent::InvalidCorefile | LogEvent::ReloadFailed | LogEvent::LastWords);
    let mut words = Vec::new();
    let mut previous = String::new();
    let mut is_in_quotes = false;
    for word in line.split_whitespace() {
        let lower = word.to_lowercase();
        let bare = word.trim_matches(|c: char| !c.is_alphanumeric());
        // An error about the Corefile quotes a word of it, which may be any plugin's credential.
        is_in_quotes |= is_about_the_corefile && word.starts_with(['\'', '"']);
        let is_a_keyword = matches!(previous.as_str(), "directive" | "property")
            && bare.len() <= 12
            && bare.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
        let is_secret = (is_in_quotes && !bare.is_empty() && !is_a_keyword)
            || SECRET_LABELS
                .iter()
                .any(|label| previous.ends_with(label) || lower.contains(&format!("{label}=")))
            || word.contains('@')
            || word.split(['.', '/', ':', '-']).any(|part| {
                part.len() >= TOKEN_LENGTH && part.contains(|c: char| c.is_ascii_digit())
            });
        is_in_quotes &= !word.trim_end_matches([',', ':']).ends_with(['\'', '"']);
        words.push(if is_secret { MASK } else { word });
        previous = bare.to_lowercase();
    }
    words.join(" ").chars().take(MAX_QUOTE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(log: &str) -> Vec<LogEvent> {
        LogLine::pick(log).iter().map(|line| line.event).collect()
    }

    #[test]
    fn a_failed_reload_counts_until_a_later_one_succeeds() {
        let failed = "[INFO] Reloading\n[ERROR] Restart failed: Corefile:3 - Error during parsing: Unknown directive 'whoamx'\n";
        assert_eq!(events(failed), [LogEvent::ReloadFailed]);
        assert!(LogLine::pick(failed)[0].quote.ends_with("Unknown directive 'whoamx'"));
        assert_eq!(events(&format!("{failed}[INFO] Reloading complete\n")), []);
        assert_eq!(
            events("Corefile:2 - Syntax error: Unexpected token 'x', expecting '}'"),
            [LogEvent::InvalidCorefile]
        );
        assert_eq!(events("[INFO] plugin/ready: Still waiting\nCoreDNS-1.8.4\n"), []);
    }

    #[test]
    fn some_lines_count_only_at_the_end() {
        let waiting = "[INFO] plugin/ready: Still waiting on: \"kubernetes\"\n";
        assert_eq!(events(waiting), [LogEvent::ApiUnsynced]);
        assert_eq!(events(&format!("{waiting}plugin/tls: no such file\n")), [LogEvent::LastWords]);
        assert_eq!(events(&format!("{waiting}.:53\nCoreDNS-1.8.4\nlinux/amd64, go1.13\n")), []);
    }

    #[test]
    fn the_lines_of_coredns_1_13_claim_no_more_than_they_say() {
        for (line, event) in [
            ("[ERROR] plugin/kubernetes: Failed to watch", LogEvent::ApiUnsynced),
            ("[INFO] plugin/kubernetes: Warning: watch ended with error", LogEvent::ApiUnsynced),
            ("[INFO] plugin/ready: Plugins not ready: \"kubernetes\"", LogEvent::ApiUnsynced),
            ("plugin/forward: no nameservers found", LogEvent::InvalidCorefile),
            ("plugin/grpc: not an IP address or file: \"x\"", LogEvent::InvalidCorefile),
            (
                "[ERROR] plugin/reload: Corefile changed but reload failed: x",
                LogEvent::ReloadFailed,
            ),
        ] {
            assert_eq!(events(line), [event], "{line}");
        }
    }

    #[test]
    fn secrets_are_masked() {
        for line in [
            "plugin/etcd: Corefile:3 - Error during parsing: Wrong argument count or unexpected line ending after 'hunter2'",
            "Corefile:9 - Error during parsing: Unknown directive 'hunter2'",
            "plugin/forward: not an IP address or file: \"a hunter2\"",
            "failed to list *v1.Service: Get \"https://me:hunter2@10.0.0.1/api\"",
            "failed to list *v1.Service: Get \"https://10.0.0.1/api?token=hunter2\"",
            "failed to watch: Authorization: Bearer hunter2",
            "[ERROR] plugin/errors: 2 a.example. A: redis password hunter2 refused",
            "[ERROR] plugin/errors: 2 a.example. A: AKIAhunter2AAAAAAAAAAAAA is not valid",
        ] {
            let [LogLine { quote, .. }] = &LogLine::pick(line)[..] else { panic!("{line}") };
            assert!(quote.contains(MASK) && !quote.contains("hunter2"), "{quote}");
        }
    }
}
