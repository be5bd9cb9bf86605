//! The file that `--save` writes and `--from` reads: a question with all its evidence, as JSON.

#![forbid(unsafe_code)]

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use whydns_diagnose::{
    diagnose,
    model::{Diagnosis, Evidence, Question},
    redact::redact,
};

use crate::render::create_private;

/// The version of the format. New fields need no new version.
const FORMAT: u32 = 1;
/// The largest file. That of 5,000 busy nodes takes about a tenth of it.
const MAX_BYTES: u64 = 256 << 20;
/// How much is read of a file before it must have shown what it is.
const HEAD_BYTES: u64 = 4096;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A question and what was read for it.
#[derive(Clone, Deserialize, Serialize)]
pub struct Gathered {
    pub question: Question,
    pub evidence: Evidence,
}

#[derive(Deserialize, Serialize)]
struct Header {
    whydns_evidence: u32,
    /// The version of whydns that wrote the file.
    #[serde(default)]
    version: String,
}

#[derive(Serialize)]
struct Contents<'a> {
    #[serde(flatten)]
    header: Header,
    #[serde(flatten)]
    gathered: &'a Gathered,
}

impl Gathered {
    pub fn diagnose(&self) -> Diagnosis {
        diagnose(&self.evidence, &self.question)
    }

    /// The same with other names and addresses. Each call chooses them anew.
    pub fn redacted(&self) -> Result<Self> {
        redact(self, fastrand::u64(..))
            .map_err(|error| anyhow!("the evidence cannot be redacted: {error}"))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let header = Header { whydns_evidence: FORMAT, version: crate::VERSION.into() };
        let mut json = serde_json::to_vec(&Contents { header, gathered: self })?;
        json.push(b'\n');
        ensure!(
            json.len() as u64 <= MAX_BYTES,
            "the evidence is larger than {} MiB: ask about a shorter time or one namespace",
            MAX_BYTES >> 20
        );
        let written = create_private(path).and_then(|mut file| file.write_all(&json));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Reads a file, or standard input if `path` is `-`.
    pub fn load(path: &Path) -> Result<Self> {
        let open = || {
            if path == "-" {
                return Self::read(std::io::stdin(), 0);
            }
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            Self::read(file, size)
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// `size` is zero for a pipe, whose size shows only while it is read.
    fn read(mut input: impl Read, size: u64) -> Result<Self> {
        let too_large =
            || format!("it is larger than {} MiB, the limit for saved evidence", MAX_BYTES >> 20);
        ensure!(size <= MAX_BYTES, too_large());
        let mut bytes = Vec::new();
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes)?;
        ensure!(!bytes.is_empty(), "it is empty");
        let start = if bytes.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        ensure!(
            bytes[start..].trim_ascii_start().starts_with(b"{"),
            "it is not a file that --save wrote"
        );
        input.take(MAX_BYTES).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, too_large());
        let json = &bytes[start..];
        // The records of a trace are JSON too, so only the first value is looked at.
        match Header::deserialize(&mut serde_json::Deserializer::from_slice(json)) {
            Ok(Header { whydns_evidence: FORMAT, .. }) => {
                serde_json::from_slice(json).context("it is damaged")
            }
            Ok(Header { whydns_evidence, version }) => bail!(
                "it has format {whydns_evidence}, from whydns {version}, and this version reads format {FORMAT}: upgrade this command"
            ),
            Err(error) if error.is_data() => bail!("it is not a file that --save wrote"),
            Err(error) if error.is_eof() => bail!("it is cut short"),
            Err(error) => Err(error).context("it is damaged"),
        }
    }
}
