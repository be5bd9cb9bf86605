//! Reads DNS messages.
//!
//! Correlation needs only the header, the question and the boundaries of the records, which are
//! read here without allocating. Answers are decoded with hickory, and only for a reader who asks
//! to see them.

use std::{borrow::Cow, fmt::Write as _};

use hickory_proto::{
    rr::{RData, Record, RecordType},
    serialize::binary::{BinDecodable, BinDecoder},
};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{packet::Captured, printable, u16_at, u32_at};
use crate::versions::ExtraFields;

/// The length of a message's header.
const HEADER_LEN: usize = 12;
// Offsets in the header.
const FLAGS_AT: usize = 2;
const QUESTION_COUNT_AT: usize = 4;
const ANSWER_COUNT_AT: usize = 6;
const AUTHORITY_COUNT_AT: usize = 8;
const ADDITIONAL_COUNT_AT: usize = 10;

/// The length of the fields between a record's name and its data: type, class, TTL and data length.
const RECORD_FIELDS_LEN: usize = 10;
// Offsets in those fields.
const TTL_AT: usize = 4;
const DATA_LEN_AT: usize = 8;

/// The greatest length of a name in wire form.
const MAX_NAME_LEN: usize = 255;
/// The type of EDNS's pseudo-record.
const OPT: u16 = 41;

/// A reply code, including the upper bits that EDNS adds.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Rcode(pub u16);

impl Rcode {
    pub const NOERROR: Self = Self(0);
    pub const FORMERR: Self = Self(1);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const NOTIMP: Self = Self(4);
    pub const REFUSED: Self = Self(5);
    pub const BADCOOKIE: Self = Self(23);

    /// IANA's mnemonic, if the code has one.
    pub fn known(self) -> Option<&'static str> {
        const NAMES: [&str; 24] = [
            "NOERROR",
            "FORMERR",
            "SERVFAIL",
            "NXDOMAIN",
            "NOTIMP",
            "REFUSED",
            "YXDOMAIN",
            "YXRRSET",
            "NXRRSET",
            "NOTAUTH",
            "NOTZONE",
            "DSOTYPENI",
            "",
            "",
            "",
            "",
            "BADVERS",
            "BADKEY",
            "BADTIME",
            "BADMODE",
            "BADNAME",
            "BADALG",
            "BADTRUNC",
            "BADCOOKIE",
        ];
        NAMES.get(usize::from(self.0)).copied().filter(|name| !name.is_empty())
    }

    /// IANA's mnemonic, or else `RCODE` and the number.
    pub fn mnemonic(self) -> Cow<'static, str> {
        self.known().map_or_else(|| format!("RCODE{}", self.0).into(), Cow::Borrowed)
    }
}

/// A record type.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Qtype(pub u16);

impl Qtype {
    /// IANA's mnemonic, if the type is one in use.
    pub fn known(self) -> Option<&'static str> {
        match (self.0, RecordType::from(self.0)) {
            // hickory has no names for these four.
            (29, _) => Some("LOC"),
            (39, _) => Some("DNAME"),
            (99, _) => Some("SPF"),
            (256, _) => Some("URI"),
            (_, RecordType::Unknown(_) | RecordType::ZERO | RecordType::ANAME) => None,
            (_, known) => Some(known.into()),
        }
    }

    /// IANA's mnemonic, or else `TYPE` and the number.
    pub fn mnemonic(self) -> Cow<'static, str> {
        self.known().map_or_else(|| format!("TYPE{}", self.0).into(), Cow::Borrowed)
    }
}

/// A domain name in wire form and in lower case.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Name(SmallVec<[u8; 64]>);

impl Name {
    pub fn wire_len(&self) -> usize {
        self.0.len()
    }

    /// Whether this is `stem` with more labels after it, as when a resolver appends a search
    /// domain.
    pub fn extends(&self, stem: &Self) -> bool {
        let labels = &stem.0[..stem.0.len() - 1];
        !labels.is_empty() && self.0.len() > stem.0.len() && self.0.starts_with(labels)
    }

