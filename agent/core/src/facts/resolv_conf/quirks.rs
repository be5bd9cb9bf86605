//! Finds what in a resolv.conf one of the common resolver libraries ignores or chokes on.
//!
//! The lab gives a dozen such files to the real libraries, and checks that just those fail which
//! are named here.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{USED_NAMESERVERS, address, meant};
use crate::phrases::listed;

/// The most quirks that are kept of one file.
const MAX_QUIRKS: usize = 8;
/// The longest line that musl reads, without its line feed.
const MUSL_LINE: usize = 254;
/// The options that glibc and Go obey and musl does not.
const NOT_IN_MUSL: [&str; 4] = ["single-request", "single-request-reopen", "use-vc", "rotate"];

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display)]
pub enum Library {
    #[strum(to_string = "glibc")]
    Glibc,
    #[strum(to_string = "musl")]
    Musl,
    Go,
    /// `dig`, `host` and `nslookup`.
    #[strum(to_string = "BIND's tools")]
    Bind,
}

use Library::{Bind, Glibc, Go, Musl};
const ALL: &[Library] = &[Glibc, Musl, Go, Bind];

/// One thing that some libraries read otherwise than it was meant.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Quirk {
    /// The number of its line, counted from 1, unless it is about the whole file.
    line: Option<usize>,
    /// What is special about that line, such as "is indented".
    feature: String,
    libraries: Vec<Library>,
    /// What those libraries then do.
    effect: String,
}

impl Quirk {
    fn new(line: Option<usize>, feature: &str, libraries: &[Library], effect: &str) -> Self {
        Self { line, feature: feature.into(), libraries: libraries.into(), effect: effect.into() }
    }
}

impl fmt::Display for Quirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.line.map_or("the file".into(), |line| format!("line {line}"));
        let who =
            if self.libraries == ALL { "every library".into() } else { listed(&self.libraries) };
        write!(f, "{place} {}, so {who} will {}", self.feature, self.effect)
    }
}

const IGNORE_IT: &str = "ignore it";
const REFUSE: &str = "refuse to run";

/// One line of the file, as it is written and as it was meant.
struct ConfLine<'a> {
    written: &'a str,
    keyword: String,
    values: Vec<&'a str>,
}

pub(super) fn find(text: &str) -> Vec<Quirk> {
    let mut quirks = Vec::new();
    let mut nameservers = 0;
    let mut has_search = false;
    for (index, written) in text.split('\n').enumerate() {
        let (keyword, values) = meant(written);
        let line = ConfLine { written, keyword, values };
        let mut add = |feature: &str, libraries: &[Library], effect: &str| {
            if quirks.len() < MAX_QUIRKS {
                quirks.push(Quirk::new(Some(index + 1), feature, libraries, effect));
            }
        };
        match line.keyword.as_str() {
            "nameserver" => line.judge_nameserver(&mut nameservers, &mut add),
            "search" | "domain" => line.judge_search(&mut has_search, &mut add),
            "options" => line.judge_options(&mut add),
            _ => continue,
        }
        line.judge_layout(&mut add);
    }
    if nameservers == 0 {
        quirks.push(Quirk::new(None, "names no nameserver", ALL, "ask 127.0.0.1"));
    }
    quirks
}

/// Takes a quirk of one line: its feature, the libraries, and the effect.
trait AddQuirk: FnMut(&str, &'static [Library], &'static str) {}
impl<F: FnMut(&str, &'static [Library], &'static str)> AddQuirk for F {}

