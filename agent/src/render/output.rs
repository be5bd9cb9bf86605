//! Where a trace or an answer ends up: standard output, and perhaps a pcapng file.

use std::{
    io::{self, BufWriter, Stdout, Write},
    path::Path,
};

use anyhow::{Context, Result};
use serde::Serialize;

use super::{paint::Paint, pcapng::Pcapng, trace::Printer};
use crate::protocol::stream::Record;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub struct Output {
    stdout: BufWriter<Stdout>,
    /// `None` for JSON.
    printer: Option<Printer>,
    pcapng: Option<Pcapng>,
    failure: Option<anyhow::Error>,
}

impl Output {
    pub fn new(format: Format, pcap: Option<&Path>) -> Result<Self> {
        Ok(Self {
            stdout: BufWriter::with_capacity(64 << 10, io::stdout()),
            printer: (format == Format::Text).then(|| Printer::new(Paint::for_stdout())),
            pcapng: pcap.map(Pcapng::create).transpose()?,
            failure: None,
        })
    }

    /// Whether writing has failed, as it does when the reader closes the pipe.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = write(self).err();
        }
    }

    pub fn write(&mut self, mut record: Record) {
        self.attempt(|this| {
            if let (Record::Query(query), Some(pcapng)) = (&mut record, &mut this.pcapng) {
                pcapng.add(query).context("cannot write the pcapng file")?;
                query.packets.clear();
            }
            match &mut this.printer {
                Some(printer) => printer.write(&mut this.stdout, &record),
                None => serde_json::to_writer(&mut this.stdout, &record)
                    .map_err(Into::into)
                    .and_then(|()| writeln!(this.stdout)),
            }
            .context("cannot write to standard output")
        });
    }

    /// Writes records that are whole lines of JSON.
    pub fn write_lines(&mut self, lines: &[u8]) {
        if self.printer.is_none() && self.pcapng.is_none() {
            return self.attempt(|this| {
                this.stdout.write_all(lines).context("cannot write to standard output")
            });
        }
        Record::parse_lines(lines).for_each(|record| self.write(record));
    }

    pub fn flush(&mut self) {
        self.attempt(|this| this.stdout.flush().context("cannot write to standard output"));
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush();
        if let Some(pcapng) = self.pcapng.take() {
            pcapng.finish().context("cannot write the pcapng file")?;
        }
        self.failure.filter(|error| !is_closed_pipe(error)).map_or(Ok(()), Err)
    }
}

/// Prints `answer` as one line of JSON, or as the text that `text` writes.
pub fn print(
    format: Format,
    answer: &impl Serialize,
    text: impl FnOnce(&mut Vec<u8>, Paint) -> io::Result<()>,
) -> Result<()> {
    let mut out = Vec::new();
    match format {
        Format::Text => text(&mut out, Paint::for_stdout())?,
        Format::Json => writeln!(out, "{}", serde_json::to_string(answer)?)?,
    }
    // A reader that has left must not turn a fault's exit status into success.
    match io::stdout().write_all(&out) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whether the reader has simply stopped reading, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