    /// Whether cluster DNS answers for this name by itself. Under any cluster domain, the names of
    /// Services have the label `svc`.
    pub fn is_cluster_name(&self) -> bool {
        self.0.ends_with(b"\x07cluster\x05local\0")
            || self.suffixes().any(|suffix| suffix.starts_with(b"\x03svc"))
    }

    /// The last `count` labels in wire form, or the whole name if it has no more than that.
    pub fn last_labels(&self, count: usize) -> &[u8] {
        let surplus = self.suffixes().count().saturating_sub(count);
        self.suffixes().nth(surplus).unwrap_or_default()
    }

    /// The name, and then each of its parents but the root.
    fn suffixes(&self) -> impl Iterator<Item = &[u8]> {
        let all = std::iter::successors(Some(&self.0[..]), |name| {
            name.get(1 + usize::from(*name.first()?)..)
        });
        all.take_while(|name| name.len() > 1)
    }

    /// The name as a zone file writes it. Every byte that is not printable ASCII is escaped, so the
    /// result is safe in a terminal.
    pub fn text(&self) -> String {
        let mut text = String::with_capacity(self.0.len());
        let mut rest = &self.0[..];
        while let Some((&len @ 1.., tail)) = rest.split_first() {
            let (label, tail) = tail.split_at(len.into());
            for &byte in label {
                match byte {
                    b'.' | b'\\' | b'"' => text.extend(['\\', byte.into()]),
                    b'!'..=b'~' => text.push(byte.into()),
                    _ => _ = write!(text, "\\{byte:03}"),
                }
            }
            text.push('.');
            rest = tail;
        }
        if text.is_empty() {
            text.push('.');
        }
        text
    }
}

/// What a query asks for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Question {
    pub name: Name,
    pub qtype: Qtype,
}

/// A question that borrows its name from the packet, in the case in which it was sent.
#[derive(Clone, Copy, Debug)]
pub struct QuestionRef<'a> {
    name: &'a [u8],
    qtype: Qtype,
}

impl QuestionRef<'_> {
    /// Whether this is the same question, ignoring the case of the name.
    pub fn is(self, question: &Question) -> bool {
        // Length bytes are at most 63, below the letters, so case folding leaves them alone.
        let name = &question.name.0[..];
        self.qtype == question.qtype && (self.name == name || self.name.eq_ignore_ascii_case(name))
    }

    /// Copies the question out of its packet, with its name in lower case.
    pub fn to_owned(self) -> Question {
        let mut name = SmallVec::from_slice(self.name);
        name.make_ascii_lowercase();
        Question { name: Name(name), qtype: self.qtype }
    }
}

/// A DNS message, of which at least the ID was captured.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub id: u16,
    pub data: Captured<'a>,
}

/// Whether a reply reports success, and whether it is complete.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ReplyStatus {
    /// The reply code. It is `None` if the header's flags were not captured or not sent.
    pub rcode: Option<Rcode>,
    /// Whether the server set the TC flag.
    pub truncated: bool,
    /// Whether it lacks a whole header, or has records that cannot be followed although neither the
    /// server nor the capture cut it.
    pub malformed: bool,
}

/// One record of a reply's answer section.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Answer {
    #[serde(rename = "type")]
    pub rtype: Cow<'static, str>,
    pub ttl: u32,
    pub data: String,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

impl<'a> Message<'a> {
    pub fn new(data: Captured<'a>) -> Option<Self> {
        Some(Self { id: u16_at(data.bytes, 0)?, data })
    }

    /// Whether the message is long enough for a header, and is not flagged as a response.
    pub fn is_query(self) -> bool {
        self.data.wire_len() >= HEADER_LEN
            && self.data.bytes.get(FLAGS_AT).is_some_and(|flags| flags & 0x80 == 0)
    }

