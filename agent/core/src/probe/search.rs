//! Which names glibc and musl ask for to look one name up, and at which replies they stop.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    facts::resolv_conf::{Library, SearchList},
    wire::dns::{Name, Question, Rcode, ReplyStatus},
};

/// A host's name as an application would pass it to its library. A final dot is kept, because it
/// turns the search list off.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct TypedName {
    text: String,
    name: Name,
}

impl FromStr for TypedName {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = typed.trim().to_ascii_lowercase();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let flaw = match Name::parse(&text).filter(|name| !name.is_root()) {
            _ if text.parse::<IpAddr>().is_ok() => "it is an address, which needs no lookup",
            _ if text.contains([':', '/']) => "give only the host's name, without a scheme or port",
            _ if !text.is_ascii() => "give an international name in its xn-- form",
            _ if !text.chars().all(is_allowed) => {
                "a name has only letters, digits, dashes, underscores and dots"
            }
            None => "a name has up to 253 characters, with 1 to 63 between its dots",
            Some(name) => return Ok(Self { text, name }),
        };
        Err(flaw.into())
    }
}

impl TryFrom<String> for TypedName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<TypedName> for String {
    fn from(name: TypedName) -> Self {
        name.text
    }
}

impl fmt::Display for TypedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl TypedName {
    /// The name by itself, without any search domain.
    pub fn itself(&self) -> &Name {
        &self.name
    }

    /// The full names that `library` would ask for, in order, if none of them ended its search.
    pub fn candidates(&self, list: &SearchList, library: Library) -> Vec<Name> {
        let comes_first = self.name.dots() >= list.ndots;
        if self.text.ends_with('.') || (comes_first && library == Library::Musl) {
            return vec![self.name.clone()];
        }
        let searched = list.suffixes.iter().filter_map(|suffix| self.name.under(suffix));
        let first = comes_first.then(|| self.name.clone());
        let mut names = Vec::new();
        for name in first.into_iter().chain(searched).chain([self.name.clone()]) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }
}

/// What one reply tells its client.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ReplyKind {
    Data,
    /// The name exists, but has no record of that type.
    NoRecord,
    NoName,
    ServerFailure,
    /// Any other error, or a reply that cannot be read.
    Refusal,
    Nothing,
}

impl ReplyKind {
    pub fn by(reply: Option<ReplyStatus>) -> Self {
        let Some(status) = reply else { return Self::Nothing };
        let rcode = if status.malformed { None } else { status.rcode };
        match rcode {
            Some(Rcode::NOERROR) if status.has_data => Self::Data,
            Some(Rcode::NOERROR) => Self::NoRecord,
            Some(Rcode::NXDOMAIN) => Self::NoName,
            Some(Rcode::SERVFAIL) => Self::ServerFailure,
            _ => Self::Refusal,
        }
    }

    /// Whether it settles the question, so that no other nameserver is asked.
    pub fn is_an_answer(self) -> bool {
        matches!(self, Self::Data | Self::NoRecord | Self::NoName)
    }
}

/// Whether `library` asks for no further name once it has been told this about one name's A and AAAA
/// records.
pub fn ends_search(library: Library, replies: &[ReplyKind]) -> bool {
    let any = |wanted| replies.contains(&wanted);
    match library {
        // musl believes a denial even beside an address, and stops at anything else.
        Library::Musl => !any(ReplyKind::NoName),
        _ => any(ReplyKind::Data) || any(ReplyKind::Refusal) || any(ReplyKind::Nothing),
    }
}

/// A query as glibc and musl send it by default: with recursion desired, and without EDNS.
/// `is_unchecked` sets the bit that turns DNSSEC validation off.
pub fn query_message(id: u16, question: &Question, is_unchecked: bool) -> Vec<u8> {
    let flags_and_counts = [1, if is_unchecked { 0x10 } else { 0 }, 0, 1, 0, 0, 0, 0, 0, 0];
    const CLASS_IN: [u8; 2] = [0, 1];
    let qtype = question.qtype.0.to_be_bytes();
    [&id.to_be_bytes()[..], &flags_and_counts, question.name.wire(), &qtype, &CLASS_IN].concat()
}

/// Whether `name` is a domain under a public suffix, as `example.dev` is and `db.shop.svc` is not.
pub fn is_public_name(name: &str) -> bool {
    psl::domain(name.trim_end_matches('.').as_bytes())
        .is_some_and(|domain| domain.suffix().is_known())
}