impl ConfLine<'_> {
    /// Looks at what can spoil a line of any kind.
    fn judge_layout(&self, add: &mut impl AddQuirk) {
        if self.written.starts_with('\u{feff}') {
            add("begins with a byte order mark", ALL, IGNORE_IT);
        } else if !self.written.trim_start().starts_with(&self.keyword) {
            add("has its keyword in capitals", ALL, IGNORE_IT);
        } else if self.written.starts_with([' ', '\t']) {
            add("is indented", &[Glibc, Musl], IGNORE_IT);
        } else if self.written.len() > MUSL_LINE {
            add(&format!("is longer than {MUSL_LINE} characters"), &[Musl], IGNORE_IT);
        }
    }

    /// Whether a carriage return touches the line's last value.
    fn ends_in_return(&self) -> bool {
        let rest = self.written.strip_suffix('\r');
        rest.zip(self.values.last()).is_some_and(|(rest, last)| rest.ends_with(last))
    }

    fn judge_nameserver(&self, count: &mut usize, add: &mut impl AddQuirk) {
        // A library takes a comment that touches the address for a part of it.
        let word = self.written.split_whitespace().nth(1).unwrap_or_default();
        if address(word).is_none() {
            add("has no valid address", &[Glibc, Musl, Go], IGNORE_IT);
            add("has no valid address", &[Bind], REFUSE);
            return;
        }
        *count += 1;
        if *count == USED_NAMESERVERS + 1 {
            add("is a fourth nameserver", &[Glibc, Musl, Go], "ignore it and any after it");
        }
        if self.values.len() > 1 {
            add("has more after its address", &[Glibc, Musl, Go], "use only the first address");
            add("has more after its address", &[Bind], REFUSE);
        } else if self.ends_in_return() {
            add("ends in a carriage return", &[Glibc], IGNORE_IT);
            add("ends in a carriage return", &[Bind], REFUSE);
        }
    }

    fn judge_search(&self, has_search: &mut bool, add: &mut impl AddQuirk) {
        if std::mem::replace(has_search, true) {
            add("is a second search list", ALL, "ignore the earlier one");
        }
        if self.values.contains(&".") {
            let effect =
                "give up there in versions 1.2.1 to 1.2.3, and never ask for the name itself";
            add("has a lone dot among its domains", &[Musl], effect);
        }
        if self.written.contains(['#', ';']) {
            add("ends in a comment", &[Glibc, Musl], "search under each word of it");
        } else if self.ends_in_return() {
            add("ends in a carriage return", &[Glibc], "take that for a part of the last domain");
        }
    }

    fn judge_options(&self, add: &mut impl AddQuirk) {
        for option in &self.values {
            if NOT_IN_MUSL.contains(option) {
                add(&format!("has the option {option}"), &[Musl], "ignore that option");
            }
            if option.strip_prefix("ndots:").is_some_and(|it| it.parse::<u32>().is_err()) {
                add("has an ndots that is no number", &[Bind], REFUSE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_file_and_whole_lines_of_comment_have_no_quirk() {
        let text = "# Generated\n; by hand\nsearch shop.svc.cluster.local cluster.local\n\n\
                    nameserver 10.96.0.10 # cluster DNS\noptions ndots:5 edns0\n";
        assert_eq!(find(text), []);
    }

    #[test]
    fn each_quirk_names_its_line_its_libraries_and_its_effect() {
        let long = format!("nameserver ::1\nsearch {}", "a.example ".repeat(26));
        let files = [
            "",
            "nameserver 10.0.0.2\r\nsearch a b\r\n",
            "\u{feff}nameserver ::1\n Search a\n options ndots:2",
            "nameserver 10.0.0.2,10.0.0.3",
            "nameserver 10.0.0.2#x\nnameserver 10.0.0.2 10.0.0.3",
            "nameserver ::1\nnameserver ::2\nnameserver ::3\nnameserver ::4\nnameserver ::5",
            "nameserver ::1\ndomain a\nsearch b . # c",
            "nameserver ::1\noptions single-request-reopen ndots:five",
            &long,
        ];
        let told = files.map(|text| {
            let quirks = find(text).into_iter().map(|quirk| format!("  {quirk}\n"));
            format!("{:.60}\n{}", format!("{text:?}"), String::from_iter(quirks))
        });
        insta::assert_snapshot!(told.join("\n"));
    }
}