    /// Whether this can be DNS although no question can be read. Either the capture cut it short,
    /// or it is well formed and has no question, like a query that asks only for a cookie.
    pub fn may_lack_question(self) -> bool {
        self.data.missing > 0
            || (u16_at(self.data.bytes, QUESTION_COUNT_AT) == Some(0)
                && self.upper_rcode().is_some())
    }

    /// The first question, if there is one and it is whole.
    pub fn question(self) -> Option<QuestionRef<'a>> {
        let bytes = self.data.bytes;
        if u16_at(bytes, QUESTION_COUNT_AT)? == 0 {
            return None;
        }
        let mut end = HEADER_LEN;
        // Nothing precedes the first name, so it cannot be compressed.
        while let len @ 1.. = *bytes.get(end).filter(|&&len| len < 64)? {
            end += 1 + usize::from(len);
        }
        let name = bytes.get(HEADER_LEN..=end).filter(|name| name.len() <= MAX_NAME_LEN)?;
        Some(QuestionRef { name, qtype: Qtype(u16_at(bytes, end + 1)?) })
    }

    pub fn status(self) -> ReplyStatus {
        let flags = u16_at(self.data.bytes, FLAGS_AT);
        let truncated = flags.is_some_and(|flags| flags & 0x0200 != 0);
        let upper = self.upper_rcode();
        ReplyStatus {
            rcode: flags.map(|flags| Rcode(upper.unwrap_or(0) << 4 | flags & 0xf)),
            truncated,
            // A server may cut a truncated reply anywhere, and so may a capture.
            malformed: self.data.wire_len() < HEADER_LEN
                || (upper.is_none() && !truncated && self.data.missing == 0),
        }
    }

    /// Walks over all records, and returns the upper bits of the reply code from the OPT record, or
    /// zero if there is none. Returns `None` if the records do not fit the message.
    fn upper_rcode(self) -> Option<u16> {
        let bytes = self.data.bytes;
        let mut at = self.after_questions()?;
        let mut upper = 0;
        let count = |at| u16_at(bytes, at).map(u32::from);
        let records =
            count(ANSWER_COUNT_AT)? + count(AUTHORITY_COUNT_AT)? + count(ADDITIONAL_COUNT_AT)?;
        for _ in 0..records {
            at = skip_name(bytes, at)?;
            if u16_at(bytes, at)? == OPT {
                // An OPT record has the bits in the first byte of its TTL field.
                upper = u16_at(bytes, at + TTL_AT)? >> 8;
            }
            at += RECORD_FIELDS_LEN + usize::from(u16_at(bytes, at + DATA_LEN_AT)?);
        }
        (at <= bytes.len()).then_some(upper)
    }

    /// The offset at which the question section ends. Each question is a name, a type and a class.
    fn after_questions(self) -> Option<usize> {
        let bytes = self.data.bytes;
        (0..u16_at(bytes, QUESTION_COUNT_AT)?)
            .try_fold(HEADER_LEN, |at, _| Some(skip_name(bytes, at)? + 4))
    }

    /// The answer section, as far as it can be read.
    pub fn answers(self) -> Vec<Answer> {
        let bytes = self.data.bytes;
        let mut next = self.after_questions();
        let mut read_next = || {
            let start = next?;
            let at = skip_name(bytes, start)?;
            let data_start = at + RECORD_FIELDS_LEN;
            let end = data_start + usize::from(u16_at(bytes, at + DATA_LEN_AT)?);
            let raw = bytes.get(data_start..end)?;
            next = Some(end);
            // The decoder gets the whole message, so that it can follow compression pointers.
            let mut decoder = BinDecoder::new(bytes);
            decoder.read_slice(start).ok()?;
            let data = match Record::<RData>::read(&mut decoder).map(|record| record.data) {
                Ok(RData::Unknown { .. } | RData::NULL(_)) | Err(_) => None,
                Ok(RData::CNAME(name)) => Some(name.to_lowercase().to_ascii()),
                Ok(RData::PTR(name)) => Some(name.to_lowercase().to_ascii()),
                Ok(RData::NS(name)) => Some(name.to_lowercase().to_ascii()),
                // hickory's formatter can fail on odd data, and `to_string` would then panic.
                Ok(data) => {
                    let mut text = String::new();
                    write!(text, "{data}").ok().map(|()| printable(&text).into_owned())
                }
            };
            Some(Answer {
                rtype: Qtype(u16_at(bytes, at)?).mnemonic(),
                ttl: u32_at(bytes, at + TTL_AT)?,
                // Data that cannot be decoded is shown in RFC 3597's form for unknown types.
                data: data.unwrap_or_else(|| {
                    format!("\\# {} {}", raw.len(), data_encoding::HEXUPPER.encode(raw))
                }),
                extra: ExtraFields::default(),
            })
        };
        (0..u16_at(bytes, ANSWER_COUNT_AT).unwrap_or(0)).map_while(|_| read_next()).collect()
    }
}

/// Returns the offset just past the name that starts at `at`, or `None` if the name is invalid.
fn skip_name(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *bytes.get(at)? {
            0 => return Some(at + 1),
            len @ 1..64 => at += 1 + usize::from(len),
            // A compression pointer, which must point backwards.
            0xc0.. => return (usize::from(u16_at(bytes, at)? & 0x3fff) < at).then_some(at + 2),
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build;

    fn message(bytes: &[u8]) -> Message<'_> {
        Message::new(Captured::whole(bytes)).unwrap()
    }

    #[test]
    fn names_are_lower_case_and_safe_in_a_terminal() {
        for (name, text) in [
            ("Db.SHOP", "db.shop."),
            ("", "."),
            ("a\x1b[2J\n.b c", "a\\027[2j\\010.b\\032c."),
            ("\"\\é", "\\\"\\\\\\195\\169."),
        ] {
            let query = build::query(1, name, 1);
            assert_eq!(message(&query).question().unwrap().to_owned().name.text(), text);
        }
    }

    #[test]
    fn a_reply_is_malformed_only_if_it_ends_early_without_a_reason() {
        let reply = build::reply(&build::query(1, "db.shop", 1), 0);
        assert!(!message(&reply).status().malformed);
        for len in 2..reply.len() {
            assert!(message(&reply[..len]).status().malformed, "{len} bytes");
            let snapped = Captured { bytes: &reply[..len], missing: reply.len() - len };
            assert!(!Message::new(snapped).unwrap().status().malformed, "{len} bytes, snapped");
        }
        let mut truncated = reply[..reply.len() - 3].to_vec();
        truncated[2] |= 0x02;
        let expected =
            ReplyStatus { rcode: Some(Rcode::NOERROR), truncated: true, malformed: false };
        assert_eq!(message(&truncated).status(), expected);
    }

    #[test]
    fn edns_extends_the_reply_code() {
        let mut reply = build::reply(&build::query(1, "db.shop", 1), 7);
        reply[11] = 1;
        reply.extend([0, 0, 41, 4, 0, 1, 0, 0, 0, 0, 0]);
        assert_eq!(message(&reply).status().rcode.unwrap().mnemonic(), "BADCOOKIE");
    }

    #[test]
    fn answers_of_unknown_types_are_shown_as_bytes() {
        let mut reply = build::reply(&build::query(1, "db.shop", 1), 0);
        reply[7] = 2;
        reply.extend([0xc0, 12, 0xff, 0, 0, 1, 0, 0, 0, 9, 0, 2, 0xab, 0xcd]);
        let answer = |rtype: &'static str, ttl, data: &str| Answer {
            rtype: rtype.into(),
            ttl,
            data: data.into(),
            extra: ExtraFields::default(),
        };
        assert_eq!(
            message(&reply).answers(),
            [answer("A", 30, "192.0.2.1"), answer("TYPE65280", 9, "\\# 2 ABCD")]
        );
    }
}
